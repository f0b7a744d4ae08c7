"""Under a memory limit, a call either succeeds or fails on every rank with the required and available bytes.

Cgroups and strict overcommit are simulated by files here. scripts/caps-check tests the real ones.
"""

import re
import shlex
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support import make_launch_command, run, run_checked, write_script

JOB = Path(__file__).parents[1] / "support/memory_limit_job.py"
MB = 2**20
BOTH_SUCCEED = ["works"] * 2


def collect_outcomes(command, **env):
    """Runs the job, and returns the outcome of each step on the two ranks."""
    outcomes = defaultdict(list)
    for line in run_checked(command, env={"OPENBLAS_NUM_THREADS": "1"} | env).splitlines():
        name, _, message = line.partition(": ")
        outcomes[name].append(message)
    return outcomes


def run_under_ulimit(setting, *arguments, ranks="01"):
    setup_commands = f"case $TOKENFERRY_RANK in [{ranks}]) ulimit {setting};; esac"
    return collect_outcomes(
        [
            *make_launch_command(2, "bash"),
            "-c",
            f'{setup_commands}; exec "$@"',
            "-",
            sys.executable,
            *arguments,
        ]
    )


def run_in_mount_namespace(setup_commands, *arguments, **env):
    """Runs the shell `setup_commands` and then the job, in a private mount namespace."""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if (probe := run([*unshare, "mount -t tmpfs none /dev/shm"])).returncode != 0:
        pytest.skip(f"there are no mount namespaces: {probe.stderr}")
    return collect_outcomes(
        [
            *unshare,
            f'{setup_commands}; exec "$@"',
            "-",
            *make_launch_command(2, arguments[0]),
            *arguments[1:],
        ],
        **env,
    )


def assert_both_fail(outcomes, pattern):
    assert len(outcomes) == 2
    assert all(re.search(pattern, message) for message in outcomes), outcomes


@pytest.mark.parametrize(
    ("setting", "ranks", "message"),
    [
        ("-v 3000000", "01", r"`ulimit -v` leaves \d+ of 3072000000"),
        ("-v 3000000", "1", r"`ulimit -v` leaves \d+ of 3072000000"),
        ("-f 2000000", "01", "`ulimit -f` limits shared memory files to 2048000000"),
    ],
)
def test_pools_shrink_to_fit_ulimit(setting, ranks, message):
    outcomes = run_under_ulimit(setting, JOB, 100, ranks=ranks)
    assert_both_fail(outcomes["huge"], rf"need \d+ bytes, but {message}.*lower max_tokens")
    assert_both_fail(outcomes["accumulate"], r"in \d+ bytes, but only \d+ are free: hold fewer batches")
    assert outcomes["round"] == outcomes["next"] == BOTH_SUCCEED


def test_file_size_limit_raises_error_instead_of_sigxfsz(tmp_path):
    source = """
        import memory_limit_job as job
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # as in a C++ program
        job.run_step("group", tokenferry.Group.from_env)
    """
    outcomes = run_under_ulimit("-f 100", write_script(tmp_path, source))
    assert_both_fail(
        outcomes["group"], "need 524288 bytes, but `ulimit -f` limits shared memory files to 102400"
    )


def test_heaps_do_not_count_against_data_limit():
    assert run_under_ulimit("-d 200000", JOB, 8)["accumulate"] == BOTH_SUCCEED


def test_descriptor_exhaustion_fails_setup_on_all_ranks(tmp_path):
    source = """
        import contextlib
        import memory_limit_job as job
        group = tokenferry.Group.from_env()
        for exhausted in range(2):
            with contextlib.ExitStack() as files:
                with contextlib.suppress(OSError):
                    while group.rank == exhausted:
                        files.callback(os.close, os.dup(1))
                job.run_step(f"exhausted {exhausted}", job.create_exchange, group)
        job.run_step("next", job.run_round_trip, job.create_exchange(group), 4)
    """
    outcomes = run_under_ulimit("-n 64", write_script(tmp_path, source))
    assert_both_fail(outcomes["exhausted 0"], "`ulimit -n` is 64")
    assert_both_fail(outcomes["exhausted 1"], "`ulimit -n`")
    assert outcomes["next"] == BOTH_SUCCEED


@pytest.mark.parametrize("transport", ["auto", "ucx"])
def test_dev_shm_size_does_not_limit_heaps(tmp_path, transport):
    source = """
        import memory_limit_job as job
        group = tokenferry.Group.from_env()
        job.run_step("accumulate", job.accumulate_batches, job.create_exchange(group), 3)
        heap = tokenferry.Heap(group, 128 << 20)
        whole = heap.allocate(128 << 20, "uint8")
        heap.put(whole, np.full(whole.shape, 7, np.uint8), 1 - group.rank)
        heap.barrier()
        os.write(1, b"heap: %d\\n" % whole.local.min())
    """
    setup_commands = "mount -t tmpfs -o size=64m none /dev/shm"
    outcomes = run_in_mount_namespace(
        setup_commands, write_script(tmp_path, source), TOKENFERRY_TRANSPORT=transport, UCX_TLS="tcp,sm,self"
    )
    assert outcomes == {"accumulate": BOTH_SUCCEED, "heap": ["7", "7"]}


def test_full_cgroup_rejects_only_new_pages(tmp_path):
    source = """
        import re
        import memory_limit_job as job
        group = tokenferry.Group.from_env()

        def set_usage(megabytes):
            group.barrier()
            for name in ("memory.current", "memory/memory.usage_in_bytes") if group.rank == 0 else ():
                Path("/sys/fs/cgroup", name).write_text(str(megabytes << 20))
            group.barrier()

        def count_reads():
            return int(re.search(r"syscr: (\\d+)", Path("/proc/thread-self/io").read_text())[1])

        exchange = job.create_exchange(group)
        for _ in range(2):
            job.run_round_trip(exchange)
        if Path("/proc/thread-self/io").exists():
            idle = -count_reads() + count_reads()
            before = count_reads()
            for _ in range(5):
                job.run_round_trip(exchange)
            assert count_reads() - before == idle

        set_usage(992 - 80)  # enough for 64 MiB on one rank, which exceeds an even split
        x, to_rank_0 = np.ones((512, job.HIDDEN), np.float32), np.zeros((512, job.TOPK), int)
        held = exchange.dispatch(x, to_rank_0 + 8 * group.rank), job.run_round_trip(exchange)
        job.run_step("skewed", exchange.dispatch, x, to_rank_0)
        del held

        set_usage(990)
        job.run_step("warm", job.run_round_trip, exchange)
        job.run_step("accumulate", job.accumulate_batches, exchange, 30)
        small_x, ids = x[:64], np.tile(np.arange(0, 2 * job.TOPK, 2), (len(x), 1))
        fresh, staged = job.create_exchange(group), job.create_exchange(group, way="staged")
        job.run_step("static", lambda: fresh.dispatch(x, ids, static=True))
        job.run_step("staging", staged.dispatch_async, x, ids)
        set_usage(992 - 20)
        job.run_step("small static", lambda: fresh.dispatch(small_x, ids[:64], static=True))
        set_usage(100)
        while not job.run_step("again", job.accumulate_batches, exchange, 3):
            time.sleep(0.1)
    """
    setup_commands = (
        "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory; "
        f"echo {1024 * MB} | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes"
    )
    outcomes = run_in_mount_namespace(setup_commands, write_script(tmp_path, source))
    assert (
        outcomes["skewed"]
        == outcomes["warm"]
        == outcomes["small static"]
        == outcomes["again"][-2:]
        == BOTH_SUCCEED
    )
    assert_both_fail(outcomes["static"], r"would receive 4096 rows in 33554432 bytes, but only \d+ are free")
    assert_both_fail(outcomes["staging"], r"needs 8388608 more bytes of receive and send buffers")
    assert_both_fail(
        outcomes["accumulate"], rf"only \d+ are free: hold fewer|limit of {1024 * MB} leaves \d+"
    )


def test_strict_overcommit_commits_heap_at_setup(tmp_path):
    (tmp_path / "mode").write_text("2\n")
    (tmp_path / "meminfo").write_text("CommitLimit: 1000000 kB\nCommitted_AS: 200000 kB\n")
    source = """
        import memory_limit_job as job
        group = tokenferry.Group.from_env()
        job.run_step("huge", job.create_exchange, group, 2**16)
        exchange = job.create_exchange(group, 64)
        for tokens in [64] + [1] * 100:  # enough rounds to trigger page reclamation
            job.run_round_trip(exchange, tokens)
        heaps = [fd.stat() for fd in Path("/proc/self/fd").iterdir() if "memfd:token" in str(fd.resolve())]
        os.write(1, b"whole: %r\\n" % [heap.st_blocks * 512 >= heap.st_size for heap in heaps])
    """
    setup_commands = (
        f"mount --bind {shlex.quote(str(tmp_path))}/mode /proc/sys/vm/overcommit_memory; "
        f"mount --bind {shlex.quote(str(tmp_path))}/meminfo /proc/meminfo"
    )
    outcomes = run_in_mount_namespace(setup_commands, write_script(tmp_path, source))
    assert_both_fail(
        outcomes["huge"], r"need \d+ bytes, but vm.overcommit_memory is 2 and leaves 819200000 of 1024000000"
    )
    assert outcomes["whole"] == ["[True, True]"] * 2


def test_private_results_fit_ulimit_d(tmp_path):
    source = """
        import resource
        import memory_limit_job as job
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        job.accumulate_batches(job.create_exchange(tokenferry.Group.from_env()), 2)
    """
    run_checked(make_launch_command(2, write_script(tmp_path, source)))


def test_ranks_whose_threads_cannot_start_raise(tmp_path):
    source = """
        import pytest, resource
        size_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size_bytes + 2**26,) * 2)  # a few thread stacks
        with pytest.raises(RuntimeError, match=r"starting a thread for rank \\d+ of 1000"):
            tokenferry.Group.for_threads(1000)
    """
    run_checked(make_launch_command(1, write_script(tmp_path, source)), timeout=20)
