"""The normal (high-throughput) calls of `Buffer`: one row for each token and rank, and no token limit."""

from typing import Any

import torch
from torch import Tensor

from tokenferry import _core
from tokenferry._group import Group
from tokenferry._interop import arguments as _arguments
from tokenferry._interop import call_arguments as _call_arguments
from tokenferry.deep_ep import _base_handle, _ranks, _sm_limit
from tokenferry.deep_ep._buffer_handles import NormalHandle
from tokenferry.deep_ep._config import Config
from tokenferry.deep_ep._events import Event, EventOverlap, make_completion_event, wait_for_event
from tokenferry.deep_ep._exchange_selector import ExchangeSelector, is_capturing, make_growing_options
from tokenferry.deep_ep._routing import Routing, RoutingResolver
from tokenferry.deep_ep._sequencer import Mode, Sequencer
from tokenferry.deep_ep._tensors import Bias, DispatchInput, Tokens, check_positive, detach_tensor, to_tensor


class NormalCalls:
    num_sms: int

    def __init__(self, group: Group, sequencer: Sequencer, *, exit_on_error: bool) -> None:
        self._normal_selector = ExchangeSelector(
            group, Mode.NORMAL, make_growing_options, sequencer, exit_on_error=exit_on_error
        )
        self._counts_selector = ExchangeSelector(group, Mode.EXPERT_COUNTS, make_growing_options)
        self._routing_resolver = RoutingResolver(group.size)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Counts this rank's tokens for each rank and expert. Not collective, and never waits for the GPU.

        Args:
            topk_idx: `[T, K]` int32 or int64 expert ids; -1 selects no expert. An invalid id counts as -1,
                and the following `dispatch` raises on all ranks.
            num_experts: E.
            previous_event: An event that the current stream waits for first.
            async_finish: Record an event after the call. The work always runs on the current stream.
            allocate_on_comm_stream: Ignored.

        Returns:
            A tuple `(num_tokens_per_rank, None, num_tokens_per_expert, is_token_in_rank, event)`.

            - `num_tokens_per_rank`: `[R]` int32. The number of tokens with an expert on each rank.
            - `num_tokens_per_expert`: `[E]` int32. The number of (token, slot) pairs that select each expert.
            - `is_token_in_rank`: `[T, R]` bool.
            - `event`: An `EventOverlap`, which holds an event only with `async_finish`.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: `topk_idx` is not two-dimensional, or `num_experts` is out of range.
        """
        wait_for_event(previous_event)
        per_rank, per_expert, in_rank = self._routing_resolver.create_layout(topk_idx, num_experts)
        return per_rank, None, per_expert, in_rank, make_completion_event(async_finish)

    def dispatch(
        self,
        x: Tokens,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, NormalHandle | None, EventOverlap]:
        """Sends each token to the ranks of its experts, once to each rank. Collective.

        Args:
            x: `[T, H]` bfloat16, float16 or float32, or a pair `(payload, scales)` with T rows each.
            handle: The handle of an earlier dispatch, whose routing is reused. `topk_idx` and `topk_weights`
                must then be None, and only `recv_x` and `event` are returned; the other items are None.
            num_tokens_per_rank: Ignored.
            num_tokens_per_rdma_rank: Ignored.
            is_token_in_rank: `[T, R]` bool, required without `handle`. With `topk_idx` it can only remove
                destination ranks. Without `topk_idx` it is the routing.
            num_tokens_per_expert: `[E]` int32, required without `handle`. With `topk_idx` only its length is
                used.
            topk_idx: `[T, K]` int32 or int64 expert ids; -1 selects no expert. All ranks must pass it, or
                none.
            topk_weights: `[T, K]` float32 weights to send with the tokens. Requires `topk_idx`.
            expert_alignment: The returned counts are rounded up to a multiple of this.
            num_worst_tokens: If not 0, N is this value and the call can be captured. Requires `topk_idx`.
            config: Its `num_sms` is the SM limit. Defaults to `Buffer.num_sms`.
            previous_event: An event that the current stream waits for first.
            async_finish: Record an event after the call. The work always runs on the current stream.
            allocate_on_comm_stream: Ignored.

        Returns:
            A tuple `(recv_x, recv_topk_idx, recv_topk_weights, num_recv_tokens_per_expert, handle, event)`.

            - `recv_x`: `[N, H]`, or a pair if `x` is one, ordered by source rank and token.
            - `recv_topk_idx`: `[N, K]` int64 local expert ids, with -1 for other ranks' slots. None without
              `topk_idx`.
            - `recv_topk_weights`: `[N, K]` float32, with 0 for other ranks' slots. None without
              `topk_weights`.
            - `num_recv_tokens_per_expert`: A list of L aligned counts. Empty with `num_worst_tokens`.
            - `handle`: The handle for `combine` and for cached dispatches.
            - `event`: An `EventOverlap`, which holds an event only with `async_finish`.

        Raises:
            TypeError: An argument has the wrong type or dtype, or `handle` is not from this buffer.
            ValueError: A shape or a value is invalid, or the ranks' calls do not match.
            NotImplementedError: `is_token_in_rank` selects a rank that has none of the token's experts.
            PeerError: Another rank passed invalid arguments, failed or timed out.
        """
        selector = self._normal_selector
        sm_count = self._start_call(config, previous_event)
        if handle is not None:
            handle = _base_handle.check_handle(selector, handle, NormalHandle)
            if topk_idx is not None or topk_weights is not None:
                conflict = ValueError(
                    "topk_idx or topk_weights is given, but a dispatch with a handle takes neither"
                )
                selector.abort_call(conflict)
                raise conflict
            return (
                _base_handle.redispatch(handle, x, sm_count),
                None,
                None,
                None,
                None,
                make_completion_event(async_finish),
            )

        try:
            in_rank = detach_tensor("is_token_in_rank", is_token_in_rank)
            per_expert = detach_tensor("num_tokens_per_expert", num_tokens_per_expert, 1)
            alignment = check_positive("expert_alignment", expert_alignment)
            layout_args = _call_arguments.convert_layout_args(
                _arguments.check_integer("num_worst_tokens", num_worst_tokens), 0, "rows"
            )
            if topk_idx is not None:
                expert_count = per_expert.shape[0]
                routing = self._routing_resolver.route_by_ids(topk_idx, in_rank, expert_count)
                inputs = DispatchInput(x, routing.ids, topk_weights, expert_count)
            elif topk_weights is not None or layout_args is not None:
                raise ValueError("topk_idx is None, but topk_weights and num_worst_tokens need it")
            else:
                routing = self._routing_resolver.route_by_mask(in_rank)
                inputs = DispatchInput(x, routing.ids, None, selector.group.size)
        except Exception as error:
            selector.abort_call(error)
            raise

        handle, batch = self._dispatch_without_handle(
            inputs, routing, sm_count, layout_args, by_mask=topk_idx is None
        )
        route = handle._route
        if topk_idx is None:
            ids, counts = None, _base_handle.align_counts(self._reduce_expert_counts(per_expert), alignment)
        else:
            ids, counts = (
                route.expert_ids.long(),
                [] if layout_args else _base_handle.align_counts(route.tokens_per_expert, alignment),
            )
        weights = None if topk_weights is None else to_tensor(batch.weights)
        return (
            _base_handle.get_received_tokens(batch),
            ids,
            weights,
            counts,
            handle,
            make_completion_event(async_finish),
        )

    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the rows to their source ranks, and sums them for each token without weights. Collective.

        Args:
            x: `[N, H]`, in the row order and dtype of the dispatch; bfloat16 if that sent a pair.
            handle: The handle that `dispatch` returned.
            topk_weights: `[N, K]` float32 values that are summed for each token like the rows. They do not
                scale `x`.
            bias: One or two `[T, H]` tensors that are added to the sums.
            config: Its `num_sms` is the SM limit. Defaults to `Buffer.num_sms`.
            previous_event: An event that the current stream waits for first.
            async_finish: Record an event after the call. The work always runs on the current stream.
            allocate_on_comm_stream: Ignored.

        Returns:
            A tuple `(combined_x, combined_topk_weights, event)`: `[T, H]` of the dtype of `x`; `[T, K]`
            float32, or None without `topk_weights`; and an `EventOverlap`.

        Raises:
            TypeError: An argument has the wrong type or dtype, or `handle` is not from this buffer.
            ValueError: A shape or a value is invalid, or the ranks' calls do not match.
            PeerError: Another rank passed invalid arguments, failed or timed out.
        """
        handle = _base_handle.check_handle(self._normal_selector, handle, NormalHandle)
        sm_count = self._start_call(config, previous_event)
        rows, weights = _base_handle.combine(handle, x, topk_weights, bias, sm_count)
        return rows, weights, make_completion_event(async_finish)

    def _start_call(self, config: Config | None, previous_event: Event) -> int:
        """Waits for `previous_event`, and returns the call's SM limit."""
        try:
            wait_for_event(previous_event)
            return _sm_limit.check_sm_count("num_sms", self.num_sms if config is None else config.num_sms)
        except Exception as error:
            self._normal_selector.abort_call(error)
            raise

    def _dispatch_without_handle(
        self,
        inputs: DispatchInput,
        routing: Routing,
        sm_count: int,
        layout_args: _call_arguments.LayoutArgs | None,
        by_mask: bool,
    ) -> tuple[NormalHandle, _core.Batch]:
        try:
            exchange, batch = self._normal_selector.dispatch(inputs, sm_count, layout_args, by_mask=by_mask)
        except ValueError as error:
            if routing.conflicts is None or is_capturing(inputs.shape.gpu) or not routing.conflicts.any():
                raise
            raise NotImplementedError(
                "is_token_in_rank sends a token to a rank that has none of its experts"
            ) from error
        handle = NormalHandle(self._normal_selector, exchange, batch)
        if routing.mask is None:
            handle._ids = routing.ids.clone()
        else:
            handle.is_token_in_rank = routing.mask
        return handle, batch

    def _reduce_expert_counts(self, per_expert: Tensor) -> Tensor:
        """Collective. Sums all ranks' counts of the local experts, sent as one token to every rank."""
        group = self._counts_selector.group
        token = per_expert.to("cpu", torch.int32).contiguous().view(torch.float32)[None]
        inputs = DispatchInput(token, torch.arange(group.size, device="cpu")[None], None, group.size)
        rows: Any = _base_handle.get_received_tokens(
            self._counts_selector.dispatch(inputs, _sm_limit.LIBRARY_DEFAULT)[1]
        )
        local_experts = _ranks.get_local_experts(group.rank, group.size, len(per_expert))
        return torch.sum(rows.view(torch.int32)[:, local_experts.start : local_experts.stop], 0)
