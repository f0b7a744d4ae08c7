"""`Exchange`: the dispatch and combine all-to-all of an expert-parallel MoE layer."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import types
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenferry import _core
from tokenferry._batch import Batch, get_native_batch
from tokenferry._exchange_base import ExchangeBase
from tokenferry._group import Group, check_group
from tokenferry._interop import arguments as _arguments
from tokenferry._interop import call_arguments as _call_arguments
from tokenferry._interop import devices as _devices
from tokenferry._interop.arrays import Array, get_framework, is_tensor
from tokenferry._interop.call_arguments import Bias, ScaleLayout
from tokenferry._interop.payload import Quantize, Tokens
from tokenferry._layout import Layout, Notification
from tokenferry._pending import Pending
from tokenferry._settings import ReadOnlySettings
from tokenferry._statistics import Statistics, convert_statistics


@functools.cache
def _import_autograd() -> Any:
    return importlib.import_module("tokenferry._torch.autograd")  # deferred: torch is optional


def _import_custom_ops() -> Any:
    import tokenferry._torch.custom_ops as custom_ops  # torch.compile can trace this form, but not importlib

    return custom_ops


_NO_ROW_COUNT, _ROW_MAJOR = 0, "rows"
_NUMPY_CALLS = types.SimpleNamespace(
    dispatch=ExchangeBase._dispatch, redispatch=ExchangeBase._redispatch, combine=ExchangeBase._combine
)


def _select_calls(x: Any) -> Any:
    """Returns the implementation of `dispatch`, `redispatch` and `combine` for the rows `x`."""
    if type(x) is np.ndarray:
        return _NUMPY_CALLS
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x[0] if isinstance(x, tuple) and x else x, torch.Tensor):
        return _NUMPY_CALLS
    return _import_custom_ops() if torch.compiler.is_compiling() else _import_autograd()


class Exchange(ExchangeBase, ReadOnlySettings):
    """Sends tokens to the ranks of their experts (dispatch), and sums the experts' outputs (combine).

    Creating an exchange is collective. All ranks make the same collective calls in the same order, one call
    at a time; each such call is one *round*. Any number of layers may share an exchange. It is a context
    manager that calls `close` on exit. Its settings and attributes are read-only.

    Arrays are NumPy arrays or torch tensors, and a result has the type of its input. Non-contiguous input is
    copied first. In shapes, T is this rank's token count, H the hidden size, K the top-k, E the number of
    experts, R the number of ranks, L the number of local experts and N the number of received rows.

    An invalid argument raises `ValueError` or `TypeError` on its rank and `PeerError` on the others, and the
    next round works. After a rank has died, closed or timed out, the exchange is no longer usable, unless
    `mask_lost` is set.

    On a GPU, calls are enqueued on torch's current stream. An error that a kernel detects is raised by the
    first later call that observes it, by `check` or by `close`. It is logged if no call has raised it within
    0.5 s.

    Args:
        group: The ranks. All pass the same values for the other arguments, except for `way`, `workers`,
            `simd`, `sms`, `allocator`, `exit_on_error` and the index in `device`.
        num_experts: E, the number of experts on all ranks together.
        hidden: H, the number of elements in a token's row.
        topk: K, the number of expert slots of each token.
        max_tokens: The maximum T that one rank passes in one call.
        dtype: The dtype of the rows: bfloat16, float16 or float32, as a name or a NumPy or torch dtype.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`, or the equivalent `torch.device`.
        placement: `[E]` integers, the rank of each expert. By default each rank owns a contiguous block of
            experts, and the first `E % R` ranks own one more than the others.
        invariant: Make `combine` bitwise reproducible, for any rank count, placement, transfer mode,
            transport, instruction set and device.
        pool_bytes: The size of the pool, the part of the symmetric heap that holds this rank's live batches.
            0 selects a default: on a CPU, address space whose pages are committed on use; on a GPU, four
            worst-case batches, up to a quarter of its memory. A GPU has a pool only if some rank passes
            `way="direct"`.
        capacity: The maximum N, including padding; 0 is the worst case. A larger batch raises `PeerError` on
            every rank.
        max_in_flight: The maximum number of unfinished asynchronous calls, up to 64.
        mask_lost: Mask a rank that has died, closed or timed out, and continue without it. Its experts
            contribute nothing, and `Batch.incomplete` flags the affected tokens.
        way: This rank's transfer mode. `"direct"` writes rows straight into the receiver's batch, `"staged"`
            writes them to its receive buffer, from which it copies them, and `"auto"` chooses. All modes
            produce the same batch.
        workers: The number of CPU threads of this rank; 0 is its share of the cores, up to 16.
        simd: The instruction set of the CPU kernels, one of `simd_targets()`; None selects the best.
        sms: The maximum number of GPU multiprocessors that a kernel uses. 0 selects all of them if R is 1,
            and otherwise half of them, divided among the ranks on that GPU.
        allocator: The allocator of results. `"auto"` is torch's on a GPU, and on a CPU the library's own,
            which is faster there but gives tensors that cannot be resized. `"torch"` is torch's on a CPU too.
        exit_on_error: Exit the process with status 1 when a GPU error is logged.

    Raises:
        ValueError: An argument is out of range, or the ranks disagree on a setting.
        TypeError: An argument has the wrong type.
        MemoryError: The buffers do not fit in memory.
        PeerError: Another rank failed or timed out during set-up.
    """

    group: Group
    """The group that the exchange was created on."""
    device: str
    """`"cpu"` or `"cuda:N"`."""
    dtype: str
    """The dtype of the rows: `"bfloat16"`, `"float16"` or `"float32"`."""
    max_tokens: int
    """The maximum T that one rank passes in one call."""
    local_experts: tuple[int, ...]
    """The global ids of this rank's L experts, in ascending order."""
    placement: tuple[int, ...]
    """The rank of each of the E experts."""

    def __init__(
        self,
        group: Group,
        num_experts: int,
        hidden: int,
        topk: int,
        max_tokens: int,
        dtype: Any = "bfloat16",
        device: Any = "cpu",
        placement: Any = None,
        invariant: bool = False,
        *,
        pool_bytes: int = 0,
        capacity: int = 0,
        max_in_flight: int = 4,
        mask_lost: bool = False,
        way: Literal["auto", "staged", "direct"] = "auto",
        workers: int = 0,
        simd: str | None = None,
        sms: int = 0,
        allocator: Literal["auto", "torch"] = "auto",
        exit_on_error: bool = False,
    ) -> None:
        arguments = locals()
        with check_group(group)._abort_on_error():
            options = _arguments.convert_exchange_options(
                {name: arguments[name] for name in _OPTIONS.parameters}
            )
        super().__init__(group, options)
        self._hidden = options.hidden
        vars(self).update(
            device=_devices.get_name(self._gpu),
            max_tokens=options.max_tokens,
            placement=tuple(self._native.placement),
        )

    def dispatch(
        self,
        x: Tokens,
        topk_ids: Array,
        topk_weights: Array | None = None,
        quantize: Quantize = None,
        align: int = 1,
        *,
        expand: bool = True,
        static: bool = False,
        static_rows: int = 0,
        stride: int = 0,
        scale_layout: ScaleLayout = "rows",
    ) -> Batch:
        """Sends each token to the ranks of its experts. Collective.

        All ranks pass the same `quantize`, `align`, `expand` and `stride`. For torch tensors the call
        supports `torch.compile`, and is differentiable in `topk_weights` and in an `x` that is not a pair;
        with `quantize`, through `Batch.straight_through`. The backward pass is collective too.

        Args:
            x: `[T, H]`, of the exchange's dtype. T may be 0, and may differ between ranks. Alternatively a
                pair `(payload, scales)` that the caller has quantised: two arrays of any dtype with T rows
                each. They are sent as bytes, and one row of both must fit into a row of the exchange.
            topk_ids: `[T, K]` int32 or int64, the expert of each slot. -1 skips the slot, and a repeated id
                counts each time.
            topk_weights: `[T, K]` of any float dtype, used as float32: the weights that `combine` applies.
                None means all ones.
            quantize: Quantise each token on its source rank. `"int8"` gives int8 rows with one scale per row.
                `"fp8"` gives float8_e4m3fn rows with one scale per block of 128 elements. `"fp8_pow2"` also
                rounds those scales up to powers of two.
            align: Pad each expert's rows to a multiple of this. Padding rows are zero.
            expand: True gives one row per (token, slot), grouped by expert. False gives one row per
                (token, rank), and requires `align=1`.
            static: Size the batch for the worst case, `R * max_tokens * K` rows plus padding, or for
                `capacity` if that is less. The call then never synchronises with the GPU, and can be captured
                in a CUDA graph.
            static_rows: If not 0, return a static batch with exactly this many rows.
            stride: If not 0, return a static batch of `L * stride` rows, in which local expert `i` starts at
                row `i * stride`. Unless gradients are enabled, nothing is written for unused rows, not even
                their `sources`.
            scale_layout: The layout of `Batch.scales` for fp8 with a `stride`. `"rows"` is row-major.
                `"columns"` is `[L * ceil(H / 128), stride]` float32. `"ue8m0"`, for `"fp8_pow2"`, packs the
                exponents of four blocks into each int32 of such columns, lowest byte first.

        Returns:
            The rows that this rank's experts receive, with their routing metadata.

        Raises:
            ValueError: A shape, an expert id or an option is invalid, T exceeds `max_tokens`, or the ranks
                disagree on an option.
            TypeError: An argument has the wrong type or dtype.
            MemoryError: The batch cannot be allocated.
            PeerError: Another rank failed the round, or some rank's batch exceeds `capacity`, `static_rows`,
                `stride` or its pool.
        """
        # A comparison by value could raise, before the round is aborted. Equal values only take a slower
        # path.
        is_default = static_rows is stride is _NO_ROW_COUNT and scale_layout is _ROW_MAJOR
        layout_options = None if is_default else (static_rows, stride, scale_layout)
        batch: Batch = _select_calls(x).dispatch(
            self, x, topk_ids, topk_weights, quantize, align, expand, static, layout_options
        )
        return batch

    def redispatch(self, x: Tokens, batch: Batch, quantize: Quantize = None) -> Batch:
        """Sends new rows with the routing of an earlier dispatch. Collective.

        It computes no layout and exchanges no counts. It is differentiable in `x`, as `dispatch` is.

        Args:
            x: `[T, H]` of the exchange's dtype, or a pair `(payload, scales)`, with the T of that dispatch.
            batch: The result of that dispatch, or its `route()`.
            quantize: As for `dispatch`. It need not match that dispatch.

        Returns:
            A batch with the metadata of `batch`, and the new rows and scales.

        Raises:
            ValueError: A shape is invalid, or `batch` is from another exchange.
            TypeError: An argument has the wrong type or dtype.
            PeerError: Another rank failed the round, or passed the batch of another dispatch.
        """
        new_batch: Batch = _select_calls(x).redispatch(self, x, batch, quantize)
        return new_batch

    def combine(
        self,
        y: Array,
        batch: Batch,
        *,
        topk_weights: Array | None = None,
        bias: Bias = None,
        out: Array | None = None,
        by_rank: bool = False,
    ) -> Array:
        """Returns the experts' outputs to their tokens' source ranks, and sums them. Collective.

        Row `t` of the result is the sum over `k` of `topk_weights[t, k] * y[row of (t, k)]`, accumulated in
        float32. A token with no expert gives exact zero. For a batch with `expand=False` the sum is
        unweighted: the caller's expert kernel applies `Batch.weights`.

        A batch may be combined more than once, and batches in any order. For torch tensors and without
        `topk_weights`, the call is differentiable in `y`, in `bias` and in the weights of the dispatch. The
        backward pass is collective too. With no keyword but `bias`, it supports `torch.compile`.

        Args:
            y: `[N, H]` of the exchange's dtype, the output for each row of `batch.rows`. It may be reused as
                soon as the call returns.
            batch: The result of a dispatch on this exchange, or its `route()`.
            topk_weights: `[T, K]` floats that replace the weights of the dispatch. A weight of 0 skips its
                slot. Requires `invariant=True`.
            bias: One `[T, H]` array of the exchange's dtype, or a pair of them: the initial value of the sum.
            out: A contiguous `[T, H]` array of the exchange's dtype to write the result to. It must not
                overlap `y` or `bias`.
            by_rank: Each expert rank first sums and rounds its own slots, and that partial sum is added at
                the position of its last slot. The bits then depend on the placement, but not on the transfer
                mode or transport. All ranks pass the same value.

        Returns:
            `[T, H]` of the exchange's dtype; `out` itself if it was passed.

        Raises:
            ValueError: A shape or an option is invalid, or `batch` is from another exchange.
            TypeError: An argument has the wrong type or dtype.
            MemoryError: The result cannot be allocated.
            PeerError: Another rank failed the round, or passed the batch of another dispatch.
        """
        is_plain = topk_weights is None and bias is None and out is None and by_rank is False
        is_traced = getattr(batch, "_route_args", None) is not None  # also in eager code after a graph break
        return (_import_custom_ops() if is_traced else _select_calls(y)).combine(
            self, y, batch, None if is_plain else (topk_weights, bias, out, by_rank)
        )

    def dispatch_async(
        self,
        x: Tokens,
        topk_ids: Array,
        topk_weights: Array | None = None,
        quantize: Quantize = None,
        align: int = 1,
        *,
        expand: bool = True,
        static: bool = False,
        static_rows: int = 0,
        stride: int = 0,
        scale_layout: ScaleLayout = "rows",
    ) -> Pending[Batch]:
        """Starts a `dispatch`, and returns without waiting for the peers' rows. Collective.

        The arguments may be modified as soon as the call returns. Other ranks may use the blocking form in
        the same round. It is differentiable, as `dispatch` is.

        Args:
            x: `[T, H]` of the exchange's dtype, or a pair `(payload, scales)`.
            topk_ids: `[T, K]` int32 or int64, the expert of each slot; -1 skips the slot.
            topk_weights: `[T, K]` floats, the weights that `combine` applies. None means all ones.
            quantize: None, `"int8"`, `"fp8"` or `"fp8_pow2"`, as for `dispatch`.
            align: Pad each expert's rows to a multiple of this.
            expand: True gives one row per (token, slot), and False one per (token, rank).
            static: Size the batch for the worst case.
            static_rows: If not 0, the exact number of rows of a static batch.
            stride: If not 0, the number of rows reserved for each local expert in a static batch.
            scale_layout: `"rows"`, `"columns"` or `"ue8m0"`, as for `dispatch`.

        Returns:
            A handle whose `wait()` returns the batch, or raises the round's error.

        Raises:
            ValueError: A shape or an option is invalid.
            TypeError: An argument has the wrong type or dtype.
            RuntimeError: `max_in_flight` calls are already unfinished.
        """
        layout_options = static_rows, stride, scale_layout
        pending: Pending[Batch] = _select_calls(x).dispatch(
            self, x, topk_ids, topk_weights, quantize, align, expand, static, layout_options, True
        )
        return pending

    def redispatch_async(self, x: Tokens, batch: Batch, quantize: Quantize = None) -> Pending[Batch]:
        """Starts a `redispatch`, and returns without waiting for the peers' rows. Collective.

        Args:
            x: `[T, H]` of the exchange's dtype, or a pair `(payload, scales)`. It may be modified as soon as
                the call returns.
            batch: The result of the dispatch whose routing is reused, or its `route()`.
            quantize: None, `"int8"`, `"fp8"` or `"fp8_pow2"`, as for `dispatch`.

        Returns:
            A handle whose `wait()` returns the new batch, or raises the round's error.

        Raises:
            ValueError: A shape is invalid, or `batch` is from another exchange.
            TypeError: An argument has the wrong type or dtype.
            RuntimeError: `max_in_flight` calls are already unfinished.
        """
        pending: Pending[Batch] = _select_calls(x).redispatch(self, x, batch, quantize, True)
        return pending

    def combine_async(
        self,
        y: Array,
        batch: Batch,
        *,
        topk_weights: Array | None = None,
        out: Array | None = None,
        by_rank: bool = False,
    ) -> Pending[Array]:
        """Starts a `combine`, and returns without waiting for the peers' rows. Collective.

        It takes no `bias`. It is differentiable, as `combine` is.

        Args:
            y: `[N, H]` of the exchange's dtype. It may be modified as soon as the call returns, unless the
                backward pass needs it for the gradient of the weights.
            batch: The result of a dispatch on this exchange, or its `route()`.
            topk_weights: `[T, K]` floats that replace the weights of the dispatch. Requires `invariant=True`.
            out: A contiguous `[T, H]` array of the exchange's dtype. It holds the result after `wait()`.
            by_rank: Sum and round each expert rank's slots first, as for `combine`.

        Returns:
            A handle whose `wait()` returns the `[T, H]` result, or raises the round's error.

        Raises:
            ValueError: A shape or an option is invalid.
            TypeError: An argument has the wrong type or dtype.
            RuntimeError: `max_in_flight` calls are already unfinished.
        """
        is_out_deferred = is_tensor(out)
        if is_out_deferred:
            self._convert_or_abort(_call_arguments.check_deferred_out, out, batch, self.dtype, self._hidden)
        reduce_options = topk_weights, None, None if is_out_deferred else out, by_rank
        pending: Pending[Array] = _select_calls(y).combine(self, y, batch, reduce_options, True)
        if is_out_deferred:
            pending._append_step(functools.partial(_call_arguments.copy_deferred_out, out))
        return pending

    def empty_like(self, batch: Batch) -> Array:
        """Allocates a buffer for the experts' output. Local.

        If the exchange has a pool, the buffer is in it, and peers can read it during `combine` without a
        copy.

        Args:
            batch: The result of a dispatch on this exchange, or its `route()`.

        Returns:
            Uninitialised `[N, H]` of the exchange's dtype.

        Raises:
            MemoryError: The buffer cannot be allocated.
        """
        rows = self._native.empty_like(get_native_batch(batch), self._stream())
        return batch._converter.framework.from_native(rows)

    def notify_dispatch(self, layout: Layout) -> Notification:
        """Exchanges the ranks' token counts, and computes the offset of every row. Collective.

        `dispatch` includes this stage. Call it separately only to move the rows with your own code.

        Args:
            layout: The result of `dispatch_layout` for this exchange's expert count, rank count and
                placement.

        Returns:
            The counts and offsets, as arrays of the same framework as those of `layout`.

        Raises:
            TypeError: `layout` is not a `Layout`.
            ValueError: `layout` does not match the exchange.
            PeerError: Another rank failed the round.
        """
        if not isinstance(layout, Layout):
            error = TypeError(
                f"layout is a {type(layout).__name__}, but must be what dispatch_layout returned"
            )
            self._abort_round(error)
            raise error
        counts = self._native.notify_dispatch(layout._native, self._stream())
        from_native = get_framework("layout", layout.tokens_per_expert).from_native
        return Notification(
            from_native(counts.send_offset),
            from_native(counts.recv_count),
            from_native(counts.recv_offset),
            from_native(counts.put_offset),
            from_native(counts.recv_tokens_per_expert),
            counts.total_recv_tokens,
            counts.max_batch,
        )

    def rows_per_expert(self) -> NDArray[np.int64]:
        """Returns the load of each expert since the exchange was created. Local.

        Returns:
            `[E]` int64, the rows that all ranks have dispatched to each expert, without padding. It is the
            same on all ranks, and is the input of `balanced_placement`.
        """
        return self.statistics().rows_per_expert

    def statistics(self) -> Statistics:
        """Returns this rank's counters. Local.

        It waits for the unfinished asynchronous calls, and also works after a failure.

        Returns:
            The waits, bytes and rows since the exchange was created.
        """
        return convert_statistics(self._native.statistics(self._stream()))

    def masked_ranks(self) -> tuple[int, ...]:
        """Returns the ranks that this rank has masked. Local; it waits for the unfinished asynchronous calls.

        Returns:
            The masked ranks. It is empty without `mask_lost`.
        """
        return tuple(self._native.masked_ranks(self._stream()))

    def mask(self, rank: int) -> None:
        """Excludes a rank from all later rounds, permanently. Local; it requires `mask_lost=True`.

        The mask propagates to the other ranks in the following rounds.

        Args:
            rank: The peer to mask.

        Raises:
            ValueError: `rank` is not a peer, or the exchange was created without `mask_lost`.
        """
        self._native.mask(_arguments.check_integer("rank", rank), self._stream())

    def refuse(self, reason: object) -> None:
        """Aborts the next round. Call it instead of that round's collective call.

        Use it when your own code fails on one rank between two calls. The other ranks raise `PeerError` from
        their call and do not wait for this rank. The round after it works.

        Args:
            reason: The text, or an exception or other object whose text, the peers' `PeerError` includes.
        """
        self._abort_round(reason)

    def check(self) -> None:
        """Waits for the unfinished calls and the current stream, and raises any deferred GPU error. Local.

        Raises:
            ValueError: A kernel found an invalid argument of this rank, such as an expert id out of range.
            PeerError: An enqueued round failed because of another rank.
        """
        self._native.check(self._stream())

    def close(self) -> None:
        """Closes the exchange and releases its buffers. Local; any thread may call it.

        Results stay valid. On a CPU it never waits. On a GPU it waits up to 1 s for the enqueued rounds.

        Raises:
            ValueError: On a GPU, a kernel found an invalid argument that no call has reported.
            PeerError: On a GPU, a round failed because of another rank, and no call has reported it.
        """
        self._close()

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# The parameters of Exchange after `group` are the only list of the options and their defaults.
_OPTIONS = inspect.Signature(list(inspect.signature(Exchange).parameters.values())[1:])
OPTION_NAMES = frozenset(_OPTIONS.parameters)
Exchange._SETTINGS = OPTION_NAMES | {"group", "local_experts"}


def make_exchange_options(*arguments: Any, **options: Any) -> _core.ExchangeOptions:
    """Converts the arguments that `Exchange` takes after `group`, with its defaults."""
    if unknown := options.keys() - _OPTIONS.parameters.keys():
        raise TypeError(f"an exchange has no option {min(unknown)}")
    bound = _OPTIONS.bind(*arguments, **options)
    bound.apply_defaults()
    return _arguments.convert_exchange_options(bound.arguments)
