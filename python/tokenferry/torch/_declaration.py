"""`declare_experts`: records a module's ownership, and attaches the hooks that follow from it."""

import operator
from collections.abc import Iterable

from torch import nn

from tokenferry._exchange import Exchange
from tokenferry._group import Group, check_group
from tokenferry.torch._accelerate_guard import guard_accelerate
from tokenferry.torch._experts import ExpertList, GroupedLinear
from tokenferry.torch._fsdp import check_sharding
from tokenferry.torch._gradients import remove_mean_hooks
from tokenferry.torch._ownership import (
    OWNERSHIP_ATTRIBUTE,
    ExpertOwnership,
    find_declarations,
    get_ownership,
    iterate_declared_tensors,
    iterate_tensors,
)
from tokenferry.torch._state_dict import convert_module_state, label_module_state


def declare_experts(
    module: nn.Module,
    exchange: Exchange | Group,
    *,
    names: Iterable[str] | None = None,
    placement: Iterable[int] | None = None,
) -> ExpertOwnership:
    """Declares that a module's parameters and buffers hold this rank's experts. Local.

    They stay plain tensors. Data parallelism, `clip_grad_norm_`, `state_dict` and optimizer state then treat
    them as parts of the E experts, not as replicas. Call it on every rank before wrapping the model; `MoE`
    calls it for its `experts`. A later call replaces the declaration.

    Args:
        module: The module. For `torch.distributed.checkpoint`, it must be an `ExpertList`, or each declared
            tensor must be `[L, ...]`, in ascending order of the experts' ids.
        exchange: The exchange that reaches the experts, or its group.
        names: The parameters, buffers and submodules of `module` that belong to the experts. None means all,
            including those that are added later. A tensor that the model also registers elsewhere is
            replicated.
        placement: `[E]` integers, the rank of each expert. The default is `exchange.placement`.

    Returns:
        The ownership.

    Raises:
        ValueError: A name or `placement` is invalid, or an `ExpertList` does not have L modules.
    """
    if isinstance(exchange, Exchange):
        group, placement = exchange.group, exchange.placement if placement is None else placement
    else:
        group = check_group(exchange, "exchange")
    if placement is None:
        raise ValueError("placement is required if exchange is a Group")
    ranks = tuple(map(operator.index, placement))
    if invalid := [rank for rank in ranks if not 0 <= rank < group.size]:
        raise ValueError(f"placement has rank {invalid[0]}, but the group has {group.size} ranks")
    ownership = ExpertOwnership(module, group, ranks, _check_names(module, names))
    if isinstance(module, ExpertList):
        module._assign_ids(ownership.local_experts)

    if get_ownership(module) is None:
        _register_hooks(module)
    vars(module)[OWNERSHIP_ATTRIBUTE] = ownership
    guard_accelerate(ownership)
    for prefix, child, inner in list(find_declarations(module)):
        if prefix and ownership._covers(prefix[:-1]):
            declare_experts(child, group, names=inner.names, placement=ranks)
    for entry in iterate_declared_tensors(module, ownership):
        remove_mean_hooks(entry.tensor)
        owner = module.get_submodule(entry.name.rpartition(".")[0])
        if entry.is_stacked and isinstance(owner, GroupedLinear):
            owner._assign_ids(ownership.local_experts)
    return ownership


def _check_names(module: nn.Module, names: Iterable[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    selected = (names,) if isinstance(names, str) else tuple(names)
    known = dict(iterate_tensors(module)).keys() | dict(module.named_modules(remove_duplicate=False)).keys()
    if unknown := [name for name in selected if not name or name not in known]:
        raise ValueError(f"{type(module).__name__} has no parameter, buffer or submodule {unknown[0]!r}")
    return selected


def _register_hooks(module: nn.Module) -> None:
    module.register_state_dict_post_hook(label_module_state)  # type: ignore[no-untyped-call]
    module.register_load_state_dict_pre_hook(convert_module_state)  # type: ignore[no-untyped-call]
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)  # its own hooks may never run
    for called in (module, *(module.children() if is_container else ())):
        if check_sharding not in called._forward_pre_hooks.values():
            called.register_forward_pre_hook(check_sharding)
