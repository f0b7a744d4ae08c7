"""Detects that an activation checkpoint has recomputed a dispatch with other expert ids.

The backward pass would then use the first pass's route with the second pass's rows.
"""

from typing import Any

import torch
from torch import Tensor

from tokenferry._torch.backward import DUMMY_INPUT


def copy_ids(ids: Any) -> Tensor:
    return ids.clone() if isinstance(ids, Tensor) else torch.tensor(ids)


class SavedIds:
    """Keeps the ids twice: as they are, and as a saved tensor, which a checkpoint recomputes."""

    def __init__(self, ids: Tensor) -> None:
        self._ids = ids
        self._node: Any = _SaveTensor.apply(DUMMY_INPUT, ids).grad_fn
        self._checked_task_id = -1

    def check_unchanged(self) -> None:
        """Call it in a backward pass. It triggers the recomputation, if that has not run yet."""
        task_id = torch._C._current_graph_task_id()
        if self._node is None or task_id == self._checked_task_id:  # a checkpoint allows one unpack per pass
            return
        self._checked_task_id = task_id
        (ids,) = self._node.saved_tensors
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._node = None
        message = (
            "an activation checkpoint recomputed a dispatch with other topk_ids than in the forward pass: "
            "compute the routing outside the checkpoint, or make it deterministic"
        )
        if ids.is_cuda and torch.cuda.is_current_stream_capturing():
            torch._assert_async((ids == self._ids).all(), message)
        elif not torch.equal(ids, self._ids):
            raise RuntimeError(message)


class _SaveTensor(torch.autograd.Function):
    """Only holds a saved tensor. Nothing depends on its result, so it has no backward pass."""

    @staticmethod
    def forward(ctx: Any, dummy_input: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return dummy_input.new_empty(0)
