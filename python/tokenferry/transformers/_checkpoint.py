"""Reads single tensors and slices from a safetensors checkpoint, without loading anything else."""

import contextlib
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class Checkpoint(contextlib.ExitStack):
    def __init__(self, name_or_path: str, hub_options: dict[str, Any]) -> None:
        super().__init__()
        self.name = name_or_path
        self.lazy_tensors: dict[str, Any] = {}
        """Memory-mapped tensors, as transformers loads them. The ranks of a host share their pages."""
        self._files: dict[str, tuple[str, Any]] = {}
        for path in _find_files(name_or_path, hub_options):
            mapped = self.enter_context(safe_open(path, "pt"))
            unmapped = self.enter_context(safe_open(path, "pt", backend="pread"))
            for key in mapped.keys():  # noqa: SIM118
                self.lazy_tensors[key] = mapped.get_slice(key)
                self._files[key] = path, unmapped

    def get_shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.lazy_tensors[key].get_shape())

    def get_float_dtype(self, key: str) -> torch.dtype | None:
        """Returns the tensor's dtype, or None for integers and 8-bit floats."""
        return FLOAT_DTYPES.get(self.lazy_tensors[key].get_dtype())

    def is_quantized(self, key: str) -> bool:
        """Returns whether the tensor has 8 bits per element, or fewer."""
        return bool(self.lazy_tensors[key].get_dtype().startswith(("I8", "U8", "F8", "F6", "F4")))

    def read(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[key][1].get_tensor(key)
        return tensor

    def read_slice(self, key: str, index: int) -> torch.Tensor:
        """Returns `tensor[index : index + 1]`."""
        # The pread backend reads the whole tensor, and a persistent mapping keeps the pages resident.
        with safe_open(self._files[key][0], "pt") as file:
            tensor: torch.Tensor = file.get_slice(key)[index : index + 1].clone()
        return tensor


def _find_files(name_or_path: str, hub_options: dict[str, Any]) -> list[str]:
    def find_file(name: str) -> str | None:
        return cached_file(name_or_path, name, _raise_exceptions_for_missing_entries=False, **hub_options)

    if single_file := find_file(SAFE_WEIGHTS_NAME):
        return [single_file]
    if index := find_file(SAFE_WEIGHTS_INDEX_NAME):
        return list(get_checkpoint_shard_files(name_or_path, index, **hub_options)[0])  # type: ignore[no-untyped-call]
    raise FileNotFoundError(
        f"{name_or_path} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}. "
        "Only safetensors can be read one expert at a time: save the model again with transformers"
    )
