"""peft's LoRA layer for a parameter that stacks only this rank's experts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import layer

from tokenferry.torch import ExpertOwnership, get_ownership


class ParamWrapper(layer.ParamWrapper):
    """Has factors for all experts, and applies those of the local ones. peft tests for this class name."""

    def _get_ownership(self) -> ExpertOwnership:
        ownership = get_ownership(self.get_base_layer())
        assert ownership is not None
        return ownership

    def _get_in_out_features(self, module: Any) -> Any:
        if self.get_param().ndim != 3:  # type: ignore[no-untyped-call]
            raise ValueError(f"LoRA cannot target {self.parameter_name}, which is a bias of the experts")
        features = super()._get_in_out_features(module)
        self.num_experts = len(self._get_ownership().placement)
        return features

    def get_delta_factors(self, adapter_name: str) -> Any:
        left, right, scaling = super().get_delta_factors(adapter_name)  # type: ignore[no-untyped-call]
        expert_ids = list(self._get_ownership().local_experts)
        return left[expert_ids], right[expert_ids], scaling

    @contextlib.contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        """Passes the factors to the experts. peft would add their product to a copy of every matrix."""
        factors: Any = self.get_base_layer().lora_factors
        factors[self.parameter_name] = [
            self.get_delta_factors(adapter) for adapter in active_adapters if adapter in self.lora_A
        ]
        try:
            yield
        finally:
            del factors[self.parameter_name]

    def get_delta_weight(self, adapter_name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        left, right, scaling = self.get_delta_factors(adapter_name)
        delta: torch.Tensor = (left @ right * scaling).to(left.dtype)
        return delta
