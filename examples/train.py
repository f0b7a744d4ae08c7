"""Trains a small MoE model (data-parallel dense weights, sharded experts) and compares it with one process.

torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import tokenferry
from tokenferry.torch import MoE, SwiGLUExperts, clip_grad_norm_, data_parallel

HIDDEN, INNER, EXPERTS, TOPK, LAYERS = 64, 128, 8, 2, 2
BATCH, STEPS, MAX_NORM = 240, 100, 0.2


class TopKRouter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scores = nn.Linear(HIDDEN, EXPERTS)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, ids = self.scores(x).topk(TOPK)
        return ids, logits.softmax(-1)


class ReferenceMoE(nn.Module):
    """Runs every expert on every token in one process, and selects the top-k outputs."""

    def __init__(self, router: nn.Module, experts: nn.Module) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, x: Tensor) -> Tensor:
        ids, weights = self.router(x)
        y = self.experts(x.repeat(EXPERTS, 1), torch.full((EXPERTS,), len(x))).view(EXPERTS, *x.shape)
        return torch.einsum("tk,tkh->th", weights, y[ids, torch.arange(len(x))[:, None]])


class Model(nn.Module):
    def __init__(self, make_moe: Callable[[nn.Module, nn.Module], nn.Module], expert_count: int) -> None:
        super().__init__()
        torch.manual_seed(0)  # an expert's initial weights depend on the seed and on its global id
        self.norms = nn.ModuleList(nn.LayerNorm(HIDDEN) for _ in range(LAYERS))
        self.layers = nn.ModuleList(
            make_moe(TopKRouter(), SwiGLUExperts(expert_count, HIDDEN, INNER)) for _ in range(LAYERS)
        )
        self.head = nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + layer(norm(x))
        return torch.as_tensor(self.head(x))


def train_model(model: nn.Module, batch_slice: slice, clip: Callable[[Any], Tensor]) -> Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    losses = []
    for _ in range(STEPS):
        x = torch.randn(BATCH, HIDDEN, generator=generator)[batch_slice]
        loss = nn.functional.mse_loss(model(x), x.roll(1, 1) + x * x[:, :1].sign())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        clip(model)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    dist.init_process_group("gloo")
    group = tokenferry.Group.from_torch()
    exchange = tokenferry.Exchange(group, EXPERTS, HIDDEN, TOPK, max_tokens=BATCH, dtype="float32")
    model = Model(lambda router, experts: MoE(exchange, router, experts), len(exchange.local_experts))
    losses = (
        train_model(
            data_parallel(model),
            slice(group.rank, None, group.size),
            lambda ddp: clip_grad_norm_(ddp, MAX_NORM),
        )
        / group.size
    )
    dist.all_reduce(losses)
    dist.destroy_process_group()
    if group.rank == 0:
        compare_with_reference(losses, group.size)
    group.barrier()  # gloo can abort a process that ends right after a collective


def compare_with_reference(losses: Tensor, rank_count: int) -> None:
    reference = train_model(
        Model(ReferenceMoE, EXPERTS),
        slice(None),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM),
    )
    print(f"step  {rank_count} ranks  one process")
    for step in (*range(0, STEPS, 20), STEPS - 1):
        print(f"{step:4}  {losses[step]:7.4f}  {reference[step]:11.4f}")
    error = (losses / reference - 1).abs().max()
    if not error < 0.01:
        sys.exit(f"the loss differs from that of one process by {error:.1%}")
    print(f"the loss follows that of one process, to {error:.4%}")


if __name__ == "__main__":
    main()
