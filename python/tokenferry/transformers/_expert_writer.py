"""Writes one layer's experts to a safetensors file, to which each rank adds the bytes of its own."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from tokenferry.transformers._architecture import Architecture
from tokenferry.transformers._checkpoint import FLOAT_DTYPES
from tokenferry.transformers._expert_reader import replace_expert_id

_DTYPE_NAMES = {dtype: name for name, dtype in FLOAT_DTYPES.items()}


class ExpertWriter:
    """The safetensors library writes only whole tensors, but a fused tensor has the experts of all ranks.

    `tensors` maps each name in the model to the stack of `expert_ids`. With `is_original_format`, the
    file has the keys and the layout of the checkpoint that was loaded.
    """

    def __init__(
        self,
        architecture: Architecture,
        tensors: Mapping[str, torch.Tensor],
        expert_ids: Sequence[int],
        is_original_format: bool,
    ) -> None:
        self._architecture, self._tensors, self._is_original_format = (
            architecture,
            tensors,
            is_original_format,
        )
        self._expert_ids = expert_ids
        self._entries: dict[str, Any] = {}
        self._byte_count = 0
        self._offsets: dict[tuple[str, int], int] = {}
        expert_count = architecture.num_experts
        for name, tensor in tensors.items():
            for key, part in self._convert(name, tensor.new_empty(tensor.shape[1:], device="meta")).items():
                for expert in range(expert_count):
                    self._offsets[key, expert] = self._byte_count + expert * part.nbytes
                if part.ndim == tensor.ndim:
                    self._add_entry(key, (expert_count, *part.shape[1:]), part.dtype)
                else:
                    for expert in range(expert_count):
                        self._add_entry(replace_expert_id(key, expert), part.shape, part.dtype)
        header = json.dumps({"__metadata__": {"format": "pt"}} | self._entries).encode()
        header += b" " * (-len(header) % 8)
        self._header = len(header).to_bytes(8, "little") + header

    def create_file(self, path: Path) -> None:
        path.write_bytes(self._header)

    def write_experts(self, path: Path) -> None:
        with path.open("r+b") as file:
            for name, tensor in self._tensors.items():
                for expert, weights in zip(self._expert_ids, tensor, strict=True):
                    for key, part in self._convert(name, weights.cpu()).items():
                        file.seek(len(self._header) + self._offsets[key, expert])
                        file.write(part.contiguous().view(torch.uint8).numpy().data)

    def _convert(self, name: str, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the tensors that a checkpoint would have for `name` if `weights` were its only expert."""
        parts = {name: weights[None]}
        if self._is_original_format:
            parts = revert_weight_conversion(self._architecture.meta_model, parts)
        return parts

    def _add_entry(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        start, self._byte_count = self._byte_count, self._byte_count + math.prod(shape) * dtype.itemsize
        self._entries[key] = {
            "dtype": _DTYPE_NAMES[dtype],
            "shape": list(shape),
            "data_offsets": [start, self._byte_count],
        }
