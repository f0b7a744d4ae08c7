"""Dispatch and combine as custom operators, for torch.compile.

The operators run the same rounds as the eager calls, so one rank may fall back to eager mode while its peers
run compiled graphs. A graph passes only tensors and scalars, so a route is passed as its two tables. They may
be copied or offloaded like any saved tensor. The calls that have no operator break the graph.
"""

from __future__ import annotations

from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._library.effects import EffectType

from tokenferry._batch import Batch
from tokenferry._exchange_base import EXCHANGES, ExchangeBase
from tokenferry._interop.call_arguments import LayoutOptions, ReduceOptions
from tokenferry._interop.payload import OutputConverter, Quantize
from tokenferry._torch import autograd as _autograd
from tokenferry._torch import backward as _backward

_FIELDS = ("rows", "scales", "weights", "tokens_per_expert", "sources", "ends", "expert_ids", "rank_ends")

_TABLE_ALIGNMENT_BYTES = 16
_CONVERTER = OutputConverter(_backward.TORCH)

_break_graph: Any = torch.compiler.disable
_dispatch_eagerly = _break_graph(_autograd.dispatch)
_combine_eagerly = _break_graph(_autograd.combine)
redispatch = _break_graph(_autograd.redispatch)


class TracedBatch(Batch):
    """A batch under torch.compile. Operator arguments that identify the route replace the native batch."""

    def __init__(self, fields: dict[str, Any], route_args: tuple[Any, ...]) -> None:
        for name, value in fields.items():
            setattr(self, name, value)
        self._route_args = route_args

    def route(self) -> Batch:
        return self

    @property
    def incomplete(self) -> NoReturn:
        raise ValueError(
            "batch.incomplete is not available under torch.compile: "
            "call exchange.masked_ranks() outside the compiled code"
        )


def dispatch(
    exchange: ExchangeBase,
    x: Any,
    ids: Tensor,
    weights: Tensor | None,
    quantize: Any,
    align: int,
    expand: bool,
    static: bool,
    layout_options: LayoutOptions | None = None,
    is_async: bool = False,
) -> Any:
    rows, scales = x if isinstance(x, tuple) else (_autograd.autocast_rows(exchange, x), None)
    is_unquantized = scales is None and quantize is None
    needs_straight_through = (
        not is_unquantized
        and torch.is_grad_enabled()
        and (rows.requires_grad or (scales is not None and scales.requires_grad))
    )
    if layout_options not in (None, (0, 0, "rows")) or is_async or needs_straight_through:
        return _dispatch_eagerly(
            exchange, x, ids, weights, quantize, align, expand, static, layout_options, is_async
        )
    options = align, expand, static
    sizes = len(exchange.local_experts), exchange.group.size
    dummy_input = _backward.DUMMY_INPUT if torch.is_grad_enabled() else None
    *arrays, send_tables, recv_tables = dispatch_op(
        exchange._key, dummy_input, rows, scales, ids, weights, quantize, *options, *sizes
    )

    fields = {name: arrays[i] for i, name in enumerate(_FIELDS)}
    weights_alias, fields["weights"] = fields["weights"], fields["weights"].clone()
    fields["ends" if not expand else "expert_ids"] = None
    if is_unquantized:
        fields["scales"] = None
    return TracedBatch(
        fields, (exchange._key, weights_alias, send_tables, recv_tables, _get_row_count(ids), *options)
    )


def combine(
    exchange: ExchangeBase,
    y: Tensor,
    batch: Batch,
    reduce_options: ReduceOptions | None = None,
    is_async: bool = False,
) -> Any:
    weights, bias, out, by_rank = reduce_options or (None, None, None, False)
    biases = bias if isinstance(bias, tuple) else (bias, None)
    route_args = getattr(batch, "_route_args", None)
    if (
        route_args is None
        or is_async
        or weights is not None
        or out is not None
        or by_rank
        or len(biases) != 2
    ):
        return _combine_eagerly(exchange, y, batch, reduce_options, is_async)
    y, first_bias, second_bias = [_autograd.autocast_rows(exchange, rows) for rows in (y, *biases)]
    return combine_op(exchange._key, y, first_bias, second_bias, *route_args)


def _import_route(
    exchange: ExchangeBase, row_count: int, send_tables: Tensor, recv_tables: Tensor, *options: Any
) -> Batch:
    """`options` are the token count, `align`, `expand` and `static` of the dispatch."""
    try:
        views = [
            _backward.TORCH.view(
                "a saved route",
                (tables.clone() if tables.data_ptr() % _TABLE_ALIGNMENT_BYTES else tables)[None],
                exchange._gpu,
            )
            for tables in (send_tables, recv_tables)
        ]
        native: Any = exchange._native
        return Batch(native.import_route(*views, row_count, *options, exchange._stream()), _CONVERTER)
    except Exception as error:
        _backward.abort_and_raise(exchange, error)


def _normalize_output(tensor: Tensor | None, like: Tensor) -> Tensor:
    """Gives an empty tensor the strides of the fake output, and replaces None by an empty tensor."""
    if tensor is None:
        return like.new_empty(0, dtype=torch.int32)
    return tensor if tensor.numel() else tensor.new_empty(tensor.shape)


def _get_row_count(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.ndim > 0 else 0


def _get_column_count(tensor: Tensor) -> int:
    """Accepts any shape. Only the real operator may reject it, because that notifies the peers."""
    return tensor.shape[-1] if tensor.ndim > 1 else 1


@torch.library.custom_op("tokenferry::dispatch", mutates_args=())
def dispatch_op(
    key: int,
    dummy_input: Tensor | None,
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    quantize: str | None,
    align: int,
    expand: bool,
    static: bool,
    local_expert_count: int,
    rank_count: int,
) -> list[Tensor]:
    """Returns the batch's `_FIELDS`, followed by the two tables of its route.

    The result is a list, because Inductor loses data-dependent sizes in the tuple result of an effectful
    operator.
    """
    is_unquantized = scales is None and quantize is None
    round_flags = 0 if dummy_input is None else _autograd.WEIGHTS_GRAD | _autograd.ROWS_GRAD * is_unquantized
    exchange = EXCHANGES[key]
    with torch.no_grad():
        tokens = x if scales is None else (x, scales)
        mode = cast(Quantize, quantize)  # an operator's schema cannot have a Literal
        batch = exchange._dispatch(
            tokens,
            ids,
            weights,
            mode,
            align,
            expand,
            static,
            None,
            False,
            round_flags,
            dummy_input is not None,
        )
    tables = map(_backward.TORCH.from_native, exchange._native.export_route(batch._native))
    return [_normalize_output(tensor, x) for tensor in (*(getattr(batch, name) for name in _FIELDS), *tables)]


@dispatch_op.register_fake
def _(
    key: int,
    dummy_input: Any,
    x: Tensor,
    scales: Any,
    ids: Tensor,
    weights: Any,
    quantize: Any,
    *options: Any,
) -> Any:
    _, expand, _, local_expert_count, rank_count = options
    make_size = torch.library.get_ctx().new_dynamic_size
    row_count, topk = make_size(), _get_column_count(ids)

    def make_empty(*shape: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return x.new_empty(shape, dtype=dtype)

    row_dtype, row_scales = x.dtype, make_empty(0)
    if scales is not None:
        row_scales = make_empty(row_count, *scales.shape[1:], dtype=scales.dtype)
    elif quantize == "int8":
        row_dtype, row_scales = torch.int8, make_empty(row_count, dtype=torch.float32)
    elif quantize is not None:
        row_dtype, row_scales = (
            torch.float8_e4m3fn,
            make_empty(row_count, (_get_column_count(x) + 127) // 128, dtype=torch.float32),
        )
    return [
        make_empty(row_count, *x.shape[1:], dtype=row_dtype),
        row_scales,
        make_empty(*((row_count,) if expand else (row_count, topk)), dtype=torch.float32),
        make_empty(local_expert_count),
        make_empty(row_count, 3),
        make_empty(local_expert_count, rank_count) if expand else make_empty(0),
        make_empty(0) if expand else make_empty(row_count, topk),
        make_empty(rank_count, rank_count),
        make_empty(make_size(), dtype=torch.uint8),
        make_empty(make_size(), dtype=torch.uint8),
    ]


@torch.library.custom_op("tokenferry::combine", mutates_args=())
def combine_op(
    key: int,
    y: Tensor,
    first_bias: Tensor | None,
    second_bias: Tensor | None,
    batch_key: int,
    weights_alias: Tensor,
    send_tables: Tensor,
    recv_tables: Tensor,
    token_count: int,
    align: int,
    expand: bool,
    static: bool,
) -> Tensor:
    """`weights_alias` is the batch's weights. Its values are not read; it receives their gradient."""
    exchange = EXCHANGES[key]
    if batch_key != key:
        _backward.abort_and_raise(exchange, ValueError("the batch was not made by this exchange"))
    with torch.no_grad():
        route = _import_route(
            exchange, len(weights_alias), send_tables, recv_tables, token_count, align, expand, static
        )
        return _normalize_output(
            exchange._combine(y, route, (None, (first_bias, second_bias), None, False)), y
        )


@combine_op.register_fake
def _(key: int, y: Tensor, *arguments: Any) -> Tensor:
    token_count = arguments[-4]
    return y.new_empty(token_count, _get_column_count(y))


@torch.library.custom_op("tokenferry::dispatch_backward", mutates_args=())
def dispatch_backward_op(
    key: int,
    grad_rows: Tensor | None,
    grad_weights: Tensor,
    remote_slots: Tensor | None,
    send_tables: Tensor,
    recv_tables: Tensor,
    topk: int,
    token_count: int,
    align: int,
    expand: bool,
    static: bool,
) -> tuple[Tensor, Tensor]:
    exchange = EXCHANGES[key]
    with torch.no_grad():
        route = _import_route(
            exchange, len(grad_weights), send_tables, recv_tables, token_count, align, expand, static
        )
        grad_x, grad_topk_weights = _backward.start_dispatch_backward(
            exchange, route._native, grad_rows, grad_weights, remote_slots
        )()
    return _normalize_output(grad_x, send_tables), _normalize_output(grad_topk_weights, send_tables)


@dispatch_backward_op.register_fake
def _(key: int, grad_rows: Tensor | None, grad_weights: Tensor, *arguments: Any) -> Any:
    topk, token_count = arguments[3:5]
    grad_x = (
        _normalize_output(None, grad_weights)
        if grad_rows is None
        else grad_rows.new_empty(token_count, _get_column_count(grad_rows))
    )
    return grad_x, grad_weights.new_empty(token_count, topk)


@torch.library.custom_op("tokenferry::combine_backward", mutates_args=())
def combine_backward_op(
    key: int,
    grad_out: Tensor,
    y: Tensor,
    send_tables: Tensor,
    recv_tables: Tensor,
    token_count: int,
    align: int,
    expand: bool,
    static: bool,
) -> tuple[Tensor, Tensor]:
    """Without `expand` the combine applied no weights, and their gradient is empty."""
    exchange = EXCHANGES[key]
    with torch.no_grad():
        route = _import_route(exchange, len(y), send_tables, recv_tables, token_count, align, expand, static)
        grad_y, grad_weights = _backward.start_combine_backward(
            exchange, route._native, grad_out, y if expand else None
        )()
    return _normalize_output(grad_y, y), _normalize_output(grad_weights, y)


@combine_backward_op.register_fake
def _(key: int, grad_out: Tensor, y: Tensor, *arguments: Any) -> Any:
    expand = arguments[-2]
    return y.new_empty(y.shape), (
        y.new_empty(y.shape[:1], dtype=torch.float32) if expand else _normalize_output(None, y)
    )


def _save_dispatch_context(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.key, _, _, scales, ids, _, quantize, *options, _, _ = inputs
    ctx.is_unquantized, expand = scales is None and quantize is None, options[1]
    ctx.options = _get_column_count(ids), _get_row_count(ids), *options
    expert_ids = None if expand else output[_FIELDS.index("expert_ids")]
    ctx.save_for_backward(_backward.get_remote_slots(expert_ids), *output[-2:])
    if not ctx.is_unquantized:
        ctx.mark_non_differentiable(*output[:2])


def _compute_dispatch_gradients(ctx: Any, gradients: list[Tensor]) -> Any:
    grad_rows, _, grad_weights, *_ = gradients
    inputs = grad_rows if ctx.is_unquantized else None, grad_weights
    with torch.no_grad():
        results = dispatch_backward_op(ctx.key, *inputs, *ctx.saved_tensors, *ctx.options)
    grad_x, grad_topk_weights = _backward.forbid_second_derivative(ctx.key, tuple(results), *inputs)
    return _backward.select_gradients(ctx, {2: grad_x, 5: grad_topk_weights})


def _save_combine_context(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.key, y, _, _, _, weights_alias, send_tables, recv_tables, *ctx.options = inputs
    ctx.save_for_backward(weights_alias, y, send_tables, recv_tables)


def _compute_combine_gradients(ctx: Any, grad_out: Tensor) -> Any:
    weights_alias, y, *tables = ctx.saved_tensors
    with torch.no_grad():
        results = combine_backward_op(ctx.key, grad_out, y, *tables, *ctx.options)
    grad_y, grad_weights = _backward.forbid_second_derivative(
        ctx.key, tuple(results), grad_out, y, weights_alias
    )
    expand = ctx.options[-2]
    grad_weights = grad_weights if expand else torch.zeros_like(weights_alias)
    return _backward.select_gradients(ctx, {1: grad_y, 2: grad_out, 3: grad_out, 5: grad_weights})


dispatch_op.register_autograd(_compute_dispatch_gradients, setup_context=_save_dispatch_context)
combine_op.register_autograd(_compute_combine_gradients, setup_context=_save_combine_context)
for _operator in (dispatch_op, combine_op, dispatch_backward_op, combine_backward_op):
    # The compiler must neither eliminate a round whose result is unused, nor reorder two rounds.
    _operator.register_effect(EffectType.ORDERED)
    # It must not capture an operator in a CUDA graph either, because Python runs every call.
    inductor_config.custom_should_partition_ops.append(_operator._qualname)
