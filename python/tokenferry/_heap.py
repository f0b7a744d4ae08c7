"""`Heap`: symmetric memory with one-sided puts, gets, signals and atomics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

from tokenferry import _core
from tokenferry._atomics import Atomics
from tokenferry._group import Group, check_group
from tokenferry._interop import arguments as _arguments
from tokenferry._interop import buffers as _buffers
from tokenferry._interop import devices as _devices
from tokenferry._interop import dtypes as _dtypes
from tokenferry._interop.arrays import Array, is_tensor
from tokenferry._settings import ReadOnlySettings
from tokenferry._symmetric import Signals, SymmetricArray, check_heap_object


class Heap(Atomics, ReadOnlySettings):
    """Symmetric memory, which peers read and write with one-sided calls, as in OpenSHMEM.

    Every allocation has the same offset on all ranks, and lives as long as the heap. Creating a heap is
    collective, and so are `allocate`, `signals` and `barrier`. The other calls need no matching call on the
    peer, and any number of threads may make them concurrently. On a GPU, each transfer, signal and atomic
    first synchronises torch's current stream. A heap is a context manager that calls `close` on exit, and
    before that `quiet`, unless the block has raised.

    The atomics operate on one element of int32, uint32, int64 or uint64, and are atomic across all
    transports. An operand is a bit pattern, so -1 and 0xFFFFFFFF are equal for 32 bits. Results have the
    signedness of the element.

    After a call has failed because a peer died, closed or timed out, the heap is no longer usable.

    Args:
        group: The ranks.
        nbytes: The size of the heap on each rank, in bytes.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`, or the equivalent `torch.device`.

    Raises:
        ValueError: An argument is out of range, or the ranks disagree on it.
        MemoryError: The heap does not fit in memory.
        PeerError: Another rank failed or timed out during set-up.
    """

    _SETTINGS = frozenset(("group", "nbytes", "device"))

    group: Group
    """The group that the heap was created on."""
    device: str
    """`"cpu"` or `"cuda:N"`."""

    def __init__(self, group: Group, nbytes: int, device: Any = "cpu") -> None:
        with check_group(group)._abort_on_error():
            nbytes, gpu = _arguments.check_integer("nbytes", nbytes), _devices.parse_device(device)
        self._native = self._synchronized = _core.Heap(group._native, nbytes, gpu)
        if (gpu := self._native.gpu) is not None:
            self._synchronized = cast(_core.Heap, _StreamSynchronizedHeap(self._native, gpu))
        vars(self).update(group=group, device=_devices.get_name(gpu))

    def allocate(self, shape: int | tuple[int, ...], dtype: Any) -> SymmetricArray:
        """Allocates a zeroed array on every rank. Collective.

        All ranks pass the same arguments. The size is rounded up to a multiple of 128 bytes.

        Args:
            shape: The shape of each rank's copy.
            dtype: Any numeric or bool dtype, as a name or a NumPy or torch dtype.

        Returns:
            The symmetric array.

        Raises:
            ValueError: `shape` is invalid, or the ranks passed different arguments.
            TypeError: `dtype` is not supported.
            MemoryError: The heap has too few free bytes.
            PeerError: Another rank failed the call.
        """
        with self.group._abort_on_error():
            dtype = _dtypes.parse_dtype(dtype)
            shape = _dtypes.parse_shape(shape, dtype.itemsize)
        offset = self._native.allocate(math.prod(shape) * dtype.itemsize, f"{dtype} of shape {shape}")
        return SymmetricArray(self._native, self.group.rank, offset, shape, dtype)

    def signals(self, count: int) -> Signals:
        """Allocates signals on every rank, each of 128 bytes and with an epoch of 0. Collective.

        Args:
            count: The number of signals. All ranks pass the same.

        Returns:
            The signals.

        Raises:
            ValueError: `count` is negative, or differs between ranks.
            MemoryError: The heap has too few free bytes.
            PeerError: Another rank failed the call.
        """
        with self.group._abort_on_error():
            (count,) = _dtypes.parse_shape(_arguments.check_integer("count", count), _core.SIGNAL_BYTES)
        offset = self._native.allocate(count * _core.SIGNAL_BYTES, f"{count} signals")
        return Signals(self._native, offset, count)

    def put(self, array: SymmetricArray, values: Any, peer: int) -> None:
        """Writes a peer's copy of an array, and waits until the write has completed there. One-sided.

        Args:
            array: The symmetric array or subarray to write.
            values: A NumPy array or torch tensor with the dtype and shape of `array`, or Python numbers that
                the dtype represents exactly.
            peer: The target rank, which may be the caller.

        Raises:
            ValueError: A shape does not match, or `peer` is out of range.
            TypeError: An argument has the wrong type or dtype.
            PeerError: The peer died or timed out.
        """
        check_heap_object("array", array, SymmetricArray, self._native)
        self._synchronized.put(array._offset, _buffers.convert_source(values, array), peer)

    def get(self, array: SymmetricArray, peer: int, out: Array | None = None) -> Array:
        """Reads a peer's copy of an array. One-sided.

        Args:
            array: The symmetric array or subarray to read.
            peer: The target rank, which may be the caller.
            out: A contiguous NumPy array or torch tensor with the dtype and shape of `array`, to read into.

        Returns:
            `out`, or without it a new NumPy array (on a GPU, a new torch tensor).

        Raises:
            ValueError: A shape does not match, or `peer` is out of range.
            TypeError: An argument has the wrong type or dtype.
            PeerError: The peer died or timed out.
        """
        check_heap_object("array", array, SymmetricArray, self._native)
        out = _buffers.allocate_like(array) if out is None else out
        self._synchronized.get(array._offset, _buffers.convert_destination(out, array), peer)
        return out

    def put_nbi(self, array: SymmetricArray, values: Any, peer: int) -> None:
        """Starts a non-blocking `put`, which the next `quiet` or `barrier` completes. One-sided.

        Until then `values` must not be modified. The heap keeps it alive, so the caller need not.

        Args:
            array: The symmetric array or subarray to write.
            values: A NumPy array or torch tensor with the dtype and shape of `array`, or Python numbers that
                the dtype represents exactly.
            peer: The target rank, which may be the caller.

        Raises:
            ValueError: A shape does not match, or `peer` is out of range.
            TypeError: An argument has the wrong type or dtype.
            PeerError: The peer died or timed out.
        """
        check_heap_object("array", array, SymmetricArray, self._native)
        # A reference to a tensor does not keep its memory alive: resize_() and share_memory_() free it.
        if is_tensor(values) and self._native.queued(peer):
            values = values.clone()
        self._synchronized.put_nbi(array._offset, _buffers.convert_source(values, array), peer)

    def get_nbi(self, array: SymmetricArray, peer: int, out: Array) -> None:
        """Starts a non-blocking `get`, which the next `quiet` or `barrier` completes. One-sided.

        Args:
            array: The symmetric array or subarray to read.
            peer: The target rank, which may be the caller.
            out: A contiguous NumPy array or torch tensor with the dtype and shape of `array`, to read into.
                For a tensor the call blocks, because torch may free the memory of a tensor that is still
                referenced.

        Raises:
            ValueError: A shape does not match, or `peer` is out of range.
            TypeError: An argument has the wrong type or dtype.
            PeerError: The peer died or timed out.
        """
        check_heap_object("array", array, SymmetricArray, self._native)
        transfer = self._synchronized.get if is_tensor(out) else self._synchronized.get_nbi
        transfer(array._offset, _buffers.convert_destination(out, array), peer)

    def put_signal(self, array: SymmetricArray, values: Any, signal: Signals, epoch: int, peer: int) -> None:
        """Performs a `put` and then a `signal`, and waits until both have completed at the peer. One-sided.

        Args:
            array: The symmetric array or subarray to write.
            values: A NumPy array or torch tensor with the dtype and shape of `array`, or Python numbers that
                the dtype represents exactly.
            signal: One signal, such as `signals[i]`.
            epoch: The new value of the signal. It must not decrease.
            peer: The target rank, which may be the caller.

        Raises:
            ValueError: A shape does not match, `signal` is not one signal, or `epoch` or `peer` is out of
                range.
            TypeError: An argument has the wrong type or dtype.
            PeerError: The peer died or timed out.
        """
        check_heap_object("array", array, SymmetricArray, self._native)
        self._synchronized.put_signal(
            array._offset,
            _buffers.convert_source(values, array),
            self._get_signal_offset(signal),
            epoch,
            peer,
        )

    def signal(self, signal: Signals, epoch: int, peer: int) -> None:
        """Sets a peer's copy of a signal, ordered after this rank's earlier puts to that peer. One-sided.

        Args:
            signal: One signal, such as `signals[i]`. Only one rank may write each copy of it.
            epoch: The new value of the signal. It must not decrease.
            peer: The target rank, which may be the caller.

        Raises:
            ValueError: `signal` is not one signal, or `epoch` or `peer` is out of range.
            PeerError: The peer died or timed out.
        """
        self._synchronized.signal(self._get_signal_offset(signal), epoch, peer)

    def wait(self, signal: Signals, epoch: int, writer: int) -> None:
        """Blocks until this rank's copy of a signal is at least `epoch`. Local.

        Args:
            signal: One signal, such as `signals[i]`.
            epoch: The value to wait for.
            writer: The rank that sets the signal. The wait fails if that rank does.

        Raises:
            ValueError: `signal` is not one signal, or `epoch` or `writer` is out of range.
            PeerError: `writer` died, closed or timed out.
        """
        self._synchronized.wait(self._get_signal_offset(signal), epoch, writer)

    def fence(self) -> None:
        """Makes this rank's earlier puts to a peer complete before its later puts to that peer. Local."""
        self._synchronized.fence()

    def quiet(self) -> None:
        """Blocks until all of this rank's earlier calls have completed at their peers. Local.

        Raises:
            PeerError: A peer died or timed out.
        """
        self._synchronized.quiet()

    def barrier(self) -> None:
        """Performs a `quiet`, and blocks until every rank has done so. Collective.

        Raises:
            PeerError: Another rank died, closed or timed out.
        """
        self._synchronized.barrier()

    def waited_for(self, peer: int) -> float:
        """Returns the total time that this rank has waited for a peer. Local.

        Args:
            peer: A rank of the group.

        Returns:
            The time in seconds, excluding the first few microseconds of each wait.
        """
        return self._native.waited_for(peer)

    def check(self) -> None:
        """Raises if the heap is no longer usable. Local.

        Raises:
            RuntimeError: The heap is closed.
            PeerError: An earlier call failed because of a peer.
        """
        self._native.check()

    def close(self) -> None:
        """Closes the heap. Local; it never waits, and any thread may call it.

        Unfinished puts are still delivered, and unfinished gets are cancelled. Arrays from
        `SymmetricArray.local` and `SymmetricArray.at` stay valid.
        """
        self._native.close()

    def __enter__(self) -> Heap:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None and self._native.has_unfinished_transfers and self._is_usable():
                self.quiet()
        finally:
            self.close()

    def _is_usable(self) -> bool:
        try:
            self.check()
        except RuntimeError:  # it is closed, or a call has raised its failure
            return False
        return True

    def _get_signal_offset(self, signal: Signals) -> int:
        check_heap_object("signal", signal, Signals, self._native)
        if signal._count != 1:
            raise ValueError(f"{signal._count} signals were given, but a call takes one: pass signals[i]")
        return signal._offset


class _StreamSynchronizedHeap:
    """Synchronises torch's current stream before each call, because native calls are not stream-ordered."""

    def __init__(self, native: _core.Heap, gpu: int) -> None:
        self._native, self._gpu = native, gpu

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            import torch

            torch.cuda.current_stream(self._gpu).synchronize()
            return getattr(self._native, name)(*arguments)

        return call
