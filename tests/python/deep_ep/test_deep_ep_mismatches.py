"""Ranks that make different calls in one step get an error in that step, and the next step works."""

import threading

import pytest
import torch
import torch.distributed as dist
from deep_ep_reference import assert_equal, dispatch
from support import run_on_threads

import tokenferry
from tokenferry import PeerError, Timeout, deep_ep
from tokenferry.deep_ep._sequencer import Sequencer

RANK_COUNT = 3
X = torch.ones(2, 8).bfloat16()
IDS = torch.arange(RANK_COUNT).repeat(2, 1)  # E = K = R


@pytest.fixture(autouse=True, params=["auto", "ucx"])
def _transport(request, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_TRANSPORT", request.param)


class NormalLayer:
    def __init__(self, buffer):
        self.buffer = buffer

    def dispatch(self, x=X):
        rows, *_, handle, _ = dispatch(self.buffer, x, IDS[:1].repeat(len(x), 1), None, RANK_COUNT)
        return rows, handle

    def combine(self, rows, handle):
        return self.buffer.combine(rows, handle)[0]


class LowLatencyLayer:
    def __init__(self, buffer):
        self.buffer = buffer

    def dispatch(self, x=X):
        ids = IDS[:1].repeat(len(x), 1)
        rows, _, handle, _, _ = self.buffer.low_latency_dispatch(x, ids, len(x), RANK_COUNT, use_fp8=False)
        return rows, handle

    def combine(self, rows, handle):
        ids = IDS[:1].repeat(rows.shape[1] // RANK_COUNT, 1)
        return self.buffer.low_latency_combine(rows, ids, torch.ones(ids.shape), handle)[0]


class ElasticLayer(NormalLayer):
    def dispatch(self, x=X):
        rows, *_, handle, _ = self.buffer.dispatch(
            x, IDS[:1].repeat(len(x), 1), None, None, RANK_COUNT, len(x)
        )
        return rows, handle


LAYER_FACTORIES = {
    "normal": lambda group: NormalLayer(deep_ep.Buffer(group)),
    "low_latency": lambda group: LowLatencyLayer(deep_ep.Buffer(group)),
    "masking": lambda group: LowLatencyLayer(deep_ep.Buffer(group, enable_shrink=True)),
    "elastic": lambda group: ElasticLayer(deep_ep.ElasticBuffer(group)),
}


def assert_raises_without_timeout(call, *arguments, match=None, **options):
    with pytest.raises((PeerError, ValueError, TypeError), match=match) as caught:
        call(*arguments, **options)
    assert not isinstance(caught.value, Timeout)


def assert_step_works(layer):
    assert_equal(layer.combine(*layer.dispatch()), RANK_COUNT * X)


def run_ranks(run_rank):
    run_on_threads(RANK_COUNT, run_rank, timeout=5)


@pytest.mark.parametrize("token_count", [2, 300])
@pytest.mark.parametrize("warm", [False, True])
def test_only_some_ranks_pass_topk_idx(warm, token_count):
    def run_rank(group):
        layer = NormalLayer(buffer := deep_ep.Buffer(group))
        if warm:
            assert_step_works(layer)
        x, ids = X[:1].repeat(token_count, 1), IDS[:1].repeat(token_count, 1)
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, RANK_COUNT)
        arguments = x, None, per_rank, None, in_rank, per_expert, None if group.rank == 1 else ids
        assert_raises_without_timeout(buffer.dispatch, *arguments, match="all ranks must pass topk_idx")
        assert_step_works(layer)

    run_ranks(run_rank)


@pytest.mark.parametrize("earlier_steps", [(), (0,), (1,), (0, 1), (1, 0)])
def test_ranks_mix_normal_and_low_latency_calls(earlier_steps):
    def run_rank(group):
        buffer = deep_ep.Buffer(group)
        layers = NormalLayer(buffer), LowLatencyLayer(buffer)
        for index in earlier_steps:
            assert_step_works(layers[index])
        assert_raises_without_timeout(layers[group.rank == 1].dispatch)
        normal, low_latency = (layer.dispatch() for layer in layers)
        assert_raises_without_timeout(
            layers[group.rank == 1].combine, *(normal, low_latency)[group.rank == 1]
        )
        for layer, arguments in zip(layers, (normal, low_latency), strict=True):
            assert_equal(layer.combine(*arguments), RANK_COUNT * X)

    run_ranks(run_rank)


def test_a_hook_stays_valid_across_a_normal_call():
    def run_rank(group):
        buffer = deep_ep.Buffer(group)
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            X, IDS, 2, RANK_COUNT, use_fp8=False, return_recv_hook=True
        )
        assert_step_works(NormalLayer(buffer))
        hook()
        assert_equal(LowLatencyLayer(buffer).combine(rows, handle), RANK_COUNT * X)

    run_ranks(run_rank)


@pytest.mark.parametrize("later_x", [X.repeat(100, 1), X[:, :4]], ids=["growth", "shape"])
@pytest.mark.parametrize("mode", LAYER_FACTORIES)
def test_ranks_pass_handles_of_different_exchanges(mode, later_x):
    def run_rank(group):
        layer = LAYER_FACTORIES[mode](group)
        earlier, later = layer.dispatch(), layer.dispatch(later_x)
        assert_raises_without_timeout(layer.combine, *(earlier if group.rank == 1 else later))
        assert_raises_without_timeout(
            layer.combine, earlier[0], None if group.rank == 1 else earlier[1], match="handle is a NoneType"
        )
        assert_equal(layer.combine(*earlier), RANK_COUNT * X)
        assert_raises_without_timeout(layer.combine, *(earlier if group.rank == 1 else later))
        assert_equal(layer.combine(*later), RANK_COUNT * later_x)
        assert_step_works(layer)

    run_ranks(run_rank)


@pytest.mark.parametrize("mode", ["normal", "elastic"])
def test_cached_dispatches_with_handles_of_two_earlier_exchanges(mode):
    def run_rank(group):
        layer = LAYER_FACTORIES[mode](group)
        inputs = X, X.repeat(100, 1), X[:, :4]
        handles = [layer.dispatch(x)[1] for x in inputs]
        index = int(group.rank == 1)
        assert_raises_without_timeout(
            layer.buffer.dispatch, inputs[index], handle=handles[index], match=f"{mode} exchange 2"
        )
        assert_equal(layer.buffer.dispatch(X, handle=handles[0])[0], X.repeat(RANK_COUNT, 1))

    run_ranks(run_rank)


def test_cached_dispatches_with_weights_and_different_handles():
    def run_rank(group):
        buffer, weights = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=16), torch.rand(IDS.shape)
        handles = [buffer.dispatch(X, ids, weights, None, RANK_COUNT)[3] for ids in (IDS, IDS * 0)]
        assert_raises_without_timeout(
            buffer.dispatch,
            X,
            topk_weights=weights,
            handle=handles[group.rank == 1],
            match="the batch of round",
        )

    run_ranks(run_rank)


@pytest.mark.parametrize(("expand", "sync"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("earlier_limits", [(), (4,), (8,), (4, 8), (16,)])
def test_ranks_pass_different_token_limits(earlier_limits, expand, sync):
    def run_rank(group):
        buffer = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=16)

        def get_source_indices(limit):
            handle = buffer.dispatch(
                X, IDS, None, None, RANK_COUNT, limit, do_expand=expand, do_cpu_sync=sync
            )[3]
            return handle.recv_src_metadata[: 2 * RANK_COUNT, 0].tolist()

        for limit in earlier_limits:
            get_source_indices(limit)
        for _ in range(2):
            with pytest.raises(ValueError, match=r"(a limit of|at most) \d tokens per rank"):
                get_source_indices(8 if group.rank == 1 else 4)
        assert get_source_indices(4) == [0, 1, 4, 5, 8, 9]

    run_ranks(run_rank)


@pytest.mark.parametrize("mode", LAYER_FACTORIES)
def test_a_repeated_step_runs_no_all_gather_and_no_switch_round(mode, monkeypatch):
    def run_rank(group):
        layer = LAYER_FACTORIES[mode](group)
        assert_step_works(layer)
        barrier.wait()
        assert_step_works(layer)

    def remove_collectives():
        monkeypatch.delattr(tokenferry.Group, "_all_gather")
        monkeypatch.delattr(Sequencer, "run_switch_round")

    barrier = threading.Barrier(RANK_COUNT, remove_collectives, timeout=20)
    run_ranks(run_rank)


@pytest.mark.parametrize("warm", [False, True])
def test_a_rank_skips_a_dispatch_and_calls_the_barrier(warm):
    def run_rank(group):
        layer = LAYER_FACTORIES["elastic"](group)
        if warm:
            assert_step_works(layer)
        assert_raises_without_timeout(layer.buffer.barrier if group.rank == 1 else layer.dispatch)
        layer.buffer.barrier()
        assert_step_works(layer)

    run_ranks(run_rank)


@pytest.mark.parametrize(
    ("buffer_class", "options", "expected_seconds"),
    [
        (deep_ep.Buffer, {}, 100),
        (deep_ep.Buffer, {"enable_shrink": True}, 100),
        (deep_ep.ElasticBuffer, {}, 100),
        (deep_ep.ElasticBuffer, {"num_cpu_timeout_secs": 600}, 600),
        (deep_ep.ElasticBuffer, {"num_cpu_timeout_secs": 300, "num_gpu_timeout_secs": 20}, 20),
    ],
)
def test_the_timeout_is_that_of_deep_ep(buffer_class, options, expected_seconds, monkeypatch):
    timeouts, from_all_gather = [], tokenferry.Group.from_all_gather

    def record_timeout(rank, size, all_gather, timeout, *arguments):
        timeouts.append(timeout)
        return from_all_gather(rank, size, all_gather, timeout, *arguments)

    monkeypatch.setattr(tokenferry.Group, "from_all_gather", record_timeout)
    buffer_class(dist.ProcessGroup(dist.HashStore(), 0, 1), **options)
    assert timeouts == [expected_seconds]


def test_the_timeout_applies_to_a_skipped_call_but_not_to_the_constructor():
    store, timed_out = dist.HashStore(), threading.Event()

    def run_rank(group):
        if group.rank == 1:
            assert not timed_out.wait(1.5)
        buffer = deep_ep.ElasticBuffer(dist.ProcessGroup(store, group.rank, 2), num_gpu_timeout_secs=1)
        if group.rank == 1:
            assert timed_out.wait(20)
            return
        with pytest.raises(Timeout, match="rank 1"):
            ElasticLayer(buffer).dispatch()
        timed_out.set()

    run_on_threads(2, run_rank)
