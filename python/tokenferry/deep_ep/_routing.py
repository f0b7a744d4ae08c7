"""The routing of a normal dispatch, from `topk_idx` and `is_token_in_rank`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tokenferry import _core
from tokenferry._layout import compute_native_layout
from tokenferry.deep_ep._ranks import compute_owner_ranks
from tokenferry.deep_ep._tensors import detach_tensor, to_tensor

_INVALID_ID = -2  # fails the dispatch on every rank


class Routing(NamedTuple):
    ids: Tensor
    """[T, K]: the ids that the dispatch sends."""
    mask: Tensor | None
    """The `is_token_in_rank` of `ids`, or None if the caller's may be out of date."""
    conflicts: Tensor | None = None
    """[T, 1] bool: the mask sends the token to a rank that has none of its experts. Its `ids` are invalid."""


class _LayoutRecord(NamedTuple):
    topk_idx: Tensor
    expert_count: int
    ids_version: int | None  # None for an inference tensor, which has no version counter
    mask_version: int


def compute_layout(topk_idx: Tensor, expert_count: int, rank_count: int) -> _core.Layout:
    return compute_native_layout(topk_idx, expert_count, rank_count, validate=False)[0]


def compute_mask(topk_idx: Tensor, expert_count: int, rank_count: int) -> Tensor:
    return to_tensor(compute_layout(topk_idx, expert_count, rank_count).is_token_in_rank)


def apply_mask(ids: Tensor, mask: Tensor, expert_count: int) -> Routing:
    """Sets to -1 the slots whose rank `mask` leaves out. It reads no value on the host."""
    owners = compute_owner_ranks(ids, expert_count, mask.shape[1])
    # The added column is for -1 and for invalid ids, which are kept so that the dispatch reports them.
    padded_mask = torch.nn.functional.pad(mask, (0, 1), value=True)
    conflicts = padded_mask.scatter(1, owners, False)[:, :-1].any(1, keepdim=True)
    masked_ids = torch.where(padded_mask.gather(1, owners), ids, -1).masked_fill_(conflicts, _INVALID_ID)
    return Routing(masked_ids, mask, conflicts)


class RoutingResolver:
    """Remembers which masks came from `get_dispatch_layout`, so that a dispatch need not compare them."""

    def __init__(self, rank_count: int) -> None:
        self._rank_count = rank_count
        self._records: Any = WeakIdKeyDictionary()  # from mask to _LayoutRecord

    def create_layout(self, topk_idx: Tensor, expert_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `num_tokens_per_rank`, `num_tokens_per_expert` and `is_token_in_rank`."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # the mask needs a version counter, to detect in-place edits
                return self.create_layout(topk_idx, expert_count)
        layout = compute_layout(detach_tensor("topk_idx", topk_idx), expert_count, self._rank_count)
        mask = to_tensor(layout.is_token_in_rank)
        ids_version = None if topk_idx.is_inference() else topk_idx._version
        self._records[mask] = _LayoutRecord(topk_idx, expert_count, ids_version, mask._version)
        return to_tensor(layout.tokens_per_rank), to_tensor(layout.tokens_per_expert), mask

    def route_by_ids(self, topk_idx: Tensor, mask: Tensor, expert_count: int) -> Routing:
        """Routes by `topk_idx`, restricted by `mask`. Never waits for a GPU.

        A mask that `create_layout` computed from `topk_idx` is ignored unless it has been modified since.
        """
        record = self._records.get(mask)
        if (
            record is not None
            and record.topk_idx is topk_idx
            and record.mask_version == mask._version
            and record.expert_count == expert_count
        ):
            unchanged = record.ids_version is not None and record.ids_version == topk_idx._version
            return Routing(topk_idx, mask if unchanged else None)
        ids = detach_tensor("topk_idx", topk_idx)
        self._check_mask(mask, len(ids))
        if ids.device != mask.device:
            raise ValueError(f"is_token_in_rank is on {mask.device}, but topk_idx is on {ids.device}")
        if ids.is_cpu and torch.equal(compute_mask(ids, expert_count, self._rank_count), mask):
            return Routing(ids, mask)
        return apply_mask(ids, mask, expert_count)

    def route_by_mask(self, mask: Tensor) -> Routing:
        """Routes by `mask` alone, for an exchange with one expert on each rank.

        It waits for the GPU, as the reduction of the expert counts in the same call does.
        """
        self._check_mask(mask, len(mask))
        record = self._records.get(mask)
        if record is not None and record.topk_idx.numel() > 0:
            # The layout counts an invalid id as -1, and this dispatch never sees the ids.
            for expert_id in map(int, record.topk_idx.aminmax()):
                if not -1 <= expert_id < record.expert_count:
                    raise ValueError(
                        f"get_dispatch_layout got expert id {expert_id}, "
                        f"but an id must be between -1 and {record.expert_count - 1}"
                    )
        return Routing(torch.where(mask, torch.arange(self._rank_count, device=mask.device), -1), mask)

    def _check_mask(self, mask: Tensor, token_count: int) -> None:
        if mask.dtype != torch.bool or mask.shape != (token_count, self._rank_count):
            raise ValueError(
                f"is_token_in_rank is {mask.dtype} of shape {tuple(mask.shape)}, but must be bool of "
                f"(tokens, ranks) = ({token_count}, {self._rank_count})"
            )
