"""`tokenferry bench`: input parsing, and that each suite runs. Timings are not checked."""

import json
import sys

import numpy as np
import pytest
import torch
from support import TOKENFERRY, run, run_checked

from tokenferry import Lockstep, _core
from tokenferry._cli.bench import gpu, gpu_baseline, native
from tokenferry._cli.bench.case import BenchmarkCase
from tokenferry._cli.bench.counts import read_counts
from tokenferry._cli.bench.table import render_times_and_ratios

COUNTS_CSV = "domain,layer,e0,e1,e2,e3\nbooks,0,1200,30,0,7\ncode,7,1,2,3,4\n"


@pytest.mark.parametrize(
    "text",
    [
        COUNTS_CSV,
        "\ufeff" + COUNTS_CSV.replace("\n", "\r\n"),
        COUNTS_CSV.replace(",", ";"),
        COUNTS_CSV.replace(",", "\t"),
        COUNTS_CSV.replace(",", ", ").upper(),
        "Expert loads, 2026\n\n" + COUNTS_CSV.replace("\n", "\n,,,,,\n"),
        COUNTS_CSV.replace("1200", '"1,200"'),
        COUNTS_CSV.replace("1200", "1200.0"),
        "Expert 4,Expert 1,Expert 2,Expert 3,total\n7,1200,30,0,1237\n",
    ],
)
def test_read_counts_accepts_csv_variants(tmp_path, text):
    (tmp_path / "counts.csv").write_text(text, encoding="utf-8")
    assert read_counts(tmp_path / "counts.csv", 1) == [1200, 30, 0, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COUNTS_CSV.replace("1200", "1.200").encode(), "line 2, expert 0: '1.200'"),
        (COUNTS_CSV.replace("1200", "1,200").encode(), "line 2: 7 cells"),
        (COUNTS_CSV.replace("30", "-30").encode(), "expert 1: '-30'"),
        (COUNTS_CSV.replace("e2", "e5").encode(), "a column for expert 2"),
        (COUNTS_CSV.encode("utf-16"), "not UTF-8"),
        (b"1,2,3\n", "no header"),
        (b"e0,e1\n", "has 0 rows"),
    ],
)
def test_read_counts_rejects_malformed_csv(tmp_path, content, message):
    (tmp_path / "counts.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_counts(tmp_path / "counts.csv", 1)


@pytest.mark.parametrize("skew", [1, 6, 13])
def test_routing_has_requested_skew_and_distinct_ids(skew):
    ids = np.reshape(_core.draw_routing(_core.skewed_loads(128, skew), 20_000, 8, 1), (-1, 8))
    counts = np.bincount(ids.ravel())
    assert counts.max() / counts.mean() == pytest.approx(skew, abs=0.15)
    assert (np.diff(np.sort(ids), axis=1) > 0).all()


def test_exchange_suite_runs_every_implementation(tmp_path):
    (tmp_path / "counts.csv").write_text(COUNTS_CSV)
    options = [
        "--counts",
        tmp_path / "counts.csv",
        "--row",
        "2",
        "--seconds",
        "0.002",
        "--json",
        tmp_path / "out.json",
    ]
    table = run_checked([*TOKENFERRY, "bench", *options, "5,100,2,64"])
    [result] = json.loads((tmp_path / "out.json").read_text())["microseconds"]
    implementations = ["cpp", "numpy", "torch", "gloo"] + [
        "cpp_outside",
        "mpi",
        "tuned",
        "floor",
    ] * native.is_available()
    assert "5,100,2,4" in table
    assert all(result[name] > 0 and name in table for name in implementations)


def test_exchange_suite_over_tcp(tmp_path):
    run_checked([*TOKENFERRY, "bench", "--tcp", "--seconds", "0.01", "--json", tmp_path / "out", "4,64,2,4"])
    (result,) = json.loads((tmp_path / "out").read_text())["microseconds"]
    assert {"cpp", "numpy", "mpi", "tuned", "stream"} <= result.keys()
    assert "floor" not in result


@pytest.mark.usefixtures("hosts")
def test_exchange_suite_between_namespaces():
    assert "stream/cpp" in run_checked([*TOKENFERRY, "bench", "--link", "1", "--seconds", "0.01", "4,64,2,4"])


def test_training_suite():
    assert "gloo_training/training" in run_checked(
        [*TOKENFERRY, "bench", "--suite", "training", "--seconds", "0.001", "4,200,2,4"]
    )


@pytest.mark.usefixtures("hosts")
def test_serving_suite():
    table = run_checked(
        [*TOKENFERRY, "bench", "--suite", "serving", "--link", "1", "--seconds", "0.001", "4,200,2,4"]
    )
    assert "torch_fp8/fp8" in table
    assert "hidden_transfer/bf16" in table


def test_layer_suite():
    table = run_checked([*TOKENFERRY, "bench", "--suite", "layer", "--seconds", "0.0001", "20,200,2,4"])
    assert "forward_hidden/forward_transfer" in table
    assert "training_hidden/training_transfer" in table


@pytest.mark.parametrize("suffixes", ["n=3/ragged/one-rank", "tcp"])
def test_survey_suite_compares_features_with_lower_bounds(suffixes):
    table = run_checked(
        [*TOKENFERRY, "bench", "--suite", "survey", "--seconds", "0.0001", f"9,200,2,6/{suffixes}"]
    )
    cells = dict(map(str.strip, row.split("|")[1:3]) for row in table.splitlines()[2:])
    assert {"C++", "autograd", "cam", "deep_ep V2", "fp8", "making a group, µs"} <= cells.keys()
    assert all(float(cell.replace(",", "")) > 0 for cell in cells.values())


@pytest.mark.parametrize("streaming", [False, True])
def test_lower_bound_kernel_moves_all_bytes(streaming):
    rows = np.random.default_rng(0).integers(0, 256, (5, 333), np.uint8)
    addresses = [row.ctypes.data for row in rows]
    _core.move_rows(
        np.uintp([[addresses[0], 0, addresses[1]]]),
        np.uintp([[addresses[2], addresses[3], 0]]),
        333,
        333,
        streaming,
    )
    _core.move_rows(np.uintp([[addresses[0]]]), np.uintp([[addresses[4]]]), 333, 200, streaming)
    assert (rows[2:4] == rows[0] ^ rows[1]).all()
    assert (rows[4, :200] == rows[0, :200]).all()


def test_gpu_benchmark_runs_on_cpu(monkeypatch):
    monkeypatch.setattr(gpu, "_COPY_BYTES", 1024)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    result = gpu.measure_case(BenchmarkCase(5, 64, 2, 8, [1.0] * 8), 4, "auto", 0.001, "cpu")
    assert "torch_best/round_trip" in render_times_and_ratios([result | {"label": "5,64,2,8", "skew": 1}])


def test_gpu_baseline_matches_dispatch():
    x, ids = torch.randn(6, 4), torch.randint(0, 4, (6, 2))
    batches = Lockstep(2, 4, 4, 2, 3, "float32").dispatch(x.chunk(2), ids.chunk(2))
    rows, ends, _ = gpu_baseline.dispatch(x, ids, 4)
    assert torch.equal(rows, torch.cat([batch.rows for batch in batches]))
    assert torch.equal(ends, torch.cat([batch.tokens_per_expert for batch in batches]).cumsum(0))


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ([], "--skew", "--ranks"),
        (["--suite", "survey"], "--skew", "--ranks"),
        (["--suite", "model"], "--prompt-tokens", "--skew"),
        (["--suite=balance"], "--ranks", "--prompt-tokens"),
    ],
)
def test_help_lists_arguments_of_selected_suite(options, present, absent):
    output = run_checked([*TOKENFERRY, "bench", "--help", *options])
    assert present in output
    assert absent not in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--suite"], "expected one argument"),
        (["--suite", "missing"], "invalid choice"),
        (["--suite", "model", "--skew", 2], "unrecognized arguments"),
        (["--suite", "model", "--ranks", 1], "must be at least 2"),
    ],
)
def test_invalid_suite_arguments_are_rejected(options, message):
    process = run([*TOKENFERRY, "bench", *options])
    assert process.returncode != 0
    assert message in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("arguments", ["--help", "run -n 1 true --suite", "bench --suite model --help"])
def test_command_line_does_not_import_torch(arguments):
    process = run([sys.executable, "-X", "importtime", "-m", "tokenferry", *arguments.split()])
    assert process.returncode == 0, process.stderr
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "tokenferry" in modules
    assert "torch" not in modules


def test_missing_counts_file_fails_without_traceback():
    process = run([*TOKENFERRY, "bench", "--counts", "no-such.csv"])
    assert process.returncode == 1
    assert "no-such.csv" in process.stderr
    assert "Traceback" not in process.stderr


def test_deep_ep_suite_compares_variants_with_native_calls():
    rows = run_checked(
        [*TOKENFERRY, "bench", "--suite", "deep_ep", "--seconds", "0.001", "3,200,2,4"]
    ).splitlines()
    assert any("low-latency combine" in row for row in rows)
    assert all(" / " in row for row in rows[2:])
