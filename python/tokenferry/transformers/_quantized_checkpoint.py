"""Presents an MXFP4 or block-FP8 checkpoint as an unquantised one, with transformers' converters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tokenferry.transformers._checkpoint import Checkpoint

_MXFP4_BLOCK_SIZE = 32


@dataclasses.dataclass
class _QuantizedTensor:
    """Like a slice of safetensors, it reads nothing until it is indexed."""

    checkpoint: Checkpoint
    stored_keys: tuple[str, str]
    """The keys of the values and of their scales."""
    shape: tuple[int, ...]
    dequantize: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.dequantize(*map(self.checkpoint.read, self.stored_keys))[index]

    def read_slice(self, index: int) -> torch.Tensor:
        return self.dequantize(*(self.checkpoint.read_slice(key, index) for key in self.stored_keys))


class DequantizedCheckpoint:
    """Has the interface of `Checkpoint`. A tensor or slice is dequantised to `dtype` when it is read."""

    def __init__(self, checkpoint: Checkpoint, quantization: dict[str, Any], dtype: torch.dtype) -> None:
        self.name, self._checkpoint, self._dtype = checkpoint.name, checkpoint, dtype
        if (method := quantization.get("quant_method")) == "mxfp4":
            self._quantized = self._find_mxfp4_tensors()
        elif method == "fp8":
            self._quantized = self._find_fp8_tensors(quantization.get("weight_block_size", (128, 128)))
        else:
            raise ValueError(
                f"{self.name} is quantised with quant_method {method!r}, "
                "but only 'mxfp4' and 'fp8' are supported"
            )
        stored_keys = {key for tensor in self._quantized.values() for key in tensor.stored_keys}
        self.lazy_tensors: dict[str, Any] = {
            key: tensor
            for key, tensor in checkpoint.lazy_tensors.items()
            if key not in stored_keys and not key.endswith("activation_scale")
        } | self._quantized

    def get_shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.lazy_tensors[key].get_shape())

    def is_quantized(self, key: str) -> bool:
        return key not in self._quantized and self._checkpoint.is_quantized(key)

    def read(self, key: str) -> torch.Tensor:
        return self._quantized[key][...] if key in self._quantized else self._checkpoint.read(key)

    def read_slice(self, key: str, index: int) -> torch.Tensor:
        if key in self._quantized:
            return self._quantized[key].read_slice(index)
        return self._checkpoint.read_slice(key, index)

    def _find_mxfp4_tensors(self) -> dict[str, _QuantizedTensor]:
        def dequantize(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            # The scales have the exponent range of float32, which float16 lacks.
            return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16).to(self._dtype)

        tensors = {}
        for key in self._checkpoint.lazy_tensors:
            if key.endswith("_blocks"):
                name = key.removesuffix("_blocks")
                expert_count, out_features, block_count, _ = self._checkpoint.get_shape(key)
                self._check_scales(key, f"{name}_scales", (expert_count, out_features, block_count))
                shape = expert_count, block_count * _MXFP4_BLOCK_SIZE, out_features
                tensors[name] = _QuantizedTensor(self._checkpoint, (key, f"{name}_scales"), shape, dequantize)
        return tensors

    def _find_fp8_tensors(self, block_shape: Any) -> dict[str, _QuantizedTensor]:
        if block_shape is None:
            raise ValueError(f"{self.name} has no weight_block_size, but only block FP8 is supported")
        converter = Fp8Dequantize(None)  # type: ignore[no-untyped-call]

        def dequantize(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            # The converter divides the matrix evenly among the scales, so partial blocks need padding.
            rows, columns = values.shape[-2:]
            padding = 0, -columns % block_shape[1], 0, -rows % block_shape[0]
            padded = torch.nn.functional.pad(values.view(torch.uint8), padding).view(values.dtype)
            return converter._dequantize_one(padded, scales, self._dtype)[..., :rows, :columns].contiguous()

        tensors = {}
        for key, tensor in self._checkpoint.lazy_tensors.items():
            if tensor.get_dtype() == "F8_E4M3":
                *expert_dimensions, rows, columns = shape = self._checkpoint.get_shape(key)
                block_counts = -(-rows // block_shape[0]), -(-columns // block_shape[1])
                self._check_scales(key, f"{key}_scale_inv", (*expert_dimensions, *block_counts))
                tensors[key] = _QuantizedTensor(
                    self._checkpoint, (key, f"{key}_scale_inv"), shape, dequantize
                )
        return tensors

    def _check_scales(self, key: str, scales_key: str, expected_shape: tuple[int, ...]) -> None:
        if scales_key not in self._checkpoint.lazy_tensors:
            raise ValueError(f"{key} in {self.name} is quantised, but there is no {scales_key}")
        if (shape := self._checkpoint.get_shape(scales_key)) != expected_shape:
            raise ValueError(
                f"{scales_key} in {self.name} has shape {shape}, but its blocks require {expected_shape}"
            )
