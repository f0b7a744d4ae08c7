"""The autograd nodes of the eager calls.

All ranks must start their backward rounds in one order: the reverse of the order in which they started the
calls. The engine runs nodes in the reverse order of their creation. So a blocking call is one node, and an
asynchronous call has one for its start and one for its `wait()`. If that keeps the order, the second starts
the backward round and the first completes it, which overlaps the same work as in the forward pass. Otherwise
the first runs the whole round.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenferry._batch import Batch
from tokenferry._exchange_base import ExchangeBase
from tokenferry._interop import devices as _devices
from tokenferry._torch.backward import DUMMY_INPUT, GradientsGetter, abort_and_raise, forbid_second_derivative

_get_task_id = torch._C._current_graph_task_id
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


class CallBackward(ABC):
    """The backward pass of one call, whose inputs are rows and weights."""

    def __init__(self, exchange: ExchangeBase, batch: Batch) -> None:
        self.exchange, self.route, self.saved_ids = exchange, batch._native.route(), batch._saved_ids
        self.rows_spec: Any = None
        """The shape, dtype and device of the rows that the call returned, if they have a gradient."""

    def make_zero_gradient(self) -> Tensor:
        """Returns the gradient of rows that this rank did not use. Its peers still expect it."""
        shape, dtype, device = self.rows_spec
        return torch.zeros(shape, dtype=dtype, device=device)

    @abstractmethod
    def start(self, saved: Tensor, gradients: tuple[Any, ...], is_async: bool) -> GradientsGetter:
        """Starts the backward round from the `gradients` of the call's outputs."""

    def get_dependencies(self) -> tuple[Any, ...]:
        """Returns what the input gradients depend on, besides the arguments of `start`."""
        return ()


AttachHistory = Callable[[CallBackward, tuple[Any, ...], Tensor], Any]
"""Maps a call's backward pass, its outputs and the tensor to save to the outputs with a history."""


def start_recording(exchange: ExchangeBase, rows: Any, weights: Any, is_async: bool) -> AttachHistory:
    """Call it right after a call has started its round, with its inputs that require a gradient, or None."""
    recording = _Recording(exchange, is_async)
    edges = DUMMY_INPUT, rows, weights
    if is_async:  # the inputs may be modified before the wait()
        edges = _Start.apply(*edges, recording), None, None

    def attach_history(call_backward: CallBackward, outputs: tuple[Any, ...], saved: Tensor) -> Any:
        recording.finish_forward(call_backward, outputs[0])
        return _apply_finish(*edges, recording, outputs, (saved,))

    return attach_history


class _Recording:
    """The state that the nodes of one call share."""

    def __init__(self, exchange: ExchangeBase, is_async: bool) -> None:
        self._exchange = exchange
        self.is_async = is_async
        self._round = exchange._native.round_count
        self._is_overlapped = False  # whether another round started before the wait()
        self._call_backward: Any = None
        self._arguments: Any = None
        self._get_gradients: Any = None

    @property
    def device(self) -> str:
        return _devices.get_name(self._exchange._gpu)

    def finish_forward(self, call_backward: CallBackward, rows: Tensor | None) -> None:
        self._call_backward = call_backward
        if rows is not None:
            call_backward.rows_spec = rows.shape, rows.dtype, rows.device
        if self.is_async and not self._exchange._is_closed():
            self._is_overlapped = self._exchange._native.round_count > self._round

    def receive_gradients(self, ctx: Any, gradients: tuple[Any, ...]) -> None:
        # Under activation checkpointing, unpacking triggers the recomputation. Every call saves a tensor, so
        # all ranks repeat the forward rounds at the same point, whatever else they have saved.
        (saved,) = self._unpack_or_abort(lambda: ctx.saved_tensors)
        self._arguments, self._get_gradients = (saved, gradients), None
        if self.is_async and (
            not self._is_overlapped or self._exchange._last_backward == (_get_task_id(), self._round + 1)
        ):
            self._start_round(is_async=True)

    def _unpack_or_abort(self, unpack: Callable[[], Any]) -> Any:
        native = self._exchange._native
        round_count = native.round_count
        try:
            return unpack()
        except Exception as error:
            if native.failed_round > round_count:  # a round of the recomputation has told the peers
                raise
            abort_and_raise(self._exchange, error)

    def _start_round(self, is_async: bool) -> None:
        if (saved_ids := self._call_backward.saved_ids) is not None:
            self._unpack_or_abort(saved_ids.check_unchanged)
        self._exchange._last_backward = _get_task_id(), self._round
        self._get_gradients = self._call_backward.start(*self._arguments, is_async)
        if is_async:
            self._get_gradients = _close_if_overtaken(self._exchange, self._get_gradients)

    def complete_round(self, ctx: Any) -> tuple[Any, Any]:
        try:
            if self._get_gradients is None:
                self._start_round(is_async=False)
            gradients = self._get_gradients()
            if torch.is_grad_enabled():
                saved, output_gradients = self._arguments
                dependencies = saved, *output_gradients, *self._call_backward.get_dependencies()
                gradients = forbid_second_derivative(self._exchange._key, gradients, *dependencies)
        finally:
            self._arguments = self._get_gradients = None
        if (
            not _keeps_graph()
        ):  # as torch frees its saved tensors, so that a kept loss does not keep the route
            self._call_backward = None
        needs_gradient = ctx.needs_input_grad
        return gradients[0] if needs_gradient[1] else None, gradients[1] if needs_gradient[2] else None


def _close_if_overtaken(exchange: ExchangeBase, get_gradients: GradientsGetter) -> GradientsGetter:
    """Closes the exchange if the round that has just started fails after this rank has started a later one.

    The rank that failed it never starts the later round, so each of its calls would meet the wrong call here.
    """
    started_round = exchange._native.round_count

    def get_gradients_or_close() -> tuple[Any, Any]:
        try:
            return get_gradients()
        except Exception:
            if not exchange._is_closed() and exchange._native.round_count > started_round:
                exchange._close()
            raise

    return get_gradients_or_close


class _Start(torch.autograd.Function):
    """Its result is on the exchange's device, so that one thread of the engine runs all backward rounds."""

    @staticmethod
    def forward(ctx: Any, dummy_input: Tensor, rows: Any, weights: Any, recording: _Recording) -> Tensor:
        ctx.recording = recording
        return torch.empty(0, device=recording.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *ctx.recording.complete_round(ctx), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, start: Tensor, rows: Any, weights: Any, recording: _Recording, outputs: Any, saved: Any
    ) -> Any:
        ctx.recording = recording
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        recording = ctx.recording
        recording.receive_gradients(ctx, gradients)
        if recording.is_async:
            return torch.empty(0, device=recording.device), None, None, None, None, None
        return None, *recording.complete_round(ctx), None, None, None


# Function.apply first looks for torch.func's wrappers, which the call has rejected, and that takes
# microseconds.
_apply_finish = super(torch.autograd.Function, _Finish).apply


def attach_identity_gradient(tensor: Tensor, *sources: Tensor) -> Tensor:
    """Gives `tensor`, which has no history, one in which each of `sources` gets its gradient unchanged."""
    return _IdentityGradient.apply(tensor, *sources)  # type: ignore[no-any-return]


class _IdentityGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *(gradient if needed else None for needed in ctx.needs_input_grad[1:])
