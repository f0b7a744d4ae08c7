"""One rank of `--suite model`. The implementations run alternately, on the same tokens."""

import contextlib
import dataclasses
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.distributed.configuration_utils import DistributedConfig

import tokenferry.transformers
from tokenferry import Group
from tokenferry._cli.bench import gloo, resident
from tokenferry._cli.bench.model_timing import record_calls, select_fastest_kernels
from tokenferry._cli.bench.model_training_rank import measure_training
from tokenferry.transformers import _experts

_CONTEXT_TOKENS = 8  # in the cache before a decode
_WARMUP_RUNS = 2
_MAX_BATCHED_MM_BYTES = 2**30  # batched_mm copies an expert per row; above this it would exhaust memory


@dataclasses.dataclass
class _Implementation:
    name: str
    model: Any
    is_tokenferry: bool


@dataclasses.dataclass
class _Case:
    name: str
    sequences: int
    prompt_tokens: int
    steps: int  # 0 for a prefill

    @property
    def tokens_per_pass(self) -> int:
        return self.sequences * (1 if self.steps else self.prompt_tokens)


def _run_case(
    implementation: _Implementation, case: _Case, seed: int, group: Group
) -> tuple[float, float, torch.Tensor]:
    """Returns the start time, the end time and the last logits of this rank's sequences.

    A decode is fed fixed tokens, so that all implementations do the same work.
    """
    model, length = implementation.model, case.prompt_tokens
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(model.config.vocab_size, (case.sequences, length + case.steps), generator=generator)
    local_sequences = slice(group.rank, None, group.size)
    ids = ids[local_sequences] if implementation.is_tokenferry else ids
    passes = (
        [ids[:, :length], *(ids[:, position, None] for position in range(length, length + case.steps))]
        if len(ids)
        else []
    )
    cache, logits = None, torch.empty(0)
    if case.steps and passes:
        cache = model(passes.pop(0), logits_to_keep=1).cache
    group.barrier()
    start = time.monotonic()
    for tokens in passes:
        logits = model(tokens, cache=cache, logits_to_keep=1).logits
    group.barrier()
    return start, time.monotonic(), logits if implementation.is_tokenferry else logits[local_sequences]


@contextlib.contextmanager
def _pause_expert_servers(implementations: Iterable[_Implementation]) -> Iterator[None]:
    """An idle expert server polls, which would take CPU time from the implementation being timed."""
    with contextlib.ExitStack() as stack:
        for implementation in implementations:
            stack.enter_context(implementation.model.expert_server._scheduler.pause_service_thread())
        yield


def _time_case(
    implementations: list[_Implementation], case: _Case, repeats: int, group: Group, bytes_per_token: int
) -> dict[str, Any]:
    """Times every experts implementation of transformers, and reports the fastest."""
    baseline_kernels = ["grouped_mm", "eager"]
    if case.sequences * case.prompt_tokens * bytes_per_token <= _MAX_BATCHED_MM_BYTES:
        baseline_kernels.append("batched_mm")
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    spans = []
    tokenferry_models = [implementation for implementation in implementations if implementation.is_tokenferry]
    for seed in range(-_WARMUP_RUNS, repeats):
        for implementation in implementations:
            for experts in ["tokenferry"] if implementation.is_tokenferry else baseline_kernels:
                implementation.model.set_experts_implementation(experts)
                with _pause_expert_servers(
                    other for other in tokenferry_models if other is not implementation
                ):
                    start, end, _ = _run_case(implementation, case, seed, group)
                if seed >= 0:
                    seconds[implementation.name][experts].append(end - start)
                    spans += [(start, end)] if implementation is tokenferry_models[0] else []
    results = select_fastest_kernels(seconds)
    return {"tokens": case.tokens_per_pass * max(case.steps, 1), "implementations": results, "spans": spans}


def _load_baselines(settings: Any, ranks: int, has_tp_plan: bool) -> list[_Implementation]:
    def make_config(implementation: str, tp_plan: Any) -> DistributedConfig:
        return DistributedConfig(
            tp_size=ranks, ep_size=ranks, tp_plan=tp_plan, ep_implementation=implementation
        )

    modes: dict[str, Any] = (
        {"one process": None} if ranks == 1 else {"all-reduce": make_config("all_reduce", {})}
    )
    if ranks > 1 and settings["all"]:
        modes["all-to-all"] = make_config("all_to_all", {})
        if has_tp_plan:
            modes["all-reduce, tensor parallel"] = make_config("all_reduce", "auto")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return [
        _Implementation(
            f"transformers, {name}",
            load(settings["model"], dtype=settings["dtype"], distributed_config=mode),
            False,
        )
        for name, mode in modes.items()
    ]


def _measure_model(settings: Any, group: Group) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(settings["model"])
    with torch.device("meta"):  # also keeps the model's imports out of the memory measurement
        meta_model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]

    def load_model() -> Any:
        return tokenferry.transformers.from_pretrained(settings["model"], group, dtype=settings["dtype"])

    model, resident_bytes, peak_bytes = resident.measure_growth(load_model)
    expert_bytes = (meta_model.num_parameters() - model.num_parameters()) * model.dtype.itemsize
    placement = model.expert_server.placement
    bytes_per_token = expert_bytes // (len(placement) * len(placement[0])) * config.num_experts_per_tok

    library = _Implementation("tokenferry" if group.size > 1 else "tokenferry, one process", model, True)
    implementations = [library, *_load_baselines(settings, group.size, bool(meta_model.tp_plan))]
    if settings["all"] and group.size > 1:  # separates the gains of exchange and weight packing
        with mock.patch.object(_experts, "_onednn_supports", return_value=False):
            implementations.append(_Implementation("tokenferry, unpacked weights", load_model(), True))
    prompts, length = settings["prompts"], settings["prompt_tokens"]
    cases = [_Case(f"Prefill, {count} x {length} tokens", count, length, 0) for count in prompts]
    cases += [
        _Case(f"Decode, batch {batch}", batch, _CONTEXT_TOKENS, settings["steps"])
        for batch in settings["batches"]
    ]
    with torch.inference_mode():
        results = {
            case.name: _time_case(implementations, case, settings["repeats"], group, bytes_per_token)
            for case in cases
        }
        check = _Case("check", group.size, _CONTEXT_TOKENS, 1)
        actual, expected = (
            _run_case(implementation, check, 0, group)[2].float() for implementation in implementations[:2]
        )
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "cases": results,
        "difference": float((actual - expected).norm() / expected.norm()),
        "expert_bytes": expert_bytes,
        "resident_bytes": resident_bytes,
        "peak_bytes": peak_bytes,
    }


def main() -> None:
    directory, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    group = Group.from_env()
    with gloo.open_process_group(group, directory) if group.size > 1 else contextlib.nullcontext():
        calls = record_calls()
        if settings["train"] is None:
            result = _measure_model(settings, group)
        else:
            result = {"cases": measure_training(settings, group, directory)}
        (directory / f"{group.rank}.json").write_text(json.dumps(result | {"calls": list(calls.values())}))


if __name__ == "__main__":
    main()
