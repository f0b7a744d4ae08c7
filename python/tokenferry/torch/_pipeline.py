"""The order of the rounds in one forward pass of `MoE`, and their cancellation after an error."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from tokenferry._errors import PeerError
from tokenferry._exchange import Exchange

Chunk = tuple[Tensor, Tensor, Tensor]
"""The tokens, expert ids and weights of one dispatch."""

_PREFETCH_COUNT = 2  # with 1, a chunk would have to arrive exactly while the previous one is computed


class Pipeline:
    """A context manager for the dispatch and the combine of each of `chunk_count` chunks.

    The rounds start in the same order whether or not `is_async` is set, so compiled and eager ranks can mix.
    They are waited for in that order and as late as possible, which makes the backward pass overlap too.
    """

    def __init__(self, exchange: Exchange, chunk_count: int, is_async: bool) -> None:
        self._exchange, self._chunk_count, self._is_async = exchange, chunk_count, is_async
        self._calls: list[Any] = []  # by round: a `Pending`, or the result if the round is complete
        self._completed_count = 0
        self._is_in_call = False  # stays set if a call raises

    def run_chunks(
        self,
        chunks: Sequence[Chunk],
        run_experts: Callable[[Tensor, Tensor], Tensor],
        run_shared: Callable[[], Any],
    ) -> tuple[list[Tensor], Any]:
        """Returns the output of each chunk, and that of `run_shared`, which overlaps the first dispatch."""
        exchange = self._exchange
        dispatch = exchange.dispatch_async if self._is_async else exchange.dispatch
        combine = exchange.combine_async if self._is_async else exchange.combine
        dispatches = [self._start_call(dispatch, *chunk) for chunk in chunks[:_PREFETCH_COUNT]]
        shared = run_shared()
        combines = []
        for index in range(len(chunks)):
            batch = self._take_result(dispatches[index])
            if len(dispatches) < len(chunks):
                dispatches.append(self._start_call(dispatch, *chunks[len(dispatches)]))
            y = run_experts(batch.rows, batch.tokens_per_expert)
            combines.append(self._start_call(combine, y, batch))
        return [self._take_result(round_index) for round_index in combines], shared

    def _start_call(self, call: Callable[..., Any], *arguments: Any) -> int:
        round_index = len(self._calls)
        self._complete_through(round_index - self._exchange._max_in_flight)
        self._calls.append(None)  # a call that raises has used its round too
        self._is_in_call = True
        self._calls[round_index] = call(*arguments)
        self._is_in_call = False
        return round_index

    def _complete_through(self, round_index: int) -> None:
        while self._is_async and self._completed_count <= round_index:
            self._is_in_call = True
            self._calls[self._completed_count] = self._calls[self._completed_count].wait()
            self._is_in_call = False
            self._completed_count += 1

    def _take_result(self, round_index: int) -> Any:
        self._complete_through(round_index)
        result, self._calls[round_index] = self._calls[round_index], None
        return result

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> None:
        # `_StopRecomputationError` is not a failure: checkpointing has recomputed all that it needs.
        is_failure = isinstance(error, Exception) and not isinstance(error, _StopRecomputationError)
        if is_failure and not torch.compiler.is_compiling():
            self._abort_rounds(error)

    def _abort_rounds(self, error: BaseException | None) -> None:
        """Makes the peers raise, and leaves all ranks at the same round."""
        if self._is_async and self._chunk_count > 1:
            # The ranks notice an error after different numbers of rounds, so all of them use up the rest.
            for _ in range(2 * self._chunk_count - len(self._calls)):
                self._exchange.refuse(error)
        elif not self._is_in_call and len(self._calls) < 2 * self._chunk_count:
            with contextlib.suppress(PeerError):  # then the peers have stopped at that round
                self._complete_through(len(self._calls) - 1)
                self._exchange.refuse(error)
