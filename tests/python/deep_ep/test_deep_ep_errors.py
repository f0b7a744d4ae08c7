"""An invalid call of tokenferry.deep_ep on one rank raises on all ranks, and the next call succeeds."""

import pytest
import torch
from deep_ep_reference import assert_equal, dispatch
from support import run_on_threads

from tokenferry import PeerError, Timeout, deep_ep

X, IDS, WEIGHTS = torch.ones(2, 8).bfloat16(), torch.tensor([[0, 1], [1, 2]]), torch.ones(2, 2)


def run_normal(buffer, x=X, ids=IDS, combine=None, **options):
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 3)
    layout = {
        "num_tokens_per_rank": per_rank,
        "is_token_in_rank": in_rank,
        "num_tokens_per_expert": per_expert,
    }
    rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, **layout | options)
    return buffer.combine(**{"x": rows, "handle": handle} | (combine or {}))[0]


def run_low_latency(buffer, x=X, ids=IDS, limit=2, combine=None, **options):
    rows, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, limit, 3, **{"use_fp8": False} | options)
    if hook:
        hook()
    arguments = {"x": rows, "topk_idx": ids, "topk_weights": WEIGHTS, "handle": handle}
    return buffer.low_latency_combine(**arguments | (combine or {}))[0]


def run_elastic(buffer, x=X, ids=IDS, combine=None, **options):
    rows, *_, handle, _ = buffer.dispatch(
        x, ids, **{"num_experts": 3, "num_max_tokens_per_rank": 2} | options
    )
    return buffer.combine(**{"x": rows, "handle": handle} | (combine or {}))[0]


COMMON_CASES = [
    ({"x": None}, TypeError, "must be a torch tensor"),
    ({"x": X.int()}, TypeError, "bfloat16"),
    ({"x": X[:1]}, ValueError, "has shape"),
    ({"x": X[:, :4]}, ValueError, "rows of 4 bfloat16"),
    ({"combine": {"handle": ()}}, TypeError, "handle is a tuple"),
    ({"combine": {"x": X[:, :1]}}, ValueError, "has shape"),
]

CASES = {
    run_normal: [
        ({"expert_alignment": 0}, ValueError, "at least 1"),
        ({"is_token_in_rank": torch.ones(2, 3).bool()}, NotImplementedError, "none of its experts"),
        ({"config": deep_ep.Config(-2)}, ValueError, "num_sms is -2"),
        ({"combine": {"config": deep_ep.Config(0.5)}}, TypeError, "num_sms is 0.5"),
        ({"num_worst_tokens": 1}, PeerError, "static_rows is 1"),
        ({"combine": {"bias": (X, X, X)}}, ValueError, "tuple of 3"),
    ],
    run_low_latency: [
        ({"limit": 1}, ValueError, "2 tokens"),
        ({"limit": 4}, ValueError, "rank 1|stride"),
        ({"ids": IDS + 1, "return_recv_hook": True}, ValueError, "expert id 3"),
        ({"ids": IDS * 0 + 1}, PeerError, "8 rows for expert 1"),
        ({"use_fp8": True, "use_ue8m0": True}, ValueError, "round_scale"),
        ({"async_finish": True, "return_recv_hook": True}, ValueError, "at most one"),
        ({"use_nvfp4": True}, NotImplementedError, "use_nvfp4"),
        ({"cumulative_local_expert_recv_stats": torch.zeros(2).int()}, ValueError, "1 local experts"),
        ({"combine": {"use_logfmt": True}}, NotImplementedError, "use_logfmt"),
        ({"combine": {"zero_copy": True}}, ValueError, "get_next_low_latency_combine_buffer"),
        ({"combine": {"out": X.T.contiguous().T}}, ValueError, "contiguous"),
    ],
    run_elastic: [
        ({"num_experts": None}, TypeError, "num_experts"),
        ({"num_max_tokens_per_rank": 1}, ValueError, "2 tokens"),
        ({"num_sms": -1}, ValueError, "num_sms is -1"),
        ({"combine": {"num_sms": -1}}, ValueError, "num_sms is -1"),
        ({"do_expand": True}, ValueError, "expand=true"),
        ({"combine": {"topk_weights": WEIGHTS[:, :1]}}, ValueError, "topk_weights has shape"),
    ],
}


@pytest.mark.parametrize(("fresh", "queued"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize("run_layer", CASES)
def test_an_invalid_call_raises_on_every_rank(run_layer, fresh, queued, monkeypatch):
    if queued:
        monkeypatch.setenv("TOKENFERRY_TRANSPORT", "ucx")

    def run_rank(group):
        buffer = None
        for invalid_options, error_type, message in COMMON_CASES + CASES[run_layer]:
            if fresh or buffer is None:
                buffer = (deep_ep.ElasticBuffer if run_layer is run_elastic else deep_ep.Buffer)(group)
            if not fresh:
                run_layer(buffer)
            if group.rank == 1:
                with pytest.raises(error_type, match=message):
                    run_layer(buffer, **invalid_options)
            else:
                with pytest.raises((PeerError, ValueError)) as caught:
                    run_layer(buffer)
                assert not isinstance(caught.value, Timeout)
            assert_equal(run_layer(buffer), 2 * X)

    run_on_threads(3, run_rank, timeout=10)


def test_an_invalid_call_raises_on_a_rank_that_exceeds_max_tokens():
    def run_rank(group):
        buffer = deep_ep.Buffer(group)
        run_normal(buffer)
        large_inputs = X.repeat(100, 1), IDS.repeat(100, 1)
        with pytest.raises((PeerError, TypeError), match="NoneType"):
            run_normal(buffer, *[(X, IDS), large_inputs, (None, IDS)][group.rank])
        assert_equal(run_normal(buffer, *large_inputs), 2 * large_inputs[0])

    run_on_threads(3, run_rank, timeout=10)


def test_a_cached_dispatch_must_match_its_handle():
    def run_rank(group):
        v1_buffer, v2_buffer = deep_ep.Buffer(group), deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=2)
        v1_handle, v2_handle = (
            dispatch(v1_buffer, X, IDS, None, 3)[4],
            v2_buffer.dispatch(X, IDS, num_experts=3)[3],
        )
        for buffer, handle, invalid_options in (
            (v1_buffer, v1_handle, {"topk_idx": IDS}),
            (v2_buffer, v2_handle, {"do_cpu_sync": True}),
            (v2_buffer, v2_handle, {"do_expand": True}),
            (v2_buffer, v2_handle, {"expert_alignment": 2}),
        ):
            with pytest.raises(PeerError if group.rank else ValueError, match=next(iter(invalid_options))):
                buffer.dispatch(X, handle=handle, **({} if group.rank else invalid_options))

    run_on_threads(2, run_rank, timeout=10)
