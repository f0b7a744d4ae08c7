"""Turns the experts' gradients into those of the mean of the ranks' losses."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves

from tokenferry._exchange import Exchange
from tokenferry.torch._ownership import ExpertTensor, ProcessLocal, find_declarations, find_expert_tensors
from tokenferry.torch._replicas import Replicas

MEAN_ATTRIBUTE = "_expert_gradient_mean"
_ENGINE = torch.autograd.Variable._execution_engine


@dataclasses.dataclass
class _DivideGradient:
    divisor: int
    notify: Callable[[Any], None]
    __torch_unserializable__ = True  # pickling a parameter drops its hooks without a warning

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        self.notify(gradient)
        return None if gradient is None else gradient / self.divisor


def remove_mean_hooks(tensor: Tensor) -> None:
    hooks: Any = tensor._backward_hooks or {}
    for key in [key for key, hook in hooks.items() if isinstance(hook, _DivideGradient)]:
        del hooks[key]


def compute_local_norm(gradients: list[Tensor]) -> Tensor:
    """Returns the 2-norm of one or more gradients, accumulated in at least float32."""
    norms = [
        torch.linalg.vector_norm(
            gradient.coalesce().values() if gradient.is_sparse else gradient,
            dtype=torch.promote_types(gradient.dtype, torch.float32),
        ).to(gradients[0].device)
        for gradient in gradients
    ]
    return torch.linalg.vector_norm(torch.stack(norms))  # type: ignore[no-any-return]


def check_declarations(model: nn.Module) -> None:
    """Raises if a module holds an exchange, but has not declared its experts."""
    for name, module in model.named_modules():
        if any(isinstance(value, Exchange) and value.group.size > 1 for value in vars(module).values()):
            scope = module if next(module.parameters(), None) is not None else model
            if not any(find_declarations(scope)):
                raise ValueError(
                    f"{name or 'the model'} ({type(module).__name__}) has an Exchange but declares no "
                    "experts, so they would be treated as replicas: call tokenferry.torch.declare_experts"
                )


class ExpertGradientMean:
    """The forward hooks of a data-parallel wrapper. Creating it is collective.

    The backward pass of `combine` sums an expert's gradient over the R ranks of its exchange, so a hook on
    the parameter divides by R. If the process group holds several copies of the experts, `.grad` is averaged
    over them after the backward pass. That leaves an earlier average unchanged, so gradients can accumulate.
    """

    def __init__(
        self, wrapper: nn.Module, model: nn.Module, process_group: Any, skipped: tuple[str, ...] = ()
    ) -> None:
        """`skipped` has the prefixes of the submodules that an inner wrapper handles."""
        check_declarations(model)
        self._skipped = skipped
        self._is_queued = False
        self.is_synchronizing = True
        self._replicas = ProcessLocal(Replicas(model, process_group, skipped))
        self._install_hooks(wrapper, model)
        vars(wrapper)[MEAN_ATTRIBUTE] = self
        wrapper.register_forward_pre_hook(_call_before_forward)
        wrapper.register_forward_hook(_call_after_forward)

    def get_model(self, wrapper: nn.Module) -> nn.Module:
        return wrapper

    def _find_entries(self, model: nn.Module) -> list[ExpertTensor]:
        return [entry for entry in find_expert_tensors(model) if not entry.name.startswith(self._skipped)]

    def _install_hooks(self, wrapper: nn.Module, model: nn.Module) -> None:
        notify = functools.partial(self._queue_callback, weakref.ref(wrapper))
        entries = self._find_entries(model)
        owners: dict[Tensor, ExpertTensor] = {}
        for entry in entries:
            if (first := owners.setdefault(entry.tensor, entry)).expert != entry.expert:
                raise ValueError(
                    f"{first.name} and {entry.name} are one tensor in two experts: "
                    "to replicate it on all ranks, also register it outside the experts"
                )
        self._replicas.get_value().broadcast_once(entries)
        for name, parameter in model.named_parameters():  # one may have become replicated
            if parameter in owners or not name.startswith(self._skipped):
                remove_mean_hooks(parameter)
        for tensor, entry in owners.items():
            if tensor.requires_grad:
                hook = _DivideGradient(entry.ownership.group.size, notify)
                tensor.register_hook(hook)  # type: ignore[no-untyped-call]
                tensor._backward_hooks = tensor._backward_hooks  # `swap_tensors` disconnects the hooks

    def before_forward(self, wrapper: nn.Module) -> None:
        """Parameters may have been replaced or unfrozen since the last step, so this renews the hooks."""
        self._is_queued = False
        self._install_hooks(wrapper, self.get_model(wrapper))

    def after_forward(self, wrapper: nn.Module, output: Any) -> None:
        """The hooks on the parameters are not enough: on some ranks, no expert may get a gradient."""
        queue_callback = functools.partial(self._queue_callback, weakref.ref(wrapper))
        for leaf in tree_leaves(output):
            # Modifying a view in place removes its hooks from the graph, but not those of its base.
            for tensor in (leaf, leaf._base) if isinstance(leaf, Tensor) else ():
                if tensor is not None and tensor.grad_fn is not None:
                    tensor.register_hook(queue_callback)  # type: ignore[no-untyped-call]

    def _queue_callback(self, reference: "weakref.ref[nn.Module]", gradient: Any) -> None:
        """Makes the running backward pass call `after_backward` once, after the wrapper's own callback."""
        wrapper = reference()
        if wrapper is None or self._is_queued or not self.is_synchronizing:
            return

        def run_callback() -> None:
            self._is_queued = False
            self.after_backward(wrapper)

        self._is_queued = True
        _ENGINE.queue_callback(lambda: _ENGINE.queue_callback(run_callback))

    def after_backward(self, wrapper: nn.Module) -> None:
        if (replicas := self._replicas.get_value()).has_copies:
            replicas.average_gradients(self._find_entries(self.get_model(wrapper)))


@_disable_dynamo  # unlike `torch.compiler.disable`, it imports the compiler only when it is called
def _call_before_forward(wrapper: nn.Module, _: Any) -> None:
    if torch.is_grad_enabled():
        vars(wrapper)[MEAN_ATTRIBUTE].before_forward(wrapper)


@_disable_dynamo
def _call_after_forward(wrapper: nn.Module, _: Any, output: Any) -> None:
    if torch.is_grad_enabled():
        vars(wrapper)[MEAN_ATTRIBUTE].after_forward(wrapper, output)
