"""Converts NumPy arrays and torch tensors to and from native arrays. Contiguous arrays are not copied."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tokenferry import _core
from tokenferry._interop import devices as _devices
from tokenferry._interop.devices import Gpu
from tokenferry._interop.dtypes import Dtype, get_numpy_dtype
from tokenferry._interop.tensor_checks import unwrap_tensor

Array = Any
"""A NumPy array or a torch tensor."""


class Framework(Protocol):
    """The operations that differ between NumPy and torch."""

    float32: Any
    """The framework's float32 dtype."""
    try_view: Callable[[Array, Gpu], _core.View | None] | None
    """An optional fast path of `view` in native code. It returns None unless the array needs no
    conversion."""

    def view(self, name: str, array: Array, gpu: Gpu) -> _core.View:
        """Checks and wraps a 2-D array, copying it unless it is contiguous. Errors refer to it as `name`."""

    def as_float32(self, array: Array) -> Array:
        """Converts any float dtype to float32. Returns other arrays unchanged, for `view` to reject."""

    def from_native(self, array: _core.Array) -> Array:
        """Wraps a native result without copying it."""

    def borrow_native(self, array: _core.Array) -> Array:
        """Like `from_native`, for memory that the library still writes: the result can never free it."""

    def to_bytes(self, array: Array) -> Array:
        """Reinterprets `array` as a 2-D uint8 array with the same first dimension."""

    def from_bytes(self, array: Array, dtype: Any, shape: tuple[int, ...]) -> Array: ...

    def cast(self, array: Array, dtype: _core.DType) -> Array: ...

    def empty(self, like: Array, shape: tuple[int, ...], dtype: _core.DType) -> Array:
        """Allocates an uninitialised array on the device of `like`."""

    def prepare_write(self, name: str, array: Array) -> None:
        """Raises ValueError unless `view` aliases `array` and may write to it. Increments its version."""

    def needs_zero_unused_rows(self) -> bool:
        """Returns whether a result may now become an operand of a recorded operation."""

    def check_no_grad(self, name: str, array: Array) -> None:
        """Raises ValueError if autograd would have to record an operation on `array`."""


def _make_format_error(name: str, array: Array) -> Exception:
    if array.ndim != 2:
        return ValueError(f"{name} has shape {tuple(array.shape)}, but must have two dimensions")
    return TypeError(
        f"{name} is {array.dtype}, but rows must be of the exchange's dtype, ids int32 or int64, "
        "and weights floats"
    )


def _make_write_error(name: str) -> Exception:
    return ValueError(f"{name} must be contiguous and writable")


def _make_device_error(name: str, device: Any, gpu: Gpu) -> Exception:
    return ValueError(f"{name} is on {device}, but must be on {_devices.get_name(gpu)}")


@functools.cache
def _to_numpy_dtype(dtype: _core.DType) -> Dtype:
    return get_numpy_dtype(dtype.name)


@functools.cache
def _from_numpy_dtype(dtype: Dtype) -> _core.DType | None:
    return _core.DType.__members__.get(dtype.name) if dtype.isnative else None


@functools.cache
def _is_non_float32_float(dtype: Dtype) -> bool:
    return dtype.name in ("bfloat16", "float16", "float64")


class _NumPyFramework:
    def __init__(self) -> None:
        self.float32 = np.dtype(np.float32)
        self.try_view: Any = None
        self._uint16 = np.dtype(np.uint16)

    def view(self, name: str, array: Array, gpu: Gpu) -> _core.View:
        dtype = _from_numpy_dtype(array.dtype)
        if dtype is None or array.ndim != 2:
            raise _make_format_error(name, array)
        if gpu is not None:
            raise _make_device_error(name, "cpu", gpu)
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            array = array.copy(order="C")
        # Neither DLPack nor the buffer protocol supports the dtypes of ml_dtypes.
        if dtype is _BFLOAT16 or dtype is _FP8:
            array = array.view(self._uint16 if dtype is _BFLOAT16 else np.uint8)
        return _core.View(array, dtype)

    def as_float32(self, array: Array) -> Array:
        return array.astype(np.float32) if _is_non_float32_float(array.dtype) else array

    def from_native(self, array: _core.Array) -> Array:
        values, dtype = array.to_numpy(), array.dtype
        return values.view(_to_numpy_dtype(dtype)) if dtype is _BFLOAT16 or dtype is _FP8 else values

    borrow_native = from_native

    def to_bytes(self, array: Array) -> Array:
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return flat.reshape(len(array), math.prod(array.shape[1:]) * array.itemsize)

    def from_bytes(self, array: Array, dtype: Any, shape: tuple[int, ...]) -> Array:
        return array.reshape(-1).view(dtype).reshape(shape)

    def cast(self, array: Array, dtype: _core.DType) -> Array:
        return array.astype(_to_numpy_dtype(dtype))

    def empty(self, like: Array, shape: tuple[int, ...], dtype: _core.DType) -> Array:
        return np.empty(shape, _to_numpy_dtype(dtype))

    def prepare_write(self, name: str, array: Array) -> None:
        if not array.flags.carray:
            raise _make_write_error(name)

    def needs_zero_unused_rows(self) -> bool:
        return False

    def check_no_grad(self, name: str, array: Array) -> None:
        pass


def make_tensor_reader(torch: Any) -> _core.TensorReader:
    return _core.TensorReader(torch.Tensor, torch.utils.dlpack.to_dlpack, torch.autograd.forward_ad)


class _TorchFramework:
    def __init__(self, torch: Any) -> None:
        self._torch_dtypes = {dtype: getattr(torch, dtype.name) for dtype in _core.DType}
        self._native_dtypes = {torch_dtype: dtype for dtype, torch_dtype in self._torch_dtypes.items()}
        self._uint8 = torch.uint8
        self._non_float32_floats = {torch.bfloat16, torch.float16, torch.float64}
        self._is_grad_enabled = torch.is_grad_enabled
        self._is_inference_mode = torch.is_inference_mode_enabled
        self._make_normal_tensor: Callable[[Array], Array] = lambda tensor: torch.empty(
            0, dtype=tensor.dtype, device=tensor.device
        ).set_(tensor.untyped_storage(), 0, tensor.shape)
        self._increment_version = torch.autograd.graph.increment_version
        self._to_dlpack = torch.utils.dlpack.to_dlpack
        self._from_dlpack = torch._C._from_dlpack  # the public function only adds time for a capsule
        self.float32 = torch.float32
        self.try_view: Any = make_tensor_reader(torch).read

    def view(self, name: str, array: Array, gpu: Gpu) -> _core.View:
        if (fast_view := self.try_view(array, gpu)) is not None:
            return fast_view  # type: ignore[no-any-return]
        array = unwrap_tensor(name, array)
        dtype = self._native_dtypes.get(array.dtype)
        if dtype is None or array.ndim != 2:
            raise _make_format_error(name, array)
        if not (array.is_cpu if gpu is None else array.is_cuda and array.get_device() == gpu):
            raise _make_device_error(name, array.device, gpu)
        if array.requires_grad:
            self.check_no_grad(name, array)
        if array.is_neg() or not array.is_contiguous():
            array = array.resolve_neg().contiguous()
        return _core.View(self._to_dlpack(array.view(self._uint8) if dtype is _FP8 else array), dtype)

    def as_float32(self, array: Array) -> Array:
        return array.float() if array.dtype in self._non_float32_floats else array

    def from_native(self, array: _core.Array) -> Array:
        if (tensor := array.tensor) is not None:
            if tensor.is_inference() and not self._is_inference_mode():  # a later call completed this one
                return self._make_normal_tensor(tensor)
            # The native array holds `tensor`. An autograd history on it would create a reference cycle.
            return tensor.detach()
        values = self._from_dlpack(array.to_dlpack())
        return values.view(self._torch_dtypes[_FP8]) if array.dtype is _FP8 else values

    def borrow_native(self, array: _core.Array) -> Array:
        return self._from_dlpack(array.to_dlpack())

    def to_bytes(self, array: Array) -> Array:
        array = unwrap_tensor("a payload or its scales", array)
        self.check_no_grad("a payload or its scales", array)
        if array.dtype is self._uint8 and array.ndim == 2:
            return array
        flat = array.resolve_neg().contiguous().as_strided((array.numel(),), (1,)).view(self._uint8)
        return flat.view(array.shape[0], math.prod(array.shape[1:]) * array.itemsize)

    def from_bytes(self, array: Array, dtype: Any, shape: tuple[int, ...]) -> Array:
        return array.as_strided((array.numel(),), (1,)).view(dtype).view(shape)

    def cast(self, array: Array, dtype: _core.DType) -> Array:
        return array.to(self._torch_dtypes[dtype])

    def empty(self, like: Array, shape: tuple[int, ...], dtype: _core.DType) -> Array:
        return like.new_empty(shape, dtype=self._torch_dtypes[dtype])

    def prepare_write(self, name: str, array: Array) -> None:
        if not unwrap_tensor(name, array).is_contiguous() or array.is_neg():
            raise _make_write_error(name)
        self._increment_version(array)

    def needs_zero_unused_rows(self) -> bool:
        return bool(self._is_grad_enabled())

    def check_no_grad(self, name: str, array: Array) -> None:
        if array.requires_grad and self._is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which would be lost: this call has no backward pass for it. "
                "Use torch.no_grad(), or detach the tensor"
            )


_BFLOAT16 = _core.DType.bfloat16
_FP8 = _core.DType.float8_e4m3fn
_frameworks: dict[type, Framework] = {}


def get_framework(name: str, array: Array) -> Framework:
    if framework := _frameworks.get(type(array)):
        return framework
    if isinstance(array, np.ndarray):
        framework = _NumPyFramework()
    elif is_tensor(array):
        framework = _TorchFramework(sys.modules["torch"])
    else:
        raise TypeError(f"{name} is a {type(array).__name__}, but must be a NumPy array or a torch tensor")
    _frameworks[type(array)] = framework
    return framework


def is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")  # if torch has not been imported, `array` cannot be a tensor
    return torch is not None and isinstance(array, torch.Tensor)


def get_gpu(array: Array) -> Gpu:
    return array.get_device() if getattr(array, "is_cuda", False) else None


def view(name: str, array: Array, gpu: Gpu) -> _core.View:
    return (_frameworks.get(type(array)) or get_framework(name, array)).view(name, array, gpu)


def make_output_view(name: str, array: Array, gpu: Gpu) -> _core.View:
    """Returns a view of the caller's array, to which the call then writes."""
    framework = get_framework(name, array)
    output_view = framework.view(name, array, gpu)
    framework.prepare_write(name, array)
    return output_view


def make_weights_view(name: str, array: Array, gpu: Gpu) -> _core.View:
    framework = _frameworks.get(type(array)) or get_framework(name, array)
    return framework.view(name, framework.as_float32(array), gpu)
