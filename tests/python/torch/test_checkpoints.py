"""Saving, loading and copying a model with sharded experts."""

import collections
import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import run_on_threads
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.optim.swa_utils import AveragedModel
from training_jobs import (
    EXPERTS,
    HIDDEN,
    INNER,
    STEPS,
    Model,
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
    get_ownership,
    register_optimizer,
)

IRREGULAR_PLACEMENT = [1, 0, 0, 1, 0, 1]


def get_training_state(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), states, strict=True))


def resume_training(model, directory, **options):
    optimizer = make_optimizer(model)
    state = get_training_state(model, optimizer)
    dcp.load(state, checkpoint_id=directory, planner=dcp.DefaultLoadPlanner(**options))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return optimizer


def assert_same_outputs(model, reference):
    with torch.no_grad():
        torch.testing.assert_close(compute_loss(model, 0), compute_loss(reference, 0))


def reload(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


class FlatExperts(nn.Linear):
    def forward(self, rows, counts):
        return super().forward(rows)


def save_first_steps(group, directory):
    exchange = make_exchange(group, placement=IRREGULAR_PLACEMENT)
    model = data_parallel(Model(exchange))
    optimizer = make_optimizer(model)
    train_ranks(model, optimizer, range(7))
    dcp.save(get_training_state(model, optimizer, cpu_offload=True), checkpoint_id=directory / "first")

    with pytest.raises(dcp.CheckpointException, match="does not identify expert"):
        dcp.save(optimizer.state_dict(), checkpoint_id=directory / "numbered")

    model, reference = Model(exchange), Model()
    dcp.save(model.state_dict(), checkpoint_id=directory / "blocking")
    dcp.async_save(model.state_dict(), checkpoint_id=directory / "async").result()
    dcp.async_save(model.state_dict(), storage_writer=dcp.FileSystemWriter(directory / "staged")).result()
    for name in ("blocking", "async", "staged"):
        for loaded in (Model(make_exchange(group), seed=1), Model(seed=1)):
            dcp.load(state := loaded.state_dict(), checkpoint_id=directory / name)
            loaded.load_state_dict(state)
            assert_same_outputs(loaded, reference)

    dcp.save(model.first.state_dict(), checkpoint_id=directory / f"rank-{group.rank}", no_dist=True)
    layer = Model(make_exchange(group)).first
    dcp.load(state := layer.state_dict(), checkpoint_id=directory / f"rank-{group.rank}", no_dist=True)
    with pytest.raises(
        RuntimeError, match=rf"gate_up.weight: the checkpoint lacks experts \[{4 * group.rank}\]"
    ):
        layer.load_state_dict(state)
    flat = MoE(exchange, Router(), FlatExperts(HIDDEN, HIDDEN))
    with pytest.raises(dcp.CheckpointException, match=r"weight of shape \[8, 8\] cannot be divided"):
        dcp.save(flat.state_dict(), checkpoint_id=directory / "flat")
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    with pytest.raises(RuntimeError, match="full_state_dict=True does not gather experts"):
        torch.distributed.broadcast(state["first.experts.down.weight"], 0)


def resume_with_fsdp(group, directory):
    model = fully_shard(Model(make_exchange(group, placement=[2, 0, 2, 2, 0, 0]), seed=1))
    optimizer = resume_training(model, directory / "first")
    assert_same_curve("3 ranks", train_ranks(model, optimizer, range(7, 14)), train_reference()[7:14])
    dcp.save(get_training_state(model, optimizer), checkpoint_id=directory / "second")


def resume_with_replicas(world, directory):
    pair, _ = torch.distributed.new_subgroups(2)
    model = data_parallel(Model(make_exchange(tokenferry.Group.from_torch(pair)), seed=2))
    # FSDP saved the shared adapter only under its name outside the experts.
    optimizer = resume_training(model.module, directory / "second", allow_partial_load=True)
    assert_same_curve("4 ranks", train_ranks(model, optimizer, range(14, STEPS)), train_reference()[14:])
    dcp.save(get_training_state(model, optimizer), checkpoint_id=directory / "third")
    resume_training(reference := Model(), directory / "third")
    assert_same_outputs(model, reference)


def test_distributed_checkpoint_resumes_on_other_rank_counts_and_placements(tmp_path):
    run_job(2, save_first_steps, tmp_path)
    run_job(3, resume_with_fsdp, tmp_path)
    run_job(4, resume_with_replicas, tmp_path)


def make_models_on_threads(**options):
    """Returns the model of each of two ranks. They are built in turn, because they share torch's seed."""
    return [Model(exchange, seed=1) for exchange in run_on_threads(2, lambda g: make_exchange(g, **options))]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_without_checkpointable_tensors_is_refused(tmp_path, monkeypatch):
    """Such a version would keep one rank's shard of each tensor, and drop the others."""
    state = make_models_on_threads()[0].state_dict()
    monkeypatch.delattr(dcp, "CheckpointableTensor")
    with pytest.raises(dcp.CheckpointException, match="has no CheckpointableTensor"):
        dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    assert not list(tmp_path.glob("*.distcp"))


def assert_holds_experts_of(model, reference):
    ids = list(model.first.exchange.local_experts)
    expected = reference.state_dict()
    for key, value in model.state_dict().items():
        assert torch.equal(value, expected[key][ids] if key.startswith("first.experts") else expected[key])


def test_files_of_the_released_version_load():
    """They have plain tensors, and number the modules of a list from 0."""
    reference = Model()
    for model in make_models_on_threads(placement=IRREGULAR_PLACEMENT):
        ids, state = list(model.first.exchange.local_experts), collections.OrderedDict()
        for key, value in reference.state_dict().items():
            if not key.startswith("second.experts"):
                state[key] = value[ids] if key.startswith("first.experts") else value
        local_list = nn.ModuleList(reference.second.experts[expert] for expert in ids)
        state.update(local_list.state_dict(prefix="second.experts."))
        assert model.load_state_dict(reload(state)) == ([], [])
        assert_holds_experts_of(model, reference)
        assert torch.equal(model.second.experts[-1][0].weight, reference.second.experts[ids[-1]][0].weight)


def test_state_of_one_process_loads_on_any_placement():
    reference = Model()
    for model in make_models_on_threads(placement=IRREGULAR_PLACEMENT):
        model.load_state_dict(reference.state_dict())
        assert_holds_experts_of(model, reference)


@pytest.mark.parametrize("layer_name", ["first", "second"])
def test_file_of_another_placement_is_refused(layer_name):
    saved, other = (
        getattr(make_models_on_threads(**options)[0], layer_name)
        for options in ({}, {"placement": IRREGULAR_PLACEMENT})
    )
    state = reload({key: value.cpu().clone() for key, value in saved.state_dict().items()})
    assert {type(value) for value in state.values()} == {torch.Tensor}
    saved.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"experts \[0, 1, 2\], but this rank owns experts \[1, 2, 4\]"):
        other.load_state_dict(state, strict=False)

    optimizer, other_optimizer = make_optimizer(saved), make_optimizer(other)
    for parameter in saved.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert {type(value) for state in optimizer.state.values() for value in state.values()} == {torch.Tensor}
    register_optimizer(other_optimizer)
    with pytest.raises(RuntimeError, match=r"holds experts \[0.*, but this rank owns experts \[1"):
        other_optimizer.load_state_dict(reload(optimizer.state_dict()))


def test_copies_keep_the_exchange_and_the_ownership():
    models, reference = make_models_on_threads(), Model(seed=1)

    def run_rank(group):
        model = models[group.rank]
        averaged = AveragedModel(model)
        averaged.update_parameters(model)
        assert averaged.module.first.exchange is model.first.exchange
        assert get_expert_parameters(averaged.module).keys() == get_expert_parameters(model).keys()
        assert_same_outputs(averaged, reference)
        experts = reload(model.first.experts, weights_only=False)
        assert get_ownership(experts).local_experts == model.first.exchange.local_experts
        model.first.experts = experts
        assert_same_outputs(model, reference)
        with pytest.raises(TypeError, match="an Exchange cannot be pickled"):
            reload(model)

    run_on_threads(2, run_rank)


def test_initial_weights_depend_on_the_global_id_and_set_weights_are_kept():
    torch.manual_seed(0)
    whole = SwiGLUExperts(EXPERTS, HIDDEN, INNER).down.weight
    assert len(whole.flatten(1).unique(dim=0)) == EXPERTS
    for group in tokenferry.Group.for_threads(2):
        torch.manual_seed(0)
        experts = SwiGLUExperts(3, HIDDEN, INNER)
        experts.gate_up.weight.data[-1, -1, -1] = 1
        modified = copy.deepcopy(experts.gate_up.weight)
        ids = declare_experts(experts, group, placement=IRREGULAR_PLACEMENT).local_experts
        assert torch.equal(experts.down.weight, whole[list(ids)])
        assert torch.equal(experts.gate_up.weight, modified)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "placement is required"),
        ({"placement": [0, 2]}, "placement has rank 2, but the group has 2 ranks"),
        ({"placement": [0, 1], "names": ["weigth"]}, "Linear has no parameter, buffer or submodule 'weigth'"),
    ],
)
def test_invalid_declaration(options, message):
    with pytest.raises(ValueError, match=message):
        declare_experts(nn.Linear(1, 1), tokenferry.Group.for_threads(2)[0], **options)
