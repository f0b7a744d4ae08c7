"""The base class of all handles, and the calls that reuse a handle's route."""

from typing import Any, TypeVar

from torch import Tensor

from tokenferry import _core
from tokenferry._batch import Batch
from tokenferry._exchange import Exchange
from tokenferry._interop import call_arguments as _call_arguments
from tokenferry._interop.payload import OutputConverter
from tokenferry.deep_ep import _sm_limit
from tokenferry.deep_ep._exchange_selector import ExchangeSelector
from tokenferry.deep_ep._tensors import (
    TORCH,
    Bias,
    Tokens,
    detach_bias,
    detach_tensor,
    detach_tokens,
    make_token_views,
    to_tensor,
)

_CONVERTER = OutputConverter(TORCH)


class BaseHandle:
    """The route of a dispatch, without its rows. It remains valid after the buffer replaces the exchange.

    It must not reference the weights tensor that the caller receives: the output of an autograd function
    references its handle, and the cycle would never be freed.
    """

    def __init__(self, selector: ExchangeSelector, exchange: Exchange, batch: _core.Batch) -> None:
        self._selector = selector
        self._exchange = exchange
        self._route = Batch(batch.route(), _CONVERTER)


Handle = TypeVar("Handle", bound=BaseHandle)


def check_handle(selector: ExchangeSelector, handle: Any, handle_type: type[Handle]) -> Handle:
    """Returns `handle` if it is a `handle_type` from `selector`. Otherwise aborts the call on all ranks."""
    if isinstance(handle, handle_type) and handle._selector is selector:
        return handle
    error = TypeError(
        f"handle is a {type(handle).__name__}, but must come from this buffer's matching dispatch"
    )
    selector.abort_call(error)
    raise error


def get_received_tokens(batch: _core.Batch) -> Tokens:
    rows = to_tensor(batch.rows)
    return rows if (scales := batch.scales) is None else (rows, to_tensor(scales))


def align_counts(counts: Tensor, alignment: int) -> list[int]:
    unaligned: list[int] = counts.tolist()
    return unaligned if alignment == 1 else [count + -count % alignment for count in unaligned]


def redispatch(handle: BaseHandle, x: Tokens, sm_count: int) -> Tokens:
    exchange = handle._exchange
    try:
        rows, scales = make_token_views(detach_tokens(x), exchange._gpu)
    except Exception as error:
        handle._selector.abort_call(error)
        raise
    handle._selector.activate_exchange(exchange)
    _sm_limit.set_sm_limit(exchange, sm_count)
    route = handle._route._native
    return get_received_tokens(
        exchange._native.redispatch(rows, scales, _core.Quantization.none, route, exchange._stream())
    )


def combine(
    handle: BaseHandle,
    x: Tensor,
    weights: Tensor | None,
    bias: Bias,
    sm_count: int,
    *,
    expanded: bool = False,
    by_rank: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns the unweighted sum of each token's rows, and that of the rows of the matrix `weights`."""
    exchange, route = handle._exchange, handle._route
    gpu = exchange._gpu
    try:
        rows = TORCH.view("x", detach_tensor("x", x), gpu)
        weights_view = (
            None
            if weights is None
            else TORCH.view("topk_weights", detach_tensor("topk_weights", weights), gpu)
        )
        reduce_args = _call_arguments.convert_reduce_args(gpu, None, detach_bias(bias), None, by_rank)
    except Exception as error:
        handle._selector.abort_call(error)
        raise
    handle._selector.activate_exchange(exchange)
    _sm_limit.set_sm_limit(exchange, sm_count)
    native, stream = exchange._native, exchange._stream()
    if weights is None and not expanded:
        return to_tensor(native.combine(rows, route._native, stream, 0, reduce_args)), None
    # dispatch_backward computes the same unweighted sum, and also sums the weights.
    sums: Any = native.dispatch_backward(rows, weights_view, route._native, stream, reduce_args)
    return to_tensor(sums.rows), None if weights is None else to_tensor(sums.weights)
