"""`tokenferry run` under inherited process state: resource limits, signals and a closed stderr."""

import os
import re
import signal
import subprocess
import sys

from support import ROOT, TOKENFERRY, run, run_checked

ROUND_TRIP = ROOT / "build/release/examples/round_trip"
TIMEOUT_SECONDS = 20


def run_under_ulimit(setting, *arguments):
    shell = ["bash", "-c", f'ulimit {setting} && exec "$@"', "bash"]
    return run([*shell, *TOKENFERRY, *arguments], timeout=TIMEOUT_SECONDS)


def test_soft_descriptor_limit_is_raised_for_launcher_and_ranks():
    process = run_under_ulimit("-Sn 16", "run", "-n", 12, ROUND_TRIP)
    assert (process.returncode, process.stderr) == (0, "")
    assert len(process.stdout.splitlines()) == 12


def test_low_hard_descriptor_limit_is_rejected_with_sufficient_value():
    process = run_under_ulimit("-n 16", "run", "-n", 24, ROUND_TRIP)
    assert (process.returncode, process.stdout) == (1, "")
    pattern = r"tokenferry run: -n 24 needs (\d+) file descriptors, but .*`ulimit -Hn`\) is 16;.*\n"
    match = re.fullmatch(pattern, process.stderr)
    assert match, process.stderr
    process = run_under_ulimit(f"-n {match[1]}", "run", "-n", 24, ROUND_TRIP)
    assert (process.returncode, process.stderr) == (0, "")


def test_failed_accept_ends_job_with_one_message():
    # The last rank lowers the launcher's limit, so all ranks have started by then.
    script = '[ "$TOKENFERRY_RANK" = 0 ] || prlimit --pid $PPID --nofile=4; exec "$0"'
    rank = ["sh", "-c", script, ROUND_TRIP]
    process = run([*TOKENFERRY, "run", "-n", 2, "--keep-going", *rank], timeout=TIMEOUT_SECONDS)
    assert process.returncode == 1
    assert process.stderr == (
        "tokenferry run: cannot accept a rank's connection: Too many open files (`ulimit -n` is 4); "
        "ending the job\n"
    )


def test_process_limit_is_reported():
    source = """if True:
        import os, resource, sys
        from tokenferry._cli.main import main
        if os.geteuid() == 0:
            os.setuid(65534)  # root is exempt from the limit
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        sys.exit(main())
    """
    process = run([sys.executable, "-c", source, "run", "-n", 3, "true"], timeout=TIMEOUT_SECONDS)
    assert process.returncode == 127
    assert "as rank 0 of 3: too many processes and threads (`ulimit -u` is 1;" in process.stderr


def test_blocked_signals_are_unblocked_and_ignored_ones_stay_ignored():
    state = ["env", "--block-signal", "--ignore-signal=HUP"]
    command = [*state, *TOKENFERRY, "run", "-n", 1, "cat", "/proc/self/status"]
    masks = dict(re.findall(r"(Sig\w+):\s+(\w+)", run_checked(command, timeout=TIMEOUT_SECONDS)))
    assert int(masks["SigBlk"], 16) == 0
    assert int(masks["SigIgn"], 16) & 1 << signal.SIGHUP - 1


def test_sigint_is_forwarded():
    command = [*TOKENFERRY, "run", "-n", 1, "sh", "-c", "kill -INT $PPID; exec sleep 10"]
    assert run(command, timeout=TIMEOUT_SECONDS).returncode == 128 + signal.SIGINT


def test_signal_tests_pass_if_pytest_inherits_ignored_and_blocked_signals():
    state = ["env", "--ignore-signal=INT,HUP", "--block-signal", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
    pytest_command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    run_checked([*state, *pytest_command, f"{__file__}::test_sigint_is_forwarded"])


def test_failure_ends_job_if_stderr_is_closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*TOKENFERRY, "run", "-n", "1", "sh", "-c", "exit 3"]
    with os.fdopen(write_end) as stderr:
        assert subprocess.run(command, stderr=stderr, timeout=TIMEOUT_SECONDS).returncode == 3
