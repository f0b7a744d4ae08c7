"""Keeps the ranks on one exchange, so that ranks whose calls differ get an error instead of a timeout.

Every collective call starts with a round on the current exchange: the call's own round, an abort if its
arguments are invalid, or a switch round if it needs another exchange. The core compares the ranks' calls in
that round. The current exchange changes only after all ranks have agreed on the next one.
"""

import enum
from typing import NamedTuple

import torch

from tokenferry._errors import PeerError, format_abort_reason
from tokenferry._exchange import Exchange
from tokenferry._exchange_cache import describe_shape
from tokenferry._group import Group


class Mode(enum.IntEnum):
    NORMAL = enum.auto()
    LOW_LATENCY = enum.auto()
    ELASTIC = enum.auto()
    EXPERT_COUNTS = enum.auto()
    BARRIER = enum.auto()


class Request(NamedTuple):
    """Identifies a call's exchange. All ranks must pass equal requests to `Sequencer.agree_on_request`."""

    mode: int
    expert_count: int = 0
    hidden: int = 0
    topk: int = 0
    dtype: int = 0
    on_gpu: int = 0
    token_limit: int = 0
    """The caller's limit on the tokens of each rank, or 0."""
    exchange_id: int = 0
    """The exchange of the call's handle, or 0 for a call without a handle."""

    def describe(self) -> str:
        if self.mode == Mode.BARRIER:
            return "a barrier"
        mode = Mode(self.mode).name.lower().replace("_", "-")
        shape = describe_shape(self.expert_count, self.hidden, self.topk, self.dtype, self.on_gpu)
        if self.exchange_id:
            return f"a call with a handle of {mode} exchange {self.exchange_id} ({shape})"
        limit_text = f", at most {self.token_limit} tokens per rank" if self.token_limit else ""
        return f"a dispatch in {mode} mode ({shape}{limit_text})"


class Sequencer:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.current: Exchange | None = None
        self._topk = 0  # of `current`

    def set_current(self, exchange: Exchange, topk: int) -> None:
        self.current, self._topk = exchange, topk

    def abort_call(self, error: Exception) -> None:
        """Aborts the first round of the peers' call, so that they raise PeerError."""
        (self.current or self._group._native).refuse(format_abort_reason(error))

    def run_switch_round(self, request: Request) -> None:
        """Dispatches rows of 0 bytes, which no real call has. So it raises unless all ranks switch."""
        if self.current is None:
            return
        rows = torch.empty(0, 0, dtype=torch.uint8, device=self.current.device)
        ids = torch.empty(0, self._topk, dtype=torch.int32, device=self.current.device)
        try:
            self.current.dispatch((rows, rows), ids)
        except (ValueError, PeerError) as error:
            message = (
                f"rank {self._group.rank} started {request.describe()}, "
                f"but not all ranks switched to another exchange: {error}"
            )
            if isinstance(error, PeerError):
                raise type(error)(message, error.ranks) from error
            raise ValueError(message) from error

    def agree_on_request(self, request: Request, token_count: int = 0) -> int:
        """Raises on all ranks unless all pass `request`. Returns the largest `token_count`."""
        self.run_switch_round(request)
        gathered = self._group._all_gather([token_count, *request])
        for rank, values in enumerate(gathered):
            if values[1:] != request:
                raise ValueError(
                    f"rank {rank} started {Request(*values[1:]).describe()}, "
                    f"but rank {self._group.rank} started {request.describe()}"
                )
        return max(values[0] for values in gathered)
