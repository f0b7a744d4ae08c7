"""`dequantize`: converts quantised rows back to floats."""

import sys
from typing import Any

from tokenferry import _core
from tokenferry._interop import arguments as _arguments
from tokenferry._interop import devices as _devices
from tokenferry._interop.arrays import Array, get_framework, get_gpu, make_output_view
from tokenferry._interop.tensor_checks import check_not_traced


def dequantize(rows: Array, scales: Array, dtype: Any = "float32", *, out: Array | None = None) -> Array:
    """Multiplies quantised rows by their scales. Local.

    Each product is rounded once, and saturates at the largest finite value of the output dtype. For the
    whole `rows` and `scales` of a batch, the result's gradient goes to `Batch.straight_through`.

    Args:
        rows: `[N, H]` int8 or float8_e4m3fn, such as `Batch.rows`.
        scales: float32, such as `Batch.scales`: `[N]` with one scale per row, or `[N, ceil(H / 128)]` with
            one per block of 128 elements.
        dtype: The output dtype: bfloat16, float16 or float32, as a name or a NumPy or torch dtype. It is
            ignored if `out` is passed.
        out: A contiguous `[N, H]` array of one of those dtypes to write to, such as
            `Exchange.empty_like(batch)`.

    Returns:
        `[N, H]` on the device of `rows`; `out` itself if it was passed.

    Raises:
        ValueError: A shape or device does not match, or `out` is not contiguous and writable.
        TypeError: An argument has the wrong type or dtype.
    """
    framework, gpu = get_framework("rows", rows), get_gpu(rows)
    check_not_traced()
    # Modified scales keep their history, so that the conversion rejects them.
    straight_through, version = getattr(scales, "_straight_through", (None, None))
    if straight_through is not None and straight_through.shape == rows.shape and scales._version == version:
        scales = scales.detach()
    rows_view = framework.view("rows", rows, gpu)
    scales_view = get_framework("scales", scales).view(
        "scales", scales[:, None] if scales.ndim == 1 else scales, gpu
    )
    if out is None:
        out = framework.empty(rows, rows.shape, _arguments.convert_row_dtype(dtype))
    out_view = make_output_view("out", out, gpu)
    _core.dequantize(rows_view, scales_view, out_view, gpu, _devices.make_stream_getter(gpu)())
    if straight_through is None or not sys.modules["torch"].is_grad_enabled():
        return out
    from tokenferry._torch.nodes import attach_identity_gradient

    return attach_identity_gradient(out, straight_through)
