"""What the backward pass of each eager call keeps, and how it starts its round."""

from typing import Any

from torch import Tensor

from tokenferry._batch import Batch
from tokenferry._exchange_base import ExchangeBase
from tokenferry._torch.backward import (
    GradientsGetter,
    abort_and_raise,
    start_combine_backward,
    start_dispatch_backward,
)
from tokenferry._torch.nodes import CallBackward


class BatchBackward(CallBackward):
    """For a batch, whose outputs are the rows, an alias of the weights, the weights and the scales."""

    row_counts: Tensor | None = None
    """If set, the rows must get a gradient unless these counts are all 0."""

    def _get_rows_gradient(self, grad_rows: Tensor | None, grad_scales: Tensor | None) -> Tensor | None:
        if grad_rows is not None or self.rows_spec is None:
            return grad_rows
        if grad_scales is not None or (self.row_counts is not None and self.row_counts.any()):
            message = (
                "the gradient of a quantised x would be lost: the loss does not depend on "
                "batch.straight_through. Use tokenferry.dequantize(batch.rows, batch.scales), or detach x"
            )
            abort_and_raise(self.exchange, RuntimeError(message))
        return self.make_zero_gradient()


class DispatchBackward(BatchBackward):
    def __init__(self, exchange: ExchangeBase, batch: Batch, remote_slots: Tensor | None) -> None:
        super().__init__(exchange, batch)
        self._remote_slots = remote_slots

    def start(self, saved: Tensor, gradients: tuple[Any, ...], is_async: bool) -> GradientsGetter:
        grad_rows, grad_alias, grad_weights, grad_scales = gradients
        if grad_alias is not None:
            grad_weights = grad_alias if grad_weights is None else grad_weights + grad_alias
        grad_rows = self._get_rows_gradient(grad_rows, grad_scales)
        return start_dispatch_backward(
            self.exchange, self.route, grad_rows, grad_weights, self._remote_slots, is_async
        )


class RedispatchBackward(BatchBackward):
    """It passes the gradient of the weights on to the dispatch, which sends it."""

    def start(self, saved: Tensor, gradients: tuple[Any, ...], is_async: bool) -> GradientsGetter:
        grad_rows, grad_alias, _, grad_scales = gradients
        grad_rows = self._get_rows_gradient(grad_rows, grad_scales)
        get_gradients = start_dispatch_backward(self.exchange, self.route, grad_rows, None, None, is_async)
        return lambda: (get_gradients()[0], grad_alias)


class CombineBackward(CallBackward):
    """`saved` is `y` if `saves_y`. With an `error`, this rank cannot run the pass that a peer needs."""

    def __init__(self, exchange: ExchangeBase, batch: Batch, saves_y: bool, error: str | None) -> None:
        super().__init__(exchange, batch)
        self._weights_alias, self._saves_y, self._error = batch._weights_alias, saves_y, error

    def start(self, saved: Tensor, gradients: tuple[Any, ...], is_async: bool) -> GradientsGetter:
        if self._error is not None:
            abort_and_raise(self.exchange, RuntimeError(self._error))
        (grad_out,) = gradients
        grad_out = self.make_zero_gradient() if grad_out is None else grad_out
        y = saved if self._saves_y else None
        return start_combine_backward(self.exchange, self.route, grad_out, y, is_async)

    def get_dependencies(self) -> tuple[Any, ...]:
        return (self._weights_alias,)
