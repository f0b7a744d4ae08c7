"""Validates the caller's tensors, and converts them to the core's views."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenferry import _core
from tokenferry._exchange_cache import ExchangeShape
from tokenferry._interop import arguments as _arguments
from tokenferry._interop.arrays import get_framework, make_weights_view, view
from tokenferry._interop.devices import Gpu

Tokens = Tensor | tuple[Tensor, Tensor]
"""Rows, or a pair (payload, scales)."""

Bias = Tensor | tuple[Tensor, Tensor] | None

TORCH = get_framework("a tensor", torch.empty(0))
_BFLOAT16 = _core.DType.bfloat16.value
_DTYPE_CODES = {getattr(torch, name): _core.DType[name].value for name in _arguments.ROW_DTYPES}


to_tensor: Callable[[_core.Array], Tensor] = TORCH.from_native


def detach_tensor(name: str, tensor: Any, dimensions: int = 2) -> Tensor:
    """Checks the type and dimensions, then detaches: callers supply their own autograd functions."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a torch tensor")
    if tensor.ndim != dimensions:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must have {dimensions} dimensions")
    return tensor.detach() if tensor.requires_grad else tensor


def detach_tokens(x: Tokens) -> Any:
    if not isinstance(x, tuple):
        return detach_tensor("x", x)
    if len(x) != 2:
        raise ValueError(f"x is a tuple of {len(x)}, but must be rows or a pair (payload, scales)")
    return detach_tensor("the payload", x[0]), detach_tensor("scales", x[1])


def make_token_views(x: Tokens, gpu: Gpu) -> tuple[_core.View, _core.View | None]:
    """Returns views of the rows and scales. The core supports their dtypes, so no cast to bytes is needed."""
    if not isinstance(x, tuple):
        return TORCH.view("x", x, gpu), None
    return TORCH.view("the payload", x[0], gpu), TORCH.view("scales", x[1], gpu)


def detach_bias(bias: Bias) -> Any:
    if isinstance(bias, tuple):
        return tuple([None if tensor is None else detach_tensor("bias", tensor) for tensor in bias])
    return None if bias is None else detach_tensor("bias", bias)


def check_positive(name: str, value: Any) -> int:
    if (number := _arguments.check_integer(name, value)) < 1:
        raise ValueError(f"{name} is {number}, but must be at least 1")
    return number


def check_counters(counters: Any, expert_count: int, gpu: Gpu) -> None:
    name = "cumulative_local_expert_recv_stats"
    counters = detach_tensor(name, counters, 1)
    if counters.shape[0] != expert_count or counters.get_device() != (-1 if gpu is None else gpu):
        raise ValueError(
            f"{name} must have an entry for each of {expert_count} local experts, on the device of x"
        )
    if counters.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {counters.dtype}, but must be int32 or int64")


class DispatchInput:
    """One rank's arguments of a dispatch. The constructor validates them before a round starts."""

    __slots__ = ("_ids", "_rows", "_scales", "_weights", "_x", "ids", "shape", "token_count")

    ids: Tensor

    def __init__(self, x: Tokens, ids: Any, weights: Any, expert_count: Any) -> None:
        detached, ids = detach_tokens(x), detach_tensor("topk_idx", ids)
        rows, dtype = (
            (detached[0], _BFLOAT16)
            if isinstance(detached, tuple)
            else (detached, _DTYPE_CODES.get(detached.dtype))
        )
        if dtype is None:
            raise TypeError(
                f"x is {rows.dtype}, but must be bfloat16, float16, float32 or a pair with scales"
            )
        gpu = rows.get_device() if rows.is_cuda else None
        self.token_count, topk = ids.shape
        self.shape = ExchangeShape(
            check_positive("num_experts", expert_count), rows.shape[1], topk, dtype, gpu
        )
        self._rows, self._scales = make_token_views(detached, gpu)
        self._ids = view("topk_idx", ids, gpu)
        self._weights = (
            None
            if weights is None
            else make_weights_view("topk_weights", detach_tensor("topk_weights", weights), gpu)
        )
        self._x, self.ids = detached, ids

    def get_native_args(
        self, quantization: _core.Quantization = _core.Quantization.none
    ) -> tuple[Any, Any, Any, Any, Any]:
        """Returns the leading arguments of the core's dispatch."""
        return self._rows, self._scales, quantization, self._ids, self._weights

    def check_token_limit(self, name: str, token_limit: Any) -> int:
        if self.token_count > (max_tokens := check_positive(name, token_limit)):
            raise ValueError(f"there are {self.token_count} tokens, but {name} is {max_tokens}")
        return max_tokens

    def copy_without_rows(self) -> "DispatchInput":
        """Returns the same ids and weights, with rows of zero bytes."""
        inputs = copy.copy(self)
        empty_rows = self.ids.new_empty(self.token_count, 0, dtype=torch.uint8)
        inputs._rows, inputs._scales = make_token_views((empty_rows, empty_rows), self.shape.gpu)
        return inputs

    def make_empty(self) -> "DispatchInput":
        x = self._x
        empty_x = (x[0][:0], x[1][:0]) if isinstance(x, tuple) else x[:0]
        return DispatchInput(empty_x, self.ids[:0], None, self.shape.expert_count)
