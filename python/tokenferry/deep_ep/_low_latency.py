"""The low-latency calls of `Buffer`: a fixed block of rows for each expert, and no GPU synchronization."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenferry import _core
from tokenferry._group import Group
from tokenferry._interop import call_arguments as _call_arguments
from tokenferry.deep_ep import _base_handle, _ranks, _sm_limit, _unsupported
from tokenferry.deep_ep._buffer_handles import LowLatencyHandle
from tokenferry.deep_ep._events import EventOverlap, make_completion_event
from tokenferry.deep_ep._exchange_selector import ExchangeSelector
from tokenferry.deep_ep._masking import MaskingExchangeSelector
from tokenferry.deep_ep._sequencer import Mode, Sequencer
from tokenferry.deep_ep._tensors import (
    TORCH,
    DispatchInput,
    Tokens,
    check_counters,
    detach_tensor,
    to_tensor,
)

Hook = Callable[[], None] | None

# Keyed by (round_scale, use_ue8m0).
_FP8_FORMATS = {
    (False, False): (_core.Quantization.fp8, _core.ScaleLayout.columns),
    (True, False): (_core.Quantization.fp8_pow2, _core.ScaleLayout.columns),
    (True, True): (_core.Quantization.fp8_pow2, _core.ScaleLayout.ue8m0),
}
_UNQUANTIZED_FORMAT = _core.Quantization.none, _core.ScaleLayout.rows
# As in DeepEP. Each additional pending hook would need two more banks of receive buffers.
_MAX_PENDING_HOOKS = 2


def _make_exchange_options(max_tokens: int) -> dict[str, Any]:
    return {"max_tokens": max_tokens, "max_in_flight": _MAX_PENDING_HOOKS}


def _check_completion_options(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise ValueError("async_finish and return_recv_hook are both set, but a call takes at most one")


class LowLatencyCalls:
    def __init__(self, group: Group, sequencer: Sequencer, masking: bool) -> None:
        self._low_latency_selector = (
            MaskingExchangeSelector(group, _make_exchange_options)
            if masking
            else ExchangeSelector(group, Mode.LOW_LATENCY, _make_exchange_options, sequencer)
        )

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Returns a value for `num_rdma_bytes`, which reserves no memory. Not collective.

        Args:
            num_max_dispatch_tokens_per_rank: M.
            hidden: H.
            num_ranks: R.
            num_experts: E.

        Returns:
            An estimate of the bytes of two calls' results and combine buffers.
        """
        row_count = -(-num_experts // num_ranks) * num_ranks * num_max_dispatch_tokens_per_rank
        return 4 * (row_count * (2 * hidden + hidden // 32 + 4) + 1024)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Does nothing, as the normal and the low-latency calls share no memory."""

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks or unmasks a rank. Not collective. It waits for the GPU.

        Args:
            rank_to_mask: The rank, from 0 to R - 1.
            mask: True masks the rank. False unmasks it, under the rules of `low_latency_clean_mask_buffer`.

        Raises:
            RuntimeError: The buffer was created without `enable_shrink`.
            ValueError: `rank_to_mask` is out of range.
        """
        self._get_masking_selector().update_mask(rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Reports the masked ranks, without waiting for the GPU or for calls in flight. Not collective.

        Args:
            mask_status: `[R]` int32. It is filled with 1 for each masked rank and 0 for the others.

        Raises:
            RuntimeError: The buffer was created without `enable_shrink`.
            ValueError: `mask_status` has the wrong shape or dtype, or the stream is being captured.
        """
        selector = self._get_masking_selector()
        if (
            detach_tensor("mask_status", mask_status, 1).dtype != torch.int32
            or len(mask_status) != selector.group.size
        ):
            raise ValueError(
                f"mask_status has {len(mask_status)} of {mask_status.dtype}, "
                f"but must have {selector.group.size} of torch.int32"
            )
        if mask_status.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError("a mask query cannot be captured: every replay would return the present masks")
        masked_ranks = selector.peek_masked_ranks()
        # A copy from pageable host memory would synchronise the stream. A fill does not.
        mask_status.zero_()
        for rank in masked_ranks:
            mask_status[rank].fill_(1)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks all ranks at the next dispatch, unless one of them is still unreachable.

        The call does not communicate, but all live ranks must make it between the same two dispatches. If a
        rank was masked, graphs that were captured earlier must be captured again.

        Raises:
            RuntimeError: The buffer was created without `enable_shrink`.
        """
        self._get_masking_selector().clear_masks()

    def _get_masking_selector(self) -> MaskingExchangeSelector:
        if not isinstance(self._low_latency_selector, MaskingExchangeSelector):
            raise RuntimeError("masks need a buffer that was made with enable_shrink=True")
        return self._low_latency_selector

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **unsupported: Any,
    ) -> tuple[Tokens, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Sends each token to its experts, into a fixed block of rows for each expert. Collective.

        Args:
            x: `[T, H]` bfloat16, float16 or float32, with T at most M.
            topk_idx: `[T, K]` int32 or int64 expert ids; -1 selects no expert.
            num_max_dispatch_tokens_per_rank: M, equal on all ranks.
            num_experts: E.
            cumulative_local_expert_recv_stats: `[L]` int32 or int64, on the device of `x`. Each local
                expert's token count is added to it.
            dispatch_wait_recv_cost_stats: Ignored.
            use_fp8: Quantize to float8_e4m3fn, with one scale for each 128 channels.
            round_scale: Round the scales up to powers of two.
            use_ue8m0: Pack four scale exponents into each int32. Requires `round_scale`.
            async_finish: Record an event after the call. The work always runs on the current stream.
            return_recv_hook: Only send, and return a hook that receives. At most two hooks may be pending.
                Excludes `async_finish`.
            **unsupported: Arguments of DeepEP's branches, such as `use_nvfp4`. Each must be None or False.

        Returns:
            A tuple `(recv_x, recv_count, handle, event, hook)`.

            - `recv_x`: `[L, R * M, H]`. With `use_fp8`, a pair of it and its column-major scales: `[L, R * M,
              ceil(H / 128)]` float32, or `[L, R * M, ceil(H / 512)]` int32 with `use_ue8m0`.
            - `recv_count`: `[L]` int32. The number of valid rows of each expert. The other rows are
              undefined.
            - `handle`: The handle for `low_latency_combine`.
            - `event`: An `EventOverlap`, which holds an event only with `async_finish`.
            - `hook`: With `return_recv_hook`, a function to call before reading the results. Otherwise None.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: A shape or a value is invalid, or the ranks' calls do not match.
            NotImplementedError: An unsupported argument is set.
            PeerError: Another rank passed invalid arguments, failed or timed out.
        """
        selector, counters = self._low_latency_selector, cumulative_local_expert_recv_stats
        try:
            _unsupported.check_unset(unsupported)
            _check_completion_options(async_finish, return_recv_hook)
            inputs = DispatchInput(detach_tensor("x", x), topk_idx, None, num_experts)
            shape = inputs.shape
            token_limit = inputs.check_token_limit(
                "num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank
            )
            if use_fp8 and use_ue8m0 and not round_scale:
                raise ValueError("use_ue8m0 is set, but it needs round_scale too")
            quantization, scale_layout = (
                _FP8_FORMATS[bool(round_scale), bool(use_ue8m0)] if use_fp8 else _UNQUANTIZED_FORMAT
            )
            if counters is not None:
                check_counters(
                    counters,
                    len(
                        _ranks.get_local_experts(selector.group.rank, selector.group.size, shape.expert_count)
                    ),
                    shape.gpu,
                )
        except Exception as error:
            selector.abort_call(error)
            raise

        exchange = selector.select_exchange(shape, token_limit)
        _sm_limit.set_sm_limit(exchange, _sm_limit.LIBRARY_DEFAULT)
        stride = selector.group.size * token_limit
        native_args: Any = (
            *inputs.get_native_args(quantization),
            1,
            True,
            True,
            exchange._stream(),
            0,
            (0, stride, scale_layout, token_limit),
        )
        pending = exchange._native.dispatch_async(*native_args) if return_recv_hook else None
        batch = exchange._native.dispatch(*native_args) if pending is None else pending.unfilled()

        handle = LowLatencyHandle(selector, exchange, batch)
        local_expert_count = len(exchange.local_experts)
        handle.max_tokens, handle.num_experts = token_limit, shape.expert_count
        handle.shape = local_expert_count, stride, shape.hidden
        rows: Any = to_tensor(batch.rows).view(local_expert_count, stride, shape.hidden)
        if (scales := batch.scales) is not None:
            scales_per_row = -(-shape.hidden // (512 if use_ue8m0 else 128))
            rows = (
                rows,
                to_tensor(scales).as_strided(
                    (local_expert_count, stride, scales_per_row), (scales_per_row * stride, 1, stride)
                ),
            )
        counts = to_tensor(batch.tokens_per_expert)
        addresses = (
            _get_addresses(*(rows if isinstance(rows, tuple) else (rows,)), counts)
            if return_recv_hook
            else []
        )

        def receive() -> None:
            nonlocal pending, counters, addresses
            if pending is not None:
                pending.wait(exchange._stream())
                _check_not_moved(addresses)
            if counters is not None:
                counters.add_(counts)
            pending, counters, addresses = (
                None,
                None,
                [],
            )  # so that a retained hook does not keep the rows alive

        if pending is None:
            receive()
        return (
            rows,
            counts,
            handle,
            make_completion_event(async_finish),
            receive if return_recv_hook else None,
        )

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """Returns the tensor that a combine with `zero_copy` reads instead of `x`. Not collective.

        Args:
            handle: The handle that `low_latency_dispatch` returned. Each handle has its own tensor.

        Returns:
            `[L, R * M, H]` of the dtype of the dispatch's `x`, for the experts to write their outputs to.

        Raises:
            TypeError: `handle` is not from `low_latency_dispatch`.
        """
        if not isinstance(handle, LowLatencyHandle):
            raise TypeError(f"handle is a {type(handle).__name__}, but must come from low_latency_dispatch")
        if handle.combine_buffer is None:
            handle.combine_buffer = handle._exchange.empty_like(handle._route)
        return handle.combine_buffer.view(handle.shape)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **unsupported: Any,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns the experts' outputs to their source ranks, and sums them with weights. Collective.

        Each token's sum is accumulated in float32, in slot order.

        Args:
            x: `[L, R * M, H]` of the dtype of the dispatch's `x`. The experts' outputs.
            topk_idx: `[T, K]`. The ids of the dispatch. A slot that is -1 is left out of the sum.
            topk_weights: `[T, K]` float32. The weight of each slot.
            handle: The handle that `low_latency_dispatch` returned.
            use_logfmt: Must be False.
            zero_copy: Read the tensor of `get_next_low_latency_combine_buffer` instead of `x`.
            async_finish: Record an event after the call. The work always runs on the current stream.
            return_recv_hook: Only send, and return a hook that receives. Excludes `async_finish`.
            out: A contiguous `[T, H]` tensor for the result.
            combine_wait_recv_cost_stats: Ignored.
            **unsupported: Arguments of DeepEP's branches. Each must be None or False.

        Returns:
            A tuple `(combined_x, event, hook)`. `combined_x` is `[T, H]` of the dtype of `x`. `event` and
            `hook` are as in `low_latency_dispatch`.

        Raises:
            TypeError: An argument has the wrong type or dtype, or `handle` is not from this buffer.
            ValueError: A shape or a value is invalid, or the ranks' calls do not match.
            NotImplementedError: An unsupported argument is set.
            PeerError: Another rank passed invalid arguments, failed or timed out.
        """
        handle = _base_handle.check_handle(self._low_latency_selector, handle, LowLatencyHandle)
        exchange, route = handle._exchange, handle._route
        gpu = exchange._gpu
        try:
            if use_logfmt or unsupported:
                _unsupported.check_unset(unsupported | {"use_logfmt": bool(use_logfmt)})
            _check_completion_options(async_finish, return_recv_hook)
            rows = TORCH.view("x", _get_expert_output(x, handle, zero_copy), gpu)
            weights = detach_tensor("topk_weights", topk_weights)
            if detach_tensor("topk_idx", topk_idx).shape != weights.shape:
                raise ValueError(f"topk_idx has shape {tuple(topk_idx.shape)}, unlike topk_weights")
            # `topk_idx` may have -1 in more slots than it had in the dispatch.
            weights = weights.masked_fill(topk_idx < 0, 0)
            detached_out = None if out is None else detach_tensor("out", out)
            if detached_out is not None and return_recv_hook:
                _call_arguments.check_deferred_out(
                    gpu, 0, detached_out, route, exchange.dtype, handle.shape[-1]
                )
            reduce_args = _call_arguments.convert_reduce_args(
                gpu, weights, None, None if return_recv_hook else detached_out, False
            )
        except Exception as error:
            self._low_latency_selector.abort_call(error)
            raise

        self._low_latency_selector.activate_exchange(exchange)
        _sm_limit.set_sm_limit(exchange, _sm_limit.LIBRARY_DEFAULT)
        native_args = rows, route._native, exchange._stream(), 0, reduce_args
        if not return_recv_hook:
            sums = exchange._native.combine(*native_args)
            return to_tensor(sums) if out is None else out, make_completion_event(async_finish), None
        pending = exchange._native.combine_async(*native_args)
        result = to_tensor(pending.unfilled())
        addresses = _get_addresses(result)

        def receive() -> None:
            pending.wait(exchange._stream())
            _check_not_moved(addresses)
            if detached_out is not None:
                _call_arguments.copy_deferred_out(detached_out, result)

        return result if out is None else out, EventOverlap(), receive


def _get_addresses(*tensors: Tensor) -> list[tuple[Tensor, int]]:
    return [(tensor, tensor.data_ptr()) for tensor in tensors]


def _check_not_moved(addresses: list[tuple[Tensor, int]]) -> None:
    if any(tensor.data_ptr() != address for tensor, address in addresses):
        raise RuntimeError(
            "a result was moved, as by share_memory_ or resize_, before its hook had filled it"
        )


def _get_expert_output(x: Tensor, handle: LowLatencyHandle, zero_copy: bool) -> Tensor:
    x = detach_tensor("x", x, 3)
    if x.shape != handle.shape:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must have that of the dispatch's rows, {handle.shape}"
        )
    if not zero_copy:
        return x.flatten(0, 1)
    if handle.combine_buffer is None:
        raise ValueError(
            "zero_copy is set, but get_next_low_latency_combine_buffer was not called for this handle"
        )
    return detach_tensor("the combine buffer", handle.combine_buffer)
