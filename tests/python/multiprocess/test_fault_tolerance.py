"""Failed and late ranks: warnings, shrinking and masking."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import TOKENFERRY, assert_round_works, make_small_exchange, run, write_script

import tokenferry
from tokenferry import deep_ep


@pytest.fixture(params=["auto", "ucx"])
def transport(request, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_TRANSPORT", request.param)


def run_with_failures(directory, ranks, source):
    """Runs `source` with --keep-going, and returns the sorted lines that the surviving ranks print."""
    process = run([*TOKENFERRY, "run", "--keep-going", "-n", ranks, write_script(directory, source)])
    assert "Traceback" not in process.stderr, process.stderr
    return sorted(process.stdout.splitlines())


def test_late_rank_causes_warning_and_round_completes(transport):
    def body(group):
        exchange, x, ids = make_small_exchange(group)
        time.sleep(1.5 * (group.rank == 2))
        assert_round_works(exchange, x, ids)

    with pytest.warns(RuntimeWarning) as caught, ThreadPoolExecutor(3) as pool:
        list(pool.map(body, tokenferry.Group.for_threads(3, timeout=50, warn_after=0.5)))
    messages = [str(warning.message) for warning in caught if "dispatch" in str(warning.message)]
    assert {message.split(" has waited")[0] for message in messages} == {
        "tokenferry: rank 0",
        "tokenferry: rank 1",
    }
    assert all("for rank 2 in dispatch in round 1; the timeout is 50 s" in message for message in messages)
    assert len(messages) <= 6


def test_warn_after_must_be_positive():
    with pytest.raises(ValueError, match="warn_after is 0 s"):
        tokenferry.Group.from_env(warn_after=0)


def test_shrink_after_kill_keeps_surviving_experts(tmp_path, transport):
    source = """
        group = tokenferry.Group.from_env(timeout=60)
        exchange = tokenferry.Exchange(group, 8, 3, 8, 2, "float32")
        x, ids = np.full((2, 3), group.rank + 1, np.float32), np.tile(np.arange(8), (2, 1))
        batch = exchange.dispatch(x, ids)
        if group.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            exchange.combine(batch.rows, batch)
        except tokenferry.PeerError as error:
            failed_ranks, group = error.ranks, group.shrink()
        placement = tokenferry.surviving_placement(exchange.placement, group.former_ranks)
        exchange = tokenferry.Exchange(group, 8, 3, 8, 2, "float32", placement=placement)
        assert_round_works(exchange, x, ids)
        os.write(1, f"{group.rank} {failed_ranks} {group.former_ranks} {exchange.local_experts}\\n".encode())
    """
    assert run_with_failures(tmp_path, 4, source) == [
        "0 [2] (0, 1, 3) (0, 1, 4)",
        "1 [2] (0, 1, 3) (2, 3, 5)",
        "2 [2] (0, 1, 3) (6, 7)",
    ]


def test_rank_killed_between_dispatch_and_combine_is_masked(tmp_path, transport):
    source = """
        group = tokenferry.Group.from_env(timeout=60)
        exchange = tokenferry.Exchange(group, 4, 1, 2, 3, "float32", mask_lost=True)
        x, ids = np.ones((3, 1), np.float32), np.array([[0, 1], [3, 2], [2, -1]])
        batch = exchange.dispatch(x, ids)
        if group.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        out = exchange.combine(batch.rows * 2**group.rank, batch)
        os.write(1, f"{out[:, 0].tolist()} {batch.incomplete.tolist()} {exchange.masked_ranks()}\\n".encode())
    """
    assert run_with_failures(tmp_path, 4, source) == ["[3.0, 8.0, 0.0] [False, True, True] (2,)"] * 3


@pytest.mark.exclusive  # under other load, a live rank could exceed the 3 s timeout and be masked
def test_stopped_rank_with_full_sockets_is_masked_and_excluded(tmp_path, transport):
    source = """
        group = tokenferry.Group.from_env(timeout=3)
        pids = group.all_gather(os.getpid())
        exchange = tokenferry.Exchange(group, 3, 4096, 1, 2048, "float32", invariant=True, mask_lost=True)
        x, ids = np.ones((2048, 4096), np.float32), np.arange(2048).reshape(-1, 1) % 3
        batch = exchange.dispatch(x, ids)
        group.barrier()
        if group.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            for _ in range(3):
                out = exchange.combine(batch.rows, batch)
                assert (batch.incomplete == (ids[:, 0] == 0)).all() and (out == (ids != 0)).all()
                batch = exchange.dispatch(x, ids)
            os.write(1, f"{group.shrink().former_ranks}\\n".encode())
        finally:
            os.kill(*pids[0], signal.SIGKILL) if group.rank == 1 else None
    """
    assert run_with_failures(tmp_path, 3, source) == ["(1, 2)"] * 2


def test_suspending_all_ranks_causes_no_timeout(tmp_path):
    source = """
        group = tokenferry.Group.from_env(timeout=2)
        exchange, x, ids = make_small_exchange(group)
        pids = " ".join(str(pid) for pid, in group.all_gather(os.getpid()))
        if group.rank == 1:
            os.system(f"sleep 0.2; kill -STOP {pids}; sleep 3; kill -CONT {pids}; sleep 0.2")
        assert_round_works(exchange, x, ids)
        os.write(1, b"ok\\n")
    """
    assert run_with_failures(tmp_path, 2, source) == ["ok"] * 2


def test_link_failure_times_out_and_only_one_side_continues(tmp_path, hosts):
    source = """
        rank = int(sys.argv[1])
        signal.alarm(60)
        group = tokenferry.Group.from_all_gather(rank, 2, make_file_all_gather(rank, 2), timeout=3)
        exchange, x, ids = make_small_exchange(group)
        batch = exchange.dispatch(x, ids)
        group.barrier()
        if rank == 0:
            time.sleep(0.3)
            subprocess.run("tc qdisc add dev ferry0 root pfifo limit 0".split(), check=True)
        else:
            time.sleep(1)
        try:
            for _ in range(2):
                exchange.combine(batch.rows, batch)
        except tokenferry.Timeout as error:
            print(error)
        try:
            print("continues with", group.shrink(without=[1 - rank]).former_ranks)
        except tokenferry.PeerError as error:
            print(error)
    """
    program = write_script(tmp_path, source)

    def run_rank(rank):
        return run(
            hosts.make_command(rank, [sys.executable, program, rank]),
            env={"UCX_NET_DEVICES": hosts.interface},
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_rank, range(2))
    assert "combine in round 2 failed: rank 0 did not arrive within 3 s" in second.stdout, second.stderr
    assert "it is stopped or unreachable" in second.stdout
    assert "failed: rank" in first.stdout
    assert "continues with (0,)" in first.stdout
    assert "ranks [1] are not a majority" in second.stdout


@pytest.mark.parametrize(
    ("placement", "former_ranks", "message"),
    [([0, 1], [], "one or more"), ([0, 1], [1, 1], "each once"), (None, [0], "exchange.placement")],
)
def test_surviving_placement_rejects_invalid_arguments(placement, former_ranks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tokenferry.surviving_placement(placement, former_ranks)


def test_deep_ep_mask_buffer():
    ranks = 3
    barrier = threading.Barrier(ranks, timeout=60)

    def body(group):
        buffer = deep_ep.Buffer(group, enable_shrink=True)
        ids, status = torch.arange(ranks)[None], torch.empty(ranks, dtype=torch.int32)

        def run_step(hidden=8):
            x = torch.ones(1, hidden, dtype=torch.bfloat16)
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 2, ranks, use_fp8=False)
            out, _, _ = buffer.low_latency_combine(rows * 2**group.rank, ids, torch.ones(1, ranks), handle)
            buffer.low_latency_query_mask_buffer(status)
            return int(out[0, 0]), status.tolist()

        assert run_step(16) == run_step() == (7, [0, 0, 0])
        if group.rank != 1:  # rank 1 skips these rounds, and is masked
            assert run_step() == run_step(16) == (5, [0, 1, 0])
        barrier.wait()
        buffer.low_latency_clean_mask_buffer()
        assert run_step() == (7, [0, 0, 0])

        barrier.wait()
        buffer.low_latency_update_mask_buffer(2, True)
        if group.rank == 2:
            return group.close()
        assert run_step() == (3, [0, 0, 1])
        buffer.low_latency_update_mask_buffer(2, False)
        assert run_step() == (3, [0, 0, 1])  # rank 2 has closed its group, so it stays masked
        with pytest.raises(ValueError, match="must have 3 of"):
            buffer.low_latency_query_mask_buffer(status[:2])

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(body, tokenferry.Group.for_threads(ranks, timeout=3)))
    with pytest.raises(RuntimeError, match="enable_shrink=True"):
        deep_ep.Buffer(*tokenferry.Group.for_threads(1)).low_latency_clean_mask_buffer()


def test_a_stopped_rank_does_not_continue_alone_after_the_others_have_disconnected(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENFERRY_TRANSPORT", "ucx")
    source = """
        group = tokenferry.Group.from_env(timeout=1)
        rank, (stopped_pid,) = group.rank, group.all_gather(os.getpid())[2]
        exchange = tokenferry.Exchange(group, 3, 4096, 1, 1536, "float32")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.1)
        try:  # enough rows to fill the sockets, so that the stopped rank never receives its exclusion
            exchange.dispatch(np.ones((1536, 4096), np.float32), np.full((1536, 1), 2))
        except tokenferry.PeerError:
            del exchange
        try:
            group = group.shrink()
            os.write(1, f"{rank} {group.former_ranks}\\n".encode())
        except tokenferry.PeerError:
            sys.exit(print(rank, "left out"))
        group.barrier()
        if rank == 0:
            os.kill(stopped_pid, signal.SIGCONT)
    """
    assert run_with_failures(tmp_path, 3, source) == ["0 (0, 1)", "1 (0, 1)", "2 left out"]


def test_the_higher_of_two_ranks_continues_after_the_lower_is_killed(tmp_path, transport):
    source = """
        exchange, x, ids = make_small_exchange(tokenferry.Group.from_env())
        assert_round_works(exchange, x, ids)
        if exchange.group.rank == 0:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            exchange.dispatch(x, ids)
        except tokenferry.PeerError:
            print(exchange.group.shrink().former_ranks)
    """
    assert run_with_failures(tmp_path, 2, source) == ["(1,)"]
