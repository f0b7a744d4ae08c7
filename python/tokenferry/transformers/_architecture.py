"""Finds a model's expert modules, and checks that they support expert parallelism."""

import copy
import re
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from tokenferry._interop.arguments import ROW_DTYPES

_DTYPES = [getattr(torch, name) for name in ROW_DTYPES]
_TOPK_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk")
_MOE_CLASS_NAME = re.compile(r"Experts?$|Mo[eE](Block|Layer|MLP)?$|Router$")


class Architecture:
    """A model on the meta device, with each expert tensor reduced to one expert, the unit of loading.

    `layers` maps the name of each experts module to that module, in the model's order.
    """

    def __init__(self, config: Any, dtype: torch.dtype, auto_class: Any = None) -> None:
        if dtype not in _DTYPES:
            raise TypeError(f"dtype is {dtype}, but must be bfloat16, float16 or float32")
        if auto_class is None:
            is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or not hasattr(config, "vision_config")
            auto_class = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
        with torch.device("meta"):
            self.meta_model: Any = auto_class.from_config(copy.deepcopy(config), dtype=dtype)
        self.dtype, self.auto_class = dtype, auto_class
        self.name = type(self.meta_model).__name__
        # The decorator that registers a module with ExpertsInterface adds these attributes.
        self.layers: dict[str, Any] = {
            name: module
            for name, module in self.meta_model.named_modules()
            if hasattr(module, "has_gate") and hasattr(module, "is_transposed")
        }
        if not self.layers:
            raise ValueError(self._explain_missing_experts())
        shapes = {self._get_layer_shape(name, module) for name, module in self.layers.items()}
        if len(shapes) > 1:
            raise ValueError(
                f"the layers of {self.name} have (experts, hidden, topk) of {sorted(shapes)}, "
                "but must all have the same, as they share one exchange"
            )
        self.num_experts, self.hidden, self.topk = shapes.pop()

        self.expert_shapes: dict[str, torch.Size] = {}
        """Maps the name of each stacked expert tensor to the shape of one expert's slice."""
        for layer, module in self.layers.items():
            for name, tensor in list(module.named_parameters()):
                self.expert_shapes[f"{layer}.{name}"] = tensor.shape[1:]
                setattr(module, name, torch.nn.Parameter(tensor[:1]))

    def __deepcopy__(self, memo: Any) -> "Architecture":
        return self

    def _explain_missing_experts(self) -> str:
        for name, module in self.meta_model.named_modules():
            if name.endswith(".experts") or _MOE_CLASS_NAME.search(type(module).__name__):
                return (
                    f"{self.name} is a Mixture-of-Experts model that is not supported: {name}, of class "
                    f"{type(module).__name__}, does not use transformers' ExpertsInterface"
                )
        return f"{self.name} has no experts. Load a dense model with transformers itself"

    def _get_layer_shape(self, name: str, module: Any) -> tuple[int, int, int]:
        expected = {get_up_projection_name(module), "down_proj"}
        expected |= {f"{projection}_bias" for projection in expected if module.has_bias}
        tensors = module.state_dict()
        if module.has_post_expert_norm or tensors.keys() != expected:
            raise ValueError(
                f"the experts of {self.name} are not supported: each must be two projections with an "
                f"activation between them, and no more, but {name} has {', '.join(tensors)}"
            )
        if len({len(tensor) for tensor in tensors.values()}) > 1:
            raise ValueError(f"the tensors of {name} in {self.name} differ in their number of experts")
        topk = next((getattr(module.config, key) for key in _TOPK_NAMES if hasattr(module.config, key)), None)
        if not isinstance(topk, int):
            raise ValueError(f"the configuration of {self.name} gives no single num_experts_per_tok")
        return len(module.down_proj), module.down_proj.shape[2 if module.is_transposed else 1], topk


def get_activation(module: Any) -> Any:
    return module._apply_gate if module.has_gate else module.act_fn


def get_up_projection_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"
