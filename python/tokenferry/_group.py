"""`Group`: the ranks of a job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenferry import _core
from tokenferry._errors import format_abort_reason
from tokenferry._interop import arguments as _arguments
from tokenferry._settings import ReadOnlySettings

_TIMEOUT_SECONDS = 1800.0
_WARN_SECONDS = 60.0


class Group(ReadOnlySettings):
    """The ranks of a job, on which exchanges and heaps are created.

    Create one with `from_env`, `from_torch`, `from_all_gather` or `for_threads`. A process may have several
    groups. A group is a context manager that calls `close` on exit.
    """

    _SETTINGS = frozenset(("timeout", "warn_after"))

    def __init__(self, native: _core.Group) -> None:
        self._native = native
        self._rank, self._size = native.rank, native.size  # torch.compile cannot trace native code
        self._exchanges: dict[tuple[int, ...], Any] = {}  # managed by _exchange_cache.py

    @classmethod
    def from_env(cls, timeout: float = _TIMEOUT_SECONDS, warn_after: float = _WARN_SECONDS) -> Group:
        """Creates a group of the processes that the launcher started. Collective.

        It supports `tokenferry run`, torchrun, mpirun and `srun --mpi=pmix`. Without a launcher the group has
        one rank.

        Args:
            timeout: The maximum seconds that one wait for peers may last before it raises `Timeout`.
            warn_after: The seconds after which a wait issues a `RuntimeWarning` that names the late rank.

        Returns:
            This rank's group.

        Raises:
            ValueError: An environment variable has an invalid value.
            PeerError: Another rank failed or timed out during set-up.
        """
        if (
            "TOKENFERRY_LAUNCHER" not in os.environ
            and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
        ):
            from tokenferry._torch.store import StoreGather

            gather = StoreGather.from_torchrun(timeout)
            return cls.from_all_gather(gather.rank, gather.size, gather, timeout, warn_after)
        return cls(_core.Group.from_env(timeout, warn_after))

    @classmethod
    def from_torch(
        cls, process_group: Any = None, timeout: float = _TIMEOUT_SECONDS, warn_after: float = _WARN_SECONDS
    ) -> Group:
        """Creates a group with the ranks of a torch process group. Collective.

        Args:
            process_group: The process group, or None for the default one. It is used only during this call,
                and need not be registered with `torch.distributed`.
            timeout: The maximum seconds that one wait for peers may last before it raises `Timeout`.
            warn_after: The seconds after which a wait issues a `RuntimeWarning` that names the late rank.

        Returns:
            This rank's group.

        Raises:
            ValueError: There is no default process group, or this process is not in `process_group`.
            PeerError: Another rank failed or timed out during set-up.
        """
        from tokenferry._torch.store import create_gather

        gather = create_gather(process_group, timeout)
        return cls.from_all_gather(gather.rank, gather.size, gather, timeout, warn_after)

    @classmethod
    def from_all_gather(
        cls,
        rank: int,
        size: int,
        all_gather: Callable[[bytes], Iterable[bytes]],
        timeout: float = _TIMEOUT_SECONDS,
        warn_after: float = _WARN_SECONDS,
    ) -> Group:
        """Creates a group from any all-gather function, such as MPI's. Collective.

        Args:
            rank: The caller's rank, from 0 to `size - 1`.
            size: The number of ranks.
            all_gather: Takes this rank's bytes, and returns the bytes of all ranks in rank order, as mpi4py's
                `comm.allgather` does.
            timeout: The maximum seconds that one wait for peers may last before it raises `Timeout`.
            warn_after: The seconds after which a wait issues a `RuntimeWarning` that names the late rank.

        Returns:
            This rank's group.

        Raises:
            ValueError: `rank` or `size` is out of range.
            PeerError: Another rank failed or timed out during set-up.
        """
        return cls(
            _core.Group.from_all_gather(
                rank, size, lambda data: b"".join(all_gather(data)), timeout, warn_after
            )
        )

    @classmethod
    def for_threads(
        cls, size: int, timeout: float = _TIMEOUT_SECONDS, warn_after: float = _WARN_SECONDS
    ) -> list[Group]:
        """Creates all ranks of a group in this process, for use by one thread each. Local.

        Args:
            size: The number of ranks.
            timeout: The maximum seconds that one wait for peers may last before it raises `Timeout`.
            warn_after: The seconds after which a wait issues a `RuntimeWarning` that names the late rank.

        Returns:
            The group of each rank, in rank order.
        """
        return [cls(native) for native in _core.Group.for_threads(size, timeout, warn_after)]

    @property
    def rank(self) -> int:
        """The caller's rank, from 0 to `size - 1`."""
        return self._rank

    @property
    def size(self) -> int:
        """R, the number of ranks."""
        return self._size

    @property
    def former_ranks(self) -> tuple[int, ...]:
        """For each rank, its rank in the group that `shrink` was called on, in ascending order.

        For a group that `shrink` did not create, it is 0 to `size - 1`.
        """
        return tuple(self._native.former_ranks)

    def path(self, peer: int) -> str:
        """Describes the transport to a peer. Local.

        Args:
            peer: A rank of the group.

        Returns:
            `"self"`, `"shared memory"`, `"loopback"`, or a network transport such as `"UCX 1.22.0 tcp/eth0"`.

        Raises:
            ValueError: `peer` is out of range.
        """
        return self._native.path(_arguments.check_integer("peer", peer))

    def barrier(self) -> None:
        """Blocks until every rank has called it. Collective.

        Raises:
            PeerError: Another rank died, closed or timed out.
        """
        self._native.barrier()

    def all_gather(self, *numbers: int) -> list[tuple[int, ...]]:
        """Gathers a few integers from every rank. Collective.

        Args:
            *numbers: Up to 31 integers that fit into int64. All ranks pass the same count.

        Returns:
            One tuple of integers for each rank, in rank order.

        Raises:
            TypeError: An argument is not an integer.
            ValueError: An integer or the count is out of range.
            PeerError: Another rank failed the call.
        """
        with self._abort_on_error():
            values = [_arguments.check_integer("a number", number) for number in numbers]
        return self._all_gather(values)

    def _all_gather(self, values: list[int]) -> list[tuple[int, ...]]:
        gathered, count = self._native.all_gather(values), len(values)
        return [tuple(gathered[rank * count : (rank + 1) * count]) for rank in range(self.size)]

    def shrink(self, without: Iterable[int] = (), *, require_majority: bool = True) -> Group:
        """Closes this group, and creates a group of the surviving ranks. Collective over the survivors.

        It excludes ranks that have died or closed, ranks that a call has timed out on or masked (unless they
        have called `shrink` by then), and ranks that do not call it within the timeout. The survivors keep
        their order. The exchanges and heaps of this group are closed too.

        Args:
            without: More ranks to exclude. A rank is excluded if any caller lists it.
            require_majority: Fail if the survivors are outnumbered by excluded ranks on other hosts that are
                not known to be dead or closed. In a tie, the side with the lowest rank continues. Without it,
                both sides of a network partition continue.

        Returns:
            The new group. Its `former_ranks` maps the new ranks to the old ones.

        Raises:
            PeerError: The calling rank was excluded, or is not in the majority.
        """
        survivors = self._native.shrink(
            [_arguments.check_integer("a rank in `without`", rank) for rank in without],
            bool(require_majority),
        )
        self._exchanges.clear()
        return Group(survivors)

    @contextlib.contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        """If the body raises, aborts the next collective call, so that the peers raise `PeerError`."""
        try:
            yield
        except Exception as error:
            self._native.refuse(format_abort_reason(error))
            raise

    def close(self) -> None:
        """Closes the group with its heaps and exchanges. Local.

        It never waits, and any thread may call it.
        """
        self._native.close()
        self._exchanges.clear()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"


def check_group(group: Group, name: str = "group") -> Group:
    if not isinstance(group, Group):
        raise TypeError(f"{name} is a {type(group).__name__}, but must be a tokenferry.Group")
    return group
