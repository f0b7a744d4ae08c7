"""Environment and fixtures for all Python tests."""

import contextlib
import os
import signal
import tempfile

import pytest

from tokenferry._cli.bench.hosts import Hosts, HostsUnavailable

# Restricts all traffic to loopback. Tests with `hosts` override this with their namespace's interface.
os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo"}
os.environ.pop("TOKENFERRY_TRANSPORT", None)


@pytest.fixture(scope="session", autouse=True)
def reset_inherited_signals():
    """Child processes start with no signal ignored or blocked, even under nohup or in a background job."""
    # Python ignores SIGPIPE and SIGXFSZ itself, and subprocess restores them.
    for signal_number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            # pytest still survives the signal, but exec resets a handler to the default action.
            signal.signal(signal_number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


@pytest.fixture(scope="session", autouse=True)
def isolate_mpi_session_directory():
    """An exiting mpirun removes the shared session directory, which races with other xdist workers."""
    # Not tmp_path_factory: Open MPI creates Unix sockets here, and their paths must be short.
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        for name in ("OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"):  # Open MPI 4 and 5
            patch.setenv(name, directory)
        yield


@pytest.fixture
def hosts():
    """Two network namespaces with unique names. Skips the test if they cannot be created."""
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(Hosts())
        except HostsUnavailable as error:
            pytest.skip(str(error))
        yield hosts
