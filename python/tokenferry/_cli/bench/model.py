"""`--suite model`: throughput and memory of a whole model on CPUs, against transformers' parallel modes."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokenferry._cli import launcher

_BASELINE = "transformers, all-reduce"
_TRAINING_SIZES = [
    (128, 256, 128, 4, 16),
    (1024, 256, 128, 4, 16),
    (256, 512, 192, 8, 64),
    (512, 512, 1024, 2, 8),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Compare a model's throughput and memory with transformers' parallel modes, on CPUs."
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="name or path")
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "bfloat16", "float16", "float32"],
        help="default: the checkpoint's",
    )
    parser.add_argument("--ranks", type=_parse_positive, default=2, help="the number of ranks (default 2)")
    parser.add_argument(
        "--prompts",
        type=_parse_positive,
        nargs="*",
        default=[4],
        help="prompts per prefill, over all ranks (default 4)",
    )
    parser.add_argument(
        "--prompt-tokens", type=_parse_positive, default=256, help="tokens per prompt (default 256)"
    )
    parser.add_argument(
        "--batches",
        type=_parse_positive,
        nargs="*",
        default=[32],
        help="sequences per decode, over all ranks (default 32)",
    )
    parser.add_argument("--steps", type=_parse_positive, default=4, help="steps per decode (default 4)")
    parser.add_argument("--repeats", type=_parse_positive, default=5, help="runs per case (default 5)")
    parser.add_argument(
        "--all",
        action="store_true",
        help="also time unpacked weights, transformers' other modes, and one process",
    )
    parser.add_argument(
        "--train",
        type=_parse_training_size,
        nargs="*",
        metavar="TOKENS,HIDDEN,INNER,TOPK,EXPERTS",
        help="instead time a training step of a two-layer Qwen3-MoE with random weights, by default in "
        "float32 and at four sizes. TOKENS is per rank, in sequences of --prompt-tokens",
    )


def _parse_training_size(text: str) -> list[int]:
    if len(sizes := text.split(",")) != 5:
        raise argparse.ArgumentTypeError(f"{text} is not TOKENS,HIDDEN,INNER,TOPK,EXPERTS")
    return [_parse_positive(size) for size in sizes]


def _parse_positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def run_suite(arguments: argparse.Namespace) -> None:
    if arguments.ranks < 2:
        raise ValueError(f"--ranks is {arguments.ranks}, but must be at least 2")
    (_run_inference if arguments.train is None else _run_training)(arguments)


def _run_training(arguments: argparse.Namespace) -> None:
    dtype = "float32" if arguments.dtype == "auto" else arguments.dtype
    sizes = arguments.train or _TRAINING_SIZES
    for _, hidden, _, _, expert_count in sizes:
        if expert_count % arguments.ranks or hidden % (32 * arguments.ranks):
            raise ValueError(
                f"EXPERTS ({expert_count}) must be a multiple of --ranks ({arguments.ranks}), "
                f"and HIDDEN ({hidden}) of 32 times that"
            )
    rank_results = _run_ranks(vars(arguments) | {"dtype": dtype, "train": sizes}, arguments.ranks)
    print(f"Qwen3-MoE with AdamW, {dtype}, {arguments.ranks} ranks; medians of {arguments.repeats}")
    for size, result in rank_results[0]["cases"].items():
        implementations = result["implementations"]
        _, baseline = min(
            (statistics.median(times["seconds"]), name)
            for name, times in implementations.items()
            if name != "tokenferry"
        )
        _print_throughput(f"Training step, {size}", result["tokens"], implementations, baseline)
        _print_time_breakdown(rank_results, result["spans"])
        print(f"  The baseline is the fastest other row. Losses differ by at most {result['difference']:.2%}")


def _run_inference(arguments: argparse.Namespace) -> None:
    settings = vars(arguments)
    rank_results = _run_ranks(settings, arguments.ranks)
    single_process = _run_ranks(settings, 1)[0]["cases"] if arguments.all else {}
    dtype = rank_results[0]["dtype"]
    print(f"{arguments.model}, {dtype}, {arguments.ranks} ranks; medians of {arguments.repeats}")
    for case, result in rank_results[0]["cases"].items():
        _print_throughput(
            case,
            result["tokens"],
            result["implementations"] | single_process.get(case, {}).get("implementations", {}),
            _BASELINE,
        )
        _print_time_breakdown(rank_results, result["spans"])
    print(f"\nLogits differ from the baseline's by {rank_results[0]['difference']:.2%} of their norm")
    expert_bytes_per_rank = rank_results[0]["expert_bytes"] / arguments.ranks
    for name, key in (("after loading", "resident_bytes"), ("at its peak", "peak_bytes")):
        max_bytes = max(rank[key] for rank in rank_results)
        print(
            f"A rank's growth {name}: {max_bytes / 2**20:.0f} MiB, "
            f"{max_bytes / expert_bytes_per_rank:.3f} x all experts / ranks"
        )


def _run_ranks(settings: dict[str, Any], rank_count: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as directory:
        program = [sys.executable, "-m", "tokenferry._cli.bench.model_rank", directory, json.dumps(settings)]
        if status := launcher.run_job(program, rank_count):
            raise RuntimeError(f"the model benchmark exited with status {status}")
        return [json.loads((Path(directory) / f"{rank}.json").read_text()) for rank in range(rank_count)]


def _print_throughput(case: str, tokens: int, implementations: dict[str, Any], baseline_name: str) -> None:
    print(f"\n{case:<44}{'experts':>12}{'tokens/s':>10}{'range':>16}{'x baseline':>12}")
    baseline = statistics.median(implementations[baseline_name]["seconds"])
    for name, result in implementations.items():
        seconds = result["seconds"]
        median, spread = (
            statistics.median(seconds),
            f"{tokens / max(seconds):.0f} to {tokens / min(seconds):.0f}",
        )
        print(
            f"  {name:<42}{result['experts']:>12}{tokens / median:10.1f}{spread:>16}{baseline / median:12.2f}"
        )


def _print_time_breakdown(rank_results: list[Any], spans: list[tuple[float, float]]) -> None:
    """A collective call counts as waiting until the last rank arrives, and as communication afterwards."""
    waiting = communicating = 0.0
    exchanges = zip(*(rank["calls"] for rank in rank_results), strict=True)
    for call in (call for exchange in exchanges for call in zip(*exchange, strict=False)):
        last_arrival = max(start for start, _ in call)
        if any(begin <= last_arrival <= end for begin, end in spans):
            begin = max(begin for begin, _ in spans if begin <= last_arrival)
            waiting += sum(max(min(end, last_arrival) - max(start, begin), 0) for start, end in call)
            communicating += sum(max(end - last_arrival, 0) for _, end in call)
    total = len(rank_results) * sum(end - begin for begin, end in spans)
    print(
        f"  tokenferry: {communicating / total:.1%} communicating, {waiting / total:.1%} waiting for a peer"
    )
