"""Selects the exchange for each call of one mode, such that all ranks agree on it."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tokenferry import _core
from tokenferry._exchange import Exchange
from tokenferry._exchange_cache import ExchangeShape, get_or_create_exchange, round_up_max_tokens
from tokenferry._group import Group
from tokenferry.deep_ep import _sm_limit
from tokenferry.deep_ep._sequencer import Mode, Request, Sequencer
from tokenferry.deep_ep._tensors import DispatchInput

# Bits of the `round_flags` of `ExchangeSelector.dispatch`. The core ORs them over all ranks.
_TOO_MANY_TOKENS = 1
_ROUTED_BY_IDS = 2
_ROUTED_BY_MASK = 4

OptionsFactory = Callable[[int], dict[str, Any]]
"""Maps the largest token count of any rank to the options of an exchange, including `max_tokens`."""


def make_growing_options(token_count: int) -> dict[str, Any]:
    return {"max_tokens": round_up_max_tokens(token_count), "max_in_flight": 1}


class ExchangeSelector:
    """Owns the exchanges of one `Mode`, and switches between them through a `Sequencer`.

    Args:
        sequencer: Selectors that share one detect ranks that call different modes in the same step.
        exit_on_error: Terminate the process on an unreported GPU error, as DeepEP's kernels do. DeepEP has no
            call that checks for errors.
    """

    def __init__(
        self,
        group: Group,
        mode: Mode,
        make_options: OptionsFactory,
        sequencer: Sequencer | None = None,
        *,
        exit_on_error: bool = True,
    ) -> None:
        self._exit_on_error = exit_on_error
        self.group = group
        self._mode = mode
        self._make_options = make_options
        self._sequencer = sequencer or Sequencer(group)
        self._exchanges: dict[ExchangeShape, Exchange] = {}  # the newest of each shape
        # The request for calls with a handle, by exchange. It includes replaced ones that handles keep alive.
        self._handle_requests: weakref.WeakKeyDictionary[Exchange, Request] = weakref.WeakKeyDictionary()
        self._exchange_count = 0
        self._closed = False

    def abort_call(self, error: Exception) -> None:
        """Reports an invalid call to the peers, whichever exchange their call needs."""
        self._check_open()
        self._sequencer.abort_call(error)

    def select_exchange(self, shape: ExchangeShape, token_limit: int) -> Exchange:
        """Returns the exchange for a dispatch with a `token_limit`. Collective unless it is current."""
        exchange = self._exchanges.get(shape)
        if (
            exchange is None
            or exchange.max_tokens < token_limit
            or not (exchange is self._sequencer.current or is_capturing(shape.gpu))
        ):
            del exchange  # a replaced exchange is freed before the next one is created
            exchange = self._switch_to_shape(shape, token_limit, token_limit)
        return exchange

    def activate_exchange(self, exchange: Exchange) -> None:
        """Makes `exchange` current for a call with a handle. Collective unless it is current already."""
        if exchange is not self._sequencer.current and not is_capturing(exchange._gpu):
            self._check_open()
            self._switch_to_exchange(exchange)

    def dispatch(
        self, inputs: DispatchInput, sm_count: int, layout_args: Any = None, *, by_mask: bool = False
    ) -> tuple[Exchange, _core.Batch]:
        """Runs a non-expanded dispatch with no token limit.

        A rank whose tokens exceed `max_tokens` sends none, and all ranks retry on a larger exchange. With
        `by_mask`, `inputs.ids` holds ranks instead of experts.
        """
        shape, routing_flag = inputs.shape, _ROUTED_BY_MASK if by_mask else _ROUTED_BY_IDS

        def run_dispatch(exchange: Exchange, inputs: DispatchInput, round_flags: int = 0) -> _core.Batch:
            _sm_limit.set_sm_limit(exchange, sm_count)
            return exchange._native.dispatch(
                *inputs.get_native_args(),
                1,
                False,
                False,
                exchange._stream(),
                round_flags | routing_flag,
                layout_args,
            )

        if is_capturing(shape.gpu):
            captured_exchange = self.select_exchange(shape, inputs.token_count)
            return captured_exchange, run_dispatch(captured_exchange, inputs)
        exchange = self._exchanges.get(shape)
        while True:
            if exchange is None or exchange is not self._sequencer.current:
                del exchange
                exchange = self._switch_to_shape(shape, inputs.token_count, 0)
            fits = inputs.token_count <= exchange.max_tokens
            batch = (
                run_dispatch(exchange, inputs)
                if fits
                else run_dispatch(exchange, inputs.make_empty(), _TOO_MANY_TOKENS)
            )
            round_flags = exchange._native.get_round_flags(exchange._stream())
            if round_flags == routing_flag:
                return exchange, batch
            if round_flags & _ROUTED_BY_IDS and round_flags & _ROUTED_BY_MASK:
                raise ValueError(
                    f"rank {self.group.rank} passed {'no ' if by_mask else ''}topk_idx, unlike other ranks: "
                    "all ranks must pass topk_idx, or none"
                )
            del batch
            exchange = None

    def run_barrier(self) -> None:
        """Returns once all ranks have called it and have completed their earlier calls on this selector."""
        for exchange in self._exchanges.values():
            exchange.check()
        self._sequencer.agree_on_request(Request(Mode.BARRIER))

    def close(self) -> None:
        self._closed, self._sequencer.current = True, None
        self._exchanges.clear()
        with contextlib.ExitStack() as stack:  # each close() may raise a deferred GPU error
            for exchange in self._handle_requests:
                stack.callback(exchange.close)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this buffer has been destroyed")

    def _switch_to_exchange(self, exchange: Exchange) -> None:
        request = self._handle_requests[exchange]
        self._sequencer.agree_on_request(request)
        self._sequencer.set_current(exchange, request.topk)

    def _switch_to_shape(self, shape: ExchangeShape, token_count: int, token_limit: int) -> Exchange:
        """Collective. Switches to an exchange of `shape` for the largest `token_count` of any rank."""
        self._check_open()
        if is_capturing(shape.gpu):
            raise ValueError("a call of this shape and size must be made once before it can be captured")
        request = Request(self._mode, *shape.to_integers())
        max_token_count = self._sequencer.agree_on_request(
            request._replace(token_limit=token_limit), token_count
        )
        self._sequencer.current = None  # lets the cache free an exchange before it allocates the replacement
        exchange = get_or_create_exchange(
            self._exchanges,
            shape,
            self.group,
            shape,
            # Low-latency weights are passed only to the combine, and V2's order of summation is fixed.
            invariant=self._mode in (Mode.LOW_LATENCY, Mode.ELASTIC),
            exit_on_error=self._exit_on_error,
            **self._make_options(max_token_count),
        )
        if exchange not in self._handle_requests:
            self._exchange_count += 1
            self._handle_requests[exchange] = request._replace(exchange_id=self._exchange_count)
            if shape.gpu is not None:
                # A graph replay bypasses the sequencer. If one rank replays a call that another makes
                # eagerly, only the latter would run the switch round from another selector's exchange.
                # So selectors on a GPU share no sequencer.
                self._sequencer = Sequencer(self.group)
        self._sequencer.set_current(exchange, shape.topk)
        return exchange


def is_capturing(gpu: int | None) -> bool:
    return gpu is not None and torch.cuda.is_current_stream_capturing()
