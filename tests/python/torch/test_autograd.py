"""Gradients match a single-process reference, also when some ranks have no tokens or require no gradient."""

import gc

import pytest
import torch
from dense_reference import (
    HIDDEN,
    assert_gradients_match,
    compute_expected_gradients,
    make_exchange,
    make_inputs,
    make_leaves,
    run_checkpointed_layer,
    run_layer,
)
from support import run_on_threads
from torch.utils.checkpoint import checkpoint

import tokenferry
from tokenferry import cam


@pytest.mark.parametrize("transport", ["auto", "ucx"])
@pytest.mark.parametrize("options", [{}, {"align": 4}, {"expand": False}, {"static": True}])
@pytest.mark.parametrize("token_counts", [[7], [3, 5], [16, 0, 1], [0, 0], [2, 9, 0, 4, 1]])
def test_layers_that_share_an_exchange(monkeypatch, token_counts, options, transport):
    monkeypatch.setenv("TOKENFERRY_TRANSPORT", transport)

    def run_rank(group):
        exchange = make_exchange(
            group, invariant=len(token_counts) == 3, way=["auto", "staged"][group.rank % 2]
        )
        assert_gradients_match(exchange, token_counts, layer_count=3, **options)

    run_on_threads(len(token_counts), run_rank)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def run(*arguments):
        return checkpoint(run_layer, *arguments, use_reentrant=reentrant)

    run_on_threads(
        3, lambda group: assert_gradients_match(make_exchange(group), [3, 0, 5], run, layer_count=2)
    )


def test_checkpointing_frees_the_rows():
    def run_rank(group):
        sizes = 5, HIDDEN, 3, 16, "float32"
        exchange = tokenferry.Exchange(
            group, *sizes, pool_bytes=8 * tokenferry.plan_memory(1, *sizes).batch_bytes
        )
        assert_gradients_match(exchange, [16], run_checkpointed_layer, layer_count=14, tolerance=1e-2)
        with pytest.raises(tokenferry.PeerError, match="raise pool_bytes"):
            assert_gradients_match(exchange, [16], run_layer, layer_count=14)

    run_on_threads(1, run_rank)


@pytest.mark.parametrize(
    "wrap", [lambda run, *tensors: run(*tensors), lambda *tensors: checkpoint(*tensors, use_reentrant=False)]
)
@pytest.mark.parametrize("trained", ["x", "weights", "matrices"])
def test_only_one_rank_needs_a_gradient_and_the_other_skips_its_experts(trained, wrap):
    inputs, matrices = make_inputs([4, 6], routed_expert_count=3)
    expected, expected_matrix_grad = compute_expected_gradients(inputs, matrices)

    def run_rank(group):
        exchange = make_exchange(group)
        x, ids, weights, target = inputs[group.rank]
        tensors = {"x": x, "weights": weights, "matrices": matrices[list(exchange.local_experts)]}
        requires_grad = group.rank == (0 if trained == "matrices" else 1)
        tensors[trained] = tensors[trained].clone().requires_grad_(requires_grad)

        def run(x, weights, matrices):
            if group.rank == 0:
                return run_layer(exchange, x, ids, weights, matrices)
            batch = exchange.dispatch(x, ids, weights)
            assert batch.rows.shape == (0, HIDDEN)
            assert (batch.rows.grad_fn is not None) == (trained == "x")
            return exchange.combine(torch.empty(0, HIDDEN), batch)

        (wrap(run, *tensors.values()) * target).sum().backward()
        if requires_grad:
            expected_grad = {
                "x": expected[1][0],
                "weights": expected[1][1],
                "matrices": expected_matrix_grad[:3],
            }[trained]
            torch.testing.assert_close(tensors[trained].grad, expected_grad, rtol=1e-4, atol=1e-4)

    run_on_threads(2, run_rank)


def test_nothing_is_recorded_unless_some_rank_needs_it():
    inputs, matrices = make_inputs([4, 6])

    def run_rank(group):
        exchange = make_exchange(group)
        x, ids, weights, _ = inputs[group.rank]
        local_matrices = matrices[list(exchange.local_experts)]
        assert not run_layer(exchange, x, ids, weights, local_matrices).requires_grad
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not run_layer(exchange, *make_leaves(x), ids, weights, local_matrices).requires_grad

    run_on_threads(2, run_rank)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_autocast(dtype):
    def run(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            out = run_layer(*arguments)
        assert out.dtype == getattr(torch, dtype)
        return out

    run_on_threads(
        2, lambda group: assert_gradients_match(make_exchange(group, dtype), [3, 5], run, tolerance=0.1)
    )


def test_retained_graph_works_and_frees_its_memory():
    def run_rank(group):
        exchange = tokenferry.Exchange(group, 2, 1024, 2, 4, "float32", pool_bytes=400_000)
        x, weights = make_leaves(torch.ones(4, 1024), torch.ones(4, 2, dtype=torch.bfloat16))
        for _ in range(20):
            batch = exchange.dispatch(x, torch.tensor([[0, 1]] * 4), weights)
            loss = exchange.combine(batch.rows.mul_(2), batch).sum()
            loss.backward(retain_graph=True)
            loss.backward()
            del batch, loss
        assert (x.grad == 160).all()
        assert (weights.grad == 40 * 2048).all()

    gc.disable()
    try:
        run_on_threads(2, run_rank)
    finally:
        gc.enable()


def test_calls_without_a_backward_pass_reject_inputs_that_require_grad():
    def run_rank(group):
        exchange = make_exchange(group)
        x, ids, weights, _ = make_inputs([3])[0][0]
        batch = exchange.dispatch(x, ids, *make_leaves(weights))
        for call in (
            lambda: exchange.dispatch((*make_leaves(x[:, :8]), ids), ids),
            lambda: exchange.combine(batch.rows.numpy(), batch),
            lambda: exchange.combine(batch.rows, batch, out=make_leaves(x)[0]),
            lambda: tokenferry.Lockstep(1, 5, HIDDEN, 3, 3, "float32").dispatch(make_leaves(x), [ids]),
        ):
            with pytest.raises(ValueError, match="requires a gradient, which would be lost"):
                call()
        with pytest.raises(ValueError, match="no backward pass if it is given topk_weights"):
            exchange.combine(batch.rows, batch, topk_weights=weights)
        second = exchange.redispatch(x, batch)
        assert exchange.combine(second.rows, second).requires_grad

    run_on_threads(1, run_rank)


@pytest.mark.parametrize("expand", [True, False])
def test_in_place_changes_to_batch_metadata_do_not_affect_gradients(expand):
    def run_rank(group):
        exchange = tokenferry.Exchange(group, 2, 1, 2, 1, "float32")
        (weights,) = make_leaves(torch.ones(1, 2))
        batch = exchange.dispatch(torch.ones(1, 1), torch.tensor([[0, 1]]), weights, expand=expand)
        y = batch.rows * 10**group.rank
        if expand:
            batch.weights.mul_(3)
        else:
            batch.expert_ids.clamp_(min=0)
            y = y * batch.weights.sum(1, keepdim=True)
        exchange.combine(y, batch).sum().backward()
        assert weights.grad.tolist() == [[1, 10]]

    run_on_threads(2, run_rank)


def test_unused_rows_of_a_static_batch_do_not_affect_parameter_gradients():
    exchange = tokenferry.Exchange(tokenferry.Group.from_env(), 1, 4, 1, 64, "float32")
    expert = torch.nn.Linear(4, 4)
    for x in make_leaves(torch.full((64, 4), torch.nan), torch.ones(1, 4)):
        expert.zero_grad()
        batch = exchange.dispatch(x, torch.zeros(len(x), 1, dtype=int), static=True)
        exchange.combine(expert(batch.rows), batch).sum().backward()
        del batch
    assert (expert.bias.grad == 1).all()
    assert (expert.weight.grad == 1).all()


def test_gradients_through_the_cam_calls():
    def run(exchange, x, ids, weights, matrices):
        group_args = exchange.group, exchange.group.rank, 2
        rows, _, sources, heads, counts = cam.moe_dispatch_prefill(
            x, ids, weights, *cam.get_dispatch_layout(ids, 5, 2), *group_args, False
        )
        y = torch.einsum("nh,nhg->ng", rows, matrices.repeat_interleave(counts, 0)).tanh()
        return cam.moe_combine_prefill(y, ids, weights, sources, heads, *group_args)

    run_on_threads(2, lambda group: assert_gradients_match(make_exchange(group), [3, 5], run))


def test_rows_per_expert_accumulates():
    def run_rank(group):
        exchange = make_exchange(group)
        for _ in range(3):
            exchange.dispatch_async(
                torch.ones(2, HIDDEN), torch.tensor([[0, 0, 4], [group.rank, -1, 4]]), align=4
            )
        assert exchange.rows_per_expert().tolist() == [15, 3, 0, 0, 12]

    run_on_threads(2, run_rank)


def test_gradients_too_large_for_the_caches_in_rows_of_an_odd_size():
    generator = torch.Generator().manual_seed(0)
    x, target = torch.randint(-2, 3, (2, 1500, 3001), generator=generator).bfloat16()
    ids, weights = (
        torch.randint(9, (1500, 6), generator=generator),
        torch.randint(4, (1500, 6), generator=generator),
    )
    exchange, tensors = (
        tokenferry.Exchange(tokenferry.Group.from_env(), 9, 3001, 6, 1500),
        make_leaves(x, weights.float()),
    )
    batch = exchange.dispatch(tensors[0], ids, tensors[1])
    grad_x, grad_weights = torch.autograd.grad(exchange.combine(batch.rows, batch), tensors, target)
    assert torch.equal(grad_x, target * weights.sum(1, keepdim=True))
    assert torch.equal(grad_weights, (x.float() * target).sum(1, keepdim=True).expand(-1, 6))
