"""Stops accelerate from saving one rank's experts as if they were the whole model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves

from tokenferry.torch._ownership import ExpertOwnership
from tokenferry.torch._shard import ExpertShard


def guard_accelerate(ownership: ExpertOwnership) -> None:
    """Installs the checks if other ranks own some of the experts, and the program has imported accelerate."""
    if len(ownership.local_experts) < len(ownership.placement) and "accelerate" in sys.modules:
        _install_checks(sys.modules["accelerate"])


@functools.cache
def _install_checks(accelerate: Any) -> None:
    """accelerate's hooks belong to an `Accelerator`, which a model cannot find, so this wraps functions."""

    def check_state(state: Any) -> None:
        shard = next((leaf for leaf in tree_leaves(state) if isinstance(leaf, ExpertShard)), None)
        if shard is not None and accelerate.PartialState().num_processes > 1:
            raise ValueError(
                f"accelerate would save {shard.label.name} with only the main process's experts: "
                "use torch.distributed.checkpoint, or save_pretrained for a transformers model"
            )

    def add_check(owner: Any, name: str, get_state: Callable[..., Any]) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def call_checked(*args: Any, **kwargs: Any) -> Any:
            check_state(get_state(*args, **kwargs))
            return function(*args, **kwargs)

        setattr(owner, name, call_checked)

    # All ranks call `save` for each file. `save_model` deletes the files of an earlier checkpoint first.
    for module in (accelerate.accelerator, accelerate.checkpointing):
        add_check(module, "save", lambda obj, *_, **__: obj)
    add_check(accelerate.Accelerator, "save_model", lambda self, model, *_, **__: model.state_dict())
