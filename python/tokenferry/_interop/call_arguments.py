"""Converts the arguments of an exchange's calls for the native module.

Rarely used options are passed as one tuple, or as None for their defaults, which keeps the common call fast.
"""

import sys
from typing import Any, Literal

from tokenferry import _core
from tokenferry._batch import Batch, get_native_batch
from tokenferry._interop import arguments as _arguments
from tokenferry._interop.arrays import (
    Array,
    Framework,
    get_framework,
    make_output_view,
    make_weights_view,
    view,
)
from tokenferry._interop.devices import Gpu
from tokenferry._interop.payload import ROW_CONVERTERS, OutputConverter, Quantize, Tokens, convert_payload
from tokenferry._interop.tensor_checks import unwrap_tensor

ScaleLayout = Literal["rows", "columns", "ue8m0"]

Bias = Array | tuple[Array, Array] | None

LayoutOptions = tuple[int, int, ScaleLayout]
"""The user's `static_rows`, `stride` and `scale_layout`."""

ReduceOptions = tuple[Array | None, Bias, Array | None, bool]
"""The user's `topk_weights`, `bias`, `out` and `by_rank`."""

LayoutArgs = tuple[int, int, _core.ScaleLayout, int]
"""`LayoutOptions` for the native module, followed by `token_limit`."""

ReduceArgs = tuple[_core.View | None, _core.View | None, _core.View | None, _core.View | None, bool]
"""`ReduceOptions` for the native module, with one entry for each of the two biases."""

_UNQUANTIZED = _core.Quantization.none
_SCALE_LAYOUTS = {layout.name: layout for layout in _core.ScaleLayout}


def convert_dispatch_args(
    gpu: Gpu,
    stream: int,
    x: Any,
    ids: Array,
    weights: Any,
    quantize: Quantize,
    align: int,
    expand: bool,
    static: bool,
    round_flags: int,
    layout_options: LayoutOptions | None,
    zero_unused_rows: bool,
) -> tuple[OutputConverter, Any]:
    """Returns the converter for the batch, and the arguments of the native `dispatch` or `dispatch_async`."""
    scales = None
    # Fast path: three contiguous tensors need no conversion, so native code creates their views directly.
    if not (
        type(x) is type(ids) is type(weights)
        and (converter := ROW_CONVERTERS.get(type(x)))
        and (try_view := converter.framework.try_view)
        and weights.dtype is converter.framework.float32
        and (rows := try_view(x, gpu))
        and (ids_view := try_view(ids, gpu))
        and (weights_view := try_view(weights, gpu))
    ):
        converter, rows, scales = convert_payload(x, gpu)
        ids_view = view("topk_ids", ids, gpu)
        weights_view = None if weights is None else make_weights_view("topk_weights", weights, gpu)
    return converter, (
        rows,
        scales,
        _UNQUANTIZED if quantize is None else _arguments.convert_quantization(quantize),
        ids_view,
        weights_view,
        1 if type(align) is int and align == 1 else _arguments.check_integer("align", align),
        expand is True or bool(expand),
        static is not False and bool(static),
        stream,
        round_flags,
        layout_options and convert_layout_args(*layout_options),
        zero_unused_rows,
    )


def convert_redispatch_args(
    gpu: Gpu, stream: int, x: Tokens, batch: Batch, quantize: Quantize
) -> tuple[OutputConverter, Any]:
    converter, rows, scales = convert_payload(x, gpu)
    return converter, (
        rows,
        scales,
        _arguments.convert_quantization(quantize),
        get_native_batch(batch),
        stream,
    )


def convert_combine_args(
    gpu: Gpu,
    stream: int,
    y: Array,
    batch: Batch,
    round_flags: int | None,
    reduce_options: ReduceOptions | None,
) -> tuple[Framework, Any]:
    route = get_native_batch(batch)
    if batch._grad_flags and round_flags is None:
        batch._converter.framework.check_no_grad("the batch", batch._weights_alias)
    framework = get_framework("y", y)
    return framework, (
        framework.view("y", y, gpu),
        route,
        stream,
        round_flags or 0,
        reduce_options and convert_reduce_args(gpu, *reduce_options),
    )


def convert_layout_args(
    static_rows: int, stride: int, scale_layout: ScaleLayout, token_limit: int = 0
) -> LayoutArgs | None:
    if static_rows == 0 and stride == 0 and scale_layout == "rows" and token_limit == 0:
        return None
    if scale_layout not in _SCALE_LAYOUTS:
        raise ValueError(f"scale_layout is {scale_layout!r}, but must be 'rows', 'columns' or 'ue8m0'")
    rows, stride = (
        _arguments.check_integer("static_rows", static_rows),
        _arguments.check_integer("stride", stride),
    )
    return rows, stride, _SCALE_LAYOUTS[scale_layout], token_limit


def convert_reduce_args(
    gpu: Gpu, weights: Array | None, bias: Bias, out: Array | None, by_rank: bool
) -> ReduceArgs | None:
    if weights is None and bias is None and out is None and not by_rank:
        return None
    biases = bias if isinstance(bias, tuple) else (bias, None)
    if len(biases) != 2:
        raise ValueError(f"bias is a tuple of {len(biases)}, but must be an array or a pair of them")
    return (
        None if weights is None else make_weights_view("topk_weights", weights, gpu),
        None if biases[0] is None else view("bias", biases[0], gpu),
        None if biases[1] is None else view("bias", biases[1], gpu),
        None if out is None else make_output_view("out", out, gpu),
        bool(by_rank),
    )


def check_deferred_out(gpu: Gpu, stream: int, out: Array, batch: Batch, dtype: str, hidden: int) -> None:
    """Validates a tensor to which `copy_deferred_out` will copy the result of an asynchronous combine.

    The library cannot write to it later itself: `share_memory_` and `resize_` free the memory of a tensor
    that is still referenced.
    """
    make_output_view("out", out, gpu)
    shape = get_native_batch(batch).token_count, hidden
    if (out_dtype := str(out.dtype).removeprefix("torch.")) != dtype:
        raise TypeError(f"out is {out_dtype}, but must be {dtype}")
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have (tokens, hidden) = {shape}")


def copy_deferred_out(out: Array, result: Array) -> Array:
    torch = sys.modules["torch"]
    if not isinstance(result, torch.Tensor):  # torch cannot convert every NumPy dtype
        result = torch.from_numpy(result.view("uint8")).view(out.dtype)
    if unwrap_tensor("out", out).shape != result.shape:
        raise ValueError(f"out was resized to {tuple(out.shape)} before the call completed")
    with torch.inference_mode(out.is_inference()), torch.set_grad_enabled(result.requires_grad):
        return out.copy_(result)
