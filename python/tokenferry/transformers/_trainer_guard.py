"""Stops transformers' own `Trainer` from training a model that it would handle incorrectly."""

from typing import Any

import torch.distributed as dist

from tokenferry.torch import get_expert_parameters


def has_trainable_experts(model: Any) -> bool:
    return any(parameter.requires_grad for parameter in get_expert_parameters(model).values())


class TrainerGuard:
    """The value of `model.is_distributed_loading_by_transformers`, which only `Trainer.__init__` tests.

    It is false, so that `Trainer` wraps the model in DDP, or it raises. transformers has no other way for a
    model to reject a trainer.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.is_trainer_expert_aware = False

    def __bool__(self) -> bool:
        rank_count = self._model.expert_exchange.group.size
        if rank_count > 1 and not dist.is_initialized():
            raise ValueError(
                f"the experts are sharded over {rank_count} ranks, but Trainer has no process group: "
                "launch with torchrun or accelerate, and on CPUs pass use_cpu=True"
            )
        trains_only_adapter = hasattr(self._model, "peft_config") and not has_trainable_experts(self._model)
        if rank_count > 1 and not (self.is_trainer_expert_aware or trains_only_adapter):
            raise ValueError(
                "transformers.Trainer would clip and save only one rank's experts: "
                "use tokenferry.transformers.Trainer, or train a LoRA adapter"
            )
        return False
