"""Schedules the collective layer calls of ranks that call their models independently.

In each *step* the ranks all-gather their requests: a layer index, the row counts, idle or close. All ranks
then execute the lowest request together. A rank at a later layer thus waits for one at an earlier layer,
after which their tokens share each pass over the weights.

While a rank runs its model, the caller's thread runs its steps. Otherwise a service thread does.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tokenferry import PeerError
from tokenferry.transformers._all_gather import AllGather
from tokenferry.transformers._layers import ExpertLayers, Tokens

# A request is a layer index or one of these. The lowest request of a step is selected.
_REQUEST_COUNTS, _REQUEST_IDLE, _REQUEST_CLOSE = -1, 2**32, 2**32 + 1

# The service thread waits this long after a forward pass, while the caller samples a token. If it ran a step
# in that interval, its rank would fall a layer behind the others.
_SERVICE_DELAY_SECONDS = 0.05
# While all ranks are idle, the poll interval grows: each step may spin for milliseconds on a busy core.
_POLL_STEP_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.1
# An exit handler cannot see the exit status, so the program may have failed while its peers wait for it in a
# barrier. An exiting rank therefore stops serving after this long without a request.
_EXIT_TIMEOUT_SECONDS = 60.0

_running_schedulers: set["LayerScheduler"] = set()


class LayerScheduler:
    def __init__(self, layers: ExpertLayers, request_gather: AllGather, count_gather: AllGather) -> None:
        self.layers, self._request_gather, self._count_gather = layers, request_gather, count_gather
        self._step_lock = threading.Lock()
        self._active_calls: list[None] = []  # one entry for each active call; append and pop are atomic
        self._last_call_time = 0.0
        self._idle_step_count = 0  # consecutive; equal on all ranks
        self._closing = False
        self._exiting = False
        self._stop_reason: BaseException | None = None
        self._service_thread = threading.Thread(
            target=self._run_service_loop, name="tokenferry experts", daemon=True
        )
        _running_schedulers.add(self)
        self._service_thread.start()

    @contextlib.contextmanager
    def pause_service_thread(self) -> Iterator[None]:
        """Keeps the service thread from running steps, as this rank is about to request a layer."""
        self._active_calls.append(None)
        try:
            yield
        finally:
            self._last_call_time = time.monotonic()
            self._active_calls.pop()

    def run_layer(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        results = self._run_request(layer, self.layers.split_tokens(layer, x, ids, weights))
        return (results[0] if len(results) == 1 else torch.cat(results)).to(x.dtype)

    def gather_rows_per_expert(self) -> torch.Tensor:
        return torch.from_numpy(self._run_request(_REQUEST_COUNTS, ()))

    def request_close(self) -> None:
        """Keeps serving until all ranks have requested this. Lock-free, so a finalizer may call it."""
        self._closing = True

    def request_close_at_exit(self) -> None:
        self._closing = self._exiting = True

    def wait_until_closed(self) -> None:
        self.request_close()
        try:
            self._service_thread.join()
        finally:
            self.abort()

    def abort(self) -> None:
        """Stops immediately. The other ranks' calls then fail."""
        self.request_close()
        self._stop(RuntimeError("closed"))
        self._service_thread.join()

    def _run_request(self, request: int, chunks: Sequence[Tokens]) -> Any:
        """Runs steps until one selects `request`, and returns that step's result."""
        with self.pause_service_thread(), self._step_lock:
            while True:
                if self._closing:
                    raise RuntimeError("this model's expert server is closed")
                if self._stop_reason is not None:
                    ranks = self._stop_reason.ranks if isinstance(self._stop_reason, PeerError) else ()
                    raise PeerError(
                        f"the expert server has stopped: {self._stop_reason}", ranks
                    ) from self._stop_reason
                selected, result = self._run_step(request, chunks)
                if selected == request:
                    return result

    def _run_step(self, request: int, chunks: Sequence[Tokens] = ()) -> tuple[int, Any]:
        """Collective. Runs one step, and returns the selected request and its result."""
        try:
            selected, round_count = self._select_request(request, len(chunks))
        except BaseException as error:
            self._stop(error)
            raise
        self._idle_step_count = self._idle_step_count + 1 if selected == _REQUEST_IDLE else 0
        try:
            if selected == _REQUEST_COUNTS:
                row_counts = self.layers.row_counts
                return selected, self._count_gather(row_counts).sum(0).reshape(row_counts.shape)
            if selected < _REQUEST_IDLE:
                return selected, self.layers.run_layer(
                    selected, round_count, chunks if selected == request else ()
                )
        except Exception:
            # A round fails on all ranks, so they remain synchronized. Only the requesting ranks raise.
            if selected == request:
                raise
        except BaseException as error:
            self._stop(error)
            raise
        return selected, None

    def _select_request(self, request: int, round_count: int) -> tuple[int, int]:
        """Collective. Returns the lowest request of all ranks, and the rounds that it needs."""
        while True:
            requests = self._request_gather((request, round_count)).tolist()
            selected = min(requested for requested, _ in requests)
            selection = selected, max(count for requested, count in requests if requested == selected)
            if not self._request_gather.mask_lost:
                return selection
            # The request of a rank that failed during the all-gather may have reached only some ranks.
            if (self._request_gather(selection) == selection).all():
                for rank in self._request_gather.get_masked_ranks():  # avoids a timeout on each exchange
                    self.layers.exchange.mask(rank)
                    self._count_gather.mask(rank)
                return selection

    def _run_service_loop(self) -> None:
        last_request_time = time.monotonic()
        try:
            while self._stop_reason is None:
                if not self._closing and (
                    self._active_calls or time.monotonic() < self._last_call_time + _SERVICE_DELAY_SECONDS
                ):
                    time.sleep(_SERVICE_DELAY_SECONDS / 2)
                    continue
                with self._step_lock:
                    selected, _ = self._run_step(_REQUEST_CLOSE if self._closing else _REQUEST_IDLE)
                if selected == _REQUEST_CLOSE:
                    self._stop(RuntimeError("closed"))
                elif selected == _REQUEST_IDLE:
                    time.sleep(min(self._idle_step_count * _POLL_STEP_SECONDS, _MAX_POLL_SECONDS))
                if selected < _REQUEST_IDLE or not self._exiting:
                    last_request_time = time.monotonic()
                elif (
                    self._stop_reason is None and time.monotonic() > last_request_time + _EXIT_TIMEOUT_SECONDS
                ):
                    with self._request_gather.abort_on_error():
                        raise TimeoutError(
                            f"its program ended, and no request came for {_EXIT_TIMEOUT_SECONDS:g} s. "
                            "To serve for longer, call model.expert_server.close() before exiting"
                        )
        except Exception as error:
            self._stop(error)  # the next caller raises it
        finally:
            _running_schedulers.discard(self)

    def _stop(self, reason: BaseException) -> None:
        self._stop_reason = self._stop_reason or reason
        for resource in (self._request_gather, self._count_gather, self.layers):
            resource.close()


os.register_at_fork(after_in_child=_running_schedulers.clear)


@atexit.register
def _close_at_exit() -> None:
    """Keeps serving at interpreter exit, as other ranks may still need this rank's experts."""
    schedulers = list(_running_schedulers)
    try:
        # After an uncaught exception, the peers may be waiting for this rank in another collective call.
        if not hasattr(sys, "last_value"):
            for scheduler in schedulers:
                scheduler.request_close_at_exit()
            for scheduler in schedulers:
                scheduler.wait_until_closed()
    finally:
        for scheduler in schedulers:
            scheduler.abort()
