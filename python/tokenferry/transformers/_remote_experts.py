"""Lets peft use the state dict of a served model, while its experts can be neither saved nor loaded."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch

_ADAPTER_ADVICE = "load the model with trainable=True to change its experts, or to apply LoRA to them"


class _Placeholder(torch.Tensor):
    """A meta tensor that represents a stacked expert tensor in a state dict."""

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise_cannot_save()

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise_cannot_save()

    def to(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise_cannot_save()  # safetensors moves a tensor to the CPU before it writes


def remove_expert_parameters(model: Any, layers: Iterable[str]) -> None:
    """Deletes the parameters of the modules named in `layers`, and guards the calls that would need them."""
    layers = list(layers)
    for name in layers:
        module = model.get_submodule(name)
        placeholders = {
            key: torch.empty_like(tensor, device="meta").as_subclass(_Placeholder)
            for key, tensor in module.named_parameters()
        }
        for key in placeholders:
            delattr(module, key)
        module.register_state_dict_post_hook(functools.partial(_add_placeholders, placeholders))
        module.register_load_state_dict_pre_hook(_remove_placeholders)
    save_pretrained, load_adapter = model.save_pretrained, model.load_adapter

    @functools.wraps(save_pretrained)
    def save_adapter(*args: Any, **kwargs: Any) -> Any:
        if not model._hf_peft_config_loaded:
            raise_cannot_save()
        return save_pretrained(*args, **kwargs)

    @functools.wraps(load_adapter)
    def load_dense_adapter(*args: Any, **kwargs: Any) -> Any:
        result = load_adapter(*args, **kwargs)
        if keys := [key for key in result.unexpected_keys if any(f"{name}." in key for name in layers)]:
            raise ValueError(f"the adapter has {min(keys)}: {_ADAPTER_ADVICE}")
        return result

    model.save_pretrained, model.load_adapter = save_adapter, load_dense_adapter


def check_adapter_targets(model: Any, expert_tensor_names: Iterable[str]) -> None:
    """Raises if an adapter targets an expert tensor. peft only warns that it found no such parameter."""
    for adapter, config in getattr(model, "peft_config", {}).items():
        for target in getattr(config, "target_parameters", None) or ():
            if any(f".{name}".endswith(f".{target}") for name in expert_tensor_names):
                raise ValueError(f"adapter {adapter!r} targets {target}: {_ADAPTER_ADVICE}")


def raise_cannot_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "this model cannot be saved or copied, as each rank holds only some of its experts: "
        "use the checkpoint that it was loaded from, or load it with trainable=True"
    )


def _add_placeholders(
    placeholders: Mapping[str, torch.Tensor], _: Any, state_dict: dict[str, Any], prefix: str, __: Any
) -> None:
    state_dict.update({prefix + key: tensor for key, tensor in placeholders.items()})


def _remove_placeholders(_: Any, state_dict: dict[str, Any], prefix: str, *__: Any) -> None:
    for key in [key for key in state_dict if key.startswith(prefix)]:
        if not isinstance(state_dict.pop(key), _Placeholder):
            raise ValueError(f"the state dict has {key}: {_ADAPTER_ADVICE}")
