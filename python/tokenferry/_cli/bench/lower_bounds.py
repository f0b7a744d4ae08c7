"""Lower bounds (`floor` in the output): the minimum traffic of a call, with the routing precomputed.

A lower bound is a list of steps. Rows move between the same cores as in the real call, through a symmetric
heap or a plain TCP socket.
"""

import contextlib
import functools
import select
import socket
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenferry import Group, Heap, _core
from tokenferry._balance import make_default_placement
from tokenferry._cli.bench.case import BenchmarkCase
from tokenferry._cli.bench.sampling import Timer

Step = Callable[[bool], None]
"""The argument selects non-temporal (streaming) stores."""

_Addresses = NDArray[np.int64]


def _concatenate(*tables: _Addresses) -> _Addresses:
    return np.concatenate(tables, axis=1)


def _make_move_step(
    sources: _Addresses, destinations: _Addresses, read_bytes: int, write_bytes: int | None = None
) -> Step:
    tables = np.ascontiguousarray(sources, np.uintp), np.ascontiguousarray(destinations, np.uintp)
    return functools.partial(_core.move_rows, *tables, read_bytes, write_bytes or read_bytes)


def make_step_timer(steps: list[Step], streaming: bool) -> Timer:
    def time_steps(_: bool) -> float:
        start = time.perf_counter()
        for step in steps:
            step(streaming)
        return time.perf_counter() - start

    return time_steps


class LowerBounds:
    """Plans the steps for rows of `row_bytes`. Unless `expand`, a token has one row per destination rank."""

    def __init__(self, group: Group, case: BenchmarkCase, row_bytes: int, expand: bool = True) -> None:
        self._rank, self._row_bytes, rank_count = group.rank, row_bytes, group.size
        ids_by_rank = [case.make_expert_ids(rank, rank_count) for rank in range(rank_count)]
        sources = np.concatenate([np.full(len(ids), rank) for rank, ids in enumerate(ids_by_rank)])
        ids = np.concatenate(ids_by_rank)
        owners = make_default_placement(case.experts, rank_count)[ids]
        is_token_in_rank = (owners[:, :, None] == np.arange(rank_count)).any(1)
        if not expand:
            ids = owners = np.where(is_token_in_rank, np.arange(rank_count), -1)
        rows = np.empty(ids.size, np.int64)
        rows[np.argsort(ids, axis=None, kind="stable")] = np.arange(ids.size)
        rows = rows.reshape(ids.shape) - np.searchsorted(np.sort(owners, axis=None), owners)
        send_indices = np.concatenate(
            [is_token_in_rank[sources == rank].cumsum(0) - 1 for rank in range(rank_count)]
        )

        is_local = sources == self._rank
        is_received = is_token_in_rank[:, self._rank] & ~is_local
        self._owners, self._rows = owners[is_local], rows[is_local]
        self._send_indices = np.where(
            is_token_in_rank[is_local] & (np.arange(rank_count) != self._rank), send_indices[is_local], -1
        )
        self._recv_rows = np.where(owners[is_received] == self._rank, rows[is_received], -1)
        self._recv_sources = sources[is_received, None]
        self._recv_send_indices = send_indices[is_received, self._rank, None]
        self._token_count = case.tokens

        max_rows = int(rows.max()) + 1
        sizes = dict.fromkeys(("rows", "y", "gradient", "unsummed"), max(max_rows, case.tokens * case.topk))
        sizes |= dict.fromkeys(("recv_buffer", "sums", "send_buffer"), rank_count * case.tokens)
        sizes |= dict.fromkeys(("x", "out"), case.tokens)
        self._heap = Heap(group, sum(sizes.values()) * row_bytes + len(sizes) * 8192)
        self._arrays = {
            name: self._heap.allocate(count * row_bytes + 4096, "uint8") for name, count in sizes.items()
        }
        tokens = self._arrays["x"].local  # random, because CPUs have fast paths for zeros
        tokens[:] = np.random.default_rng(0).integers(0, 256, len(tokens), np.uint8)
        self._socket = (
            None
            if rank_count == 1 or group.path(1 - min(group.rank, 1)) == "shared memory"
            else _connect_ranks(group)
        )
        self._rank_count = rank_count

    def close(self) -> None:
        self._heap.close()
        if self._socket:
            self._socket.close()

    def plan_dispatch(
        self, write_bytes: int = 0, *, staged: bool = False, is_async: bool = False
    ) -> list[Step]:
        """Rows are staged if `staged`, `is_async` (their offsets are not yet known) or sent over a socket."""
        row_bytes, write_bytes = self._row_bytes, write_bytes or self._row_bytes
        destinations = self._get_addresses("rows", self._owners, self._rows, write_bytes)
        if not (staged or is_async or self._socket):
            return [
                self._run_barrier,
                _make_move_step(self._get_token_addresses("x"), destinations, row_bytes, write_bytes),
                self._run_barrier,
            ]
        local = destinations * (self._owners == self._rank)
        local_staging = self._get_token_addresses(
            "send_buffer" if self._socket is None else "sums", write_bytes
        )
        # A socket sends rows in place, unless they are quantized or the call returns before they are sent.
        copies = self._get_peer_addresses("recv_buffer", write_bytes) * (
            not self._socket or is_async or write_bytes < row_bytes
        )
        arrived = self._get_addresses(
            "recv_buffer",
            self._rank,
            self._recv_sources * self._token_count + self._recv_send_indices,
            write_bytes,
        )
        return [
            _make_move_step(
                self._get_token_addresses("x"),
                _concatenate(local_staging if is_async else local, copies),
                row_bytes,
                write_bytes,
            ),
            self._make_transfer_step(
                self._send_indices,
                self._recv_send_indices,
                write_bytes,
                "send_buffer" if copies.any() else "x",
                "recv_buffer",
            ),
            _make_move_step(
                arrived, self._get_addresses("rows", self._rank, self._recv_rows, write_bytes), write_bytes
            ),
            *([_make_move_step(local_staging, local, write_bytes)] if is_async else []),
        ]

    def plan_combine(
        self, buffer: str = "rows", *, readable: bool = True, summed: bool = True, is_async: bool = False
    ) -> list[Step]:
        """Returns the steps of a combine from `buffer`. If `readable`, the source rank reads it directly.

        Otherwise each expert rank sends one partial sum per token if `summed`, or else every row.
        """
        row_bytes, out = self._row_bytes, self._get_token_addresses("out")
        terms = self._get_addresses(buffer, self._owners, self._rows)
        if readable and not is_async and not self._socket:
            return [self._run_barrier, _make_move_step(terms, out, row_bytes), self._run_barrier]
        local = terms * (self._owners == self._rank)
        recv_rows = self._get_addresses(buffer, self._rank, self._recv_rows)
        if not summed:
            return self._plan_unsummed_combine(local, recv_rows, buffer, is_async)
        to_sources = self._get_send_addresses("sums", self._recv_sources, self._recv_send_indices, row_bytes)
        arrived = self._get_addresses(
            "sums",
            self._rank,
            np.where(
                self._send_indices < 0,
                -1,
                np.arange(self._rank_count) * self._token_count + self._send_indices,
            ),
        )
        steps = [
            _make_move_step(recv_rows, to_sources, row_bytes),
            self._make_transfer_step(
                self._recv_send_indices, self._send_indices, row_bytes, "send_buffer", "sums"
            ),
        ]
        if is_async:
            return [
                _make_move_step(local, out, row_bytes),
                *steps,
                _make_move_step(_concatenate(out, arrived), out, row_bytes),
            ]
        return [*steps, _make_move_step(_concatenate(local, arrived), out, row_bytes)]

    def make_expert_step(self) -> Step:
        """Returns a step that copies this rank's received rows to `y`."""
        rows = np.concatenate([self._rows[self._owners == self._rank], self._recv_rows[self._recv_rows >= 0]])
        order = np.sort(rows)[:, None]
        copy = _make_move_step(
            self._get_addresses("rows", self._rank, order),
            self._get_addresses("y", self._rank, order),
            self._row_bytes,
        )
        return lambda _: copy(False)

    def plan_combine_backward(self) -> list[Step]:
        """Reads each token's gradient and each of its rows, and writes one gradient per row."""
        y, gradients = (self._get_addresses(name, self._owners, self._rows) for name in ("rows", "gradient"))
        steps = [
            self._run_barrier,
            _make_move_step(_concatenate(self._get_token_addresses("x"), y), gradients, self._row_bytes),
            self._run_barrier,
        ]
        if self._socket:
            y, gradients = (
                self._get_addresses(name, self._rank, self._recv_rows) for name in ("rows", "gradient")
            )
            steps[0] = self._make_transfer_step(
                self._send_indices, self._recv_send_indices, self._row_bytes, "x", "recv_buffer"
            )
            steps[2] = _make_move_step(y, gradients, self._row_bytes)
        return steps

    def _plan_unsummed_combine(
        self, local: _Addresses, recv_rows: _Addresses, buffer: str, is_async: bool
    ) -> list[Step]:
        """The destination offsets do not affect the time, so rows are stored in send order."""
        row_bytes, topk = self._row_bytes, local.shape[1]
        slots = self._get_addresses(
            "unsummed", self._rank, np.where(self._owners < 0, -1, np.arange(local.size).reshape(local.shape))
        )
        destinations = self._get_addresses(
            "unsummed", self._recv_sources, self._recv_send_indices * topk + np.arange(topk)
        )
        remote_owners = np.where(local == 0, self._owners, -1)
        steps = [self._make_transfer_step(self._recv_rows, remote_owners, row_bytes, buffer, "unsummed")]
        if not self._socket:
            steps.insert(0, _make_move_step(recv_rows.reshape(-1, 1), destinations.reshape(-1, 1), row_bytes))
        if is_async:  # local rows are copied: the terms that precede them in the sum have not arrived
            steps.insert(0, _make_move_step(local.reshape(-1, 1), slots.reshape(-1, 1), row_bytes))
        return [
            *steps,
            _make_move_step(
                slots if is_async else np.where(local == 0, slots, local),
                self._get_token_addresses("out"),
                row_bytes,
            ),
        ]

    def _get_addresses(self, name: str, ranks: Any, indices: Any, row_bytes: int = 0) -> _Addresses:
        """Returns row addresses in array `name`; 0 for a negative index or rank, or an unmapped rank."""
        arrays = (self._arrays[name].at(rank) for rank in range(self._rank_count))
        bases = np.array(
            [0 if array is None else -(-array.ctypes.data // 4096) * 4096 for array in arrays] + [0]
        )
        addresses: _Addresses = np.where(
            (indices >= 0) & (bases[ranks] != 0), bases[ranks] + indices * (row_bytes or self._row_bytes), 0
        )
        return addresses

    def _get_token_addresses(self, name: str, row_bytes: int = 0) -> _Addresses:
        return self._get_addresses(name, self._rank, np.arange(len(self._owners))[:, None], row_bytes)

    def _get_peer_addresses(self, name: str, row_bytes: int) -> _Addresses:
        return self._get_send_addresses(name, np.arange(self._rank_count), self._send_indices, row_bytes)

    def _get_send_addresses(
        self, name: str, peers: Any, send_indices: _Addresses, row_bytes: int
    ) -> _Addresses:
        if self._socket:
            return self._get_addresses("send_buffer", self._rank, send_indices, row_bytes)
        return self._get_addresses(
            name,
            peers,
            np.where(send_indices < 0, -1, self._rank * self._token_count + send_indices),
            row_bytes,
        )

    def _run_barrier(self, _: bool) -> None:
        self._heap.barrier()

    def _make_transfer_step(
        self, sent: _Addresses, received: _Addresses, row_bytes: int, source: str, destination: str
    ) -> Step:
        """Transfers one row per non-negative entry of `sent` and `received`. On shared memory, a barrier."""
        if not self._socket:
            return self._run_barrier
        offset = (1 - self._rank) * self._token_count * row_bytes if destination != "unsummed" else 0
        send_view = memoryview(self._arrays[source].local)[: np.count_nonzero(sent >= 0) * row_bytes]
        recv_view = memoryview(self._arrays[destination].local)[offset:][
            : np.count_nonzero(received >= 0) * row_bytes
        ]
        return functools.partial(_send_and_receive, self._socket, send_view, recv_view)


def _connect_ranks(group: Group) -> socket.socket:
    """Connects two ranks over loopback TCP."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        (port,), _ = group.all_gather(server.getsockname()[1])
        connection = server.accept()[0] if group.rank == 0 else socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setblocking(False)
    return connection


def _send_and_receive(
    connection: socket.socket, send_view: memoryview, recv_view: memoryview, _: bool
) -> None:
    while send_view or recv_view:
        readable, writable, _errors = select.select(
            [connection] * bool(recv_view), [connection] * bool(send_view), [], 0
        )
        with contextlib.suppress(BlockingIOError):
            if writable:
                send_view = send_view[connection.send(send_view[: 1 << 20]) :]
            if readable:
                if (count := connection.recv_into(recv_view)) == 0:
                    raise ConnectionError("the other rank has closed its socket")
                recv_view = recv_view[count:]
