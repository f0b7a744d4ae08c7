"""The expert-parallel models of transformers and of PyTorch, on gloo, for `--suite model --train`."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.nn.functional import grouped_mm
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed.configuration_utils import DistributedConfig


def make_transformers_modes(rank_count: int) -> dict[str, DistributedConfig]:
    """The ranks of a mode with `tp_size > 1` all take the whole batch."""
    make_config: Any = functools.partial(DistributedConfig, ep_size=rank_count)
    modes = {"all-to-all, FSDP2": make_config(fsdp_size=rank_count, ep_implementation="all_to_all")}
    tp_plans: dict[str, Any] = {"": {}, ", tensor parallel": "auto"}
    for name in ("all-to-all", "all-reduce"):
        for suffix, tp_plan in tp_plans.items():
            modes[name + suffix] = make_config(
                tp_size=rank_count, tp_plan=tp_plan, ep_implementation=name.replace("-", "_")
            )
    return modes


def load_torch_baseline(directory: Path) -> DistributedDataParallel:
    """PyTorch's differentiable all-to-all and grouped GEMM for the experts, and DDP for the rest."""
    model: Any = AutoModelForCausalLM.from_pretrained(directory)
    for layer in model.model.layers:
        experts = layer.mlp.experts
        for name, weight in list(experts.named_parameters()):
            local_weight = weight.detach().chunk(dist.get_world_size())[dist.get_rank()]
            setattr(experts, name, torch.nn.Parameter(local_weight.clone()))
        experts.forward = functools.partial(_run_experts, experts)
    expert_names = [name for name, _ in model.named_parameters() if ".experts." in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, expert_names)  # type: ignore[no-untyped-call]
    return DistributedDataParallel(model.train(), gradient_as_bucket_view=True)


def _run_experts(experts: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    group: Any = dist.group.WORLD
    rank_count, local_count = group.size(), len(experts.down_proj)
    order = ids.flatten().argsort(stable=True)
    send_counts = torch.bincount(ids.flatten(), minlength=rank_count * local_count).view(rank_count, -1)
    recv_counts = torch.empty_like(send_counts)
    dist.all_to_all_single(recv_counts, send_counts)
    send_sizes, recv_sizes = send_counts.sum(1).tolist(), recv_counts.sum(1).tolist()
    rows = all_to_all_single_autograd(x.index_select(0, order // ids.shape[1]), recv_sizes, send_sizes, group)

    row_experts = torch.arange(local_count).repeat(rank_count).repeat_interleave(recv_counts.flatten())
    by_expert, ends = row_experts.argsort(stable=True), recv_counts.sum(0).cumsum(0, dtype=torch.int32)
    inner = experts._apply_gate(
        grouped_mm(rows.index_select(0, by_expert), experts.gate_up_proj.mT, offs=ends)
    )
    y = grouped_mm(inner, experts.down_proj.mT, offs=ends).index_select(0, by_expert.argsort())

    returned = all_to_all_single_autograd(y, send_sizes, recv_sizes, group)
    return torch.nn.functional.embedding_bag(
        order.argsort().view_as(ids), returned, mode="sum", per_sample_weights=weights.to(x.dtype)
    )
