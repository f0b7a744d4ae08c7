"""Connects peft to trainable experts.

An adapter of the experts covers all E of them and is replicated, like any other. Each rank applies the part
for its own experts, so the other parts' gradients are zero, and their mean over the ranks is that of the mean
loss. peft, DDP and `Trainer` therefore save, load and clip it without knowing about the experts.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tokenferry.transformers._trainer_guard import has_trainable_experts


def check_experts_are_frozen(model: Any, *_: Any) -> None:
    """A forward pre-hook. `modules_to_save` and `bias="all"` can make expert tensors part of an adapter."""
    if torch.is_grad_enabled() and hasattr(model, "peft_config") and has_trainable_experts(model):
        raise ValueError(
            "the model has an adapter and trainable experts, but peft would save only one rank's experts: "
            "adapt them with target_parameters instead of modules_to_save or bias='all'"
        )


def _adapt_parameter_wrapper(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """Runs when peft's wrapper stores the module that it adapts, before it creates the adapter's weights."""
    if name == "base_layer" and type(wrapper).__name__ == "ParamWrapper":
        while hasattr(module, "base_layer"):  # each adapted parameter adds one wrapper
            module = module.base_layer  # type: ignore[union-attr,assignment]
        if hasattr(module, "lora_factors"):
            from tokenferry.transformers._expert_lora import ParamWrapper  # deferred: peft is optional

            wrapper.__class__ = ParamWrapper


# peft's own registry of custom layers belongs to one `LoraConfig`, and is not saved with it.
register_module_module_registration_hook(_adapt_parameter_wrapper)
