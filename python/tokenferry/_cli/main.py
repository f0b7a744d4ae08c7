"""Entry point of the `tokenferry` command. Nothing that it imports may import torch."""

import argparse
import sys
from collections.abc import Callable, Sequence

import tokenferry
from tokenferry._cli import run
from tokenferry._cli.bench import command as bench
from tokenferry._cli.doctor import command as doctor
from tokenferry._cli.report import command as report


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="tokenferry",
        description=tokenferry.__doc__,
        epilog="`tokenferry COMMAND --help` describes each command.",
    )
    parser.add_argument("--version", action="version", version=f"tokenferry {tokenferry.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(
        name: str, run_command: Callable[[argparse.Namespace], int], description: str
    ) -> argparse.ArgumentParser:
        command_parser = commands.add_parser(name, help=description, description=description)
        command_parser.set_defaults(run_command=run_command)
        return command_parser

    run_parser = add_command(
        "run",
        lambda arguments: run.run_command(run_parser, arguments),
        "Start and supervise the ranks of a job on this host.",
    )
    run.add_arguments(run_parser)
    bench.add_arguments(
        add_command(
            "bench",
            bench.run_command,
            "Benchmark dispatch and combine against MPI, PyTorch and a lower bound.",
        ),
        bench.find_suite(argv[1:] if argv[:1] == ["bench"] else []),
    )
    doctor.add_arguments(
        add_command(
            "doctor",
            doctor.run_command,
            "Print the installed components and the transports, and run self-tests.",
        )
    )
    report.add_arguments(
        add_command(
            "report",
            report.run_command,
            "Write an HTML report of a job's statistics, and identify stragglers.",
        )
    )

    arguments = parser.parse_args(argv)
    run_command: Callable[[argparse.Namespace], int] = vars(arguments).pop("run_command")
    return run_command(arguments)
