"""The pages that an exchange commits and releases, and page faults in the steady state."""

import contextlib
import gc
import resource
from pathlib import Path

import numpy as np
import pytest
from support import run_on_threads

import tokenferry

MB = 2**20


def get_committed_bytes():
    """Sums over all heaps in this process, and all their ranks."""
    total = 0
    for descriptor in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if "memfd:tokenferry" in str(descriptor.readlink()):
                total += descriptor.stat().st_blocks * 512
    return total


@pytest.fixture(autouse=True)
def _assert_no_live_heaps():
    gc.collect()
    assert get_committed_bytes() == 0


class Layer:
    """Runs rounds with random routing. Like a program's variables, it keeps the latest results alive."""

    def __init__(self, group, in_place=True):
        self.exchange = tokenferry.Exchange(group, 16, 2048, 4, 4096, "float32")
        self.random = np.random.default_rng(group.rank)
        self.x = np.ones((1024, 2048), np.float32)
        self.y = None if in_place else np.ones((5000, 2048), np.float32)

    def run(self, token_count, round_count):
        for _ in range(round_count):
            self.batch = self.exchange.dispatch(
                self.x[:token_count], self.random.integers(0, 16, (token_count, 4))
            )
            rows = self.batch.rows
            self.out = self.exchange.combine(rows if self.y is None else self.y[: len(rows)], self.batch)
        self.exchange.group.barrier()
        committed = get_committed_bytes() / self.exchange.group.size
        self.exchange.group.barrier()
        return committed, rows.nbytes + self.out.nbytes


@pytest.mark.parametrize("in_place", [True, False])
def test_committed_memory_is_proportional_to_the_live_outputs(in_place):
    def run_rank(group):
        layer = Layer(group, in_place)
        committed, live_bytes = layer.run(1024, 20)
        assert live_bytes <= committed + MB <= 2 * live_bytes + 16 * MB
        committed, live_bytes = layer.run(4, 200)
        assert committed <= 2 * live_bytes + 16 * MB

    run_on_threads(2, run_rank)


def test_committed_send_and_receive_buffers_shrink_with_the_batch_size(monkeypatch):
    monkeypatch.setenv("TOKENFERRY_TRANSPORT", "ucx")

    def run_rank(group):
        layer = Layer(group)
        committed, live_bytes = layer.run(1024, 20)
        assert committed <= 2 * live_bytes + 4 * layer.x.nbytes + 16 * MB
        committed, live_bytes = layer.run(4, 300)
        assert committed <= 2 * live_bytes + 16 * MB
        layer.run(1024, 2)
        assert (layer.out == 4).all()

    run_on_threads(2, run_rank)


def test_the_steady_state_has_no_page_faults():
    def run_rank(group):
        exchange = tokenferry.Exchange(group, 16, 2048, 4, 4096, "float32")
        x, ids = np.ones((256, 2048), np.float32), np.random.default_rng(group.rank).integers(0, 16, (256, 4))
        faults = []
        for _ in range(120):
            batch = exchange.dispatch(x, ids)
            out = exchange.combine(batch.rows, batch)
            faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
        assert (out == 4).all()
        assert faults[-1] - faults[20] < 50  # the interpreter's own; one round's rows are 2,048 pages

    run_on_threads(2, run_rank)


def test_live_result_keeps_only_its_own_pages_committed():
    def run_rank(group):
        layer = Layer(group)
        layer.run(1024, 2)
        return layer.out

    outputs = run_on_threads(2, run_rank)
    assert get_committed_bytes() <= sum(out.nbytes for out in outputs) + MB
    del outputs
    assert get_committed_bytes() == 0


def test_large_max_tokens_commits_no_memory():
    def run_rank(group):
        exchange = tokenferry.Exchange(group, 448, 5120, 8, 32768)
        group.barrier()
        committed = get_committed_bytes()
        group.barrier()
        exchange.close()
        return committed

    assert max(run_on_threads(16, run_rank)) < 2 * MB


def test_offsets_beyond_four_gigabytes():
    def run_rank(group):
        exchange = tokenferry.Exchange(group, 2, 2**16, 1, 1, "float32", way="direct", pool_bytes=2**33)
        x, ids = np.full((1, 2**16), group.rank + 1, np.float32), np.array([[1 - group.rank]])
        padded = exchange.dispatch(x, ids, align=128)
        untouched = [exchange.empty_like(padded) for _ in range(130)]
        batch = exchange.dispatch(x, ids)
        assert (
            batch.rows.ctypes.data - padded.rows.ctypes.data
            > sum(array.nbytes for array in untouched)
            > 2**32
        )
        assert (exchange.combine(batch.rows, batch) == x).all()

    run_on_threads(2, run_rank)


def test_plan_memory_allocates_nothing():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    plan = tokenferry.plan_memory(16, 448, 5120, 8, 2048, device="cuda")
    assert plan.batch_bytes == pytest.approx(2.5 * 2**30, rel=0.01)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1024
    assert get_committed_bytes() == 0


@pytest.mark.parametrize("transport", ["auto", "loopback"])
def test_plan_memory_matches_the_committed_worst_case(monkeypatch, transport):
    """Every token goes to every rank, every batch reaches `capacity`, and all receive buffers are used."""
    monkeypatch.setenv("TOKENFERRY_TRANSPORT", transport)
    sizes, options = (2, 4096, 2, 256, "float32"), {"capacity": 512, "max_in_flight": 2}
    plan = tokenferry.plan_memory(2, *sizes, **options, queued=transport != "auto")

    def run_rank(group):
        exchange = tokenferry.Exchange(group, *sizes, **options)
        x, ids = np.ones((256, 4096), np.float32), np.tile([0, 1], (256, 1))
        for _ in range(4):
            for pending in [exchange.dispatch_async(x, ids) for _ in range(2)]:
                batch = pending.wait()
            exchange.combine(batch.rows, batch)
            for pending in [exchange.dispatch_async(x, ids) for _ in range(2)]:
                pending.wait()
            del batch, pending
        group.barrier()
        committed = get_committed_bytes() / 2
        group.barrier()
        return committed

    for committed in run_on_threads(2, run_rank):
        # The combined output is private memory.
        assert committed + plan.result_bytes == pytest.approx(
            plan.total_bytes + 2 * plan.batch_bytes, rel=0.02
        )
