"""Group.from_env under mpirun and torchrun, on one host and on two, and under unsupported launchers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, run, run_checked, write_script

from tokenferry._cli.bench.native import MPI_ENVIRONMENT

ROUND_TRIP = ROOT / "build/release/examples/round_trip"
LAYER = ROOT / "examples/moe_layer.py"
MPIRUN = ["mpirun", "--oversubscribe", "-n", "2"]


def run_under_mpirun(directory, source):
    """Returns the sorted output lines of two ranks. mpirun fails unless both finalize PMIx."""
    return sorted(
        run_checked(
            [*MPIRUN, sys.executable, write_script(directory, source)], env=MPI_ENVIRONMENT
        ).splitlines()
    )


def test_cpp_under_mpirun():
    # If srun started mpirun's daemons, the ranks inherit its task count.
    lines = run_checked(
        [*MPIRUN, ROUND_TRIP], env=MPI_ENVIRONMENT | {"SLURM_STEP_NUM_TASKS": "3"}
    ).splitlines()
    assert sorted(lines) == ["rank 0 of 2: 2", "rank 1 of 2: 4"]


def test_groups_before_during_and_after_mpi_and_fork(tmp_path):
    source = """
        import ctypes
        mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
        groups = [tokenferry.Group.from_env()]
        if os.fork() == 0:
            try:
                tokenferry.Group.from_env()
            except RuntimeError as error:
                sys.exit("forked child" not in str(error))
            sys.exit(1)
        assert os.wait()[1] == 0
        assert mpi.MPI_Init(None, None) == 0
        groups.append(tokenferry.Group.from_env())
        assert mpi.MPI_Finalize() == 0
        groups[0].barrier()
        groups.append(tokenferry.Group.from_env())
        for group in groups:
            assert_round_works(*make_small_exchange(group))
        os.write(1, f"{group}\\n".encode())
    """
    assert run_under_mpirun(tmp_path, source) == ["Group(rank=0, size=2)", "Group(rank=1, size=2)"]


@pytest.mark.parametrize(
    ("timeout", "alarm", "expected"),
    [(0.5, 0, "Timeout: making a group failed: rank 1 did not arrive"), (60, 1, "KeyboardInterrupt")],
)
def test_wait_for_late_rank_times_out_or_is_interrupted(tmp_path, timeout, alarm, expected):
    source = f"""
        first = tokenferry.Group.from_env()
        if first.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm({alarm})
            for _ in range(2):
                try:
                    tokenferry.Group.from_env(timeout={timeout})
                except (tokenferry.Timeout, KeyboardInterrupt, RuntimeError) as error:
                    print(type(error).__name__, error, sep=": ")
        first.barrier()
    """
    # mpirun itself may crash as it exits with a fence open (docs/hosts.md), so the ranks report their status.
    rank = ["sh", "-c", '"$0" "$1"; echo "status $?"', sys.executable, write_script(tmp_path, source)]
    lines = run([*MPIRUN, *rank], env=MPI_ENVIRONMENT).stdout
    assert lines.count("status 0") == 2, lines
    assert expected in lines
    assert "an earlier from_env in this process has not finished" in lines


@pytest.mark.parametrize(
    ("launcher", "environment", "expected"),
    [
        ([], {"SLURM_STEP_NUM_TASKS": "2"}, "srun --mpi=pmix"),
        ([], {"PMI_SIZE": "2"}, "MPICH"),
        ([], {"OMPI_COMM_WORLD_SIZE": "2"}, "PMIX_ variables"),
        ([], {"PMIX_RANK": "0"}, "server cannot be reached"),
        (MPIRUN, {"WORLD_SIZE": "4"}, "WORLD_SIZE is 4, but from_env detected rank"),
        (MPIRUN, {"WORLD_SIZE": "2", "RANK": "7"}, "RANK is 7, but from_env detected rank"),
    ],
)
def test_unsupported_launcher_environment_is_rejected(launcher, environment, expected):
    process = run([*launcher, ROUND_TRIP], env=MPI_ENVIRONMENT | environment)
    assert process.returncode != 0
    assert expected in process.stderr
    assert not process.stdout.startswith("rank")


def make_namespace_environment(hosts):
    return {"UCX_NET_DEVICES": hosts.interface, "GLOO_SOCKET_IFNAME": hosts.interface, "OMP_NUM_THREADS": "1"}


def test_example_on_two_hosts_under_mpirun(hosts):
    output = run_checked(
        hosts.make_mpirun_command(2, [sys.executable, LAYER]), env=make_namespace_environment(hosts)
    )
    assert "4 ranks" in output
    assert "matches one process" in output


def test_example_on_two_hosts_under_torchrun(hosts):
    def run_node(host):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        node_options = [f"--node-rank={host}", f"--master-addr={hosts.get_address(0)}", "--master-port=29500"]
        return run_checked(
            hosts.make_command(host, [*torchrun, *node_options, LAYER]), env=make_namespace_environment(hosts)
        )

    with ThreadPoolExecutor(2) as pool:
        output = "".join(pool.map(run_node, range(2)))
    assert "4 ranks" in output
    assert "matches one process" in output
