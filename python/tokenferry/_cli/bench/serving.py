"""`--suite serving`: each variant of dispatch, and the overlap of a transfer with equally long compute."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import tokenferry
from tokenferry import cam
from tokenferry._cli.bench.sampling import RankContext, Samples, Timer, make_timer, run_rank


def quantize_in_torch(x: torch.Tensor, mode: str) -> tuple[torch.Tensor, torch.Tensor]:
    # `number / tensor` would multiply by a reciprocal, which rounds twice.
    if mode == "int8":
        factor = torch.div(127, x.abs().amax(1).float() + 1e-12)
        return (x * factor[:, None]).round_().to(torch.int8), 1 / factor
    tokens, hidden = x.shape
    blocks = (torch.nn.functional.pad(x, (0, -hidden % 128)) if hidden % 128 else x).view(tokens, -1, 128)
    largest = blocks.abs().amax(2).float().clamp_(min=1e-4)
    scale = largest / 448 if mode == "fp8" else (largest / 448).double().log2().ceil().exp2().float()
    factor = torch.div(448, largest) if mode == "fp8" else 1 / scale
    return (blocks * factor[..., None]).to(torch.float8_e4m3fn).view(tokens, -1)[:, :hidden], scale


def make_compute_load(seconds: float) -> Callable[[], float]:
    """Returns a fixed workload that takes about `seconds` on an idle core."""
    a = torch.rand(128, 128)

    def multiply(repeat_count: int) -> float:
        start = time.perf_counter()
        for _ in range(repeat_count):
            a @ a
        return time.perf_counter() - start

    repeat_count = max(1, round(seconds / statistics.median(multiply(20) / 20 for _ in range(50))))
    return lambda: multiply(repeat_count)


def measure_suite(context: RankContext) -> Samples:
    exchange = context.create_exchange()
    x, ids, weights = context.make_tensors()
    first_batch = exchange.dispatch(x, ids, weights)

    def combine_batch(batch: tokenferry.Batch) -> torch.Tensor:
        rows = (
            batch.rows if batch.scales is None else tokenferry.dequantize(batch.rows, batch.scales, x.dtype)
        )
        if batch.expert_ids is not None:
            rows = (rows * batch.weights.sum(1, keepdim=True)).to(x.dtype)
        return torch.as_tensor(exchange.combine(rows, batch))

    def make_dispatch_timer(call: Callable[[], tokenferry.Batch]) -> Timer:
        return make_timer(call, x, combine_batch)

    def quantize_then_dispatch(mode: str) -> tokenferry.Batch:
        return exchange.dispatch(quantize_in_torch(x, mode), ids, weights)

    counts, ordinals = cam.get_dispatch_layout(ids, context.case.experts, context.group.size)
    group_arguments = context.group, context.group.rank, context.group.size

    def combine_cam(dispatched: Any) -> torch.Tensor:
        return torch.as_tensor(
            cam.moe_combine_prefill(
                dispatched[0], ids, weights, dispatched[2], dispatched[3], *group_arguments
            )
        )

    route = first_batch.route()
    del first_batch
    dispatch = functools.partial(exchange.dispatch, x, ids, weights)
    variants = {
        "bf16": make_dispatch_timer(dispatch),
        "int8": make_dispatch_timer(functools.partial(dispatch, "int8")),
        "fp8": make_dispatch_timer(functools.partial(dispatch, "fp8")),
        "redispatch": make_dispatch_timer(lambda: exchange.redispatch(x, route)),
        "unexpanded": make_dispatch_timer(functools.partial(dispatch, expand=False)),
        "async": make_dispatch_timer(lambda: exchange.dispatch_async(x, ids, weights).wait()),
        "cam": make_timer(
            lambda: cam.moe_dispatch_prefill(x, ids, weights, counts, ordinals, *group_arguments, False),
            x,
            combine_cam,
        ),
    }
    # One group per variant: interleaved variants would evict each other's cache lines.
    samples = context.collect_samples(
        [{name: variant} for name, variant in variants.items()],
        [
            {f"torch_{mode}": make_dispatch_timer(functools.partial(quantize_then_dispatch, mode))}
            for mode in ("int8", "fp8")
        ],
    )
    if not context.bits_per_second:
        return samples

    compute = make_compute_load(
        max(context.group.all_gather(int(statistics.median(samples["bf16"]))))[0] / 1e6
    )

    def run_overlapped() -> tokenferry.Batch:
        pending = exchange.dispatch_async(x, ids, weights)
        compute()
        return pending.wait()

    return samples | context.collect_samples(
        [{"compute": lambda _: compute(), "overlapped": make_dispatch_timer(run_overlapped)}], []
    )


if __name__ == "__main__":
    run_rank(measure_suite)
