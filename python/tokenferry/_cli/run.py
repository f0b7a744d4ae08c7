"""Command line of `tokenferry run`."""

import argparse
import sys
from pathlib import Path

from tokenferry._cli import launcher
from tokenferry._core import MAX_RANKS


def parse_rank_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"is {text}, but must be between 1 and {MAX_RANKS}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [--no-pin] [--keep-going] [--stats DIR [--trace]] PROGRAM [ARGUMENT ...]"
    parser.epilog = (
        "The exit status is 0 if every rank's is, and otherwise that of the first rank that failed: 128 + n "
        "for signal n, and 127 if PROGRAM cannot be started. SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1 and "
        "SIGUSR2 are forwarded to the ranks; a second of the first four kills them. A signal that is "
        "ignored at startup, as under nohup, stays ignored. Only rank 0 has standard input. OMP_NUM_THREADS "
        "defaults to a rank's CPU count. The soft `ulimit -n` is raised to fit N; if the hard limit is too "
        "low, no rank starts and the exit status is 1."
    )
    add = parser.add_argument
    add(
        "-n",
        dest="ranks",
        metavar="N",
        type=parse_rank_count,
        required=True,
        help=f"the number of ranks, 1 to {MAX_RANKS}",
    )
    add("--no-pin", action="store_true", help="do not pin each rank to its own cores")
    add(
        "--keep-going",
        action="store_true",
        help="if a rank fails, report it but leave the others running, so that they can shrink their group "
        "or mask it. By default a failure ends the job",
    )
    add(
        "--stats",
        type=Path,
        metavar="DIR",
        help="each rank writes its statistics to this directory, for `tokenferry report`. It is created if "
        "missing, and files of earlier jobs are kept. Sets TOKENFERRY_STATS",
    )
    add(
        "--trace",
        action="store_true",
        help="also write a trace of every call to DIR, for Perfetto. Needs --stats. Sets TOKENFERRY_TRACE=1",
    )
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM",
        help="the program and its arguments, after all options; a .py file runs in this Python",
    )


def run_command(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        parser.error("name the program to run")
    if arguments.trace and not arguments.stats:
        parser.error("--trace needs --stats DIR, the directory that the trace is written to")
    environment = {"TOKENFERRY_TRACE": "1"} if arguments.trace else {}
    if arguments.stats:
        try:
            arguments.stats.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--stats: cannot create the directory {arguments.stats}: {error.strerror}")
        environment["TOKENFERRY_STATS"] = str(arguments.stats.resolve())  # absolute: ranks may call chdir
    interpreter = [sys.executable] if program[0].endswith(".py") else []
    return launcher.run_job(
        interpreter + program,
        arguments.ranks,
        pin=not arguments.no_pin,
        keep_going=arguments.keep_going,
        extra_environment=environment,
    )
