"""A small MoE model, its one-process reference, and a runner of jobs whose ranks are forked processes."""

import contextlib
import copy
import datetime
import multiprocessing
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import tokenferry
from tokenferry.torch import MoE, SwiGLUExperts, clip_grad_norm_

HIDDEN, INNER, EXPERTS, TOPK, BATCH, STEPS, MAX_NORM = 8, 8, 6, 2, 24, 20, 0.4
TOLERANCE = 1e-4
TIMEOUT_SECONDS = 60

# The server imports torch once, and each rank is a fork of it.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "tokenferry.torch", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
)


def _run_rank(function, rank, size, directory, arguments):
    torch.set_num_threads(1)
    try:
        timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
        store = (directory / "store").as_uri()
        dist.init_process_group("gloo", store, rank=rank, world_size=size, timeout=timeout)
        group = tokenferry.Group.from_torch(timeout=TIMEOUT_SECONDS)
        function(group, *arguments)
        dist.barrier()
    except BaseException:
        (directory / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise SystemExit(1) from None


def run_job(size, function, *arguments):
    """Runs function(group, *arguments) on `size` processes that have a gloo process group."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        ranks = [
            _CONTEXT.Process(target=_run_rank, args=(function, rank, size, directory, arguments))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join(TIMEOUT_SECONDS + 10)
        finally:
            for process in ranks:
                process.kill()
        errors = "\n".join(path.read_text() for path in sorted(directory.glob("error-*")))
        assert [process.exitcode for process in ranks] == [0] * size, errors


class Router(nn.Linear):
    def __init__(self, expert_count=EXPERTS):
        super().__init__(HIDDEN, expert_count)

    def forward(self, x):
        logits = super().forward(x)
        weights, ids = logits.softmax(-1).topk(TOPK)
        return ids, weights, logits


class ReferenceMoE(nn.Module):
    """Runs every expert on every token, and selects the top-k outputs."""

    def __init__(self, router, experts, shared_expert=None):
        super().__init__()
        self.router, self.experts, self.shared_expert = router, experts, shared_expert

    def forward(self, x):
        ids, weights, _ = self.router(x)
        if isinstance(self.experts, nn.ModuleList):
            y = torch.stack([expert(x) for expert in self.experts])
        else:
            up = torch.einsum("th,eih->eti", x, self.experts.gate_up.weight)
            inner = nn.functional.silu(up[..., :INNER]) * up[..., INNER:]
            y = torch.einsum("eti,ehi->eth", inner, self.experts.down.weight)
        out = torch.einsum("tk,tkh->th", weights, y[ids, torch.arange(len(x))[:, None]])
        return out if self.shared_expert is None else out + self.shared_expert(x)


class Model(nn.Module):
    """A layer of stacked experts, then one with a list of experts and a shared expert.

    Without an exchange it is the reference. `adapter` is registered both inside and outside the experts.
    """

    def __init__(self, exchange=None, *, seed=0, use_reentrant=None, make_layer=MoE, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.use_reentrant = use_reentrant
        self.adapter, self.head = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        ids = exchange.local_experts if exchange else range(EXPERTS)
        modules = [nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), self.adapter) for _ in range(EXPERTS)]
        first = Router(), SwiGLUExperts(len(ids), HIDDEN, INNER)
        second = Router(), nn.ModuleList(modules[expert] for expert in ids)
        shared_expert = nn.Linear(HIDDEN, HIDDEN)
        if exchange:
            self.first = make_layer(exchange, *first, **options)
            self.second = MoE(exchange, *second, shared_expert=shared_expert, **options)
        else:
            self.first, self.second = ReferenceMoE(*first), ReferenceMoE(*second, shared_expert)

    def forward(self, x):
        x = self.adapter(x)
        for layer in (self.first, self.second):
            is_checkpointed = self.use_reentrant is not None
            x = x + (checkpoint(layer, x, use_reentrant=self.use_reentrant) if is_checkpointed else layer(x))
        return self.head(x)


def make_exchange(group, **options):
    return tokenferry.Exchange(group, EXPERTS, HIDDEN, TOPK, BATCH, "float32", workers=1, **options)


def make_optimizer(model):
    """The large `eps` makes the update depend on the scale of the gradients."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.03, eps=1e-2)


def compute_loss(model, step, rank=0, size=1):
    x = torch.randn(BATCH, HIDDEN, generator=torch.Generator().manual_seed(step))[rank::size]
    return nn.functional.mse_loss(model(x), x.roll(1, 1) * x[:, :1].sign())


def train_reference(model=None, steps=range(STEPS)):
    """Returns the loss and the gradient norm of each step in one process."""
    model = copy.deepcopy(model) if model else Model()
    optimizer, curve = make_optimizer(model), []
    for step in steps:
        optimizer.zero_grad()
        (loss := compute_loss(model, step)).backward()
        curve.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()])
        optimizer.step()
    return torch.tensor(curve)


def train_ranks(model, optimizer=None, steps=range(STEPS), micro_batches=1, no_sync=contextlib.nullcontext):
    """Returns the mean loss of the ranks, and the gradient norm, of each step."""
    optimizer, curve = optimizer or make_optimizer(model), []
    rank, size = dist.get_rank(), dist.get_world_size()
    for step in steps:
        optimizer.zero_grad()
        total = 0
        for index in range(micro_batches):
            with no_sync() if index < micro_batches - 1 else contextlib.nullcontext():
                loss = compute_loss(model, step, rank + index * size, size * micro_batches) / micro_batches
                loss.backward()
            total += loss.item()
        curve.append([total, clip_grad_norm_(model, MAX_NORM).item()])
        optimizer.step()
    curve = torch.tensor(curve)
    losses = curve[:, 0] / size
    dist.all_reduce(losses)
    curve[:, 0] = losses
    return curve


def assert_same_curve(name, curve, expected):
    error = (curve - expected).abs().max().item()
    print(f"{name}: {error:.1e}")
    assert error < TOLERANCE, f"{name}: loss or gradient norm differs by {error}"
