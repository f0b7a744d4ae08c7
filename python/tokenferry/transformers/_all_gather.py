"""An all-gather of int64 values in host memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenferry import Exchange, Group
from tokenferry._errors import format_abort_reason


class AllGather:
    """Uses an exchange with one expert on each rank, and one token that is dispatched to all of them."""

    def __init__(self, group: Group, value_count: int, mask_lost: bool = False) -> None:
        # Dispatch copies bits, so two float32 carry one int64.
        self._exchange = Exchange(
            group,
            group.size,
            2 * value_count,
            group.size,
            1,
            "float32",
            workers=1,
            max_in_flight=1,
            mask_lost=mask_lost,
        )
        self.mask_lost = mask_lost
        self._all_ranks = np.arange(group.size)[None]

    def __call__(self, values: Any) -> NDArray[np.int64]:
        """Collective. Returns all ranks' `values` as [rank_count, value_count], without masked ranks."""
        row = np.array(values, np.int64).reshape(1, -1).view(np.float32)
        return np.array(self._exchange.dispatch(row, self._all_ranks).rows.view(np.int64))

    def get_masked_ranks(self) -> tuple[int, ...]:
        return self._exchange.masked_ranks()

    def mask(self, rank: int) -> None:
        self._exchange.mask(rank)

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """If the block raises, aborts this rank's next all-gather, so that the peers raise PeerError."""
        try:
            yield
        except Exception as error:
            self._exchange.refuse(format_abort_reason(error))
            raise

    def close(self) -> None:
        self._exchange.close()
