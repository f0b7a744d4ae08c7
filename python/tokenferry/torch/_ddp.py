"""`DistributedDataParallel` for a model with replicated dense parameters and sharded experts."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.distributed.utils import _sync_module_states
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tokenferry._exchange_base import EXCHANGES
from tokenferry.torch._gradients import ExpertGradientMean, check_declarations, compute_local_norm
from tokenferry.torch._ownership import (
    DECLARED_MODULES,
    find_declarations,
    find_expert_tensors,
    get_expert_parameters,
    iterate_declared_tensors,
    iterate_tensors,
)

_NORM_TOLERANCE = 1e-3  # relative; ranks on different processors may round differently
_BROADCAST_BUCKET_BYTES = 250 * 2**20


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wraps a model in `DistributedDataParallel`, excluding its declared experts. Collective.

    All gradients, including those of the experts, are then the gradients of the mean of the ranks' losses. If
    the process group has more ranks than an exchange, the copies of each expert are kept equal. Unlike
    torch's constructor, it accepts a model in which only the experts are trainable.

    Args:
        model: The model. The process group must consist of whole groups of its exchanges.
        **options: The keyword arguments of `DistributedDataParallel`.

    Returns:
        The wrapped model.

    Raises:
        ValueError: The model uses an exchange but has not declared its experts, or the ranks of the process
            group do not hold a whole number of copies of the experts.
    """
    has_exchange = any(e.group.size > 1 and not e._is_closed() for e in list(EXCHANGES.values()))
    if has_exchange and not any(find_declarations(model)):
        raise ValueError(
            "the model declares no experts, so every rank would get the parameters of rank 0: call "
            "tokenferry.torch.declare_experts on them, or use DistributedDataParallel for a dense model"
        )
    experts = set(get_expert_parameters(model).values())
    if experts and not any(p.requires_grad and p not in experts for p in model.parameters()):
        return _ExpertOnlyParallel(model, options)
    return _ExpertDataParallel(model, **options)


class _ExpertDataParallel(DistributedDataParallel):
    """Marks a wrapper whose caller expects the library to average the experts' gradients."""


class _ExpertOnlyParallel(_ExpertDataParallel):
    """Has no reducer, because torch's needs at least one parameter."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        nn.Module.__init__(self)
        mesh = options.get("device_mesh")
        default_group: Any = dist.group.WORLD if mesh is None else mesh.get_group()
        self.process_group = options.get("process_group") or default_group
        self.parameters_to_ignore = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
        self.require_backward_grad_sync, self._module_parameters = True, []
        self.module = model
        _sync_module_states(model, self.process_group, _BROADCAST_BUCKET_BYTES, 0, self.parameters_to_ignore)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and name not in self.parameters_to_ignore:
                raise RuntimeError(f"{name} was frozen when data_parallel was called: wrap the model again")
        return self.module(*inputs, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        self._check_default_group()  # type: ignore[no-untyped-call]
        return {name: value for name, value in vars(self).items() if name != "process_group"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state | {"process_group": dist.group.WORLD})  # type: ignore[no-untyped-call]


class DdpGradientMean(ExpertGradientMean):
    """Also detects replicated gradients that were scaled differently on each rank, as by torch's clipping."""

    watched_gradients: tuple[tuple[Tensor, int], ...] = ()
    """The replicated gradients after the last backward pass, with their version counters."""
    _modified_norm: Tensor | None = None

    def get_model(self, wrapper: Any) -> Any:
        return wrapper.module

    def before_forward(self, wrapper: Any) -> None:
        """Compares the norms here, because a rank may skip an optimizer step, but not a forward pass."""
        super().before_forward(wrapper)
        self.is_synchronizing = wrapper.require_backward_grad_sync
        self.record_norm()
        norm, self._modified_norm = self._modified_norm, None
        if norm is None:
            return
        extremes = torch.stack([norm, -norm])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, wrapper.process_group)
        largest, smallest = extremes.abs().tolist()
        if largest - smallest > _NORM_TOLERANCE * largest:
            raise RuntimeError(
                f"the replicated gradients of the last step had norms from {smallest:.6g} to {largest:.6g} "
                "on different ranks: clip with tokenferry.torch.clip_grad_norm_, because torch's function "
                "(and Trainer's max_grad_norm) sees only one rank's experts"
            )

    def after_backward(self, wrapper: Any) -> None:
        super().after_backward(wrapper)
        gradients = (parameter.grad for parameter in wrapper._module_parameters)
        self.watched_gradients = tuple((g, g._version) for g in gradients if g is not None)
        _WATCHERS.add(self)

    def record_norm(self) -> None:
        """Releases the watched gradients, and keeps their norm if they were modified in place."""
        watched, self.watched_gradients = self.watched_gradients, ()
        if any(gradient._version != version for gradient, version in watched):
            self._modified_norm = compute_local_norm([gradient for gradient, _ in watched])


_WATCHERS: weakref.WeakSet[DdpGradientMean] = weakref.WeakSet()


@_disable_dynamo
def _record_norms(*_: Any) -> None:
    for watcher in list(_WATCHERS):
        watcher.record_norm()


def _check_parameter_order(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    """The reducer pairs parameters by position, which for a shared one can depend on the placement."""
    inside = {
        prefix + entry.name
        for prefix, module, ownership in find_declarations(model)
        for entry in iterate_declared_tensors(module, ownership)
    }
    names = {p: name for name, p in iterate_tensors(model) if name not in inside}
    order = [names[parameter] for parameter in wrapper._module_parameters]
    orders: list[Any] = [None] * wrapper.process_group.size()
    dist.all_gather_object(orders, order, wrapper.process_group)
    if any(peer != order and sorted(peer) == sorted(order) for peer in orders):
        raise ValueError(
            "the ranks list their replicated parameters in different orders: register a module that some "
            "experts share before the experts"
        )


def _check_no_experts(model: nn.Module) -> None:
    """Raises if `model` has parameters of a declared module that it does not contain, as for `replicate`."""
    parameters = set(model.parameters())
    for module in list(DECLARED_MODULES):
        for name, parameter in get_expert_parameters(module).items():
            if parameter in parameters:
                raise ValueError(
                    f"{name} of {type(module).__name__} holds this rank's experts, but would be treated as a "
                    "replica: wrap the whole model with tokenferry.torch.data_parallel"
                )


def _exclude_experts(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Runs when the constructor of `DistributedDataParallel` stores the model, before it broadcasts."""
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    if "reducer" in vars(wrapper):  # an assignment after construction
        return
    ignored = wrapper.parameters_to_ignore
    if not any(find_declarations(model)):
        if not ignored:  # otherwise the caller handles the experts
            check_declarations(model)
            _check_no_experts(model)
        return
    experts = {entry.name: entry.tensor for entry in find_expert_tensors(model)}
    if not isinstance(wrapper, _ExpertDataParallel) and (names := ignored & experts.keys()):
        raise ValueError(
            f"{min(names)} is a declared expert, whose gradient tokenferry averages: remove it from "
            "_ddp_params_and_buffers_to_ignore, and do not scale its gradient"
        )
    # DDP derives names in three ways. Its reducer puts a dot before those of the root module.
    tensors = set(experts.values())
    ignored.update(experts, (f".{key}" for key in experts))
    ignored.update(key for key, parameter in model.named_parameters() if parameter in tensors)
    wrapper._module_parameters = [p for key, p in model.named_parameters() if key not in ignored]
    if not isinstance(wrapper, _ExpertDataParallel) and not any(
        parameter.requires_grad for parameter in wrapper._module_parameters
    ):
        raise ValueError("only the experts are trainable: wrap the model with tokenferry.torch.data_parallel")
    _check_parameter_order(wrapper, model)
    DdpGradientMean(wrapper, model, wrapper.process_group)


register_module_module_registration_hook(_exclude_experts)
register_optimizer_step_pre_hook(_record_norms)
