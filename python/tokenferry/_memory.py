"""`plan_memory`: computes the memory of an exchange without creating one."""

from dataclasses import dataclass
from typing import Any

from tokenferry import _core
from tokenferry._exchange import make_exchange_options
from tokenferry._interop import arguments as _arguments


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes that an exchange needs on one rank, for the worst-case routing. `plan_memory` returns it.

    A GPU reserves `buffer_bytes` and `pool_bytes` when the exchange is created. A CPU commits only the pages
    that it uses.
    """

    buffer_bytes: int
    """The routing tables, and `2 * max_in_flight` receive buffers of `R * max_tokens` rows each."""
    batch_bytes: int
    """One batch. Every batch that is referenced or in flight needs this much, as does every `empty_like`
    buffer and every gradient of `y`."""
    pool_bytes: int
    """0 if the exchange has no pool. Otherwise the `pool_bytes` option, or without it one batch on a CPU and
    four on a GPU."""
    result_bytes: int
    """One route and one output of `combine`."""
    network_bytes: int
    """The host memory for send buffers, and on a GPU for a mirror of the receive buffers; 0 unless
    `queued`."""
    total_bytes: int
    """The sum of all other fields except `batch_bytes`."""


def plan_memory(
    num_ranks: int, *arguments: Any, align: int = 1, queued: bool = False, **options: Any
) -> MemoryPlan:
    """Computes the memory that an exchange would need. Local; it allocates no buffer and needs no GPU.

    Args:
        num_ranks: R, the number of ranks.
        *arguments: The positional arguments of `Exchange` after `group`, starting with `num_experts`.
        align: The largest `align` that a dispatch will use.
        queued: Whether any peer is reached through a network transport, as those on other hosts are.
        **options: The keyword arguments of `Exchange`.

    Returns:
        The sizes for one rank.

    Raises:
        ValueError: An argument is out of range.
        TypeError: An argument has the wrong type, or is not an option of `Exchange`.
    """
    sizes = _core.plan_memory(
        _arguments.check_integer("num_ranks", num_ranks),
        make_exchange_options(*arguments, **options),
        _arguments.check_integer("align", align),
        bool(queued),
    )
    return MemoryPlan(*sizes)
