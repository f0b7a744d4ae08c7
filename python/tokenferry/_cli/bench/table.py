"""Renders benchmark results as Markdown tables."""

import statistics
from collections.abc import Callable
from typing import Any

Result = dict[str, Any]
"""One case: its `label`, its shape, and its measurements by name."""

_TIMES = (
    *("cpp", "cpp_outside", "cpp_experts", "mpi", "tuned", "floor", "floor_apart", "stream"),
    *("numpy", "torch", "gloo"),
    *("dispatch", "combine", "copy", "round_trip", "torch_eager", "torch_compiled"),
    *("bf16", "int8", "fp8", "torch_int8", "torch_fp8", "redispatch", "unexpanded", "async", "cam"),
    *("compute", "overlapped"),
    *("forward", "training", "gloo_training"),
    *("forward_transfer", "forward_compute", "forward_pipelined"),
    *("training_transfer", "training_compute", "training_pipelined"),
)
_RATIOS = (
    *(("mpi", "cpp"), ("tuned", "cpp"), ("cpp", "floor"), ("cpp_outside", "floor"), ("gloo", "torch")),
    ("stream", "cpp"),
    *(("copy", "dispatch"), ("copy", "combine"), ("torch_best", "round_trip")),
    *(("bf16", "int8"), ("bf16", "fp8"), ("torch_int8", "int8"), ("torch_fp8", "fp8")),
    ("hidden_transfer", "bf16"),
    *(("training", "forward"), ("gloo_training", "training")),
    *(("forward_hidden", "forward_transfer"), ("training_hidden", "training_transfer")),
)
_OVERHEADS = ("numpy_over_cpp", "torch_over_cpp")


def _format_markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.rjust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _format_micros(value: float) -> str:
    return f"{value:,.1f}" if abs(value) < 100 else f"{value:,.0f}"


def render_times_and_ratios(results: list[Result]) -> str:
    """Renders microseconds, then ratios. Omits implementations that did not run."""

    def format_rows(format_cells: Callable[[Result], list[str]]) -> list[list[str]]:
        return [[result["label"], f"{result['skew']:.1f}", *format_cells(result)] for result in results]

    measured = set.intersection(*map(set, results))
    times = [name for name in _TIMES if name in measured]
    ratios = [
        (numerator, denominator)
        for numerator, denominator in _RATIOS
        if numerator in measured and denominator in measured
    ]
    overheads = [name for name in _OVERHEADS if name in measured]
    means = [
        statistics.geometric_mean(max(r[numerator] / r[denominator], 1e-9) for r in results)
        for numerator, denominator in ratios
    ]

    time_table = [
        ["shape", "skew", *times],
        *format_rows(lambda r: [_format_micros(r[name]) for name in times]),
    ]
    ratio_table = [
        ["shape", "skew", *(f"{numerator}/{denominator}" for numerator, denominator in ratios), *overheads],
        *format_rows(
            lambda r: (
                [f"{r[a] / r[b]:.2f}" for a, b in ratios] + [_format_micros(r[name]) for name in overheads]
            )
        ),
    ]
    if means:
        ratio_table.append(
            ["geometric mean", "", *(f"{mean:.2f}" for mean in means), *("" for _ in overheads)]
        )
    return f"{_format_markdown(time_table)}\n\n{_format_markdown(ratio_table)}"


def render_features(results: list[Result]) -> str:
    """Renders time / lower bound per feature, highest first. `*` marks over 1.5 if at least 1 MB moves."""

    def compute_ratio(result: Result, name: str) -> float:
        return float(result[name] / min(result[key] for key in result if key.startswith(f"{name}/floor ")))

    def format_cell(result: Result, name: str) -> str:
        large = result["tokens"] * result["hidden"] * 2 * (result["topk"] + 1) >= 1e6
        return (
            f"{compute_ratio(result, name):.2f}{' *' if large and compute_ratio(result, name) > 1.5 else ''}"
        )

    features = [name.removesuffix("/floor 0") for name in results[0] if name.endswith("/floor 0")]
    features.sort(
        key=lambda name: -statistics.geometric_mean(compute_ratio(result, name) for result in results)
    )
    setup_names = [name for name in results[0] if name.startswith(("dispatch_layout", "making", "closing"))]
    return _format_markdown(
        [
            ["time / floor", *(result["label"] for result in results)],
            *([name, *(format_cell(result, name) for result in results)] for name in features),
            *(
                [f"{name}, µs", *(_format_micros(result[name]) for result in results)]
                for name in ["C++", *setup_names]
            ),
        ]
    )


def render_deep_ep(results: list[Result]) -> str:
    """Renders native / adapter microseconds per variant. `*` marks adapter > 1.15 * native + 25."""

    def format_cell(native: float, adapter: float) -> str:
        marker = " *" if adapter > 1.15 * native + 25 else ""
        return f"{_format_micros(native)} / {_format_micros(adapter)}{marker}"

    variants = [name.removesuffix("/native") for name in results[0] if name.endswith("/native")]
    head = ["native / adapter", *(result["label"] for result in results)]
    body = [
        [variant, *(format_cell(r[f"{variant}/native"], r[f"{variant}/adapter"]) for r in results)]
        for variant in variants
    ]
    return _format_markdown([head, *body])
