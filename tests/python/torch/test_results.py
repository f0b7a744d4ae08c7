"""Results from torch's allocator are ordinary tensors. A CPU runs the same code with `allocator="torch"`."""

import gc

import numpy as np
import pytest
import torch
from deep_ep_reference import DEVICES
from support import run_on_threads
from torch.multiprocessing.reductions import StorageWeakRef

import tokenferry
from tokenferry.torch import MoE, SwiGLUExperts

FIELDS = ["rows", "scales", "weights", "sources", "tokens_per_expert", "ends", "rank_ends"]


def make_exchange(group, device, **options):
    return tokenferry.Exchange(group, 4, 128, 2, 16, "float32", device, allocator="torch", **options)


def make_inputs(rank, device):
    x = torch.arange(5.0 * 128).view(5, 128) + rank
    return [tensor.to(device) for tensor in (x, torch.arange(10).view(5, 2) % 4, torch.full((5, 2), 0.5))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("static", [False, True])
def test_every_result_owns_a_resizable_storage_of_its_size(static, device):
    def run_rank(group):
        exchange = make_exchange(group, device)
        x, ids, weights = make_inputs(group.rank, device)
        quantised = exchange.dispatch(x, ids, weights, "fp8", static=static)
        batch = exchange.dispatch(x, ids, weights, static=static)
        y = batch.rows * 3
        # Megatron-LM frees the inputs of its experts in this way.
        for tensor in [
            *(getattr(quantised, name) for name in FIELDS),
            batch.rows,
            batch.weights,
            batch.sources,
        ]:
            assert tensor.untyped_storage().nbytes() == tensor.nbytes > 0
            tensor.untyped_storage().resize_(0)
        reused_memory = [torch.full_like(y, torch.nan) for _ in range(4)]
        out = exchange.combine(y, batch)
        assert torch.equal(out, 3 * x)
        assert out.resize_(9, 128).shape == (9, 128)
        del reused_memory

    run_on_threads(2, run_rank)


@pytest.mark.parametrize("device", DEVICES)
def test_results_are_freed_without_the_garbage_collector(device):
    def run_rank(group):
        exchange = make_exchange(group, device)
        x, ids, weights = make_inputs(group.rank, device)
        batch = exchange.dispatch(x.requires_grad_(), ids, weights.requires_grad_())
        out = exchange.combine(batch.rows * 2, batch)
        return [StorageWeakRef(tensor.untyped_storage()) for tensor in (batch.rows, batch.weights, out)]

    gc.disable()
    try:
        assert all(
            reference.expired() for references in run_on_threads(2, run_rank) for reference in references
        )
    finally:
        gc.enable()


@pytest.mark.parametrize("device", DEVICES)
def test_24_layers_of_full_batches_train_on_one_exchange(device):
    def route_tokens(x):
        """The ids are fixed, so that a device's rounding cannot change an expert."""
        return torch.arange(2 * len(x), device=x.device).view(-1, 2) % 4, x[:, :2].softmax(-1)

    def compute_gradients(device, **options):
        torch.manual_seed(0)
        exchange = tokenferry.Exchange(
            tokenferry.Group.from_env(), 4, 512, 2, 1024, "float32", device, **options
        )
        layers = torch.nn.ModuleList(
            MoE(exchange, route_tokens, SwiGLUExperts(4, 512, 8)) for _ in range(24)
        ).to(device)
        x = out = torch.randn(1024, 512).to(device).requires_grad_()
        for layer in layers:
            out = out + layer(x)
        return torch.autograd.grad(out.square().mean(), (x, *layers.parameters()))

    # pool_bytes is smaller than one batch, so this passes only if no pool is used.
    actual = compute_gradients(device, allocator="torch", pool_bytes=4096)
    torch.testing.assert_close(actual, compute_gradients("cpu"), check_device=False, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_running_out_of_memory_raises_torchs_error_and_the_next_round_works(device):
    def run_rank(group):
        exchange = tokenferry.Exchange(
            group, 2, 2**24, 1, 1, "float32", device, allocator="torch", max_in_flight=1
        )
        x, ids = torch.ones(1, 2**24, device=device), torch.tensor([[1 - group.rank]], device=device)
        if group.rank == 0:
            with pytest.raises(torch.OutOfMemoryError) as raised:
                exchange.dispatch(x, ids, static_rows=2**22)
            assert isinstance(raised.value, MemoryError)
        else:
            with pytest.raises(tokenferry.PeerError, match=r"rank 0 aborted the round: .*allocate"):
                exchange.dispatch(x, ids)
        assert torch.equal(exchange.dispatch(x, ids).rows, x)

    run_on_threads(2, run_rank)


@pytest.mark.parametrize("device", DEVICES)
def test_results_follow_inference_mode(device):
    exchange = make_exchange(tokenferry.Group.from_env(), device)
    for is_inference in (True, False):
        with torch.inference_mode(is_inference):
            assert exchange.dispatch(*make_inputs(0, device)).rows.is_inference() == is_inference


def test_numpy_arrays_may_use_torchs_allocator_too():
    exchange = make_exchange(tokenferry.Group.from_env(), "cpu")
    x, ids, weights = (tensor.numpy() for tensor in make_inputs(0, "cpu"))
    for token_count in (5, 0):
        batch = exchange.dispatch(x[:token_count], ids[:token_count], weights[:token_count])
        np.testing.assert_array_equal(exchange.combine(batch.rows, batch), x[:token_count], strict=True)


def test_unknown_allocator_is_rejected():
    with pytest.raises(ValueError, match="allocator is 'jemalloc', but must be 'auto' or 'torch'"):
        tokenferry.Exchange(tokenferry.Group.from_env(), 1, 1, 1, 1, allocator="jemalloc")
