"""One rank of `--suite model --train`. The implementations run alternately, on the same tokens."""

import dataclasses
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tokenferry.transformers
from tokenferry import Group
from tokenferry._cli.bench import model_training_baselines as baselines
from tokenferry._cli.bench.model_timing import select_fastest_kernels
from tokenferry.torch import data_parallel

_VOCABULARY, _LAYERS, _HEAD_SIZE = 1024, 2, 32
_WARMUP_STEPS = 2


@dataclasses.dataclass
class _Implementation:
    name: str
    model: Any
    kernels: tuple[str, ...] = ()
    """The experts implementations of transformers to try, if it runs the experts."""
    takes_whole_batch: bool = False

    def __post_init__(self) -> None:
        groups = defaultdict(list)  # a fused step cannot mix tensors of different device meshes
        for parameter in self.model.parameters():
            groups[getattr(parameter, "device_mesh", None)].append(parameter)
        # With a learning rate of 0 a step costs the same, and all implementations keep the same routing.
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], 0.0, fused=True)

    def run_step(self, ids: torch.Tensor, group: Group) -> tuple[float, float, float]:
        """Returns the start time, the end time and the loss of the whole batch `ids`."""
        ids = ids if self.takes_whole_batch else ids.chunk(group.size)[group.rank]
        group.barrier()
        start = time.monotonic()
        loss = self.model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        group.barrier()
        end = time.monotonic()
        total_loss = loss.detach().clone()
        dist.all_reduce(total_loss)
        return start, end, float(total_loss) / group.size


def _save_model(directory: Path, sizes: list[int], dtype: str) -> None:
    hidden, inner, topk, expert_count = sizes
    config = Qwen3MoeConfig(
        vocab_size=_VOCABULARY,
        hidden_size=hidden,
        moe_intermediate_size=inner,
        num_experts=expert_count,
        num_experts_per_tok=topk,
        num_hidden_layers=_LAYERS,
        num_attention_heads=hidden // _HEAD_SIZE,
        num_key_value_heads=hidden // _HEAD_SIZE,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(directory)  # type: ignore[no-untyped-call]


def _load_implementations(directory: Path, token_count: int, group: Group) -> list[_Implementation]:
    model = tokenferry.transformers.from_pretrained(directory, group, trainable=True, max_tokens=token_count)
    implementations = [
        _Implementation("tokenferry", data_parallel(model.train(), gradient_as_bucket_view=True)),
        _Implementation("torch, all-to-all, DDP", baselines.load_torch_baseline(directory)),
    ]
    for name, mode in baselines.make_transformers_modes(group.size).items():
        model = AutoModelForCausalLM.from_pretrained(directory, distributed_config=mode).train()
        implementations.append(
            _Implementation(f"transformers, {name}", model, ("grouped_mm", "eager"), mode.tp_size != 1)
        )
    return implementations


def _time_size(size: list[int], settings: Any, group: Group, directory: Path) -> dict[str, Any]:
    token_count, *model_sizes = size
    if group.rank == 0:
        _save_model(directory, model_sizes, settings["dtype"])
    group.barrier()
    implementations = _load_implementations(directory, token_count, group)
    length = min(token_count, settings["prompt_tokens"])
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    spans, losses = [], {}
    for step in range(-_WARMUP_STEPS, settings["repeats"]):
        generator = torch.Generator().manual_seed(step)
        ids = torch.randint(_VOCABULARY, (group.size * (token_count // length), length), generator=generator)
        for implementation in implementations:
            for kernel in implementation.kernels or ["grouped_mm"]:
                if implementation.kernels:
                    implementation.model.set_experts_implementation(kernel)
                start, end, losses[implementation.name] = implementation.run_step(ids, group)
                if step >= 0:
                    seconds[implementation.name][kernel].append(end - start)
                    spans += [(start, end)] if implementation is implementations[0] else []
    results = select_fastest_kernels(seconds)
    difference = max(abs(loss / losses["tokenferry"] - 1) for loss in losses.values())
    return {"tokens": ids.numel(), "implementations": results, "spans": spans, "difference": difference}


def measure_training(settings: Any, group: Group, directory: Path) -> dict[str, Any]:
    """Returns the result of each size, by its label."""
    return {
        ",".join(map(str, size)): _time_size(size, settings, group, directory / f"model-{index}")
        for index, size in enumerate(settings["train"])
    }
