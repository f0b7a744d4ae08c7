"""Builds one rank's part of a model from a checkpoint. Nothing here is collective."""

import contextlib
import copy
import ctypes
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from tokenferry.torch._ownership import find_expert_tensors
from tokenferry.transformers._architecture import Architecture
from tokenferry.transformers._checkpoint import Checkpoint
from tokenferry.transformers._expert_reader import ExpertReader
from tokenferry.transformers._experts import load_local_experts
from tokenferry.transformers._layers import ExpertFunction
from tokenferry.transformers._placement import Placement
from tokenferry.transformers._quantized_checkpoint import DequantizedCheckpoint

_HUB_DEFAULTS = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": None,
    "subfolder": "",
    "token": None,
}
_UNSUPPORTED_OPTIONS = {
    "device_map": "pass this rank's device as device=",
    "experts_implementation": "tokenferry runs the experts",
    "output_loading_info": "only the model is returned",
    **dict.fromkeys(("quantization_config", "gguf_file"), "the experts run in bfloat16, float16 or float32"),
    **dict.fromkeys(
        ("distributed_config", "tp_plan", "tp_size"), "the dense layers are replicated on each rank"
    ),
    **dict.fromkeys(("state_dict", "variant", "adapter_kwargs"), "all weights come from model.safetensors"),
}


class ModelLoader:
    """A checkpoint, and the caller's options for loading it."""

    def __init__(
        self, name: str, auto_class: Any, options: dict[str, Any], files: contextlib.ExitStack
    ) -> None:
        for option, reason in _UNSUPPORTED_OPTIONS.items():
            if options.pop(option, None):
                raise ValueError(f"{option} is not supported: {reason}")
        self._name = name
        self._hub_options = {
            option: options.pop(option, default) for option, default in _HUB_DEFAULTS.items()
        }
        dtype = options.pop("dtype", options.pop("torch_dtype", None))
        config = options.pop("config", None)
        if not isinstance(config, PreTrainedConfig):
            config, options = AutoConfig.from_pretrained(
                config or name, return_unused_kwargs=True, **self._hub_options, **options
            )
            options.pop("name_or_path", None)
        config = copy.deepcopy(config)
        # The weights are dequantised as they are read, so transformers sees an unquantised model.
        quantization = vars(config.get_text_config()).pop("quantization_config", None)
        quantization = vars(config).pop("quantization_config", None) or quantization
        self._options = options

        checkpoint = files.enter_context(Checkpoint(name, self._hub_options))
        if dtype in (None, "auto"):
            keys = (key for key in checkpoint.lazy_tensors if not key.endswith("_scale_inv"))
            dtype = config.dtype or next(filter(None, map(checkpoint.get_float_dtype, keys)), None)
        self.architecture = Architecture(
            config, getattr(torch, str(dtype).removeprefix("torch."), dtype), auto_class
        )
        weights = (
            DequantizedCheckpoint(checkpoint, dict(quantization), self.architecture.dtype)
            if quantization
            else checkpoint
        )
        self._reader = ExpertReader(weights, self.architecture, options.get("key_mapping"))

    def load_dense_model(self) -> Any:
        meta_model = self.architecture.meta_model
        model = type(meta_model).from_pretrained(
            None,
            config=meta_model.config,
            state_dict=self._reader.make_dense_state_dict(),
            dtype=self.architecture.dtype,
            **self._options,
        )
        model.name_or_path = model.config.name_or_path = self._name
        generation_config = self._options.get("generation_config")
        model.adjust_generation_fn(
            generation_config, True, None, self._name, **self._hub_options, trust_remote_code=False
        )
        return model

    def load_experts(self, placement: Placement, rank: int, device: torch.device) -> list[ExpertFunction]:
        def load_layer(layer_index: int, name: str, module: Any) -> ExpertFunction:
            def read_slice(tensor: str, expert: int) -> torch.Tensor:
                return self._reader.read_expert(f"{name}.{tensor}", expert)

            expert_ids = placement.get_local_experts(rank, layer_index)
            experts = load_local_experts(module, expert_ids, read_slice, self.architecture.dtype, device)
            _trim_heap()
            return experts

        return [
            load_layer(layer_index, *layer)
            for layer_index, layer in enumerate(self.architecture.layers.items())
        ]

    @torch.no_grad()
    def read_expert_parameters(self, model: Any) -> None:
        """Overwrites the declared experts of `model` with those of the checkpoint."""
        for entry in find_expert_tensors(model):
            for index, expert in enumerate(entry.ownership.local_experts):
                entry.tensor[index] = self._reader.read_expert(entry.name, expert)
            _trim_heap()


def _trim_heap() -> None:
    """Freed staging tensors fragment the heap, which keeps up to 40% of the weights' size resident."""
    ctypes.CDLL(None).malloc_trim(0)
