"""The record of which experts a module holds, and the search for the tensors that belong to them.

The record is an attribute of the module, and names no tensor object. So it stays valid when parameters are
added, replaced, cast or copied.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from tokenferry._group import Group
from tokenferry.torch._experts import ExpertList

Value = TypeVar("Value")

OWNERSHIP_ATTRIBUTE = "_expert_ownership"
DECLARED_MODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The live modules that have an ownership. An optimizer knows only parameters, and finds them through it."""


class ProcessLocal(Generic[Value]):
    """Holds a communicator. A deep copy shares `value`, and a pickle replaces it with None."""

    def __init__(self, value: Value | None = None) -> None:
        self.value = value

    def __deepcopy__(self, memo: Any) -> "ProcessLocal[Value]":
        return self

    def __reduce__(self) -> Any:
        return ProcessLocal, ()

    def get_value(self) -> Value:
        if self.value is None:
            raise RuntimeError(
                "this module was unpickled, and is not connected to its peers: "
                "pass its experts to MoE or declare_experts, and wrap the model again"
            )
        return self.value


class ExpertOwnership:
    """Which experts a module holds on this rank. `declare_experts` creates it."""

    placement: tuple[int, ...]
    """The rank of each of the E experts."""
    local_experts: tuple[int, ...]
    """The global ids of this rank's L experts, in ascending order."""
    names: tuple[str, ...] | None
    """The parameters, buffers and submodules that belong to the experts, or None for the whole module."""

    def __init__(
        self, module: nn.Module, group: Group, placement: Sequence[int], names: tuple[str, ...] | None
    ) -> None:
        self.placement, self.names = tuple(placement), names
        self.local_experts = tuple(expert for expert, rank in enumerate(placement) if rank == group.rank)
        self._group = ProcessLocal(group)
        self._replicated_names: set[str] = set()  # also registered outside the experts
        self._register(module)

    @property
    def group(self) -> Group:
        """The ranks that hold one copy of each expert together."""
        return self._group.get_value()

    def _register(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # a cycle would delay freeing the weights
        DECLARED_MODULES.add(module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register(state["_module"])

    def _covers(self, name: str) -> bool:
        return self.names is None or any(f"{name}.".startswith(f"{prefix}.") for prefix in self.names)


class ExpertTensor(NamedTuple):
    """One registration of a parameter or buffer of the experts."""

    name: str
    tensor: Tensor
    ownership: ExpertOwnership
    is_stacked: bool
    """Whether index i of dimension 0 belongs to local expert i."""
    expert: int | None
    """The global id of its expert, if it is in an `ExpertList`."""


def get_ownership(module: nn.Module) -> ExpertOwnership | None:
    """Returns what `declare_experts` recorded on a module. Local.

    Args:
        module: Any module. The record of a `MoE` is on its `experts`.

    Returns:
        The ownership, or None if this module has not been declared.
    """
    return vars(module).get(OWNERSHIP_ATTRIBUTE)


def find_declarations(model: nn.Module) -> Iterator[tuple[str, nn.Module, ExpertOwnership]]:
    """Yields the key prefix, the module and the ownership of each registration of a declared module."""
    for name, module in model.named_modules(remove_duplicate=False):
        if (ownership := get_ownership(module)) is not None:
            yield name and f"{name}.", module, ownership


def iterate_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields every registration of a parameter or buffer, under its attribute path."""
    for prefix, child in module.named_modules(remove_duplicate=False):  # wrappers override `named_parameters`
        for name, tensor in (*child._parameters.items(), *child._buffers.items()):
            if tensor is not None:
                yield f"{prefix}.{name}" if prefix else name, tensor


def iterate_declared_tensors(module: nn.Module, ownership: ExpertOwnership) -> Iterator[ExpertTensor]:
    """Yields the tensors that `ownership` covers, except those of a nested declaration."""
    count = len(ownership.local_experts)
    nested = [(prefix, inner) for prefix, _, inner in find_declarations(module) if prefix]
    # In a list of L items, a dimension of size L is a coincidence.
    list_prefixes = tuple(
        name and f"{name}."
        for name, child in module.named_modules(remove_duplicate=False)
        if isinstance(child, nn.ModuleList | nn.ParameterList) and len(child) == count
    )
    for name, tensor in iterate_tensors(module):
        is_nested = any(name.startswith(key) and inner._covers(name[len(key) :]) for key, inner in nested)
        if ownership._covers(name) and not is_nested:
            is_stacked = tensor.shape[:1] == (count,) and not name.startswith(list_prefixes)
            expert = int(name.partition(".")[0]) if isinstance(module, ExpertList) else None
            yield ExpertTensor(name, tensor, ownership, is_stacked, expert)


def find_expert_tensors(model: nn.Module) -> list[ExpertTensor]:
    """Returns the tensors that `model` registers only in experts, with their names in `model`.

    A tensor that is also registered elsewhere is replicated. That is recorded in its ownership, because a
    `state_dict` hook sees only the declared module.
    """
    entries = {
        prefix + entry.name: entry
        for prefix, module, ownership in find_declarations(model)
        for entry in iterate_declared_tensors(module, ownership)
    }
    replicated = {tensor for name, tensor in iterate_tensors(model) if name not in entries}
    for entry in entries.values():
        if entry.tensor in replicated:
            entry.ownership._replicated_names.add(entry.name)
    return [
        entry._replace(name=name)
        for name, entry in entries.items()
        if entry.name not in entry.ownership._replicated_names
    ]


def get_expert_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters that hold this rank's experts. All others are replicated. Local.

    Args:
        model: Any module.

    Returns:
        The parameters of all declared modules in `model`, by their names in `model`.
    """
    return {
        entry.name: entry.tensor
        for entry in find_expert_tensors(model)
        if isinstance(entry.tensor, nn.Parameter)
    }
