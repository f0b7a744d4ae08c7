"""The MoE layer of tokenferry.torch."""

import sys

import pytest
import torch
from support import ROOT, run_checked, run_on_threads
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_jobs import ReferenceMoE, Router

import tokenferry
from tokenferry.torch import GroupedLinear, MoE, SwiGLUExperts


def route_top2(x):
    weights, ids = x[:, :2].float().softmax(-1).topk(2)
    return ids, weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(16, 8), (5, 3)], ids=["grouped", "odd"])
@pytest.mark.parametrize("counts", [[2, 0, 3], [0, 0], []])
def test_grouped_linear(counts, sizes, dtype):
    torch.manual_seed(0)
    linear, counts = GroupedLinear(len(counts), *sizes, dtype=dtype), torch.tensor(counts, dtype=torch.int32)
    rows = torch.randn(int(counts.sum()), sizes[0], dtype=dtype, requires_grad=True)
    expected = torch.einsum(
        "ni,noi->no", rows, linear.weight[torch.arange(len(counts)).repeat_interleave(counts)]
    )
    results = [
        (y, *torch.autograd.grad(y.sum(), (rows, linear.weight))) for y in (linear(rows, counts), expected)
    ]
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_expert_list_with_a_rank_that_has_no_experts(checkpointed):
    torch.manual_seed(0)
    experts, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(3, 2, 5, 4, requires_grad=True)
    weights = x[..., :2].softmax(-1)
    expected = sum(weights[..., [i]] * expert(x) for i, expert in enumerate(experts))
    expected_grads = torch.autograd.grad(expected.square().sum(), (x, experts[1].weight))

    def run_rank(group):
        exchange = tokenferry.Exchange(group, 2, 4, 2, 10, "float32")
        moe = MoE(exchange, route_top2, experts[group.rank : group.rank + 1])
        local_x = x[group.rank].detach().requires_grad_()
        out = checkpoint(moe, local_x, use_reentrant=False) if checkpointed else moe(local_x)
        out.square().sum().backward()
        torch.testing.assert_close((out, local_x.grad), (expected[group.rank], expected_grads[0][group.rank]))

    run_on_threads(3, run_rank)
    torch.testing.assert_close(experts[1].weight.grad, expected_grads[1])


def test_exception_in_the_experts_raises_on_the_peers():
    def run_rank(group):
        exchange, x = tokenferry.Exchange(group, 2, 8, 2, 10), torch.ones(3, 8)
        with pytest.raises(TypeError, match=r"x is torch.float32, but .* round it to torch.bfloat16"):
            MoE(exchange, route_top2, [nn.Identity()])(x)
        with pytest.raises(ValueError, match="there are 2 experts, but this rank owns 1"):
            MoE(exchange, route_top2, [nn.Identity()] * 2)
        with pytest.raises(
            RuntimeError if group.rank else tokenferry.PeerError, match="cannot be multiplied"
        ):
            MoE(exchange, route_top2, [nn.Linear(8 + group.rank, 8)], allow_rounding=True)(x)
        with torch.autocast("cpu"):
            out = MoE(exchange, route_top2, SwiGLUExperts(1, 8, 8))(x)
        out.sum().backward()
        assert out.dtype == torch.float32

    run_on_threads(2, run_rank)


@pytest.mark.parametrize(("chunks", "max_in_flight"), [(1, 1), (2, 4), (5, 1), (5, 3), (5, 4), (9, 64)])
def test_chunks_shared_expert_and_router_outputs(chunks, max_in_flight):
    """Rank 1 has fewer tokens than chunks, and rank 0 more than max_tokens."""
    torch.manual_seed(0)
    reference = ReferenceMoE(Router(), nn.ModuleList(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 8))
    inputs = [torch.randn(count, 8, requires_grad=True) for count in (3 * chunks, 1)]

    def run_rank(group):
        exchange = tokenferry.Exchange(group, 6, 8, 2, 3, "float32", max_in_flight=max_in_flight)
        x, experts = inputs[group.rank], [reference.experts[expert] for expert in exchange.local_experts]
        moe = MoE(exchange, reference.router, experts, shared_expert=reference.shared_expert, chunks=chunks)
        results = [
            (out, *torch.autograd.grad(out.square().sum() + outputs[2].square().sum(), x))
            for out, outputs in (moe(x, return_router_outputs=True), (reference(x), reference.router(x)))
        ]
        torch.testing.assert_close(*results)

    run_on_threads(2, run_rank)


def test_chunks_overlap_the_experts_in_both_passes():
    exchange = tokenferry.Exchange(tokenferry.Group.from_env(), 2, 8, 2, 10, "float32")
    forward_starts, backward_starts = [], []

    class Experts(nn.Module):
        def forward(self, rows, counts):
            forward_starts.append(exchange._native.round_count)
            y = rows * 2
            y.register_hook(lambda _: backward_starts.append(exchange._native.round_count))
            return y

    moe = MoE(exchange, route_top2, Experts(), chunks=6)
    moe(torch.randn(12, 8, requires_grad=True)).sum().backward()
    # Without overlap, the experts of chunk i would run after 2 * i + 1 rounds of their pass.
    for starts, first_round in ((forward_starts, 0), (backward_starts, 12)):
        assert all(starts[index] - first_round > 2 * index + 1 for index in range(5)), starts


class FailingModule(nn.Module):
    def __init__(self, function, failing_call):
        super().__init__()
        self.function, self.calls_left = function, failing_call

    def forward(self, x):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise ArithmeticError("injected failure")
        return self.function(x)


@pytest.mark.parametrize(
    ("chunks", "failures"),
    [
        *((chunks, {1: (part, 1)}) for chunks in (1, 5) for part in ("router", "shared", "expert")),
        (5, {0: ("expert", 3)}),
        (5, {0: ("expert", 5)}),
        (5, {0: ("expert", 2), 1: ("expert", 3)}),
        (1, {0: ("router", 1), 1: ("shared", 1)}),
    ],
)
def test_pass_after_a_failed_pipelined_pass_works(chunks, failures):
    def run_rank(group):
        part, call = failures.get(group.rank, (None, 0))
        router, shared, expert = (
            FailingModule(function, call if name == part else 0)
            for name, function in (("router", route_top2), ("shared", torch.clone), ("expert", torch.clone))
        )
        exchange, x = tokenferry.Exchange(group, 3, 8, 2, 10, "float32"), torch.randn(10, 8)
        moe = MoE(exchange, router, [expert], shared_expert=shared, chunks=chunks)
        with pytest.raises((ArithmeticError, tokenferry.PeerError), match="injected failure"):
            moe(x)
        expert.calls_left = 0
        torch.testing.assert_close(moe(x), 2 * x)

    run_on_threads(3, run_rank)


@pytest.mark.parametrize(("dtype", "chunks"), [(torch.bfloat16, 2), (torch.float32, 1)])
def test_the_layer_compiles_as_one_graph(dtype, chunks):
    torch.manual_seed(0)
    exchange = tokenferry.Exchange(tokenferry.Group.from_env(), 2, 16, 2, 10, dtype)
    moe, x = (
        MoE(exchange, route_top2, SwiGLUExperts(2, 16, 8, dtype=dtype), chunks=chunks),
        torch.randn(7, 16, dtype=dtype, requires_grad=True),
    )
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    results = [
        torch.autograd.grad(layer(x).square().sum(), (x, *moe.parameters())) for layer in (compiled, moe)
    ]
    torch.testing.assert_close(*results)


def test_training_example():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = run_checked([*torchrun, "--nproc-per-node=2", ROOT / "examples/train.py"])
    assert "the loss follows that of one process" in output
