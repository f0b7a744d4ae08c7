"""The collective backward passes of dispatch and combine, for the eager calls and the custom operators."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tokenferry import _core
from tokenferry._exchange_base import EXCHANGES, ExchangeBase
from tokenferry._interop.arrays import get_framework, view

TORCH = get_framework("a tensor", torch.empty(0))

with torch.inference_mode(False):
    DUMMY_INPUT = torch.empty(0, requires_grad=True)
    """Makes autograd record a call on a rank whose own inputs require no gradient."""

GradientsGetter = Callable[[], tuple[Any, Any]]
"""Completes a backward round, and returns the gradients of the rows and the weights. Either may be None."""


def get_remote_slots(expert_ids: Tensor | None) -> Tensor | None:
    """Returns `[N, K]` bool, the slots with no expert on this rank; None for an expanded batch.

    Call it in the forward pass, because the user may modify `expert_ids` in place afterwards.
    """
    return None if expert_ids is None else expert_ids < 0


def start_dispatch_backward(
    exchange: ExchangeBase,
    route: _core.Batch,
    grad_rows: Tensor | None,
    grad_weights: Tensor | None,
    remote_slots: Tensor | None,
    is_async: bool = False,
) -> GradientsGetter:
    """Sends the gradients of `Batch.rows` and `Batch.weights`, to become those of `x` and `topk_weights`."""
    try:
        if grad_weights is not None:
            if remote_slots is not None:
                grad_weights = grad_weights.masked_fill(remote_slots, 0)  # those weights are constant zeros
            if grad_weights.ndim == 1:
                grad_weights = grad_weights.unsqueeze(1)
        views = _make_view(exchange, grad_rows), _make_view(exchange, grad_weights)
    except Exception as error:
        abort_and_raise(exchange, error)
    native = exchange._native
    call = native.dispatch_backward_async if is_async else native.dispatch_backward
    return _make_getter(exchange, call(*views, route, exchange._stream()))


def start_combine_backward(
    exchange: ExchangeBase, route: _core.Batch, grad_out: Tensor, y: Tensor | None, is_async: bool = False
) -> GradientsGetter:
    """Sends the gradient of the result, to become those of `y` and, if `y` is given, of `Batch.weights`."""
    try:
        grad_view = _make_view(exchange, grad_out)
        y_view = _make_view(exchange, y)
    except Exception as error:
        abort_and_raise(exchange, error)
    native = exchange._native
    call = native.combine_backward_async if is_async else native.combine_backward
    return _make_getter(exchange, call(grad_view, y_view, route, exchange._stream()))


def abort_and_raise(exchange: ExchangeBase, error: Exception) -> NoReturn:
    """Aborts the round that the peers wait in, and raises `error`."""
    with contextlib.suppress(RuntimeError):  # an exchange that has failed or closed has told them already
        exchange._abort_round(error)
    raise error


def forbid_second_derivative(
    exchange_key: int, gradients: tuple[Any, ...], *dependencies: Tensor | None
) -> tuple[Any, ...]:
    """Under `create_graph=True`, gives `gradients` a history that raises if it is differentiated.

    `once_differentiable` is not enough: its error has no edge to the `dependencies`, so `torch.autograd.grad`
    skips it, and returns a derivative without the term.
    """
    if not torch.is_grad_enabled():
        return gradients
    return _SecondDerivativeError.apply(exchange_key, gradients, DUMMY_INPUT, *dependencies)  # type: ignore[no-any-return]


def select_gradients(ctx: Any, gradients: dict[int, Any]) -> tuple[Any, ...]:
    """Builds the result of a `backward` from gradients by input index, with None where none is required."""
    return tuple(
        gradients.get(index) if needed else None for index, needed in enumerate(ctx.needs_input_grad)
    )


class _SecondDerivativeError(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange_key: int, gradients: tuple[Any, ...], *_: Any) -> Any:
        ctx.exchange = EXCHANGES[exchange_key]
        return gradients

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        message = (
            "dispatch and combine have no second derivative, so their gradients cannot be differentiated"
        )
        abort_and_raise(ctx.exchange, RuntimeError(message))


def _make_view(exchange: ExchangeBase, tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return view("a gradient", tensor.detach() if tensor.requires_grad else tensor, exchange._gpu)


def _make_getter(exchange: ExchangeBase, result: _core.Gradients | _core.PendingGradients) -> GradientsGetter:
    def get_gradients() -> tuple[Any, Any]:
        gradients = result if isinstance(result, _core.Gradients) else result.wait(exchange._stream())
        rows, weights = gradients.rows, gradients.weights
        return (
            None if rows is None else TORCH.from_native(rows),
            None if weights is None else TORCH.from_native(weights),
        )

    return get_gradients
