"""Command line of `tokenferry bench`: selects the suite and runs its cases."""

import argparse
import importlib.util
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenferry import _core
from tokenferry._cli import launcher
from tokenferry._cli.bench import balance, model, native, table
from tokenferry._cli.bench.case import BenchmarkCase
from tokenferry._cli.bench.counts import read_counts
from tokenferry._cli.run import parse_rank_count

_SHAPES = [
    (1, 7168, 8, 256),
    (32, 7168, 8, 256),
    (128, 7168, 8, 256),
    (4096, 7168, 8, 256),
    (128, 2048, 8, 128),
    (128, 2880, 4, 128),
    (4096, 4096, 2, 8),
]


_LINK_SHAPES = [(512, 7168, 8, 256), (512, 2048, 8, 128), (512, 2880, 4, 128), (4096, 4096, 2, 8)]

_GPU_SHAPES = [
    (tokens, *sizes) for sizes in [(7168, 8, 256), (2048, 8, 128), (2880, 4, 128)] for tokens in (128, 4096)
]


# The module that each rank runs, by suite.
_RANK_MODULES = {
    "exchange": "exchange",
    "serving": "serving",
    "training": "training",
    "layer": "layer",
    "deep_ep": "deep_ep",
    "survey": "feature_suite",
}
# Suites with their own arguments. Each module has `add_arguments` and `run_suite`.
_STANDALONE_SUITES = {"model": model, "balance": balance}
_DEFAULT_SUITE = "exchange"

# The timers from which each hidden transfer time follows: transfer alone, compute alone, and both.
_OVERLAPS = {
    "hidden_transfer": ("bf16", "compute", "overlapped"),
    "forward_hidden": ("forward_transfer", "forward_compute", "forward_pipelined"),
    "training_hidden": ("training_transfer", "training_compute", "training_pipelined"),
}

_RENDERERS = {"deep_ep": table.render_deep_ep, "survey": table.render_features}


class _ShapeArgument(NamedTuple):
    """A shape, and the arguments that its suffixes override for that shape only."""

    label: str
    sizes: tuple[int, ...]
    overrides: dict[str, Any]


def _parse_shape(text: str) -> _ShapeArgument:
    shape, *suffixes = text.split("/")
    sizes = shape.split(",")
    if len(sizes) != 4 or not all(size.strip().isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text} is not TOKENS,HIDDEN,TOPK,EXPERTS, such as 128,7168,8,256")
    overrides: dict[str, Any] = {}
    for suffix in suffixes:
        if suffix in ("ragged", "one-rank", "tcp"):
            overrides[suffix.replace("-", "_")] = True
        elif suffix.startswith("n="):
            overrides["ranks"] = parse_rank_count(suffix.removeprefix("n="))
        else:
            raise argparse.ArgumentTypeError(f"/{suffix} is not /ragged, /one-rank, /tcp or /n=RANKS")
    return _ShapeArgument(" ".join(suffixes), tuple(map(int, sizes)), overrides)


def _parse_gigabits(text: str) -> float:
    if not 0.001 <= float(text) <= 1000:
        raise argparse.ArgumentTypeError(f"is {text}, but must be between 0.001 and 1000")
    return float(text)


def find_suite(argv: Sequence[str]) -> str:
    """Returns the value of --suite, which selects the other arguments. The full parser validates it."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--suite", nargs="?")
    return parser.parse_known_args(argv)[0].suite or _DEFAULT_SUITE


def add_arguments(parser: argparse.ArgumentParser, suite: str) -> None:
    parser.add_argument(
        "--suite",
        choices=[*_RANK_MODULES, *_STANDALONE_SUITES],
        default=_DEFAULT_SUITE,
        help="exchange (default): dispatch plus combine; serving: the variants of dispatch, and overlap; "
        "training: forward and backward; layer: the transfer that the pipelined MoE layer hides; "
        "deep_ep: DeepEP's calls against the native ones; survey: every "
        "feature against its lower bound (floor); model: a whole model against transformers; balance: "
        "expert placements. `--suite NAME --help` lists the arguments of a suite",
    )
    if suite in _STANDALONE_SUITES:
        _STANDALONE_SUITES[suite].add_arguments(parser)
    else:
        _add_shape_suite_arguments(parser)


def _add_shape_suite_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        dest="ranks",
        metavar="N",
        type=parse_rank_count,
        default=2,
        help="the number of ranks (default 2)",
    )
    add(
        "shapes",
        nargs="*",
        type=_parse_shape,
        metavar="TOKENS,HIDDEN,TOPK,EXPERTS",
        help="default: seven shapes of real models. Each may end in /ragged (higher ranks have fewer "
        "tokens, down to an eighth; survey only), /one-rank (every token goes to rank 0), /tcp or /n=RANKS",
    )
    add_routing = parser.add_mutually_exclusive_group().add_argument
    add_routing(
        "--skew", type=float, default=1.0, help="the busiest expert gets this many times the mean (default 1)"
    )
    add_routing(
        "--counts",
        type=Path,
        metavar="CSV",
        help="route by a table with columns e0, e1, ...; it sets EXPERTS",
    )
    parser.set_defaults(ragged=False, one_rank=False)
    add("--row", type=int, default=1, help="the row of --counts, from 1 (default 1)")
    add_target = parser.add_mutually_exclusive_group().add_argument
    add_target("--device", choices=["cpu", "cuda"], default="cpu", help="cuda runs all ranks on one GPU")
    add_target("--tcp", action="store_true", help="send everything over TCP, on the loopback interface")
    add_target(
        "--link",
        type=_parse_gigabits,
        metavar="GBITS",
        help="two network namespaces linked at this many Gbit/s; needs root",
    )
    add("--way", choices=list(_core.Way.__members__), default="auto", help="the transfer mode (default auto)")
    add("--seconds", type=float, default=0.3, help="time for each implementation and shape (default 0.3)")
    add("--ratios", action="store_true", help="print only the table of ratios")
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")


def _make_case(sizes: tuple[int, ...], arguments: argparse.Namespace) -> BenchmarkCase:
    tokens, hidden, topk, experts = sizes
    ranks = arguments.ranks
    if (arguments.tcp or arguments.link) and ranks != 2:
        raise ValueError(f"--tcp and --link compare with one TCP stream, so they need 2 ranks, not {ranks}")
    if arguments.ragged and arguments.suite != "survey":
        raise ValueError("/ragged is for --suite survey")
    if arguments.counts:
        loads = list(map(float, read_counts(arguments.counts, arguments.row)))
    else:
        loads = _core.skewed_loads(experts, arguments.skew)
    if len(loads) % ranks != 0:
        raise ValueError(f"the baselines cannot split {len(loads)} experts evenly over {ranks} ranks")
    if arguments.one_rank:
        loads = [load * (expert < len(loads) // ranks) for expert, load in enumerate(loads)]
    return BenchmarkCase(tokens, hidden, topk, len(loads), loads, arguments.ragged)


def _measure_python(case: BenchmarkCase, arguments: argparse.Namespace) -> table.Result:
    ranks, rate = arguments.ranks, arguments.link and arguments.link * 1e9
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        plan = {"case": case, "way": arguments.way, "seconds": arguments.seconds, "bits_per_second": rate}
        (directory / "plan.json").write_text(json.dumps(plan))
        program = [sys.executable, "-m", f"tokenferry._cli.bench.{_RANK_MODULES[arguments.suite]}", name]
        environment = native.make_tcp_environment("lo") if arguments.tcp else {}
        if rate:
            native.run_on_link(lambda _: program, rate)
        elif status := launcher.run_job(program, ranks, extra_environment=environment):
            raise RuntimeError(f"the Python benchmark exited with status {status}")
        by_rank = [json.loads((directory / f"{rank}.json").read_text()) for rank in range(ranks)]
    slowest = {name: np.max([micros[name] for micros in by_rank], axis=0) for name in by_rank[0]}
    result = {name: float(np.median(micros)) for name, micros in slowest.items()}
    if "core" in slowest:
        result["cpp"] = result.pop("core")
        for name in slowest.keys() & {"numpy", "torch"}:  # paired, since adjacent rounds see the same noise
            result[f"{name}_over_cpp"] = float(np.median(slowest[name] - slowest["core"]))
    for hidden, (transfer, compute, overlapped) in _OVERLAPS.items():
        if overlapped in slowest:
            result[hidden] = result[transfer] - float(np.median(slowest[overlapped] - slowest[compute]))
    return result


def _measure_case(case: BenchmarkCase, arguments: argparse.Namespace) -> table.Result:
    ids = np.concatenate([case.make_expert_ids(rank, arguments.ranks) for rank in range(arguments.ranks)])
    counts = np.bincount(ids.ravel(), minlength=case.experts)
    result: table.Result = {
        "tokens": case.tokens,
        "hidden": case.hidden,
        "topk": case.topk,
        "experts": case.experts,
        "skew": float(counts.max() / counts.mean()),
    }
    plan = case, arguments.ranks, arguments.way, arguments.seconds
    if arguments.device != "cpu":
        from tokenferry._cli.bench import gpu

        return result | gpu.measure_case(*plan, "cuda")
    if arguments.suite != "exchange":
        return result | _measure_python(case, arguments)
    if arguments.link:
        return result | native.measure_on_link(case, arguments.way, arguments.seconds, arguments.link * 1e9)
    result |= _measure_python(case, arguments)
    return result | native.measure_on_host(*plan, arguments.tcp) if native.is_available() else result


def _run_shape_suite(arguments: argparse.Namespace) -> None:
    on_cpu = arguments.device == "cpu" and arguments.suite == "exchange"
    if on_cpu and not native.is_available():
        print("The MPI baselines and the lower bound are skipped: `make bench` builds them.", file=sys.stderr)
    if on_cpu and importlib.util.find_spec("torch") is None:
        print("torch and gloo are skipped: torch is not installed.", file=sys.stderr)
    if arguments.suite != "exchange" and (arguments.device != "cpu" or not importlib.util.find_spec("torch")):
        raise RuntimeError(f"--suite {arguments.suite} runs on CPUs, and needs torch")
    if arguments.link and arguments.suite == "survey":
        raise ValueError("--suite survey has no lower bound for --link: use --tcp")
    if arguments.link and on_cpu and not native.is_available():
        raise RuntimeError("--link needs the C++ benchmark: `make bench` builds it")
    default_shapes = _LINK_SHAPES if arguments.link else _SHAPES if arguments.device == "cpu" else _GPU_SHAPES
    shapes = arguments.shapes or [_ShapeArgument("", sizes, {}) for sizes in default_shapes]
    arguments_by_case = [argparse.Namespace(**vars(arguments) | shape.overrides) for shape in shapes]
    cases = [
        _make_case(shape.sizes, case_arguments)
        for shape, case_arguments in zip(shapes, arguments_by_case, strict=True)
    ]
    results: list[table.Result] = []
    for shape, case, case_arguments in zip(shapes, cases, arguments_by_case, strict=True):
        label = f"{','.join(map(str, case[:4]))} {shape.label}".strip()
        print(f"[{len(results) + 1}/{len(cases)}] {label}", file=sys.stderr, flush=True)
        results.append({"label": label} | _measure_case(case, case_arguments))
    tables = _RENDERERS.get(arguments.suite, table.render_times_and_ratios)(results).split("\n\n")
    print(*(tables[-1:] if arguments.ratios else tables), sep="\n\n")
    if arguments.json:
        report = {"ranks": arguments.ranks, "device": arguments.device, "microseconds": results}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def run_command(arguments: argparse.Namespace) -> int:
    try:
        if arguments.suite in _STANDALONE_SUITES:
            _STANDALONE_SUITES[arguments.suite].run_suite(arguments)
        else:
            _run_shape_suite(arguments)
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        print(f"tokenferry bench: {error}", file=sys.stderr)
        return 1
    return 0
