"""FSDP2 for the dense parameters of a model whose experts are sharded already."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping

from tokenferry.torch._gradients import MEAN_ATTRIBUTE, ExpertGradientMean
from tokenferry.torch._ownership import find_declarations, get_expert_parameters, iterate_declared_tensors

_ADVICE = "use tokenferry.torch.fully_shard on every module that contains experts"


def fully_shard(module: nn.Module, **options: Any) -> nn.Module:
    """Applies torch's `fully_shard` to all parameters but the declared experts. Collective.

    All gradients, including those of the experts, are then the gradients of the mean of the ranks' losses. If
    the mesh has more ranks than an exchange, the copies of each expert are kept equal. As with torch's
    function, call it on the blocks first and on the whole model last.

    Args:
        module: The module. The mesh must consist of whole groups of its exchanges.
        **options: The keyword arguments of `torch.distributed.fsdp.fully_shard`. Its policies for mixed
            precision and offloading do not apply to the experts, and it does not move them to the device.

    Returns:
        `module`, which is modified in place.

    Raises:
        ValueError: The module has an exchange but has not declared its experts, or the ranks of the mesh do
            not hold a whole number of copies of the experts.
    """
    from torch.distributed import fsdp  # deferred: a slow import

    inner = tuple(f"{name}." for name, child in module.named_modules() if MEAN_ATTRIBUTE in vars(child))
    experts = get_expert_parameters(module)
    for name, parameter in experts.items():
        check_not_sharded(name, parameter)
    for prefix, child, ownership in find_declarations(module):
        for entry in iterate_declared_tensors(child, ownership) if prefix.startswith(inner) else ():
            if entry.name in ownership._replicated_names and not is_dtensor(entry.tensor):
                raise ValueError(
                    f"{prefix}{entry.name} is also registered outside the module that was sharded first: "
                    "a shared parameter must be within one call of fully_shard"
                )
    mesh = options.get("mesh")
    if mesh is None:
        process_group = dist.group.WORLD
    else:
        process_group = (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()
    ExpertGradientMean(module, module, process_group, skipped=inner)
    options["ignored_params"] = {*experts.values(), *(options.get("ignored_params") or ())}
    fsdp.fully_shard(module, **options)
    return module


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "device_mesh")  # importing the class would take a second


def check_not_sharded(name: str, tensor: Tensor) -> None:
    if is_dtensor(tensor):
        raise RuntimeError(f"{name} holds this rank's experts, but was made a DTensor: {_ADVICE}")


def check_sharding(module: nn.Module, inputs: Any) -> None:
    """The forward pre-hook of a declared module. It raises inside a module of torch's own `fully_shard`."""
    if name := _find_unprepared_module(None if torch.compiler.is_compiling() else module):
        raise RuntimeError(
            f"{name} was passed to torch's fully_shard, which mixes the ranks' experts or, with "
            f"ignored_params, does not average their gradients: {_ADVICE}"
        )


def _find_unprepared_module(declared: nn.Module | None) -> str:
    """Returns the class name of an FSDP module around `declared` that does not handle experts, or "".

    A compiled graph serves many layers, so tracing passes None, which means those that are running.
    """
    for module, reference in list(_module_state_mapping.items()):
        if MEAN_ATTRIBUTE in vars(module):
            continue
        if declared is not None:
            is_around = any(child is declared for child in module.modules())
        else:
            state = getattr(reference(), "_training_state", None)
            is_around = state is not None and state.name == "FORWARD" and any(find_declarations(module))
        if is_around:
            return type(module).__name__
    return ""


# `torch.compiler.assume_constant_result`, without importing the compiler: the search runs while tracing.
vars(_find_unprepared_module)["_dynamo_marked_constant"] = True
