"""Starts and supervises the rank processes of a job on this host."""

import asyncio
import contextlib
import ctypes
import errno
import os
import resource
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenferry._cli import affinity
from tokenferry._cli.rendezvous import RendezvousServer

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED_SIGNALS = (*_TERMINATION_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_ERROR_REPORT_SECONDS = 1.0  # lets the other ranks report their own errors after a rank has failed
_GRACE_SECONDS = 5.0  # from SIGTERM to SIGKILL
_PR_SET_PDEATHSIG = 1
_MIN_SPARE_DESCRIPTORS = 16  # the event loop, the listener, and the pipes of a starting rank


def run_job(
    command: Sequence[str],
    rank_count: int,
    pin: bool = True,
    keep_going: bool = False,
    extra_environment: Mapping[str, str] | None = None,
) -> int:
    """Runs `command` once per rank. Returns 0, or the exit status of the first rank that failed.

    A failure terminates the other ranks unless `keep_going`. With `pin`, each rank is bound to its own cores.
    """
    if not _raise_descriptor_limit(rank_count):
        return 1
    return asyncio.run(
        _Job(command, rank_count, pin, keep_going, {**os.environ, **(extra_environment or {})}).run()
    )


def _log(message: str) -> None:
    # The job must be supervised even if stderr is a closed pipe or terminal. Unbuffered, because a failed
    # flush at exit would replace the exit status.
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"tokenferry run: {message}\n"))


def _raise_descriptor_limit(rank_count: int) -> bool:
    """Raises the soft RLIMIT_NOFILE, which the ranks inherit. Returns False if the hard limit is too low."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The launcher holds one socket per rank, and so does rank 0 for each group.
    min_limit = len(list(Path("/proc/self/fd").iterdir())) + _MIN_SPARE_DESCRIPTORS + rank_count
    if hard_limit < min_limit:
        _log(
            f"-n {rank_count} needs {min_limit} file descriptors, but the hard limit (`ulimit -Hn`) is "
            f"{hard_limit}; raise it or start fewer ranks"
        )
        return False
    # Leaves a margin for several groups, TCP connections and the program's own files. The hard limit itself
    # can be 2**30, which stalls programs that close every possible descriptor.
    preferred_limit = min_limit + 256 + 16 * rank_count
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (min(max(soft_limit, preferred_limit), hard_limit), hard_limit)
    )
    return True


def _describe_error(error: OSError) -> str:
    """Returns the text of `error`, with the resource limit that can cause it."""
    if error.errno == errno.EMFILE:
        return f"{error.strerror} (`ulimit -n` is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]})"
    if error.errno == errno.EAGAIN:
        limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        return (
            f"too many processes and threads (`ulimit -u` is "
            f"{'unlimited' if limit == resource.RLIM_INFINITY else limit}; a cgroup's pids.max also applies)"
        )
    return str(error.strerror)


class _Job:
    def __init__(
        self,
        command: Sequence[str],
        rank_count: int,
        pin: bool,
        keep_going: bool,
        environment: Mapping[str, str],
    ) -> None:
        self._command = command
        self._environment = environment
        self._keep_going = keep_going
        self._cpus = affinity.assign_cpus(affinity.read_numa_nodes(), rank_count)
        self._pin = pin
        self._rendezvous = RendezvousServer(rank_count)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._running: set[int] = set()
        self._all_exited = asyncio.Event()
        self._exit_status = 0
        self._terminating = False  # set once the launcher has signalled the ranks to exit
        self._termination_scheduled = False

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._poll_exits)
        for signal_number in _FORWARDED_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(signal_number, self._forward_signal, signal_number)
        # The signal mask is inherited, also by the ranks. With SIGCHLD blocked, no exit would be noticed.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        with self._rendezvous.listen() as listener:
            self._start_ranks()
            if self._running:
                server = asyncio.create_task(self._serve_rendezvous(listener))
                await self._all_exited.wait()
                server.cancel()
                await asyncio.wait([server])
        if self._exit_status != 0:
            self._signal_ranks(signal.SIGKILL)  # kills the ranks' orphaned children
        for process in self._processes:
            process.wait()
        return self._exit_status

    async def _serve_rendezvous(self, listener: socket.socket) -> None:
        try:
            await self._rendezvous.serve(listener)
        except OSError as error:
            self._abort(f"cannot accept a rank's connection: {_describe_error(error)}; ending the job", 1)

    def _abort(self, message: str, exit_status: int) -> None:
        _log(message)
        self._exit_status = self._exit_status or exit_status
        self._terminate_ranks(signal.SIGKILL)

    def _start_ranks(self) -> None:
        try:
            for rank in range(len(self._cpus)):
                self._processes.append(self._start_rank(rank))
                self._running.add(rank)
        except OSError as error:
            rank_text = f"rank {len(self._processes)} of {len(self._cpus)}"
            self._abort(f"cannot start {self._command[0]} as {rank_text}: {_describe_error(error)}", 127)

    def _start_rank(self, rank: int) -> "subprocess.Popen[bytes]":
        cpus = self._cpus[rank]
        prctl = ctypes.CDLL(None).prctl

        def configure_child() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # no rank outlives a launcher that was killed
            if self._pin:
                os.sched_setaffinity(0, cpus)

        thread_count = max(1, len(cpus) // self._cpus.count(cpus))
        return subprocess.Popen(
            self._command,
            env={
                "OMP_NUM_THREADS": str(thread_count),
                **self._environment,
                **self._rendezvous.get_environment(rank),
            },
            stdin=None if rank == 0 else subprocess.DEVNULL,
            preexec_fn=configure_child,
            start_new_session=True,  # Ctrl-C then reaches each rank and its children exactly once
        )

    def _signal_ranks(self, signal_number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal_number)

    def _forward_signal(self, signal_number: int) -> None:
        """Forwards a signal to the ranks. A second termination signal is sent as SIGKILL."""
        self._signal_ranks(
            signal.SIGKILL if self._terminating and signal_number in _TERMINATION_SIGNALS else signal_number
        )
        self._terminating |= signal_number in _TERMINATION_SIGNALS
        self._schedule_termination()

    def _terminate_ranks(self, signal_number: int) -> None:
        self._terminating = True
        self._signal_ranks(signal_number)

    def _poll_exits(self) -> None:
        for rank in sorted(self._running):
            # WNOWAIT keeps the zombie until the job ends, so its process group id cannot be reused.
            exit_info = os.waitid(os.P_PID, self._processes[rank].pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if exit_info is None:
                continue
            self._running.remove(rank)
            self._rendezvous.record_exit(rank)
            if exit_info.si_status != 0:
                self._record_failure(
                    rank, exit_info.si_status * (1 if exit_info.si_code == os.CLD_EXITED else -1)
                )
        if not self._running:
            self._all_exited.set()

    def _record_failure(self, rank: int, code: int) -> None:
        if not self._terminating:
            description = (
                f"exited with status {code}"
                if code > 0
                else f"was ended by signal {-code} ({signal.strsignal(-code)})"
            )
            if self._keep_going and self._running:
                description += "; the other ranks continue"
            elif not self._keep_going and self._exit_status == 0:
                description += "; ending the job"
            _log(f"rank {rank} {description}")
        self._exit_status = self._exit_status or (code if code > 0 else 128 - code)
        self._schedule_termination()

    def _schedule_termination(self) -> None:
        """After a rank has failed, schedules SIGTERM and then SIGKILL, unless `keep_going` applies."""
        if (
            self._exit_status == 0
            or self._termination_scheduled
            or (self._keep_going and not self._terminating)
        ):
            return
        self._termination_scheduled = True
        loop = asyncio.get_running_loop()
        # Ranks that received a termination signal may be saving a checkpoint, so they get more time.
        delay_seconds = _GRACE_SECONDS if self._terminating else _ERROR_REPORT_SECONDS
        loop.call_later(delay_seconds, self._terminate_ranks, signal.SIGTERM)
        loop.call_later(delay_seconds + _GRACE_SECONDS, self._terminate_ranks, signal.SIGKILL)
