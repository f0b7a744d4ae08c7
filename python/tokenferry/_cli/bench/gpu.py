"""`tokenferry bench --device cuda`: lockstep ranks on one GPU, against its copy bandwidth and PyTorch."""

import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tokenferry import Lockstep
from tokenferry._cli.bench import gpu_baseline
from tokenferry._cli.bench.case import BenchmarkCase
from tokenferry._cli.bench.table import Result

_COPY_BYTES = 1 << 30
_CALLS_PER_GRAPH = 10  # amortizes the launch overhead
_Output = TypeVar("_Output")


class _CallTimer:
    """Times CUDA graph replays. On a CPU, which only tests use, it times direct calls."""

    def __init__(self, device: torch.device, seconds: float) -> None:
        self._device, self._seconds = device, seconds

    def __call__(self, call: Callable[[], _Output]) -> tuple[float, _Output]:
        """Returns the median microseconds per call, and the output of the last call."""
        latest: list[_Output] = []

        def run_calls() -> None:
            for _ in range(_CALLS_PER_GRAPH):
                latest.clear()
                latest.append(call())

        replay = (
            self._capture_graph(run_calls)
            if self._device.type == "cuda"
            else self._make_cpu_replay(run_calls)
        )
        micros = [replay() for _ in range(3)][-1:]
        while sum(micros) < self._seconds * 1e6 and len(micros) < 1000:
            micros.append(replay())
        return statistics.median(micros) / _CALLS_PER_GRAPH, latest[0]

    @staticmethod
    def _make_cpu_replay(run_calls: Callable[[], None]) -> Callable[[], float]:
        def replay() -> float:
            start = time.perf_counter()
            run_calls()
            return (time.perf_counter() - start) * 1e6

        return replay

    @staticmethod
    def _capture_graph(run_calls: Callable[[], None]) -> Callable[[], float]:
        cuda: Any = torch.cuda
        run_calls()  # compiles and loads
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            run_calls()
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)

        def replay() -> float:
            graph.replay()  # keeps the GPU busy while the timed one is launched
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3

        return replay


def _check_output(out: torch.Tensor, x: torch.Tensor) -> None:
    """The experts are the identity and the weights sum to 1, so `out` must equal `x`."""
    if not (error := float((out.float() - x.float()).abs().max())) < 0.05:
        raise RuntimeError(f"a result is wrong by {error}")


def _time_library(
    timer: _CallTimer, case: BenchmarkCase, inputs: list[torch.Tensor], rank_count: int, way: str
) -> Result:
    x, ids, weights = (list(tensor.chunk(rank_count)) for tensor in inputs)
    exchange = Lockstep(
        rank_count,
        case.experts,
        case.hidden,
        case.topk,
        case.tokens,
        device=x[0].device,
        way=way,
        max_in_flight=1,
    )

    def time_separately() -> Result:
        dispatch, batches = timer(lambda: exchange.dispatch(x, ids, weights, static=True))
        combine, outs = timer(lambda: exchange.combine([batch.rows for batch in batches], batches))
        exchange.check()
        _check_output(torch.cat(outs), inputs[0])
        return {"dispatch": dispatch, "combine": combine}

    def time_round_trip() -> Result:
        def run_round_trip() -> list[torch.Tensor]:
            batches = exchange.dispatch(x, ids, weights, static=True)
            return exchange.combine([batch.rows for batch in batches], batches)

        micros, outs = timer(run_round_trip)
        exchange.check()
        _check_output(torch.cat(outs), inputs[0])
        return {"round_trip": micros}

    return time_separately() | time_round_trip()


def _time_torch(timer: _CallTimer, case: BenchmarkCase, inputs: list[torch.Tensor]) -> Result:
    x, ids, weights = inputs

    def time_round_trip(dispatch: Any, combine: Any) -> float:
        def run_round_trip() -> Any:
            rows, _, row_indices = dispatch(x, ids, case.experts)
            return combine(rows, row_indices, weights)

        micros, out = timer(run_round_trip)
        _check_output(out, x)
        return micros

    # Compiles dispatch and combine separately, as real experts would force. Fused, they would never write the
    # rows.
    torch.compiler.reset()
    dispatch = torch.compile(gpu_baseline.dispatch, dynamic=False)
    combines = (
        gpu_baseline.combine_with_embedding_bag,
        torch.compile(gpu_baseline.combine_by_sums, dynamic=False),
    )
    eager = time_round_trip(gpu_baseline.dispatch, gpu_baseline.combine_with_embedding_bag)
    compiled = min(time_round_trip(dispatch, combine) for combine in combines)
    return {"torch_eager": eager, "torch_compiled": compiled, "torch_best": min(eager, compiled)}


def measure_case(case: BenchmarkCase, rank_count: int, way: str, seconds: float, device_name: str) -> Result:
    """Returns microseconds. `copy` is the minimum traffic of one direction at the device's copy bandwidth."""
    device = torch.device(device_name)
    if device.type == "cuda":
        Lockstep(1, 1, 1, 1, 1, device=device)  # raises if CUDA is unavailable, with the reason
        torch.cuda.set_device(device.index or 0)
    timer = _CallTimer(device, seconds)
    ids = torch.cat(
        [torch.from_numpy(case.make_expert_ids(rank, rank_count)) for rank in range(rank_count)]
    ).to(device, torch.int32)
    x = torch.empty(len(ids), case.hidden, dtype=torch.bfloat16, device=device).uniform_(1, 3)
    inputs = [x, ids, torch.full(ids.shape, 1 / case.topk, device=device)]

    source = torch.empty(_COPY_BYTES // 4, device=device).uniform_()
    target = torch.empty_like(source)
    micros_per_byte = timer(lambda: target.copy_(source))[0] / (2 * _COPY_BYTES)
    result = {"copy": x.nbytes * (1 + case.topk) * micros_per_byte}
    result |= _time_torch(timer, case, inputs)
    torch.cuda.empty_cache()
    return result | _time_library(timer, case, inputs, rank_count, way)
