"""What a forked child inherits, what a kept result holds, and exiting while a call is running."""

import sys

import pytest
from support import make_launch_command, run, run_checked, write_script


@pytest.mark.parametrize("closes_first", [False, True])
def test_a_forked_child_sees_the_results_as_they_were(tmp_path, closes_first):
    source = f"""
        group = tokenferry.Group.from_env()
        exchange = tokenferry.Exchange(group, 2, 1024, 2, 512, "float32")

        def run_round(value):
            x, ids = np.full((512, 1024), value, np.float32), np.tile([0, 1], (512, 1))
            batch, quantized = exchange.dispatch(x, ids), exchange.dispatch(x, ids, quantize="int8")
            static = exchange.dispatch(x[:3], ids[:3], static=True)
            out = exchange.combine(batch.rows, batch)
            return batch.rows, batch.sources, out, quantized.scales, static.rows[:6]

        results = run_round(1)
        copies = [result.copy() for result in results]
        if {closes_first}:
            exchange.close()
        (child_input, parent_output), parent_values = os.pipe(), run_round(3) if not {closes_first} else ()
        if os.fork() == 0:
            os.read(child_input, 1)
            is_unchanged = all((result == copy).all() for result, copy in zip(results, copies))
            for result in parent_values:
                result[:] = 0
            os._exit(not is_unchanged)
        for result in results:
            result[:] = 0
        del results, result
        if not {closes_first}:
            run_round(2)
        os.write(parent_output, b"x")
        assert os.wait()[1] == 0
        assert all(result.any() for result in parent_values)
    """
    run_checked(make_launch_command(2, write_script(tmp_path, source)))


def test_a_forked_child_does_not_hide_the_death_of_its_parent(tmp_path):
    source = """
        group = tokenferry.Group.from_env(timeout=5)
        exchange, x, ids = make_small_exchange(group)
        assert_round_works(exchange, x, ids)
        if group.rank == 1:
            if os.fork() == 0:
                time.sleep(8)
                os._exit(0)
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            exchange.dispatch(x, ids)
        except tokenferry.PeerError as error:
            print(type(error).__name__, error.ranks)
    """
    command = [*make_launch_command(2, "--keep-going"), write_script(tmp_path, source)]
    assert run(command, env={"TOKENFERRY_TRANSPORT": "ucx"}).stdout == "PeerError [1]\n"


@pytest.mark.parametrize("transport", ["auto", "loopback"])
def test_a_kept_result_holds_only_its_own_memory(tmp_path, transport):
    source = """
        def measure_memory():
            fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
            kilobytes = [int(fields[name].split()[0]) for name in ("VmSize", "RssAnon", "RssShmem")]
            return np.array([kilobytes[0] << 10, sum(kilobytes[1:]) << 10, len(os.listdir("/proc/self/fd"))])

        x, ids = np.ones((2048, 1024), np.float32), np.tile([0, 1], (2048, 1))

        def run_job():
            with tokenferry.Exchange(group, 2, 1024, 2, 2048, "float32") as exchange:
                batch, small = exchange.dispatch(x, ids, quantize="fp8"), exchange.dispatch(x[:4], ids[:4])
                out = exchange.combine(small.rows, small)
                return batch.tokens_per_expert, batch.weights, batch.scales, small.rows, out

        group = tokenferry.Group.from_env()
        run_job()
        before = measure_memory()
        kept = [run_job() for _ in range(8)]
        own_bytes = sum(array.nbytes for results in kept for array in results)
        address_bytes, resident_bytes, descriptor_count = measure_memory() - before
        assert descriptor_count == 0
        assert address_bytes < own_bytes + 2**27, address_bytes  # malloc may add an arena
        assert resident_bytes < own_bytes + 2**22, (resident_bytes, own_bytes)
        assert all((out == 2).all() and (rows == 1).all() and scales.all() for *_, scales, rows, out in kept)
    """
    run_checked(
        make_launch_command(2, write_script(tmp_path, source)), env={"TOKENFERRY_TRANSPORT": transport}
    )


@pytest.mark.parametrize("transport", ["auto", "ucx"])
@pytest.mark.parametrize(
    "call", ["assert_round_works(exchange, x, ids)", "group.barrier()", "heap.get(array, 0)"]
)
@pytest.mark.parametrize("caller_count", [1, 2])
def test_the_program_ends_while_daemon_threads_are_in_calls(tmp_path, transport, call, caller_count):
    source = f"""
        import threading
        started = threading.Barrier(3)

        def run_rank(group):
            exchange, x, ids = make_small_exchange(group)
            heap = tokenferry.Heap(group, 1 << 20)
            array = heap.allocate(100_000, "float32")
            started.wait()
            while group.rank < {caller_count}:
                {call}
            time.sleep(100)

        for group in tokenferry.Group.for_threads(2, warn_after=0.01):
            threading.Thread(target=run_rank, args=(group,), daemon=True).start()
        started.wait()
        time.sleep(0.02)

        class SlowFinalizer:
            def __del__(self, sleep=time.sleep):
                sleep(0.15)

        finalizer = SlowFinalizer()
    """
    run_checked([sys.executable, write_script(tmp_path, source)], env={"TOKENFERRY_TRANSPORT": transport})


def test_leaving_the_block_of_a_heap_completes_its_transfers(tmp_path):
    source = """
        group = tokenferry.Group.from_env(timeout=10)
        values, fetched = np.arange(2**24, dtype=np.int32), np.zeros(2**24, np.int32)
        for closes in (True, False):
            with tokenferry.Heap(group, 2**26 + 4096) as heap:
                array, done = heap.allocate(2**24, "int32"), heap.signals(1)
                if group.rank == 0:
                    heap.put_nbi(array, values, 1)
                    heap.signal(done, 1, 1)
                    heap.close() if closes else heap.get_nbi(array, 1, fetched)
                else:
                    heap.wait(done, 1, 0)
                    assert (array.local == values).all()
                    group.barrier()
            if group.rank == 0:
                assert closes or (fetched == values).all()
                group.barrier()
        with tokenferry.Heap(group, 4096) as heap:
            heap.put_nbi(heap.allocate(1, "int32"), [1], 1 - group.rank)
            group.barrier()
            group.close()
    """
    run_checked(make_launch_command(2, write_script(tmp_path, source)), env={"TOKENFERRY_TRANSPORT": "ucx"})
