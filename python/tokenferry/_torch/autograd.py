"""Dispatch, redispatch and combine of torch tensors in eager mode, recorded for autograd.

The backward pass is collective, so all ranks record a call if any rank requires a gradient. The ranks learn
this from the flags of the round itself. The round therefore runs first, and its results get their history
afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenferry._batch import Batch
from tokenferry._exchange_base import ExchangeBase
from tokenferry._interop.arguments import ROW_DTYPES
from tokenferry._interop.arrays import Array, make_tensor_reader
from tokenferry._interop.call_arguments import LayoutOptions, ReduceOptions
from tokenferry._interop.tensor_checks import check_no_tangent, check_not_traced
from tokenferry._pending import Pending
from tokenferry._torch.backward import DUMMY_INPUT, TORCH, get_remote_slots
from tokenferry._torch.call_backward import (
    BatchBackward,
    CombineBackward,
    DispatchBackward,
    RedispatchBackward,
)
from tokenferry._torch.nodes import AttachHistory, attach_identity_gradient, start_recording
from tokenferry._torch.recomputation import SavedIds, copy_ids

# The bits of `round_flags`: which gradients a rank requires.
ROWS_GRAD, WEIGHTS_GRAD = 1, 2

_COMBINE_WEIGHTS_ERROR = (
    "a gradient is required, but combine has no backward pass if it is given topk_weights: "
    "pass them to dispatch, or use torch.no_grad()"
)
_MODIFIED_Y_ERROR = "y is needed for the gradient of topk_weights, but was modified in place before wait()"

_TORCH_DTYPES = {name: getattr(torch, name) for name in ROW_DTYPES}
_is_tracing, _count_dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_get_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_try_view = make_tensor_reader(torch).read


def dispatch(
    exchange: ExchangeBase,
    x: Any,
    ids: Array,
    weights: Any,
    quantize: Any,
    align: int,
    expand: bool,
    static: bool,
    layout_options: LayoutOptions | None = None,
    is_async: bool = False,
) -> Any:
    is_grad_enabled = torch.is_grad_enabled()
    try:
        if _is_tracing() or _count_dispatch_modes():
            check_not_traced()
        if type(x) is not Tensor or x.dtype is not _TORCH_DTYPES[exchange.dtype]:
            x = autocast_rows(exchange, x)
        if is_grad_enabled:
            x_input = weights_input = None
            if getattr(x, "requires_grad", False) or getattr(weights, "requires_grad", False):
                x, x_input = _split_history("x", x)
                weights, weights_input = _split_history("topk_weights", weights)
            ids_copy = _get_saved_tensor_hooks(True) and copy_ids(ids)
    except Exception as error:
        exchange._abort_round(error)
        raise
    if not is_grad_enabled:
        return exchange._dispatch(x, ids, weights, quantize, align, expand, static, layout_options, is_async)

    local_flags = ROWS_GRAD * (x_input is not None) | WEIGHTS_GRAD * (weights_input is not None)
    result = exchange._dispatch(
        x, ids, weights, quantize, align, expand, static, layout_options, is_async, local_flags, True
    )
    if not (local_flags or is_async or ids_copy is not None or _may_peers_need_gradients(exchange)):
        return result

    def record(batch: Batch, flags: int, attach_history: AttachHistory) -> Batch:
        if ids_copy is not None:
            batch._saved_ids = SavedIds(ids_copy)
        if flags:
            call_backward = DispatchBackward(exchange, batch, get_remote_slots(batch.expert_ids))
            batch.weights = _attach_batch_history(attach_history, call_backward, batch, flags, batch.weights)
            batch._grad_flags = flags
        return batch

    is_static = static or (layout_options is not None and any(layout_options[:2]))
    return _record_call(
        exchange, result, local_flags, not is_static, x_input, weights_input, record, ids_copy is not None
    )


def redispatch(exchange: ExchangeBase, x: Any, batch: Batch, quantize: Any, is_async: bool = False) -> Any:
    is_grad_enabled = torch.is_grad_enabled()
    try:
        check_not_traced()
        x, x_input = _split_history("x", autocast_rows(exchange, x))
    except Exception as error:
        exchange._abort_round(error)
        raise
    if not is_grad_enabled:
        return exchange._redispatch(x, batch, quantize, is_async)

    local_flags = ROWS_GRAD * (x_input is not None)
    result = exchange._redispatch(x, batch, quantize, is_async, local_flags, True)

    def record(new_batch: Batch, flags: int, attach_history: AttachHistory) -> Batch:
        if flags:
            _attach_batch_history(
                attach_history, RedispatchBackward(exchange, new_batch), new_batch, flags, None
            )
            new_batch._grad_flags |= flags
        return new_batch

    are_flags_known = local_flags or (exchange._gpu is not None and batch._native.is_static)
    return _record_call(
        exchange, result, local_flags, not are_flags_known, x_input, batch._weights_alias, record
    )


def combine(
    exchange: ExchangeBase,
    y: Tensor,
    batch: Batch,
    reduce_options: ReduceOptions | None = None,
    is_async: bool = False,
) -> Any:
    if (  # fast path: nothing to convert, and no local gradient
        reduce_options is None
        and not is_async
        and type(batch) is Batch
        and not (_is_tracing() or _count_dispatch_modes())
        and y.dtype is _TORCH_DTYPES[exchange.dtype]
        and (y_view := _try_view(y, exchange._gpu))
    ):
        result = TORCH.from_native(exchange._native.combine(y_view, batch._native, exchange._stream()))
        if torch.is_grad_enabled() and (batch._grad_flags or _may_peers_need_gradients(exchange)):
            return _record_combine(exchange, result, y, None, batch)
        return result

    weights, bias, out, by_rank = reduce_options or (None, None, None, False)
    try:
        check_not_traced()
        if (
            not (out is None or isinstance(out, Tensor))
            and torch.is_grad_enabled()
            and (y.requires_grad or getattr(batch, "_grad_flags", False))
        ):
            raise ValueError("a gradient is required, so out must be a tensor")
        if y.dtype is not _TORCH_DTYPES[exchange.dtype]:
            y = autocast_rows(exchange, y)
        detached_y, y_input = _split_history("y", y)
        biases, bias_inputs = (None, []) if bias is None else _split_biases(exchange, bias)
        if (
            weights is not None
            and isinstance(batch, Batch)
            and torch.is_grad_enabled()
            and (y_input is not None or batch._grad_flags)
        ):
            raise ValueError(_COMBINE_WEIGHTS_ERROR)
    except Exception as error:
        exchange._abort_round(error)
        raise
    reduce_options = reduce_options and (weights, biases, out, by_rank)
    result = exchange._combine(detached_y, batch, reduce_options, is_async, ROWS_GRAD * (y_input is not None))
    if not torch.is_grad_enabled():
        return result
    result = _record_combine(exchange, result, y, y_input, batch, weights is not None)
    if is_async or (out is None and not bias_inputs):
        return result
    sources = [result, *bias_inputs] if result.requires_grad else bias_inputs
    return attach_identity_gradient(result.detach() if out is None else out, *sources) if sources else result


def autocast_rows(exchange: ExchangeBase, rows: Any) -> Any:
    """Under autocast, casts a tensor of any float dtype to the exchange's dtype."""
    if not isinstance(rows, Tensor) or rows.dtype is (dtype := getattr(torch, exchange.dtype)):
        return rows
    return (
        rows.to(dtype) if rows.is_floating_point() and torch.is_autocast_enabled(rows.device.type) else rows
    )


def _split_biases(exchange: ExchangeBase, bias: Any) -> tuple[Any, list[Tensor]]:
    """Returns `bias` without history, and those of its tensors that require a gradient."""
    pairs = [
        _split_history("bias", autocast_rows(exchange, term))
        for term in (bias if isinstance(bias, tuple) else (bias,))
    ]
    detached = tuple(term for term, _ in pairs)
    return detached if isinstance(bias, tuple) else detached[0], [
        term for _, term in pairs if term is not None
    ]


def _split_history(name: str, value: Any) -> tuple[Any, Tensor | None]:
    """Returns `value` without history, and `value` itself if it requires a gradient.

    A pair (payload, scales) keeps its history, so that the conversion rejects it.
    """
    if not (getattr(value, "requires_grad", False) and torch.is_grad_enabled()):
        return value, None
    check_no_tangent(name, value)
    return value.detach(), value


def _may_peers_need_gradients(exchange: ExchangeBase) -> bool:
    """A quick test after a blocking call. On a GPU, `_record_call` decides whether to wait for the answer."""
    return exchange._gpu is not None or exchange._native.get_round_flags(0) != 0


def _record_combine(
    exchange: ExchangeBase,
    result: Any,
    y: Tensor,
    y_input: Tensor | None,
    batch: Batch,
    has_weights: bool = False,
) -> Any:
    """`has_weights` is whether the call replaced the weights of the dispatch."""
    weights_alias = batch._weights_alias
    y_version = None
    if batch._grad_flags & WEIGHTS_GRAD and weights_alias.ndim == 1:  # then combine applied the weights
        y = y.clone() if y.is_inference() else y
        y_version = y._version
    else:
        y = DUMMY_INPUT

    def record(out: Tensor, flags: int, attach_history: AttachHistory) -> Tensor:
        if not flags:
            return out
        is_y_modified = y_version is not None and y._version != y_version
        error = _COMBINE_WEIGHTS_ERROR if has_weights else _MODIFIED_Y_ERROR if is_y_modified else None
        call_backward = CombineBackward(exchange, batch, y_version is not None, error)
        return attach_history(call_backward, (out.detach(),), y)[0]  # type: ignore[no-any-return]

    local_flags = ROWS_GRAD * (y_input is not None) | batch._grad_flags
    are_flags_known = local_flags or (exchange._gpu is not None and batch._native.is_static)
    # The edge to `weights_alias` exists even if no weight needs a gradient, so that backward reaches the
    # dispatch.
    return _record_call(exchange, result, local_flags, not are_flags_known, y_input, weights_alias, record)


def _record_call(
    exchange: ExchangeBase,
    result: Any,
    local_flags: int,
    reads_flags: bool,
    rows: Tensor | None,
    weights: Tensor | None,
    record: Callable[[Any, int, AttachHistory], Any],
    always_records: bool = False,
) -> Any:
    """Returns `record(result, flags, attach_history)`, or for a `Pending` makes its `wait()` do so.

    On a GPU the peers' flags are read only if `reads_flags`, because that synchronises the stream.
    """
    reads_flags = exchange._gpu is None or (reads_flags and not torch.cuda.is_current_stream_capturing())
    if type(result) is not Pending:
        flags = local_flags | (exchange._native.get_round_flags(exchange._stream()) if reads_flags else 0)
        if not (flags or always_records):
            return result
        return record(result, flags, start_recording(exchange, rows, weights, is_async=False))

    native = result._native
    if reads_flags:
        native.request_round_flags()
    attach_history = start_recording(exchange, rows, weights, is_async=True)

    convert = result._convert

    def convert_and_record(native_result: Any) -> Any:
        # The mode of the call counts, not that of wait().
        with torch.inference_mode(False), torch.enable_grad():
            flags = local_flags | (native.round_flags if reads_flags else 0)
            return record(convert(native_result), flags, attach_history)

    result._convert = convert_and_record
    return result


def _attach_batch_history(
    attach_history: AttachHistory,
    call_backward: BatchBackward,
    batch: Batch,
    flags: int,
    weights: Tensor | None,
) -> Any:
    """Gives the rows of `batch` and its `_weights_alias` a history. Returns `weights` with one.

    Only a combine or a redispatch consumes the alias. So modifying `Batch.weights` in place does not change
    the gradient that comes from them, and their backward passes reach this call even on a rank that ignores
    the rows.
    """
    rows = scales = None
    if flags & ROWS_GRAD:
        rows, scales = batch.rows, batch.scales
        if scales is not None:
            dtype = _TORCH_DTYPES[call_backward.exchange.dtype]
            rows = rows.new_zeros((), dtype=dtype).expand(rows.shape).detach()
    alias = batch.weights.detach()
    outputs = rows, alias, weights, None if scales is None else scales.detach()
    rows, batch._weights_alias, weights, scales_alias = attach_history(call_backward, outputs, DUMMY_INPUT)
    if scales is not None:
        batch.straight_through = rows
        if scales.is_floating_point():
            batch.scales = attach_identity_gradient(scales, scales_alias)
        else:  # their use cannot be detected
            call_backward.row_counts = batch.tokens_per_expert
        batch.scales._straight_through = rows, scales._version  # for `dequantize`
    elif rows is not None:
        batch.rows = rows
    return weights
