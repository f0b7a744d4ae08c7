"""Baseline for ranks on one device in plain PyTorch: sort, gather, weighted sum.

It takes the tokens of all ranks as one tensor, which is its best case. A stable sort by expert then yields
the rows of each rank in tokenferry's order, concatenated by rank.
"""

import torch


def dispatch(
    x: torch.Tensor, ids: torch.Tensor, expert_count: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the rows, the end offset of each expert, and the row index of each (token, slot)."""
    by_expert, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(
        by_expert, torch.arange(expert_count, dtype=ids.dtype, device=ids.device), right=True
    )
    row_indices = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    return x.index_select(0, order // ids.shape[1]), ends, row_indices.view_as(ids)


def combine_with_embedding_bag(
    y: torch.Tensor, row_indices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    return torch.nn.functional.embedding_bag(
        row_indices, y, mode="sum", per_sample_weights=weights.to(y.dtype)
    )


def combine_by_sums(y: torch.Tensor, row_indices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The form that torch.compile fuses into one kernel."""
    return (y[row_indices] * weights.unsqueeze(-1)).sum(1).to(y.dtype)
