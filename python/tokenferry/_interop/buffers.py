"""Checks the local buffer of a put or get against the symmetric array, and converts it."""

import sys
from typing import Any

import numpy as np

from tokenferry._interop import devices as _devices
from tokenferry._interop.arrays import Array, is_tensor
from tokenferry._interop.dtypes import Dtype
from tokenferry._interop.tensor_checks import unwrap_tensor
from tokenferry._symmetric import SymmetricArray


def convert_source(values: Any, like: SymmetricArray) -> object:
    """Returns a contiguous buffer that holds `values`, copying them if necessary."""
    if not isinstance(values, np.ndarray):
        if is_tensor(values):
            values = _check_tensor("values", values, like)
            return _to_dlpack_bytes(values.detach().resolve_conj().resolve_neg().contiguous())
        values = _convert_numbers(values, like._dtype)
    if values.dtype != like._dtype or values.shape != like._shape:
        raise _make_mismatch_error("values", values, like)
    return values if values.flags.c_contiguous else values.copy(order="C")


def convert_destination(out: Array, like: SymmetricArray) -> object:
    """Returns a buffer that aliases `out`, which must be contiguous and writable."""
    if isinstance(out, np.ndarray):
        if out.dtype != like._dtype or out.shape != like._shape:
            raise _make_mismatch_error("out", out, like)
        flags = out.flags
        if not flags.writeable:
            raise ValueError("out is read-only, but must be writable")
        if flags.c_contiguous:
            return out
    elif is_tensor(out):
        tensor = _check_tensor("out", out, like)
        if out.requires_grad:
            raise ValueError("out requires a gradient, which a transfer cannot record: detach it")
        if out.is_contiguous() and not out.is_neg() and not out.is_conj():
            sys.modules["torch"].autograd.graph.increment_version(out)
            return _to_dlpack_bytes(tensor)
    else:
        raise TypeError(f"out is a {type(out).__name__}, but must be a NumPy array or a torch tensor")
    raise ValueError("out is strided or a lazy view, but must be contiguous: get into a new array and copy")


def allocate_like(like: SymmetricArray) -> Array:
    if (gpu := like._heap.gpu) is None:
        return np.empty(like._shape, like._dtype)
    import torch

    return torch.empty(like._shape, dtype=like.dtype, device=_devices.get_name(gpu))


def _make_mismatch_error(name: str, array: Array, like: SymmetricArray) -> Exception:
    if (shape := tuple(array.shape)) != like._shape:
        return ValueError(f"{name} has shape {shape}, but must have the symmetric array's, {like._shape}")
    return TypeError(f"{name} is {array.dtype}, but must be of the symmetric array's dtype, {like._dtype}")


def _check_tensor(name: str, tensor: Array, like: SymmetricArray) -> Array:
    """Returns the dense tensor that holds the values."""
    if str(tensor.dtype).removeprefix("torch.") != like._dtype.name or tensor.shape != like._shape:
        raise _make_mismatch_error(name, tensor, like)
    if not tensor.is_cpu and str(tensor.device) != (device := _devices.get_name(like._heap.gpu)):
        raise ValueError(f"{name} is on {tensor.device}, but the heap is on {device}: move it there")
    return unwrap_tensor(name, tensor)


def _to_dlpack_bytes(tensor: Array) -> object:
    """Exports a contiguous tensor as uint8, because DLPack does not support every dtype."""
    torch = sys.modules["torch"]
    return torch.utils.dlpack.to_dlpack(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def _convert_numbers(values: Any, dtype: Dtype) -> Array:
    """Converts Python numbers to an array. Raises ValueError if `dtype` cannot represent one exactly."""
    if not isinstance(values, int | float | complex | list | tuple | range | np.generic):
        hint = "; pass its .local" if isinstance(values, SymmetricArray) else ""
        raise TypeError(
            f"values is a {type(values).__name__}, but must be a NumPy array, a torch tensor or numbers{hint}"
        )
    try:
        with np.errstate(all="ignore"):
            converted = np.array(values, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"values cannot be made an array of {dtype}: {error}") from None
    for original, stored in zip(np.array(values, object).flat, converted.ravel().tolist(), strict=True):
        # Compare as Python numbers: NumPy would round both sides to a common dtype first.
        number = original.item() if isinstance(original, np.generic) else original
        both_nan = number != number and stored != stored
        if number != stored and not both_nan:
            raise ValueError(
                f"values holds {number!r}, which {dtype} would change to {stored!r}: pass an array of {dtype}"
            )
    return converted
