"""transformers' `Trainer`, with the steps replaced that assume every rank has the whole model."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from transformers.trainer import SCHEDULER_NAME

from tokenferry.torch import clip_grad_norm_
from tokenferry.transformers._model_loader import ModelLoader
from tokenferry.transformers._trainer_guard import TrainerGuard, has_trainable_experts

_OPTIMIZER_DIRECTORY = "optimizer"


class Trainer(transformers.Trainer):
    """`transformers.Trainer` for a model from `from_pretrained(..., trainable=True)`. Collective.

    It clips by the norm over all ranks' experts, and saves all of them with their optimizer state. Training
    can resume from its checkpoints on another number of ranks, or with another placement.

    Args:
        model: The model, or a `PeftModel` of it.
        args: The `TrainingArguments`. `output_dir` must be on a file system that all ranks share.
        *positional: The other arguments of `transformers.Trainer`.
        **keywords: The other arguments of `transformers.Trainer`.

    Raises:
        ValueError: `model` was not loaded with `trainable=True`, there is no process group, or `args` has
            `fp16`, `fsdp`, `deepspeed`, `save_on_each_node` or `auto_find_batch_size`.
    """

    model: Any
    lr_scheduler: Any

    def __init__(self, model: Any, args: Any = None, *positional: Any, **keywords: Any) -> None:
        guard = getattr(model, "is_distributed_loading_by_transformers", None)
        if not isinstance(guard, TrainerGuard):
            raise ValueError("model must come from tokenferry.transformers.from_pretrained(trainable=True)")
        # With the first or the last of these, one rank could skip or repeat a step on its own.
        for option in ("fp16", "fsdp", "deepspeed", "save_on_each_node", "auto_find_batch_size"):
            if getattr(args, option, None):
                raise ValueError(
                    f"TrainingArguments has {option}, which is not supported with sharded experts"
                )
        guard.is_trainer_expert_aware = True
        try:
            super().__init__(model, args, *positional, **keywords)
        finally:
            guard.is_trainer_expert_aware = False
        self.is_distributed_loading_by_transformers = False

    def _clip_grad_norm(self, model: Any) -> torch.Tensor:
        return clip_grad_norm_(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return clip_grad_norm_(model, float("inf")) if grad_norm is None else grad_norm

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.args.should_save:
            super()._save(output_dir, state_dict)
        elif not self._has_adapter():
            self.model.save_pretrained(output_dir or self.args.output_dir, is_main_process=False)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._has_adapter():
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        if self._has_adapter():
            super()._load_best_model()
        else:
            self._load_weights(str(self.state.best_model_checkpoint))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not has_trainable_experts(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        state = get_optimizer_state_dict(self.model, self._get_optimizer())
        dcp.save(state, checkpoint_id=Path(output_dir) / _OPTIMIZER_DIRECTORY)  # type: ignore[attr-defined]
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER_NAME)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (Path(checkpoint) / _OPTIMIZER_DIRECTORY).is_dir():
            return super()._load_optimizer_and_scheduler(checkpoint)
        state = get_optimizer_state_dict(self.model, self._get_optimizer())
        dcp.load(state, checkpoint_id=Path(checkpoint) / _OPTIMIZER_DIRECTORY)  # type: ignore[attr-defined]
        set_optimizer_state_dict(self.model, self._get_optimizer(), state)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint) / SCHEDULER_NAME))

    def _has_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")

    def _get_optimizer(self) -> Any:
        """accelerate's wrapper has no hooks, and skips a step while gradients accumulate."""
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _load_weights(self, directory: str) -> None:
        model = self.model
        options = {"config": model.config, "dtype": model.dtype}
        with contextlib.ExitStack() as files:
            loader = ModelLoader(directory, model._expert_auto_class, options, files)
            state = loader.load_dense_model().state_dict()
            dense_keys = state.keys() - loader.architecture.expert_shapes.keys()
            model.load_state_dict({key: state[key] for key in dense_keys}, strict=False)
            loader.read_expert_parameters(model)
