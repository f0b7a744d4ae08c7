"""Runs this rank's experts of one layer on rows that are grouped by expert."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenferry.transformers._architecture import get_activation, get_up_projection_name

ExpertSliceReader = Callable[[str, int], torch.Tensor]
"""Maps a parameter name and an expert to that expert's slice of the parameter."""

_Weights = tuple[torch.Tensor, torch.Tensor | None]
"""An expert's [out, in] matrix, and its bias."""

_ONEDNN = torch.ops.mkldnn
_TYPICAL_ROWS = 64  # oneDNN chooses a layout for this many rows, and runs any number on it
# oneDNN compiles and caches a kernel for each row count. Arbitrary counts would slow the first prefills and
# use hundreds of megabytes, so counts are rounded up to `_ROW_ALIGNMENT` and split at `_MAX_GEMM_ROWS`.
_ROW_ALIGNMENT, _MAX_GEMM_ROWS = 8, 256


def load_local_experts(
    module: Any,
    experts: Sequence[int],
    read_slice: ExpertSliceReader,
    dtype: torch.dtype,
    device: torch.device,
) -> "PackedExperts | GroupedExperts":
    """Loads the weights of `experts`. transformers' `module` supplies the layout and the activation."""

    def make_reader(projection: str) -> Callable[[int], _Weights]:
        def read_weights(expert: int) -> _Weights:
            matrix = read_slice(projection, expert)
            bias = read_slice(f"{projection}_bias", expert) if module.has_bias else None
            return matrix.T if module.is_transposed else matrix, bias

        return read_weights

    up, down = make_reader(get_up_projection_name(module)), make_reader("down_proj")
    activation = get_activation(module)
    if device.type == "cpu" and _onednn_supports(dtype):
        return PackedExperts(experts, up, activation, down)
    return GroupedExperts(experts, up, activation, down, device)


def _onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    if dtype == torch.bfloat16:
        return bool(_ONEDNN._is_mkldnn_bf16_supported())
    return dtype == torch.float32 or bool(_ONEDNN._is_mkldnn_fp16_supported())


class PackedExperts:
    """Stores each matrix only in oneDNN's blocked layout.

    On a CPU, torch's grouped GEMM is a loop that repacks every matrix in every call. With few rows per
    expert, that costs about as much as the GEMM itself.
    """

    def __init__(
        self,
        experts: Sequence[int],
        up: Callable[[int], _Weights],
        activation: Callable[[torch.Tensor], torch.Tensor],
        down: Callable[[int], _Weights],
    ) -> None:
        def pack_weights(matrix: torch.Tensor, bias: torch.Tensor | None) -> _Weights:
            return _ONEDNN._reorder_linear_weight(matrix.contiguous(), _TYPICAL_ROWS), bias

        self._experts = [(pack_weights(*up(expert)), pack_weights(*down(expert))) for expert in experts]
        self._activation = activation

    def __call__(self, rows: torch.Tensor, counts: list[int], out: torch.Tensor) -> None:
        linear = _ONEDNN._linear_pointwise.default
        start = 0
        for (up, down), count in zip(self._experts, counts, strict=True):
            while count:
                row_count = min(count, _MAX_GEMM_ROWS)
                padded_row_count = (
                    row_count
                    if row_count <= _ROW_ALIGNMENT
                    else -(-row_count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
                )
                # The extra rows belong to the next expert, and their results are discarded.
                block = rows[start : start + padded_row_count]
                if start + padded_row_count > len(rows):
                    block = torch.nn.functional.pad(block, (0, 0, 0, padded_row_count - len(block)))
                result = linear(self._activation(linear(block, *up, "none", [], "")), *down, "none", [], "")
                out[start : start + row_count] = (
                    result if padded_row_count == row_count else result[:row_count]
                )
                start, count = start + row_count, count - row_count


class GroupedExperts:
    """One grouped GEMM for each projection. It has not run on a GPU."""

    def __init__(
        self,
        experts: Sequence[int],
        up: Callable[[int], _Weights],
        activation: Callable[[torch.Tensor], torch.Tensor],
        down: Callable[[int], _Weights],
        device: torch.device,
    ) -> None:
        self._up, self._down = _stack_weights(experts, up, device), _stack_weights(experts, down, device)
        self._activation = activation

    def __call__(self, rows: torch.Tensor, counts: list[int], out: torch.Tensor) -> None:
        if len(rows) == 0:
            return
        sizes = torch.tensor(counts, device=rows.device)
        ends = sizes.cumsum(0, dtype=torch.int32)

        def linear(x: torch.Tensor, matrices: torch.Tensor, biases: torch.Tensor | None) -> torch.Tensor:
            y = torch.nn.functional.grouped_mm(x, matrices.mT, offs=ends)
            return y if biases is None else y + biases.repeat_interleave(sizes, 0, output_size=len(y))

        out.copy_(linear(self._activation(linear(rows, *self._up)), *self._down))


def _stack_weights(
    experts: Sequence[int], read_weights: Callable[[int], _Weights], device: torch.device
) -> _Weights:
    """Fills the stack one expert at a time, so that no second copy of it is ever held."""
    matrices, biases = torch.empty(0), []
    for index, expert in enumerate(experts):
        matrix, bias = read_weights(expert)
        if index == 0:
            matrices = matrix.new_empty(len(experts), *matrix.shape, device=device)
        matrices[index] = matrix
        biases += [] if bias is None else [bias]
    return matrices, torch.stack(biases).to(device) if biases else None
