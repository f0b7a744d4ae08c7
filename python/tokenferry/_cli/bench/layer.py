"""`--suite layer`: the share of its transfers that the pipelined `MoE` hides behind equally long compute."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenferry._cli.bench.sampling import RankContext, Samples, Timer, make_timer, run_rank
from tokenferry._cli.bench.serving import make_compute_load
from tokenferry.torch import MoE

_CHUNK_COUNT = 16  # the first dispatch and the last combine overlap nothing, so at most 15/16 is hidden
_PASS_COUNT = 3


class _RunLoad(torch.autograd.Function):
    """The identity, with a workload in the forward and in the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, compute: Callable[[], Any]) -> Tensor:
        ctx.compute = compute
        compute()
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.compute()
        return gradient, None


class _SimulatedExperts(nn.Module):
    def __init__(self, compute: Callable[[], Any]) -> None:
        super().__init__()
        self._compute = compute

    def forward(self, rows: Tensor, counts: Tensor) -> Any:
        return _RunLoad.apply(rows, self._compute)


def measure_suite(context: RankContext) -> Samples:
    exchange = context.create_exchange()
    x, ids, weights = context.make_tensors()
    leaves = x.detach().requires_grad_(), weights.detach().requires_grad_()

    def make_layer_timer(is_training: bool, chunk_count: int, compute: Callable[[], Any]) -> Timer:
        """The experts are the identity, so the output and the token gradient both equal `x`."""
        layer = MoE(exchange, lambda _: (ids, leaves[1]), _SimulatedExperts(compute), chunks=chunk_count)
        if is_training:
            return make_timer(lambda: torch.autograd.grad(layer(leaves[0]), leaves, x)[0], x)
        return make_timer(torch.no_grad()(lambda: layer(x)), x)

    def measure_mode(mode: str, direction_count: int) -> Samples:
        """The transfer time is that of the blocking layer, so the cost of chunking counts as not hidden."""
        is_training = direction_count == 2
        transfer = make_layer_timer(is_training, 1, lambda: None)
        samples = context.collect_samples([{f"{mode}_transfer": transfer}], [], _PASS_COUNT)
        micros = max(context.group.all_gather(int(statistics.median(samples[f"{mode}_transfer"]))))[0]
        call_count = direction_count * _CHUNK_COUNT
        compute = make_compute_load(micros / 1e6 / call_count)
        timers: dict[str, Timer] = {
            f"{mode}_compute": lambda _: sum(compute() for _ in range(call_count)),
            f"{mode}_pipelined": make_layer_timer(is_training, _CHUNK_COUNT, compute),
        }
        return samples | context.collect_samples([timers], [], _PASS_COUNT)

    return measure_mode("forward", 1) | measure_mode("training", 2)


if __name__ == "__main__":
    run_rank(measure_suite)
