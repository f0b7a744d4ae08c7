"""How a normal dispatch combines `topk_idx` with `is_token_in_rank`."""

import weakref

import pytest
import torch
from deep_ep_reference import DEVICES, Workload, assert_equal, dispatch, needs_gpu
from support import run_on_threads

import tokenferry
from tokenferry import PeerError, deep_ep
from tokenferry.deep_ep._ranks import compute_owner_ranks, get_local_experts
from tokenferry.deep_ep._routing import RoutingResolver


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_topk_idx_that_is_edited_after_the_layout_is_used(mode, device):
    stale, workload = Workload(3, seed=1, integer_values=True), Workload(3, seed=2, integer_values=True)
    assert not stale.in_rank.equal(workload.in_rank)

    def run_rank(group):
        buffer, rank = deep_ep.Buffer(group), group.rank
        with mode():
            x, ids, edited_ids, weights = workload.select(
                rank, workload.x, stale.ids, workload.ids, workload.weights, device=device
            )
            per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, workload.experts)
            buffer.get_dispatch_layout(ids.clone(), workload.experts)  # another micro-batch
            ids.copy_(edited_ids)
            rows, local_ids, _, counts, handle, _ = buffer.dispatch(
                x, None, per_rank, None, in_rank, per_expert, ids, weights
            )
            ids.fill_(-1)
            received, expected_ids, _ = workload.get_received(rank)
            assert_equal(rows, workload.x[received])
            assert_equal(local_ids, expected_ids)
            assert counts == workload.count_per_expert(rank)
            assert_equal(handle[4], *workload.select(rank, workload.in_rank))
            assert_equal(
                buffer.combine(rows, handle)[0],
                *workload.select(rank, workload.x * workload.in_rank.sum(1, keepdim=True)),
            )

    run_on_threads(3, run_rank)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("expert_count", [3, 8, 11])
def test_another_mask_removes_ranks(expert_count, dtype, device):
    workload = Workload(4, experts=expert_count, duplicate_ids=True)
    kept = workload.in_rank & (
        torch.rand(workload.in_rank.shape, generator=torch.Generator().manual_seed(0)) < 0.6
    )

    def run_rank(group):
        buffer, rank = deep_ep.Buffer(group), group.rank
        x, ids, mask = workload.select(rank, workload.x, workload.ids.to(dtype), kept, device=device)
        per_rank, _, per_expert, _, _ = buffer.get_dispatch_layout(ids, expert_count)
        rows, local_ids, *_ = buffer.dispatch(x, None, per_rank, None, mask, per_expert, ids)
        received, expected_ids, _ = workload.get_received(rank)
        assert_equal(rows, workload.x[kept[:, rank]])
        assert_equal(local_ids, expected_ids[kept[received, rank]])

    run_on_threads(4, run_rank)


def test_applying_a_mask_reads_no_value_on_the_host():
    """A meta tensor has no data, so any operation that would synchronise a GPU raises."""
    ids, mask = (
        torch.empty(5, 2, dtype=torch.int64, device="meta"),
        torch.empty(5, 3, dtype=torch.bool).to("meta"),
    )
    routing = RoutingResolver(3).route_by_ids(ids, mask, 7)
    assert (routing.ids.shape, routing.ids.dtype, routing.conflicts.shape) == (ids.shape, ids.dtype, (5, 1))


@pytest.mark.parametrize("rank_count", [1, 3, 4])
@pytest.mark.parametrize("expert_count", [1, 3, 8, 11])
def test_the_placement_is_that_of_the_core(expert_count, rank_count):
    def run_rank(group):
        with tokenferry.Exchange(group, expert_count, 8, 1, 1) as exchange:
            assert tuple(get_local_experts(group.rank, rank_count, expert_count)) == exchange.local_experts
            owners = compute_owner_ranks(torch.arange(-1, expert_count + 1), expert_count, rank_count)
            assert owners.tolist() == [rank_count, *exchange.placement, rank_count]

    run_on_threads(rank_count, run_rank)


def test_a_buffer_keeps_no_dropped_layout_alive():
    buffer, ids = deep_ep.Buffer(*tokenferry.Group.for_threads(1)), torch.tensor([[0]])
    references = weakref.ref(ids), weakref.ref(buffer.get_dispatch_layout(ids, 1)[3])
    del ids
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["layout", "edited_mask", "no_topk_idx"])
@pytest.mark.parametrize("invalid_id", [-5, 2])
def test_an_invalid_id_raises_in_the_dispatch_on_every_rank(invalid_id, form, device):
    def run_rank(group):
        buffer, x = deep_ep.Buffer(group), torch.ones(1, 8, device=device)
        valid_ids = torch.tensor([[0, 1]], device=device)
        ids = torch.tensor([[0, invalid_id]], device=device) if group.rank == 1 else valid_ids
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 2)
        assert per_expert.tolist() == [1, 1 - group.rank]
        if form == "edited_mask":
            in_rank[:, 0] = False
        with pytest.raises(ValueError if group.rank == 1 else PeerError, match=f"expert id {invalid_id}"):
            buffer.dispatch(
                x, None, per_rank, None, in_rank, per_expert, None if form == "no_topk_idx" else ids
            )
        assert len(dispatch(buffer, x, valid_ids, None, 2)[0]) == 2

    run_on_threads(2, run_rank, timeout=5)


@needs_gpu
@pytest.mark.parametrize("clone_mask", [False, True])
def test_layout_and_dispatch_can_be_captured(clone_mask):
    workload, buffer = Workload(1, integer_values=True), deep_ep.Buffer(*tokenferry.Group.for_threads(1))
    x, ids = workload.select(0, workload.x, workload.ids, device="cuda")

    def run_layer(ids):
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, workload.experts)
        mask = in_rank.clone() if clone_mask else in_rank
        rows, *_, handle, _ = buffer.dispatch(
            x, None, per_rank, None, mask, per_expert, ids, num_worst_tokens=8
        )
        return buffer.combine(rows, handle)[0]

    expected, graph, graph_ids = run_layer(ids).cpu(), torch.cuda.CUDAGraph(), torch.full_like(ids, -1)
    with torch.cuda.graph(graph):
        output = run_layer(graph_ids)
    graph_ids.copy_(ids)
    graph.replay()
    assert_equal(output, expected)
