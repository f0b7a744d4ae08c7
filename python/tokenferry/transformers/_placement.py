"""Maps each layer's experts to the physical experts of one shared exchange."""

from typing import Any

import numpy as np
import torch

from tokenferry._balance import make_default_placement


class Placement:
    """The exchange's experts are *physical experts*, each on a fixed rank. Each layer maps its own to them.

    A rank's experts use its first physical ids, in ascending order. If all layers have the same placement, an
    expert's physical id equals its id.
    """

    def __init__(self, placement: Any, layer_count: int, expert_count: int, rank_count: int) -> None:
        checked_owners = (
            make_default_placement(expert_count, rank_count)
            if placement is None
            else _convert_placement(placement, layer_count, expert_count, rank_count)
        )
        self.owners = np.broadcast_to(checked_owners, (layer_count, expert_count))
        self.physical_ids: Any = None
        """[layers, experts]: each expert's physical id, or None if that equals its id."""
        self.physical_owners: list[int] = self.owners[0].tolist()
        if (self.owners != self.owners[0]).any():
            physical_counts = np.max(
                [np.bincount(owners, minlength=rank_count) for owners in self.owners], axis=0
            )
            self.physical_owners = np.repeat(np.arange(rank_count), physical_counts).tolist()
            first_physical_ids = np.cumsum(physical_counts) - physical_counts
            self.physical_ids = np.empty((layer_count, expert_count), np.int64)
            for layer_physical_ids, owners in zip(self.physical_ids, self.owners, strict=True):
                order = np.argsort(owners, kind="stable")
                sorted_owners = owners[order]
                layer_physical_ids[order] = (
                    first_physical_ids[sorted_owners]
                    + np.arange(expert_count)
                    - np.searchsorted(sorted_owners, sorted_owners)
                )

    def make_physical_ids(self, device: Any) -> torch.Tensor | None:
        return None if self.physical_ids is None else torch.tensor(self.physical_ids, device=device)

    def get_local_experts(self, rank: int, layer: int) -> list[int]:
        return list(np.flatnonzero(self.owners[layer] == rank).tolist())


def _convert_placement(placement: Any, layer_count: int, expert_count: int, rank_count: int) -> Any:
    try:
        owners = np.array(placement.tolist() if hasattr(placement, "tolist") else placement)
    except ValueError:
        raise ValueError("the layers of placement differ in length") from None
    if owners.size and owners.dtype.kind not in "iu":
        raise TypeError(f"placement must list a rank for each expert, but is {placement!r:.60}")
    if owners.shape not in ((expert_count,), (layer_count, expert_count)):
        raise ValueError(
            f"placement has shape {owners.shape}, but must be ({expert_count},), "
            f"with a rank for each expert, or ({layer_count}, {expert_count}), "
            "with a row for each layer that has experts"
        )
    if len(invalid_indices := np.argwhere((owners < 0) | (owners >= rank_count))):
        raise ValueError(
            f"placement{invalid_indices[0].tolist()} is {owners[tuple(invalid_indices[0])]}, "
            f"but the ranks are 0 to {rank_count - 1}"
        )
    return owners.astype(np.int64)
