"""Every way to differentiate gives the right gradient, or an error on every rank."""

import contextlib
import gc
import weakref

import pytest
import torch
from dense_reference import HIDDEN, assert_gradients_match, make_exchange, make_inputs, make_leaves, run_layer
from support import run_on_threads
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import tokenferry
from tokenferry import PeerError, cam


@pytest.fixture
def layer():
    """Returns (exchange, x, ids, weights, matrices) of one rank."""
    ((x, ids, weights, _),), matrices = make_inputs([6])
    return make_exchange(tokenferry.Group.from_env()), x, ids, weights, matrices


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("layout", [{"static": True}, {"static_rows": 64}, {"stride": 64}])
@pytest.mark.parametrize("call", ["dispatch", "dispatch_async", "redispatch"])
def test_unused_rows_do_not_reach_parameter_gradients_if_no_input_needs_one(call, layout, quantize):
    exchange = tokenferry.Exchange(tokenferry.Group.from_env(), 1, 256, 1, 64, "float32")
    ids, ones = torch.zeros(64, 1, dtype=int), torch.ones(1, 256)
    stale = [
        exchange.dispatch(torch.full((64, 256), torch.nan), ids, None, quantize, align=16) for _ in range(3)
    ]
    del stale
    if call == "redispatch":
        batch = exchange.redispatch(ones, exchange.dispatch(ones, ids[:1], **layout), quantize)
    else:
        batch = getattr(exchange, call)(ones, ids[:1], None, quantize, **layout)
        batch = batch.wait() if call == "dispatch_async" else batch
    rows = batch.rows if quantize is None else tokenferry.dequantize(batch.rows, batch.scales)
    weight = torch.ones(256, 256, requires_grad=True)
    exchange.combine(rows @ weight * batch.weights[:, None], batch).sum().backward()
    torch.testing.assert_close(weight.grad, torch.ones(256, 256))


def test_unused_rows_of_a_lockstep_are_zero():
    lockstep, ids = tokenferry.Lockstep(1, 1, 256, 1, 64, "float32"), torch.zeros(64, 1, dtype=int)
    lockstep.dispatch([torch.full((64, 256), torch.nan)], [ids])
    assert lockstep.dispatch([torch.ones(1, 256)], [ids[:1]], static=True)[0].rows.sum() == 256


@pytest.mark.parametrize("mode", ["blocking", "async", "operators"])
@pytest.mark.parametrize("penalized", ["weights", "matrices"])
def test_a_gradient_penalty_raises(layer, penalized, mode):
    exchange, x, ids, weights, matrices = layer
    x, weights, matrices = make_leaves(x, weights, matrices)

    def run_async_layer(exchange, x, ids, weights, matrices):
        batch = exchange.dispatch_async(x, ids, weights).wait()
        return exchange.combine_async(batch.rows @ matrices[0], batch).wait()

    run = {
        "blocking": run_layer,
        "async": run_async_layer,
        "operators": torch.compile(run_layer, backend="eager", fullgraph=True),
    }[mode]
    parameter = weights if penalized == "weights" else matrices
    loss = run(exchange, x, ids, weights, matrices).sum() + x.square().sum() * parameter.sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    assert torch.equal(gradient, expected)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), parameter)


def differentiate_forward(run, x):
    with forward_ad.dual_level():
        return run(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (differentiate_forward, "forward-mode tangent"),
        (lambda run, x: differentiate_forward(run, *make_leaves(x)), "forward-mode tangent"),
        (lambda run, x: torch.func.jvp(run, (x,), (x,)), "forward-mode tangent|torch.func"),
        (lambda run, x: torch.func.grad(lambda x: run(x).sum())(x), "torch.func"),
        (lambda run, x: torch.vmap(run)(x[None]), "torch.func"),
        (lambda run, x: make_fx(run)(x), "use torch.compile"),
    ],
)
def test_unsupported_transforms_raise_on_every_rank(transform, message):
    inputs, matrices = make_inputs([4, 6])

    def run_rank(group):
        exchange = make_exchange(group)
        x, ids, weights, _ = inputs[group.rank]

        def run(x):
            return run_layer(exchange, x, ids, weights, matrices[list(exchange.local_experts)])

        if group.rank == 0:
            with pytest.raises(PeerError, match=message):
                run(x)
        else:
            with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
                transform(run, x)
        group.barrier()  # some transforms change state that all threads share
        assert_gradients_match(exchange, [4, 6])

    run_on_threads(2, run_rank, timeout=5)


def test_local_calls_reject_a_tangent():
    rows, scales = torch.ones(2, 4, dtype=torch.int8), torch.ones(2)
    with pytest.raises(ValueError, match="scales has a forward-mode tangent"):
        differentiate_forward(lambda scales: tokenferry.dequantize(rows, scales), scales)
    lockstep = tokenferry.Lockstep(1, 1, 4, 1, 2, "float32")
    with pytest.raises(ValueError, match="x has a forward-mode tangent"):
        differentiate_forward(lambda x: lockstep.dispatch([x], [torch.zeros(2, 1, dtype=int)]), rows.float())


@pytest.mark.parametrize("error_kind", ["modified y", "batched gradients"])
def test_an_error_in_one_ranks_backward_pass_reaches_its_peers(error_kind):
    inputs, _ = make_inputs([4, 6])

    def run_rank(group):
        exchange = make_exchange(group)
        x, ids, weights, _ = inputs[group.rank]
        batch = exchange.dispatch(x, ids, *(leaves := make_leaves(weights)))
        y = batch.rows * 2
        out = exchange.combine(y, batch)
        is_batched = group.rank == 1 and error_kind == "batched gradients"
        if group.rank == 1 and error_kind == "modified y":
            y.zero_()
        gradient = torch.ones(2, *out.shape) if is_batched else torch.ones_like(out)
        with pytest.raises(PeerError if group.rank == 0 else Exception, match=r"inplace|is_grads_batched"):
            torch.autograd.grad(out, leaves, gradient, is_grads_batched=is_batched)
        assert_gradients_match(exchange, [4, 6])

    run_on_threads(2, run_rank, timeout=5)


@pytest.mark.parametrize("trained", ["x", "matrices"])
@pytest.mark.parametrize("combines_inside", [True, False])
def test_a_recomputation_with_other_ids_raises_on_every_rank(trained, combines_inside):
    inputs, matrices = make_inputs([4, 6])

    def run_rank(group):
        exchange = make_exchange(group)
        x, _, weights, _ = inputs[group.rank]
        tensors = {"x": x, "matrices": matrices}
        (tensors[trained],) = make_leaves(tensors[trained])
        ids = torch.zeros(len(x), 3, dtype=int)

        def run(x, matrices):
            batch = exchange.dispatch(x, ids, weights)
            ids[0, 0] = (
                group.rank
            )  # a near tie: in the second pass, one token selects another expert of rank 0
            y = (batch.rows @ matrices[0]).tanh()
            return exchange.combine(y, batch) if combines_inside else (y, batch)

        result = checkpoint(run, *tensors.values(), use_reentrant=False)
        loss = (result if combines_inside else exchange.combine(*result)).sum()
        with pytest.raises(PeerError if group.rank == 0 else RuntimeError, match="other topk_ids"):
            loss.backward()
        assert tensors[trained].grad is None
        assert_gradients_match(exchange, [4, 6])

    run_on_threads(2, run_rank, timeout=5)


def test_hooks_that_copy_saved_tensors_with_one_rank_compiled():
    compiled = torch.compile(run_layer, backend="aot_eager", fullgraph=True)

    def run_rank(group):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), torch.clone):
            run = compiled if group.rank == 1 else run_layer
            assert_gradients_match(make_exchange(group), [3, 5], run, layer_count=2)

    run_on_threads(2, run_rank, timeout=100)


def test_bias_is_differentiable_under_torch_compile(layer):
    exchange, x, ids, weights, _ = layer

    def run(x, bias):
        batch = exchange.dispatch(x, ids, weights)
        return exchange.combine(batch.rows, batch, bias=bias)

    x, bias = make_leaves(x, x)
    out = torch.compile(run, backend="aot_eager", fullgraph=True)(x, bias)
    torch.testing.assert_close(out, run(x, bias))
    assert torch.equal(torch.autograd.grad(out, bias, x.detach())[0], x)


@pytest.mark.parametrize("writer", ["combine", "combine_async", "dequantize", "get", "get_nbi"])
def test_a_call_that_writes_to_a_saved_tensor_makes_backward_raise(layer, writer):
    exchange, x, ids, weights, _ = layer
    batch, heap = exchange.dispatch(x, ids, weights), tokenferry.Heap(exchange.group, 4096)
    array, out = heap.allocate(tuple(x.shape), "float32"), torch.ones_like(x)
    loss = (out * torch.ones(HIDDEN, requires_grad=True)).sum()
    {
        "combine": lambda: exchange.combine(batch.rows, batch, out=out),
        "combine_async": lambda: exchange.combine_async(batch.rows, batch, out=out).wait(),
        "dequantize": lambda: tokenferry.dequantize(x.to(torch.int8), torch.ones(len(x)), out=out),
        "get": lambda: heap.get(array, 0, out),
        "get_nbi": lambda: heap.get_nbi(array, 0, out),
    }[writer]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_y_that_is_modified_before_its_wait_makes_backward_raise(layer):
    exchange, x, ids, weights, _ = layer
    batch = exchange.dispatch(x, ids, *make_leaves(weights))
    pending = exchange.combine_async(batch.rows, batch)
    batch.rows.zero_()
    with pytest.raises(RuntimeError, match="modified in place before wait"):
        pending.wait().sum().backward()


@pytest.mark.parametrize("allocator", ["auto", "torch"])
def test_the_mode_of_an_asynchronous_call_counts_and_not_that_of_its_wait(layer, allocator):
    exchange, x, ids, _, _ = layer
    exchange, (x, factor) = make_exchange(exchange.group, allocator=allocator), make_leaves(x, torch.ones(()))
    pending = exchange.dispatch_async(x, ids)
    with torch.inference_mode():
        batch = pending.wait()
    pending = exchange.combine_async(batch.rows * factor, batch)
    with torch.inference_mode():
        out = pending.wait()
    (out * factor).sum().backward()
    assert torch.equal(x.grad, (ids >= 0).sum(1, keepdim=True).float().expand_as(x))


def test_the_backward_pass_overlaps_what_the_forward_pass_did():
    """Rank 1 enters its backward pass only after rank 0 has passed the work between its call and its wait."""
    inputs, _ = make_inputs([4, 6])

    def run_rank(group):
        exchange = make_exchange(group)
        x, ids, weights, _ = inputs[group.rank]
        x, shared = make_leaves(x, x)
        batch = exchange.dispatch(x, ids, weights)
        pending = exchange.combine_async(batch.rows, batch)
        shared_output = shared * 2
        loss = (pending.wait() + shared_output).sum()
        if group.rank == 0:
            rounds = exchange._native.round_count

            def check_round_has_started(_):
                assert exchange._native.round_count == rounds + 1
                group.barrier()

            shared_output.register_hook(check_round_has_started)
        else:
            group.barrier()
        loss.backward()
        torch.testing.assert_close(x.grad, (weights * (ids >= 0)).sum(1, keepdim=True).expand_as(x))

    run_on_threads(2, run_rank, timeout=5)


def test_quantised_rows_need_the_straight_through_tensor(layer):
    exchange, x, ids, _, _ = layer
    (x,) = make_leaves(x)

    def compute_loss(get_extra_term):
        batch = exchange.dispatch(x, ids, quantize="int8")
        return exchange.combine(batch.rows * batch.scales[:, None] + get_extra_term(batch), batch).sum()

    with pytest.raises(RuntimeError, match=r"would be lost.*dequantize"):
        compute_loss(lambda batch: 0).backward()
    compute_loss(lambda batch: batch.straight_through).backward()
    assert torch.equal(x.grad, (ids >= 0).sum(1, keepdim=True).float().expand_as(x))


def test_quantised_cam_calls_are_differentiable(layer):
    exchange, x, ids, _, _ = layer
    (x,), group_args = make_leaves(x), (exchange.group, 0, 1)
    rows, scales, sources, heads, _ = cam.moe_dispatch_prefill(
        x, ids, None, *cam.get_dispatch_layout(ids, 5, 1), *group_args, True
    )
    cam.moe_combine_prefill(
        tokenferry.dequantize(rows, scales), ids, None, sources, heads, *group_args
    ).sum().backward()
    assert torch.equal(x.grad, (ids >= 0).sum(1, keepdim=True).float().expand_as(x))


def test_calls_without_an_operator_break_the_graph(layer):
    exchange, x, ids, weights, _ = layer

    def run(x):
        batch = exchange.dispatch_async(x * 2, ids, weights, "int8").wait()
        batch = exchange.redispatch(x * 3, batch)
        return exchange.combine_async(batch.rows * 5, batch).wait().sum()

    (x,) = make_leaves(x)
    (gradient,) = torch.autograd.grad(torch.compile(run, backend="aot_eager")(x), x)
    torch.testing.assert_close(gradient, 15 * (weights * (ids >= 0)).sum(1, keepdim=True).expand_as(x))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_kept_loss_does_not_keep_the_route(monkeypatch, is_async):
    from tokenferry._torch import allocator

    allocate, tensors = allocator._get_prototype, []

    class Prototype:
        def __init__(self, prototype):
            self.prototype = prototype

        def new_empty(self, shape):
            tensor = self.prototype.new_empty(shape)
            tensors.append(weakref.ref(tensor))
            return tensor

    monkeypatch.setattr(allocator, "_get_prototype", lambda *key: (Prototype(allocate(*key)[0]), int))
    ((x, ids, weights, _),), _ = make_inputs([6])
    exchange, leaves = make_exchange(tokenferry.Group.from_env(), allocator="torch"), make_leaves(x, weights)
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        batch = (exchange.dispatch_async if is_async else exchange.dispatch)(leaves[0], ids, leaves[1])
        batch = batch.wait() if is_async else batch
        loss = exchange.combine(batch.rows, batch).sum()
        del batch
        assert any(tensor() is not None for tensor in tensors)
        loss.backward()
        assert all(tensor() is None for tensor in tensors)


@pytest.mark.filterwarnings("ignore")
def test_make_fx_cannot_record_the_other_calls(layer):
    exchange, x, ids, _, _ = layer
    lockstep = tokenferry.Lockstep(1, 5, HIDDEN, 3, 16, "float32")
    batch, batches = exchange.dispatch(x, ids), lockstep.dispatch([x], [ids])
    for call in (
        lambda y: exchange.combine(y, batch),
        lambda y: lockstep.combine([y], batches),
        lambda y: tokenferry.dequantize(y.to(torch.int8), y[:, 0]),
    ):
        with pytest.raises(RuntimeError, match=r"use torch\.compile"):
            make_fx(call)(batch.rows)


@pytest.mark.parametrize("refuses", [False, True])
def test_the_ranks_stay_in_one_round_after_a_failed_recomputation(refuses):
    def run_rank(group):
        exchange, pass_count = tokenferry.Exchange(group, 2, 1, 2, 1, "float32"), 0
        ids = torch.tensor([[0, 1]])

        def run(x):
            nonlocal pass_count
            batch, pass_count = exchange.dispatch(x, ids), pass_count + 1
            if group.rank == 0 and pass_count == 2:
                if refuses:
                    exchange.refuse("the expert failed")
                raise KeyError("the expert failed")
            return exchange.combine(batch.rows, batch)

        with pytest.raises(KeyError if group.rank == 0 else PeerError, match="the expert failed"):
            checkpoint(run, *make_leaves(torch.ones(1, 1)), use_reentrant=False).sum().backward()
        for step in range(3):
            assert (exchange.dispatch(torch.full((1, 1), float(step)), ids).rows == step).all()

    run_on_threads(2, run_rank, timeout=5)


def test_no_round_succeeds_after_a_failure_among_overlapped_backward_rounds():
    def run_rank(group):
        exchange, x, ids = (
            tokenferry.Exchange(group, 2, 1, 2, 1, "float32"),
            torch.ones(1, 1),
            torch.tensor([[0, 1]]),
        )
        batches = [exchange.dispatch(x, ids, *make_leaves(torch.ones(1, 2))) for _ in range(2)]
        calls = [exchange.combine_async(batch.rows, batch) for batch in batches]
        loss = sum(call.wait().sum() for call in calls)
        if group.rank == 0:
            batches[1].rows.zero_()
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        for _ in range(3):
            with pytest.raises(RuntimeError, match=r"closed|instead"):
                exchange.dispatch(x, ids)

    run_on_threads(2, run_rank, timeout=5)


def test_modified_and_integer_scales_do_not_lose_a_gradient():
    exchange = tokenferry.Exchange(tokenferry.Group.from_env(), 1, 512, 1, 4, "float32")
    (x,), ids = make_leaves(torch.ones(4, 512)), torch.zeros(4, 1, dtype=int)
    batch = exchange.dispatch(x, ids, quantize="fp8")
    batch.scales *= 2
    with pytest.raises(ValueError, match="scales requires a gradient"):
        tokenferry.dequantize(batch.rows, batch.scales)
    batch = exchange.dispatch(x, ids, quantize="fp8_pow2", stride=4, scale_layout="ue8m0")
    with pytest.raises(RuntimeError, match="would be lost"):
        exchange.combine(batch.rows.float(), batch).sum().backward()


def test_compiled_calls_reject_what_eager_calls_reject(layer):
    exchange, x, ids, weights, _ = layer
    with pytest.raises(ValueError, match="requires a gradient"):
        torch.compile(lambda scales: exchange.dispatch((ids, scales), ids).scales, backend="eager")(
            *make_leaves(weights)
        )
    batch = torch.compile(lambda x: exchange.dispatch(x, ids), backend="eager")(x)
    with pytest.raises(ValueError, match="not made by this exchange"):
        make_exchange(exchange.group).combine(batch.rows, batch)
