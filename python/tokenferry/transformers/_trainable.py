"""Makes this rank's experts parameters of a transformers model, whose forward pass is then collective."""

import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenferry import Exchange
from tokenferry._interop.payload import Quantize
from tokenferry.torch import declare_experts, get_ownership
from tokenferry.torch._experts import apply_grouped_linear
from tokenferry.torch._shard import get_expert_ids
from tokenferry.transformers._adapters import check_experts_are_frozen
from tokenferry.transformers._architecture import get_activation, get_up_projection_name
from tokenferry.transformers._layers import dequantize_rows
from tokenferry.transformers._model_loader import ModelLoader
from tokenferry.transformers._placement import Placement
from tokenferry.transformers._save import save_pretrained
from tokenferry.transformers._trainer_guard import TrainerGuard


def attach_trainable_experts(
    model: Any, loader: ModelLoader, exchange: Exchange, placement: Placement, quantize: Quantize
) -> None:
    """Local. Loads and declares this rank's experts, and replaces the methods that assume all experts."""
    for layer_index, layer in enumerate(loader.architecture.layers):
        module = model.get_submodule(layer)
        for name, tensor in list(module.named_parameters()):
            local_count = len(placement.get_local_experts(exchange.group.rank, layer_index))
            stack = torch.empty(local_count, *tensor.shape[1:], dtype=tensor.dtype, device=exchange.device)
            setattr(module, name, nn.Parameter(stack))
        module.register_load_state_dict_pre_hook(_check_expert_ids)  # before the hook that removes the ids
        declare_experts(module, exchange, placement=placement.owners[layer_index].tolist())
        module.lora_factors = {}  # by parameter name; peft's wrapper sets them during a call
        physical_ids = placement.make_physical_ids(exchange.device)
        route = _LayerRoute(exchange, None if physical_ids is None else physical_ids[layer_index], quantize)
        # Not through ExpertsInterface: after set_experts_implementation, its kernels would index the local
        # experts by global ids.
        module.forward = functools.partial(_run_layer, module, route)
    loader.read_expert_parameters(model)
    model.expert_exchange = exchange
    model.save_pretrained = functools.partial(save_pretrained, model, loader.architecture)
    model.generate = functools.partial(_generate, model)
    model.generation_config.disable_compile = True
    model._expert_auto_class = loader.architecture.auto_class
    model._is_distributed_loading_by_transformers = TrainerGuard(model)
    model.base_model.register_forward_pre_hook(functools.partial(check_experts_are_frozen, model))


def _check_expert_ids(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """safetensors drops the ids, so every rank would load one rank's experts as its own."""
    ownership: Any = get_ownership(module)
    for name, _parameter in module.named_parameters():
        value = state_dict.get(prefix + name)
        if value is not None and get_expert_ids(value) is None and len(value) != len(ownership.placement):
            raise ValueError(
                f"{prefix}{name} has {len(value)} of {len(ownership.placement)} experts, and does not record "
                "which: save with save_pretrained or torch.distributed.checkpoint"
            )


@dataclasses.dataclass
class _LayerRoute:
    exchange: Exchange
    physical_ids: Tensor | None
    quantize: Quantize


def _run_layer(
    module: Any, route: _LayerRoute, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    exchange = route.exchange
    dtype = getattr(torch, exchange.dtype)

    def convert_tokens(*_: Any) -> tuple[Tensor, Tensor]:
        if (model_dtype := module.down_proj.dtype) != dtype and dtype != torch.float32:
            raise TypeError(
                f"the experts are {model_dtype}, but the exchange would round their tokens to {dtype}: "
                "pass dtype= to from_pretrained instead of converting the model"
            )
        ids = top_k_index if route.physical_ids is None else route.physical_ids[top_k_index]
        return hidden_states.to(dtype), ids

    x, ids = exchange._convert_or_abort(convert_tokens)
    batch = exchange.dispatch(x, ids, top_k_weights, route.quantize)
    y = exchange._convert_or_abort(
        lambda *_: _run_experts(module, dequantize_rows(batch, dtype), batch.tokens_per_expert).to(dtype),
    )
    result: Tensor = exchange.combine(y, batch)
    return result.to(hidden_states.dtype)


def _run_experts(module: Any, rows: Tensor, counts: Tensor) -> Tensor:
    counts = counts[: len(module.down_proj)]  # another layer may have more experts on this rank

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        y = apply_grouped_linear(x, weight.mT if module.is_transposed else weight, counts)
        for left, right, scaling in module.lora_factors.get(name, ()):  # the update is left @ right
            first, second = (left.mT, right.mT) if module.is_transposed else (right, left)
            low_rank = apply_grouped_linear(x, first.contiguous(), counts) * scaling
            y = y + apply_grouped_linear(low_rank, second.contiguous(), counts)
        if module.has_bias:
            y = y + getattr(module, f"{name}_bias").to(y.dtype).repeat_interleave(
                counts, 0, output_size=len(y)
            )
        return y

    return project(get_activation(module)(project(rows, get_up_projection_name(module))), "down_proj")


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank whose sequences have ended must keep running its experts for the other ranks."""
    return type(model).generate(model, *args, **{"synced_gpus": dist.is_initialized()} | kwargs)
