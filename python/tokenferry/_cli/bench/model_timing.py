"""The measurements that the inference and the training cases of `--suite model` share."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tokenferry import Exchange


def select_fastest_kernels(seconds: Mapping[str, Mapping[str, list[float]]]) -> dict[str, Any]:
    """`seconds` has samples by implementation and experts kernel. Keeps the kernel with the lowest median."""
    results = {}
    for name, times in seconds.items():
        _, best = min((statistics.median(samples), kernel) for kernel, samples in times.items())
        results[name] = {"experts": best, "seconds": times[best]}
    return results


def record_calls() -> dict[Exchange, list[tuple[float, float]]]:
    """Records (start, end) of each exchange's dispatches and combines, and of their backward passes.

    Their order is equal on all ranks.
    """
    calls = defaultdict(list)

    def record_backward(exchange: Exchange, node: Any) -> None:
        starts: list[float] = []
        node.register_prehook(lambda _: starts.append(time.monotonic()))
        node.register_hook(lambda *_: calls[exchange].append((starts.pop(), time.monotonic())))

    def wrap_call(call: Any) -> Any:
        def call_and_record(exchange: Exchange, *arguments: Any) -> Any:
            start = time.monotonic()
            result = call(exchange, *arguments)
            calls[exchange].append((start, time.monotonic()))
            if node := getattr(getattr(result, "rows", result), "grad_fn", None):
                record_backward(exchange, node)
            return result

        return call_and_record

    for name in ("dispatch", "combine"):
        setattr(Exchange, name, wrap_call(getattr(Exchange, name)))
    return calls
