"""Reads single experts from a checkpoint, using transformers' rules for renaming and converting weights."""

import re
from collections import defaultdict
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tokenferry.transformers._architecture import Architecture
from tokenferry.transformers._checkpoint import Checkpoint
from tokenferry.transformers._quantized_checkpoint import DequantizedCheckpoint

_LAST_NUMBER = re.compile(r".*\.(\d+)\.")


class ExpertReader:
    """A *target* is a tensor of the model that stacks experts.

    It is made from one or more *sources*, such as the gate and the up projection. A source is stored either
    fused, under one key, or under a key per expert.
    """

    def __init__(
        self, checkpoint: Checkpoint | DequantizedCheckpoint, architecture: Architecture, key_mapping: Any
    ) -> None:
        self._checkpoint, self._architecture = checkpoint, architecture
        model = architecture.meta_model
        rules = get_model_conversion_mapping(model, key_mapping)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}

        self._dense_tensors: dict[str, Any] = {}
        self._sources: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
        names = model.state_dict()
        for key, tensor in checkpoint.lazy_tensors.items():
            target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
            if target not in names and key in names:
                target, pattern = key, None
            if target in names and names[target].is_floating_point() and checkpoint.is_quantized(key):
                raise ValueError(f"{key} in {checkpoint.name} is quantised in an unsupported format")
            if target in architecture.expert_shapes:
                self._sources[target][pattern].append(key)
            else:
                self._dense_tensors[key] = tensor
        # transformers reverses these when it saves a model.
        model._weight_conversions = [rule for rule in rules if rule.was_used()]
        for target in architecture.expert_shapes:
            self._sort_and_check_sources(target)

    def make_dense_state_dict(self) -> dict[str, Any]:
        """Returns a complete state dict in which each target is a single zero with strides of 0."""
        architecture = self._architecture
        zero = torch.zeros((), dtype=architecture.dtype)
        return self._dense_tensors | {
            target: zero.expand(architecture.num_experts, *shape)
            for target, shape in architecture.expert_shapes.items()
        }

    def read_expert(self, target: str, expert: int) -> torch.Tensor:
        parts: dict[Any, Any] = {
            pattern: [
                self._checkpoint.read_slice(keys[0], expert)
                if self._is_fused(target, keys)
                else self._checkpoint.read(keys[expert])
            ]
            for pattern, keys in self._sources[target].items()
        }
        if converter := self._converters.get(next(iter(parts))):
            model = self._architecture.meta_model
            for operation in converter.operations:
                parts = operation.convert(
                    parts,
                    source_patterns=converter.source_patterns,
                    target_patterns=converter.target_patterns,
                    full_layer_name=target,
                    model=model,
                    config=model.config,
                )
        tensors = [part[0] if isinstance(part, list) else part for part in parts.values()]
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if shapes != [expected := (1, *self._architecture.expert_shapes[target])]:
            raise ValueError(
                f"{self._checkpoint.name} gives {shapes} for expert {expert} of {target}, "
                f"but its configuration requires {expected}"
            )
        result: torch.Tensor = tensors[0][0]
        return result.to(self._architecture.dtype)

    def _is_fused(self, target: str, keys: list[str]) -> bool:
        return len(self._checkpoint.get_shape(keys[0])) > len(self._architecture.expert_shapes[target])

    def _sort_and_check_sources(self, target: str) -> None:
        checkpoint, expert_count = self._checkpoint, self._architecture.num_experts
        if not self._sources[target]:
            raise ValueError(f"{checkpoint.name} has no weights for {target}")
        for keys in self._sources[target].values():
            if self._is_fused(target, keys):
                expert_ids = [expert for key in keys for expert in range(checkpoint.get_shape(key)[0])]
            else:
                keys.sort(key=_parse_expert_id)
                expert_ids = [_parse_expert_id(key) for key in keys]
            if expert_ids != list(range(expert_count)):
                raise ValueError(
                    f"{checkpoint.name} has {len(expert_ids)} experts in tensors like {keys[0]}, "
                    f"but its configuration requires experts 0 to {expert_count - 1}"
                )


def replace_expert_id(key: str, expert: int) -> str:
    match = _LAST_NUMBER.match(key)
    assert match is not None
    return f"{key[: match.start(1)]}{expert}{key[match.end(1) :]}"


def _parse_expert_id(key: str) -> int:
    match = _LAST_NUMBER.match(key)
    return int(match[1]) if match else -1
