"""The hooks that label the experts' state in modules and optimizers, and check the labels on loading."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tokenferry.torch._accelerate_guard import guard_accelerate
from tokenferry.torch._experts import ExpertList
from tokenferry.torch._fsdp import check_not_sharded, is_dtensor
from tokenferry.torch._ownership import (
    DECLARED_MODULES,
    ExpertTensor,
    get_ownership,
    iterate_declared_tensors,
    iterate_tensors,
)
from tokenferry.torch._shard import ExpertShard, ShardLabel, get_expert_ids

State = dict[str, Any]


def _iterate_entries(module: nn.Module) -> Iterator[ExpertTensor]:
    """Yields the module's own expert tensors, named as in a state dict. Replicated ones need no label."""
    if (ownership := get_ownership(module)) is not None:
        for entry in iterate_declared_tensors(module, ownership):
            if entry.name not in ownership._replicated_names:
                yield entry._replace(name=entry.name.replace("_checkpoint_wrapped_module.", ""))


def _get_ids(entry: ExpertTensor) -> tuple[int, ...]:
    return entry.ownership.local_experts if entry.expert is None else (entry.expert,)


def _label_value(value: Tensor, entry: ExpertTensor) -> Tensor:
    guard_accelerate(entry.ownership)  # it may have been imported since the declaration
    ids = _get_ids(entry)
    is_stacked = entry.is_stacked and value.shape[:1] == (len(ids),)
    name = entry.name.replace("_orig_mod.", "")
    label = ShardLabel(name, ids, len(entry.ownership.placement), is_stacked, entry.expert is not None)
    return ExpertShard.create(value, label)


def _select_experts(key: str, value: Tensor, entry: ExpertTensor) -> Tensor:
    """Returns the local experts of a saved `value`, as a plain tensor."""
    if isinstance(value, ExpertShard) and value.unread_experts:
        raise RuntimeError(f"{key}: the checkpoint lacks experts {sorted(value.unread_experts)}")
    expected, saved = _get_ids(entry), get_expert_ids(value)
    if saved is not None:
        value = value.as_subclass(Tensor)
    elif entry.is_stacked and value.shape[:1] == (len(entry.ownership.placement),):
        saved = tuple(range(len(value)))
    if saved is None or saved == expected:
        return value
    if not (entry.is_stacked and value.shape[:1] == (len(saved),) and set(expected) <= set(saved)):
        raise RuntimeError(_describe_mismatch(key, saved, expected))
    return value[[saved.index(expert) for expert in expected]]


def _describe_mismatch(key: str, saved: Any, expected: Any) -> str:
    return (
        f"{key} holds experts {sorted(saved)}, but this rank owns experts {list(expected)}: "
        "load the file of this rank and placement, or use torch.distributed.checkpoint"
    )


def _find_sharded_aliases(module: nn.Module) -> State:
    """Returns the dense parameters that FSDP has sharded and that the modules of a list share.

    Only one rank has such a key, and only a part of the value. The model saves it under its other name.
    """
    ownership = get_ownership(module)
    if ownership is None or not isinstance(module, ExpertList):
        return {}
    replicated = ownership._replicated_names
    return {
        name: tensor for name, tensor in iterate_tensors(module) if name in replicated and is_dtensor(tensor)
    }


def label_module_state(module: nn.Module, state: State, prefix: str, metadata: Any) -> None:
    for name in _find_sharded_aliases(module):
        state.pop(prefix + name, None)
    for entry in _iterate_entries(module):
        check_not_sharded(prefix + entry.name, entry.tensor)
        value = state.get(prefix + entry.name)
        if isinstance(value, Tensor) and value is not entry.tensor:  # keep_vars=True asks for the object
            state[prefix + entry.name] = _label_value(value, entry)


def convert_module_state(module: nn.Module, state: State, prefix: str, *_: Any) -> None:
    if isinstance(module, ExpertList):
        _convert_list_keys(module, state, prefix)
    state.update({prefix + name: tensor for name, tensor in _find_sharded_aliases(module).items()})
    for entry in _iterate_entries(module):
        if isinstance(value := state.get(prefix + entry.name), Tensor):
            state[prefix + entry.name] = _select_experts(prefix + entry.name, value, entry)


def _convert_list_keys(module: ExpertList, state: State, prefix: str) -> None:
    """Drops other ranks' experts, and renames the keys of a file that numbers its experts from 0."""
    parts = {key: key[len(prefix) :].partition(".") for key in state if key.startswith(prefix)}
    numbers = {key: int(number) for key, (number, _, _) in parts.items() if number.isdigit()}
    saved, expected = set(numbers.values()), [int(name) for name in module._modules]
    is_labelled = any(get_expert_ids(state[key]) is not None for key in numbers)
    is_local = not is_labelled and saved <= set(range(len(expected)))
    if not is_local and saved - set(expected) and set(expected) - saved:
        raise RuntimeError(_describe_mismatch(prefix[:-1] or "the state dict", saved, expected))
    for key, value in {key: state.pop(key) for key in numbers}.items():
        expert = expected[numbers[key]] if is_local else numbers[key]
        if expert in expected:
            state[f"{prefix}{expert}.{parts[key][2]}"] = value


def _convert_optimizer_state(optimizer: Optimizer, state: State, is_loading: bool) -> State:
    entries = {entry.tensor: entry for module in list(DECLARED_MODULES) for entry in _iterate_entries(module)}
    converted = dict(state["state"])
    # torch reports groups that do not match.
    for group, saved_group in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            if (entry := entries.get(parameter)) is None or key not in converted:
                continue
            converted[key] = values = dict(converted[key])  # the original is the optimizer's live state
            for name, value in values.items():
                if not isinstance(value, Tensor):
                    continue
                if is_loading:
                    values[name] = _select_experts(f"{name} of {entry.name}", value, entry)
                elif value.ndim or entry.expert is not None:  # all ranks count the same steps
                    values[name] = _label_value(value, entry)
    return state | {"state": converted}


def _label_optimizer_state(optimizer: Optimizer, state: State) -> State:
    return _convert_optimizer_state(optimizer, state, is_loading=False)


def _check_optimizer_state(optimizer: Optimizer, state: State) -> State:
    return _convert_optimizer_state(optimizer, state, is_loading=True)


def register_optimizer(optimizer: Optimizer) -> None:
    """Makes an optimizer record which experts its `state_dict` holds, and check that on loading. Local.

    Its first `step` does this too. Call it only to load or save before that step.

    Args:
        optimizer: Any optimizer.
    """
    if _label_optimizer_state not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_label_optimizer_state)
        optimizer.register_load_state_dict_pre_hook(_check_optimizer_state)


# torch has no hook for the creation of an optimizer. `get_state_dict` steps one that has no state yet.
register_optimizer_step_pre_hook(_disable_dynamo(lambda optimizer, *_: register_optimizer(optimizer)))
