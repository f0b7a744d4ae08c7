"""Tensors that have no memory of their own, or whose memory moves while a call is in flight."""

import pytest
import torch
from support import make_launch_command, run_checked, run_on_threads, write_script

import tokenferry
from tokenferry import deep_ep

TOKEN_COUNT, HIDDEN = 64, 1024  # large enough for malloc to unmap a freed tensor


def make_exchange(group, **options):
    exchange = tokenferry.Exchange(group, group.size, HIDDEN, 1, TOKEN_COUNT, "float32", **options)
    return exchange, torch.rand(TOKEN_COUNT, HIDDEN), torch.randint(group.size, (TOKEN_COUNT, 1))


def test_out_may_move_before_the_wait():
    def run_rank(group):
        exchange, x, ids = make_exchange(group)
        batch, out = exchange.dispatch(x, ids), torch.zeros_like(x)
        pending = exchange.combine_async(batch.rows, batch, out=out)
        out.share_memory_()
        assert pending.wait() is out
        assert torch.equal(out, x)

        pending = exchange.combine_async(batch.rows, batch, out=(out := torch.zeros_like(x)))
        out.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="storage of out has been freed"):
            pending.wait()

    run_on_threads(2, run_rank)


def test_an_invalid_out_of_an_asynchronous_combine_raises_on_every_rank():
    def run_rank(group):
        exchange, x, ids = make_exchange(group)
        batch = exchange.dispatch(x, ids)
        for out in (x[1:], x.half()):
            with pytest.raises(
                tokenferry.PeerError if group.rank == 0 else (ValueError, TypeError), match="out "
            ):
                exchange.combine_async(batch.rows, batch, out=out if group.rank == 1 else None).wait()

    run_on_threads(2, run_rank, timeout=5)


@pytest.mark.parametrize("allocator", ["auto", "torch"])
def test_incomplete_is_updated_after_it_has_been_moved(allocator):
    def run_rank(group):
        exchange, x, ids = make_exchange(group, mask_lost=True, allocator=allocator)
        batch = exchange.dispatch(x, ids)
        batch.incomplete.share_memory_()
        if group.rank == 1:
            return exchange.close()
        exchange.combine(batch.rows, batch)
        assert torch.equal(batch.incomplete, ids[:, 0] == 1)

    run_on_threads(2, run_rank)


def test_low_latency_results_that_move_before_their_hook():
    def run_rank(group):
        buffer, weights = deep_ep.Buffer(group), torch.ones(TOKEN_COUNT, 1)
        x, ids = torch.rand(TOKEN_COUNT, HIDDEN), torch.randint(2, (TOKEN_COUNT, 1))
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, TOKEN_COUNT, 2, use_fp8=False)
        out = torch.zeros_like(x)
        loss = (out * torch.ones(HIDDEN, requires_grad=True)).sum()
        buffer.low_latency_combine(rows, ids, weights, handle, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

        *_, hook = buffer.low_latency_combine(
            rows, ids, weights, handle, return_recv_hook=True, out=out.zero_()
        )
        out.share_memory_()
        hook()
        assert torch.equal(out, x)

        result, _, hook = buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True)
        result.share_memory_()
        with pytest.raises(RuntimeError, match="before its hook had filled it"):
            hook()

    run_on_threads(2, run_rank)


def test_distributed_tensors(tmp_path):
    source = f"""
        import pytest, torch, torch.distributed as dist
        from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
        from torch.distributed.tensor import DTensor, init_device_mesh

        dist.init_process_group("gloo", "{(tmp_path / "store").as_uri()}", rank=0, world_size=1)
        group, x, ids = tokenferry.Group.from_env(), torch.rand(2, 4), torch.zeros(2, 1, dtype=int)
        exchange, heap = tokenferry.Exchange(group, 1, 4, 1, 2, "float32"), tokenferry.Heap(group, 4096)
        array = heap.allocate((2, 4), "float32")

        def start_collective(tensor):
            result = all_reduce(tensor, "sum", dist.group.WORLD)
            assert type(result) is AsyncCollectiveTensor
            return result

        leaf = x.clone().requires_grad_()
        batch = exchange.dispatch(start_collective(leaf), start_collective(ids))
        out = exchange.combine(start_collective(batch.rows), batch, bias=start_collective(x))
        assert torch.equal(out, 2 * x)
        assert torch.equal(torch.autograd.grad(out.sum(), leaf)[0], torch.ones(2, 4))
        heap.put(array, start_collective(x), 0)
        assert (array.local == x.numpy()).all()

        distributed = DTensor.from_local(x, init_device_mesh("cpu", (1,)))
        for name, call in [
            ("x", lambda: exchange.dispatch(distributed, ids)),
            ("bias", lambda: exchange.combine(batch.rows, batch, bias=distributed)),
            ("values", lambda: heap.put(array, distributed, 0)),
            ("scales", lambda: tokenferry.dequantize(x.to(torch.int8), distributed)),
        ]:
            with pytest.raises(TypeError, match=rf"{{name}} is a DTensor.*pass {{name}}.to_local"):
                call()
    """
    run_checked(make_launch_command(1, write_script(tmp_path, source)))


def test_the_floating_point_mode_of_a_thread_changes_no_bit():
    tiny = torch.full((512, 1024), 1e-39)
    ids, scales = torch.zeros(512, 1, dtype=int), torch.full((512,), 1e-39)
    exchange = tokenferry.Exchange(
        tokenferry.Group.from_env(), 1, 1024, 1, 512, "float32", invariant=True, workers=2
    )
    torch.set_flush_denormal(True)
    try:
        batch = exchange.dispatch(tiny, ids)
        results = [exchange.combine(batch.rows, batch) for _ in range(20)]
        results.append(tokenferry.dequantize(torch.ones(512, 1024, dtype=torch.int8), scales))
        assert (tiny[0, :1] * 1).view(torch.int32) == 0  # the caller's mode is restored
    finally:
        torch.set_flush_denormal(False)
    assert all(torch.equal(result.view(torch.int32), tiny.view(torch.int32)) for result in results)


def test_numpy_rows_with_a_tensor_as_out_and_the_reverse():
    exchange, x, ids = make_exchange(tokenferry.Group.from_env(), allocator="torch")
    batch = exchange.dispatch(x.numpy(), ids.numpy())
    assert torch.equal(exchange.combine_async(batch.rows, batch, out=torch.empty_like(x)).wait(), x)
    # The next call releases the last reference to an earlier result, through nanobind and the allocator.
    exchange.combine_async(batch.rows, batch, out=exchange.combine(batch.rows, batch))
    batch = exchange.dispatch(x.requires_grad_(), ids)
    with pytest.raises(ValueError, match="out must be a tensor"):
        exchange.combine(batch.rows, batch, out=x.detach().numpy())
