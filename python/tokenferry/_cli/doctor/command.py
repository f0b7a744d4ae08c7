"""`tokenferry doctor`: prints the installed components and the transports, and runs self-tests."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np

from tokenferry import _core
from tokenferry._cli.doctor import report
from tokenferry._cli.doctor.report import RankDiagnostics
from tokenferry._cli.doctor.self_test import CHECKS
from tokenferry._errors import format_abort_reason
from tokenferry._group import Group
from tokenferry._heap import Heap

_TRANSPORT_VARIABLE = "TOKENFERRY_TRANSPORT"
_RANK_VARIABLES = ("TOKENFERRY_RANK", "RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_RDMA_DEVICES = Path("/sys/class/infiniband")
_MAX_DIAGNOSTICS_BYTES = 16 << 20  # virtual size; only written pages are committed


def _parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"is {text}, but must be a positive number of seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without a launcher, it tests two ranks on this host over shared memory and over the loopback "
        "transport, and opens no network port. Under a launcher (`tokenferry run -n 4 tokenferry doctor`, "
        "torchrun, mpirun or srun) it tests that job, and rank 0 prints the results of all ranks. The exit "
        "status is 1 if the group cannot be created or a test fails. A missing optional component is not a "
        "failure."
    )
    parser.add_argument(
        "--ucx",
        action="store_true",
        help=f"like {_TRANSPORT_VARIABLE}=ucx: without a launcher, also test UCX; under a launcher, use UCX "
        "for every peer. This opens network ports",
    )
    parser.add_argument(
        "--timeout",
        type=_parse_seconds,
        default=20.0,
        metavar="SECONDS",
        help="the timeout of each wait for other ranks (default 20)",
    )


def run_command(arguments: argparse.Namespace) -> int:
    local = _inspect_host()
    try:
        with _override_transport("ucx" if arguments.ucx else os.environ.get(_TRANSPORT_VARIABLE, "auto")):
            group = Group.from_env(arguments.timeout)
    except Exception as error:
        return _report_group_failure(local, error)
    with group:
        if group.size > 1:
            return 0 if _diagnose_job(group, local) else 1
    _print_lines(report.format_components([local]))
    transports = {"auto": "shared memory", "loopback": "the loopback transport"}
    if arguments.ucx or os.environ.get(_TRANSPORT_VARIABLE) == "ucx":
        transports["ucx"] = "UCX"
    passed = True
    for transport, name in transports.items():
        _print_lines(["", f"Two ranks on {local.host}, over {name}"])
        passed &= _diagnose_thread_pair(transport, local, arguments.timeout)
    return 0 if passed else 1


def _print_lines(lines: Iterable[str]) -> None:
    # A single write, so that the output of several ranks does not interleave.
    print("".join(f"{line}\n" for line in lines), end="", flush=True)


def _inspect_host() -> RankDiagnostics:
    support = _core.probe_dependencies()
    components = {"tokenferry": metadata.version("tokenferry"), "SIMD": _core.simd_targets()[0]}
    for name, availability in (("CUDA", support.cuda), ("UCX", support.ucx), ("PMIx", support.pmix)):
        components[name] = availability.text if availability.usable else f"not available: {availability.text}"
    try:
        components["torch"] = metadata.version("torch")
    except metadata.PackageNotFoundError:
        components["torch"] = "not available: tensors, GPUs and torchrun need it (`pip install torch`)"
    return RankDiagnostics(
        socket.gethostname(), sorted(path.name for path in _RDMA_DEVICES.glob("*")), components
    )


@contextlib.contextmanager
def _override_transport(transport: str) -> Iterator[None]:
    """Sets TOKENFERRY_TRANSPORT for the groups that are created inside the `with` block."""
    previous = os.environ.get(_TRANSPORT_VARIABLE)
    os.environ[_TRANSPORT_VARIABLE] = transport
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_TRANSPORT_VARIABLE]
        else:
            os.environ[_TRANSPORT_VARIABLE] = previous


def _format_failure(label: str, error: Exception) -> str:
    return report.format_line(label, f"FAILED: {format_abort_reason(error)}")


def _report_group_failure(local: RankDiagnostics, error: Exception) -> int:
    """Without a group nothing can be gathered, so each rank prints its own error."""
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    components = report.format_components([local]) if rank == "0" else ()
    _print_lines([*components, f"{_format_failure('group', error)} (rank {rank} on {local.host})"])
    return 1


def _diagnose_rank(group: Group, local: RankDiagnostics) -> RankDiagnostics:
    diagnostics = dataclasses.replace(local, paths={}, failures={})
    for peer in range(group.size):
        if peer != group.rank:
            path = group.path(peer)
            diagnostics.paths[path] = diagnostics.paths.get(path, 0) | 1 << peer
    for name, check in CHECKS.items():
        try:
            check(group)
            diagnostics.failures[name] = ""
        except Exception as error:
            diagnostics.failures[name] = format_abort_reason(error)
    return diagnostics


def _format_results(job: list[RankDiagnostics]) -> list[str]:
    return [*report.format_paths(job), *report.format_warnings(job), *report.format_checks(job)]


def _all_passed(job: list[RankDiagnostics]) -> bool:
    return not any(failure for rank in job for failure in rank.failures.values())


def _diagnose_thread_pair(transport: str, local: RankDiagnostics, timeout: float) -> bool:
    try:
        with _override_transport(transport):
            groups = Group.for_threads(2, timeout)
    except Exception as error:
        _print_lines([_format_failure("group", error)])
        return False
    with ThreadPoolExecutor(2) as pool, groups[0], groups[1]:
        job = list(pool.map(_diagnose_rank, groups, [local, local]))
    _print_lines(_format_results(job))
    return _all_passed(job)


def _diagnose_job(group: Group, local: RankDiagnostics) -> bool:
    local = _diagnose_rank(group, local)
    try:
        job = _gather_diagnostics(group, local)
    except Exception as error:
        heading = f"Rank {group.rank} of {group.size} on {local.host} (local results only)"
        components = report.format_components([local]) if group.rank == 0 else ()
        _print_lines(
            [*components, "", heading, *report.format_checks([local]), _format_failure("gathering", error)]
        )
        return False
    if group.rank == 0:
        _print_lines(
            [
                *report.format_components(job),
                "",
                f"A job of {group.size} ranks",
                *report.format_hosts(job),
                *_format_results(job),
            ]
        )
    # Launchers terminate the job when a rank fails, so no rank may exit before rank 0 has printed.
    with contextlib.suppress(RuntimeError):
        group.barrier()
    return _all_passed(job)


def _gather_diagnostics(group: Group, local: RankDiagnostics) -> list[RankDiagnostics]:
    """Returns the diagnostics of all ranks on rank 0, and only the local ones on other ranks."""
    payload = np.frombuffer(json.dumps(dataclasses.asdict(local)).encode(), np.uint8)
    with Heap(group, 2 * _MAX_DIAGNOSTICS_BYTES) as heap:
        length, buffer = heap.allocate((), "int64"), heap.allocate(_MAX_DIAGNOSTICS_BYTES, "uint8")
        heap.put(length, len(payload), group.rank)
        heap.put(buffer[: len(payload)], payload, group.rank)
        heap.barrier()
        ranks = range(group.size) if group.rank == 0 else [group.rank]
        payloads = [heap.get(buffer[: heap.fetch(length, rank)], rank) for rank in ranks]
        heap.barrier()
    return [RankDiagnostics(**json.loads(payload.tobytes())) for payload in payloads]
