"""Data-parallel training follows one process, or raises."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from training_jobs import (
    EXPERTS,
    HIDDEN,
    INNER,
    TOPK,
    Model,
    ReferenceMoE,
    Router,
    assert_same_curve,
    compute_loss,
    make_exchange,
    make_optimizer,
    run_job,
    train_ranks,
    train_reference,
)

import tokenferry
from tokenferry.torch import (
    MoE,
    SwiGLUExperts,
    data_parallel,
    declare_experts,
    fully_shard,
    get_expert_parameters,
)


class UndeclaredLayer(nn.Module):
    def __init__(self, exchange, router, experts):
        super().__init__()
        self.exchange, self.router, self.experts = exchange, router, experts

    def forward(self, x):
        batch = self.exchange.dispatch(x, *self.router(x)[:2])
        return self.exchange.combine(self.experts(batch.rows, batch.tokens_per_expert), batch)


class DeclaredLayer(UndeclaredLayer):
    def __init__(self, exchange, router, experts):
        super().__init__(exchange, router, experts)
        declare_experts(self, exchange, names=["experts"])


def shard_blocks(model, **options):
    fully_shard(model.first, **options)
    return fully_shard(model, **options)


@contextlib.contextmanager
def disable_fsdp_sync(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def freeze_dense(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." in name)
    return model


def check_compositions(group):
    exchange, expected = make_exchange(group), train_reference()
    irregular = make_exchange(group, placement=[1, 0, 1, 1, 0, 1])
    models = {
        "plain DDP, own layer": DistributedDataParallel(Model(exchange, make_layer=DeclaredLayer)),
        "rank without experts": data_parallel(Model(make_exchange(group, placement=[1] * EXPERTS))),
        "chunks, checkpoint": data_parallel(checkpoint_wrapper(Model(irregular, chunks=3))),
        "reentrant checkpoint": data_parallel(Model(exchange, use_reentrant=True), static_graph=True),
        "deep copy": copy.deepcopy(data_parallel(Model(exchange))),
        "FSDP2, checkpoint": shard_blocks(Model(exchange, use_reentrant=False)),
    }
    for name, model in models.items():
        assert_same_curve(name, train_ranks(model), expected)
    model = data_parallel(freeze_dense(Model(exchange)))
    assert_same_curve("only experts", train_ranks(model), train_reference(freeze_dense(Model())))

    root = nn.Linear(HIDDEN, HIDDEN)  # the root module itself holds the declared parameter
    declare_experts(root, exchange, names=["bias"])
    nn.init.constant_(root.bias, group.rank)
    model = DistributedDataParallel(root)
    model(torch.ones(HIDDEN)).sum().mul(group.rank + 1).backward()
    assert (root.bias == group.rank).all()
    assert (root.bias.grad == (group.rank + 1) / 2).all()


def test_compositions_follow_one_process():
    run_job(2, check_compositions)


def check_replicas(world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "expert"))
    exchange = make_exchange(tokenferry.Group.from_torch(mesh.get_group("expert")))
    expected = train_reference()
    model = data_parallel(Model(exchange, seed=world.rank // 2))  # the second copy starts with other values
    assert_same_curve("DDP", train_ranks(model, micro_batches=2, no_sync=model.no_sync), expected)
    sharded = shard_blocks(Model(exchange, use_reentrant=True).to("meta"), mesh=mesh).to_empty(device="cpu")
    sharded.load_state_dict(shard_blocks(Model(exchange), mesh=mesh).state_dict())
    sharded.first.experts.down.weight.data += world.rank // 2
    curve = train_ranks(sharded, micro_batches=2, no_sync=lambda: disable_fsdp_sync(sharded))
    assert_same_curve("hybrid FSDP2", curve, expected)
    for trained in (model, sharded):
        values = torch.cat([p.detach().flatten() for p in get_expert_parameters(trained).values()])
        first_copy = values.clone()
        dist.broadcast(first_copy, group=mesh.get_group("replica"), group_src=0)
        assert torch.equal(values, first_copy)
    with pytest.raises(ValueError, match="sharded over 2 ranks, but the 2 ranks of the process group do not"):
        data_parallel(Model(exchange), process_group=mesh.get_group("replica"))


def test_experts_over_two_of_four_ranks_with_gradient_accumulation():
    run_job(4, check_replicas)


def check_compiled(group):
    options = {"cpp.simdlen": 1, "cpp.vec_isa_ok": True, "compile_threads": 1}  # a shorter compilation
    exchange, expected = make_exchange(group), train_reference()
    model = Model(exchange)
    model.first.compile(options=options, fullgraph=True)
    assert_same_curve("DDP", train_ranks(data_parallel(model)), expected)
    model = Model(exchange)
    model.first.compile(options=options, fullgraph=True)
    assert_same_curve("FSDP2", train_ranks(fully_shard(model)), expected)


def test_inductor_follows_one_process():
    run_job(2, check_compiled)


def check_errors(group):
    exchange = make_exchange(group)
    for wrap in (data_parallel, DistributedDataParallel, fully_shard):
        with pytest.raises(ValueError, match=r"first \(UndeclaredLayer\) has an Exchange but declares no"):
            wrap(Model(exchange, make_layer=UndeclaredLayer))
    for wrap in (data_parallel, DistributedDataParallel):
        with pytest.raises(ValueError, match="declares no experts"):
            wrap(UndeclaredLayer(exchange, Router(), SwiGLUExperts(3, HIDDEN, INNER)))
    with pytest.raises(ValueError, match="one tensor in two experts"):
        data_parallel(MoE(exchange, Router(), [nn.Linear(HIDDEN, HIDDEN)] * 3))
    declare_experts(experts := nn.Linear(1, 1), group, placement=[group.rank])
    with pytest.raises(ValueError, match="different placements"):
        data_parallel(nn.Sequential(experts, nn.Linear(1, 1)))
    adapter = nn.Linear(HIDDEN, HIDDEN)
    layer = MoE(exchange, Router(), [adapter if group.rank else nn.Tanh()] * 3)
    with pytest.raises(ValueError, match="in different orders"):
        data_parallel(nn.Sequential(layer, nn.Linear(HIDDEN, HIDDEN), adapter))
    with pytest.raises(ValueError, match="would be treated as a replica"):
        compute_loss(replicate(Model(exchange)), 0)
    with pytest.raises(ValueError, match="only the experts are trainable"):
        DistributedDataParallel(freeze_dense(Model(exchange)))
    model = Model(exchange)
    model.first.experts.head = model.head
    fully_shard(model.first)
    with pytest.raises(ValueError, match="within one call of fully_shard"):
        fully_shard(model)
    (model := Model(exchange))._ddp_params_and_buffers_to_ignore = list(get_expert_parameters(model))
    with pytest.raises(ValueError, match="remove it from _ddp_params_and_buffers_to_ignore"):
        DistributedDataParallel(model)

    for ignores_experts in (False, True):
        model = Model(exchange)
        ignored = set(get_expert_parameters(model).values()) if ignores_experts else None
        fsdp.fully_shard(model, ignored_params=ignored)
        with pytest.raises(RuntimeError, match=r"use tokenferry\.torch\.fully_shard"):
            compute_loss(model, 0)
    # The two modules that raised must not affect another model.
    model = DistributedDataParallel(Model(exchange))
    optimizer = make_optimizer(model)
    for set_to_none in (True, False):
        compute_loss(model, 0, group.rank, group.size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        with pytest.raises(RuntimeError, match=r"clip with tokenferry\.torch\.clip_grad_norm_"):
            compute_loss(model, 1)


def test_wrong_wrapping_and_clipping_raise():
    run_job(2, check_errors)


def assert_mean_gradients(model, layer, reference, group):
    for module in (model, reference):
        module.zero_grad()
    compute_loss(model, 0, group.rank, group.size).backward()
    compute_loss(reference, 0).backward()
    expected = reference.experts.down.weight.grad[list(layer.exchange.local_experts)]
    torch.testing.assert_close(layer.experts.down.weight.grad, expected)


def check_shrink(group):
    torch.manual_seed(0)
    layer = MoE(make_exchange(group), Router(), SwiGLUExperts(2, HIDDEN, INNER))
    torch.manual_seed(0)
    reference = ReferenceMoE(Router(), SwiGLUExperts(EXPERTS, HIDDEN, INNER))
    model = data_parallel(layer)
    assert_mean_gradients(model, layer, reference, group)
    torch.save(layer.experts, io.BytesIO())
    survivors = dist.new_group([0, 1])
    if group.rank == 2:
        return group.close()

    group = group.shrink()
    router = Router(4)
    reference.router = copy.deepcopy(router)
    exchange = tokenferry.Exchange(group, 4, HIDDEN, TOPK, 12, "float32")
    for linear in (reference.experts.gate_up, reference.experts.down):
        linear.weight = nn.Parameter(linear.weight.detach()[:4])
    layer = MoE(exchange, router, layer.experts)
    model = data_parallel(layer, process_group=survivors)
    assert_mean_gradients(model, layer, reference, group)

    layer.experts.load_state_dict(copy.deepcopy(layer.experts.state_dict()), assign=True)
    assert_mean_gradients(model, layer, reference, group)
    torch.__future__.set_swap_module_params_on_conversion(True)
    layer.experts.double().float()
    assert_mean_gradients(model, layer, reference, group)
    layer.experts.requires_grad_(False)
    model = data_parallel(layer, process_group=survivors)
    layer.experts.requires_grad_(True)
    assert_mean_gradients(model, layer, reference, group)


def test_gradient_scale_after_shrink_and_after_replacing_parameters():
    run_job(3, check_shrink)
