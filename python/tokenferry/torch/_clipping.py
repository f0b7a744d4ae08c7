"""Gradient clipping by the norm over all ranks' experts."""

import math
import struct
from typing import Any

import torch
from torch import Tensor, nn

from tokenferry._group import Group
from tokenferry.torch._ddp import DdpGradientMean
from tokenferry.torch._gradients import MEAN_ATTRIBUTE, compute_local_norm
from tokenferry.torch._ownership import find_declarations, find_expert_tensors


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clips the gradients in place by their global 2-norm. Collective.

    The norm covers the dense parameters and one copy of every expert. `torch.nn.utils.clip_grad_norm_` sees
    only this rank's experts, so each rank would scale differently and the dense parameters would diverge.

    Args:
        model: The model, wrapped or not. Its dense gradients must be equal on all ranks, or `DTensor`s.
        max_norm: The maximum norm.

    Returns:
        The norm before clipping, as a scalar tensor that is the same on all ranks.
    """
    expert_groups = {entry.tensor: entry.ownership.group for entry in find_expert_tensors(model)}
    # By what the gradients are sharded over: a group, a mesh or None. A rank without experts takes part too.
    gradients: dict[Any, list[Tensor]] = {ownership.group: [] for *_, ownership in find_declarations(model)}
    device = None
    for parameter in model.parameters():
        device = device or parameter.device
        if parameter.grad is not None:
            key = expert_groups.get(parameter) or getattr(parameter.grad, "device_mesh", None)
            gradients.setdefault(key, []).append(parameter.grad)

    norm = torch.tensor(math.hypot(*(_compute_norm(*item) for item in gradients.items())), device=device)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1).item()
    if scale != 1:
        for tensors in filter(None, gradients.values()):
            torch._foreach_mul_(tensors, scale)
    for module in model.modules():
        if isinstance(mean := vars(module).get(MEAN_ATTRIBUTE), DdpGradientMean):
            mean.watched_gradients = ()  # all ranks have scaled them equally
    return norm


def _compute_norm(sharding: Any, gradients: list[Tensor]) -> float:
    norm = 0.0
    if gradients:
        total: Any = compute_local_norm(gradients)
        norm = float(total if sharding is None or isinstance(sharding, Group) else total.full_tensor())
    if not isinstance(sharding, Group):
        return norm
    gathered = sharding.all_gather(*struct.unpack("q", struct.pack("d", norm)))
    return math.hypot(*(struct.unpack("d", struct.pack("q", *bits))[0] for bits in gathered))
