"""`ElasticBuffer`, DeepEP's V2 interface."""

from typing import Any

import torch
from torch import Tensor

from tokenferry import _core
from tokenferry._exchange import Exchange
from tokenferry._memory import plan_memory
from tokenferry.deep_ep import _base_handle, _events, _ranks, _sm_limit, _unsupported
from tokenferry.deep_ep._config import DEFAULT_SMS
from tokenferry.deep_ep._ep_handle import EPHandle, get_max_expanded_rows
from tokenferry.deep_ep._events import Event, EventHandle, EventOverlap, make_completion_event, wait_for_event
from tokenferry.deep_ep._exchange_selector import ExchangeSelector
from tokenferry.deep_ep._sequencer import Mode
from tokenferry.deep_ep._tensors import (
    Bias,
    DispatchInput,
    Tokens,
    check_counters,
    check_positive,
    detach_tensor,
    to_tensor,
)

_SIZE_UNIT_BYTES = 2 << 20
_TMA_ALIGNMENT_BYTES = 16
_SMS_WITHOUT_OVERLAP = 64  # DeepEP's minimum without prefer_overlap_with_compute


class ElasticBuffer:
    """DeepEP's V2 buffer. Its results are always deterministic.

    The constructor is collective. The first call of each shape allocates memory, on the device of its
    tensors.

    Args:
        group: A torch process group of any backend, or a `tokenferry.Group`.
        num_bytes: Reserves no memory. None sets the attribute to `get_buffer_size_hint`.
        num_cpu_bytes: Ignored.
        num_max_tokens_per_rank: The default M of `dispatch`.
        hidden: Used only for the default `num_bytes`.
        num_topk: Used only for the default `num_bytes`.
        use_fp8_dispatch: Ignored.
        deterministic: Ignored.
        allow_hybrid_mode: Ignored.
        allow_multiple_reduction: In an expanded combine, each rank first sums and rounds the rows of its own
            experts.
        prefer_overlap_with_compute: Selects the default SM limit: 20 if True, otherwise 64.
        sl_idx: Ignored.
        num_allocated_qps: Ignored.
        num_cpu_timeout_secs: A timeout for calls on either device. The smaller of the two given timeouts
            applies, or 100 s if neither is given. A `tokenferry.Group` keeps its own timeout.
        num_gpu_timeout_secs: Like `num_cpu_timeout_secs`.
        explicitly_destroy: Allow `destroy`.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float | None = None,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        def make_options(token_count: int) -> dict[str, Any]:
            return {"max_tokens": max(token_count, num_max_tokens_per_rank), "max_in_flight": 1}

        timeouts = [
            seconds for seconds in (num_cpu_timeout_secs, num_gpu_timeout_secs) if seconds is not None
        ]
        self.runtime = runtime = _ranks.resolve_group(
            group, timeout=min(timeouts, default=_ranks.DEFAULT_TIMEOUT_SECONDS)
        )
        self._selector = ExchangeSelector(runtime, Mode.ELASTIC, make_options)
        self.group = group
        self.rank_idx = self.scaleup_rank_idx = runtime.rank
        self.num_ranks = self.num_scaleup_ranks = self.num_nvlink_ranks = runtime.size
        self.num_scaleout_ranks = self.num_rdma_ranks = 1
        self.scaleout_rank_idx = 0
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(runtime, num_max_tokens_per_rank, hidden, num_topk)
        self.num_bytes = num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_allocated_qps = num_allocated_qps or 1
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Sends each token to the ranks of its experts. Collective.

        Args:
            x: `[T, H]` bfloat16, float16 or float32, or a pair `(payload, scales)` with T rows each.
            topk_idx: `[T, K]` int32 or int64 expert ids; -1 selects no expert. None with `handle`.
            topk_weights: `[T, K]` float32 weights to send with the tokens.
            cumulative_local_expert_recv_stats: `[L]` int32 or int64, on the device of `x`. Each local
                expert's token count is added to it.
            num_experts: E. Required without `handle`.
            num_max_tokens_per_rank: M, equal on all ranks. Defaults to the constructor's value.
            expert_alignment: Each expert's row count is rounded up to a multiple of this. Defaults to 1.
            num_sms: The SM limit. 0 selects `handle.num_sms` or, without `handle`, `get_theoretical_num_sms`.
            num_qps: Ignored.
            previous_event: An event that the current stream waits for first.
            previous_event_before_epilogue: Like `previous_event`.
            async_with_compute_stream: Record an event after the call. The work always runs on the current
                stream.
            allocate_on_comm_stream: Ignored.
            handle: The handle of an earlier dispatch, whose routing is reused. `do_expand`, and
                `num_experts`, `num_max_tokens_per_rank` and `expert_alignment` if given, must equal its
                values.
            do_handle_copy: Make `handle.topk_idx` a copy of `topk_idx` instead of the tensor itself.
            do_cpu_sync: Wait for the counts, and return exactly N rows. If False, N is the worst case and the
                call does not wait for the GPU. Defaults to True, and must not be True with `handle`.
            do_expand: Return one row for each (token, slot) pair, grouped by local expert, instead of one row
                for each token.
            do_zero_padding: Ignored. Padding between experts is always zero.
            use_tma_aligned_col_major_sf: Return the scales in column-major order, with 16-byte aligned
                columns.

        Returns:
            A tuple `(recv_x, recv_topk_idx, recv_topk_weights, handle, event)`.

            - `recv_x`: `[N, H]`, or a pair if `x` is one.
            - `recv_topk_idx`: `[N, K]` int64 local expert ids, with -1 for other ranks' slots. None with
              `do_expand`.
            - `recv_topk_weights`: float32, `[N]` with `do_expand` and otherwise `[N, K]` with 0 for other
              ranks' slots. None without `topk_weights`.
            - `handle`: The `EPHandle` for `combine` and for cached dispatches.
            - `event`: An `EventOverlap`, which holds an event only with `async_with_compute_stream`.

        Raises:
            TypeError: An argument has the wrong type or dtype, or `handle` is not from this buffer.
            ValueError: A shape or a value is invalid, or the ranks' calls do not match.
            PeerError: Another rank passed invalid arguments, failed or timed out.
        """
        selector, counters = self._selector, cumulative_local_expert_recv_stats
        if handle is not None:
            _base_handle.check_handle(selector, handle, EPHandle)
        try:
            wait_for_event(previous_event)
            wait_for_event(previous_event_before_epilogue)
            sm_count = _sm_limit.check_sm_count("num_sms", num_sms)
            if handle is None:
                inputs = DispatchInput(x, topk_idx, topk_weights, num_experts)
                alignment = (
                    1 if expert_alignment is None else check_positive("expert_alignment", expert_alignment)
                )
                token_limit = inputs.check_token_limit(
                    "num_max_tokens_per_rank", num_max_tokens_per_rank or self.num_max_tokens_per_rank
                )
                expert_count, gpu = inputs.shape.expert_count, inputs.shape.gpu
            else:
                if topk_idx is not None or do_cpu_sync:
                    raise ValueError(
                        "topk_idx or do_cpu_sync is given, but a dispatch with a handle takes neither"
                    )
                _check_matches_handle(
                    handle, num_experts, num_max_tokens_per_rank, expert_alignment, do_expand
                )
                expert_count, gpu = handle.num_experts, handle._exchange._gpu
                if topk_weights is not None:
                    inputs = DispatchInput(x, handle._ids, topk_weights, expert_count)
            if counters is not None:
                check_counters(
                    counters, len(_ranks.get_local_experts(self.rank_idx, self.num_ranks, expert_count)), gpu
                )
        except Exception as error:
            selector.abort_call(error)
            raise

        if handle is None:
            cpu_sync = do_cpu_sync is None or do_cpu_sync
            sm_count = sm_count or self.get_theoretical_num_sms(expert_count, inputs.shape.topk)
            handle, batch = self._dispatch_without_handle(
                inputs, token_limit, alignment, bool(do_expand), cpu_sync, sm_count
            )
            handle.topk_idx = handle._ids if do_handle_copy else inputs.ids
            rows = _base_handle.get_received_tokens(batch)
        else:
            rows = _base_handle.redispatch(handle, x, sm_count or handle.num_sms)
            if topk_weights is not None:
                # Only a full dispatch sends weights. The redispatch has checked that the ranks' handles
                # match, so the same ids reproduce their layout.
                batch = _dispatch_native(
                    handle._exchange,
                    inputs.copy_without_rows(),
                    handle.expert_alignment,
                    do_expand,
                    handle._static_rows,
                    handle.num_max_tokens_per_rank,
                )
        if counters is not None:
            counters.add_(handle._route.tokens_per_expert)
        if use_tma_aligned_col_major_sf and isinstance(rows, tuple):
            rows = rows[0], _to_column_major(rows[1])
        ids = None if do_expand else handle._route.expert_ids.long()
        weights = None if topk_weights is None else to_tensor(batch.weights)
        return rows, ids, weights, handle, make_completion_event(async_with_compute_stream)

    def _dispatch_without_handle(
        self,
        inputs: DispatchInput,
        token_limit: int,
        alignment: int,
        expand: bool,
        cpu_sync: bool,
        sm_count: int,
    ) -> tuple[EPHandle, _core.Batch]:
        """Runs a dispatch without a handle. Unless `cpu_sync`, the batch has the worst-case row count."""
        exchange = self._selector.select_exchange(inputs.shape, token_limit)
        _sm_limit.set_sm_limit(exchange, sm_count)
        static_rows = 0 if cpu_sync else self.num_ranks * token_limit
        if expand and not cpu_sync:
            local_expert_count = len(exchange.local_experts)
            static_rows = max(
                1, get_max_expanded_rows(static_rows, inputs.shape.topk, local_expert_count, alignment)
            )
        batch = _dispatch_native(exchange, inputs, alignment, expand, static_rows, token_limit)
        handle = EPHandle(self._selector, exchange, batch)
        handle.do_expand, handle.expert_alignment, handle.num_sms = expand, alignment, sm_count
        handle.num_experts, handle.num_max_tokens_per_rank = inputs.shape.expert_count, token_limit
        handle._ids, handle._static_rows = inputs.ids.clone(), static_rows
        handle.num_recv_tokens_per_expert_list = (
            _base_handle.align_counts(handle._route.tokens_per_expert, alignment) if cpu_sync else []
        )
        return handle, batch

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the rows to their source ranks, and sums them for each token without weights. Collective.

        Args:
            x: `[N, H]`, in the row order and dtype of the dispatch; bfloat16 if that sent a pair.
            handle: The handle that `dispatch` returned.
            topk_weights: float32 values to return to their slots: `[N]` if the dispatch was expanded,
                otherwise `[N, K]`. They do not scale `x`.
            bias: One or two `[T, H]` tensors that are added to the sums.
            num_sms: The SM limit. 0 selects `handle.num_sms`.
            num_qps: Ignored.
            previous_event: An event that the current stream waits for first.
            previous_event_before_epilogue: Like `previous_event`.
            async_with_compute_stream: Record an event after the call. The work always runs on the current
                stream.
            allocate_on_comm_stream: Ignored.

        Returns:
            A tuple `(combined_x, combined_topk_weights, event)`: `[T, H]` of the dtype of `x`; `[T, K]`
            float32, or None without `topk_weights`; and an `EventOverlap`.

        Raises:
            TypeError: An argument has the wrong type or dtype, or `handle` is not from this buffer.
            ValueError: A shape or a value is invalid, or the ranks' calls do not match.
            PeerError: Another rank passed invalid arguments, failed or timed out.
        """
        expanded = _base_handle.check_handle(self._selector, handle, EPHandle).do_expand
        try:
            wait_for_event(previous_event)
            wait_for_event(previous_event_before_epilogue)
            sm_count = _sm_limit.check_sm_count("num_sms", num_sms) or handle.num_sms
            weights = None if topk_weights is None else _mask_remote_weights(topk_weights, handle)
        except Exception as error:
            self._selector.abort_call(error)
            raise
        by_rank = expanded and self.allow_multiple_reduction
        rows, weights = _base_handle.combine(
            handle, x, weights, bias, sm_count, expanded=expanded, by_rank=by_rank
        )
        return rows, weights, make_completion_event(async_with_compute_stream)

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Blocks until all ranks have called it and have completed this buffer's earlier calls. Collective.

        Args:
            use_comm_stream: Ignored.
            with_cpu_sync: Ignored. The host always waits.
            sequential: Ignored.

        Raises:
            ValueError: Another rank made a different call.
            PeerError: Another rank failed or timed out.
        """
        self._selector.run_barrier()

    def destroy(self) -> None:
        """Frees the buffer's exchanges. Not collective.

        Earlier results remain valid, and so does a `tokenferry.Group` that was passed to the constructor.

        Raises:
            RuntimeError: The buffer was created without `explicitly_destroy`.
        """
        if not self.explicitly_destroy:
            raise RuntimeError("destroy needs a buffer that was made with explicitly_destroy=True")
        try:
            self._selector.close()  # may raise a deferred GPU error
        finally:
            if self.runtime is not self.group:
                self.runtime.close()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Returns a value for `num_bytes`, which reserves no memory. Not collective.

        Args:
            group: A torch process group or a `tokenferry.Group`.
            num_max_tokens_per_rank: M.
            hidden: H.
            num_topk: K.
            use_fp8_dispatch: Ignored.
            allow_hybrid_mode: Ignored.
            allow_multiple_reduction: Ignored.

        Returns:
            The bytes that `tokenferry.plan_memory` reports for one expert on each rank, rounded up to 2 MiB.
        """
        rank_count = _ranks.get_group_size(group)
        sizes = max(hidden, 1), max(num_topk, 1), max(num_max_tokens_per_rank, 1)
        total_bytes = plan_memory(rank_count, rank_count, *sizes, invariant=True, max_in_flight=1).total_bytes
        return total_bytes + -total_bytes % _SIZE_UNIT_BYTES

    @staticmethod
    def capture() -> EventHandle:
        """Returns an event recorded on the current stream. Not collective."""
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """Returns `(num_rdma_ranks, num_nvlink_ranks)`, which is `(1, R)`. Not collective."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """Returns `(num_scaleout_ranks, num_scaleup_ranks)`, which is `(1, R)`. Not collective."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """Returns the SM limit of a dispatch with `num_sms=0`, whatever the arguments. Not collective."""
        return DEFAULT_SMS if self.prefer_overlap_with_compute else _SMS_WITHOUT_OVERLAP

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Returns a value for `num_qps`, which is ignored. Not collective."""
        return self.num_allocated_qps

    get_comm_stream = staticmethod(_events.get_current_stream)

    get_engram_storage_size_hint = engram_write = engram_fetch = staticmethod(
        _unsupported.make_stub("the Engram calls")
    )
    get_pp_buffer_size_hint = pp_set_config = pp_send = pp_recv = staticmethod(
        _unsupported.make_stub("the pipeline calls")
    )
    all_gather = agrs_set_config = agrs_get_inplace_tensor = staticmethod(
        _unsupported.make_stub("the all-gather calls")
    )
    get_agrs_num_max_session_bytes = get_agrs_buffer_size_hint = all_gather
    create_agrs_session = destroy_agrs_session = agrs_new_session = all_gather


def _dispatch_native(
    exchange: Exchange,
    inputs: DispatchInput,
    alignment: int,
    expand: bool,
    static_rows: int,
    token_limit: int,
) -> _core.Batch:
    align, layout_args = alignment if expand else 1, (static_rows, 0, _core.ScaleLayout.rows, token_limit)
    return exchange._native.dispatch(
        *inputs.get_native_args(), align, bool(expand), False, exchange._stream(), 0, layout_args
    )


def _check_matches_handle(handle: EPHandle, *values: Any) -> None:
    names = "num_experts", "num_max_tokens_per_rank", "expert_alignment", "do_expand"
    for name, value in zip(names, values, strict=True):
        if value is not None and value != getattr(handle, name):
            raise ValueError(f"{name} is {value}, but the handle was made with {getattr(handle, name)}")


def _mask_remote_weights(weights: Tensor, handle: EPHandle) -> Tensor:
    """Returns `weights` as a matrix, with 0 in other ranks' slots, so that each slot's sum has one term."""
    if handle.do_expand:
        return detach_tensor("topk_weights", weights, 1).unsqueeze(1)
    ids: Tensor = handle._route.expert_ids
    if detach_tensor("topk_weights", weights).shape != ids.shape:
        raise ValueError(f"topk_weights has shape {tuple(weights.shape)}, but must have {tuple(ids.shape)}")
    return weights.masked_fill(ids < 0, 0)


def _to_column_major(scales: Tensor) -> Tensor:
    row_count = len(scales)
    pitch = row_count + -row_count % max(1, _TMA_ALIGNMENT_BYTES // scales.element_size())
    return torch.empty_strided(scales.shape, (1, pitch), dtype=scales.dtype, device=scales.device).copy_(
        scales
    )
