"""Trainable models on ranks that are threads: gradients, saving and errors, against one process."""

import copy
import json
import threading

import pytest
import torch
from adapters import add_adapter
from checkpoints import (
    EXPERTS,
    MOE_FAMILIES,
    assert_same_logits,
    build_model,
    build_vision_model,
    make_image_prompt,
    make_prompt,
    run_with_trainable_model,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import tokenferry
from tokenferry.torch import get_expert_parameters, get_ownership

IRREGULAR_PLACEMENT = [[2, 0, 0, 2, 0, 2, 2, 2], [1] * 8, [0, 1, 2, 2, 0, 0, 0, 0]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixtral")
    build_model("mixtral").save_pretrained(directory)
    return directory


def compute_loss(model, rank):
    ids = make_prompt(rank, 5 + 3 * rank, batch=2)
    return model.train()(ids, labels=ids, use_cache=False, output_router_logits=True).loss


def assert_gradients_match(directory, reference_model, prepare=lambda _: None, **options):
    """Without a data-parallel wrapper, the gradients are those of the sum of the ranks' losses."""

    def body(model, group):
        prepare(model)
        loss = compute_loss(model, group.rank)
        loss.backward()
        return model, loss

    models, losses = zip(*run_with_trainable_model(3, directory, body, **options), strict=True)
    expected_losses = [compute_loss(reference_model.requires_grad_(), rank) for rank in range(3)]
    sum(expected_losses).backward()
    torch.testing.assert_close(list(losses), expected_losses)
    for name, parameter in reference_model.named_parameters():
        gradient = torch.zeros_like(parameter)
        for model in models:
            ownership = get_ownership(model.get_submodule(name.rpartition(".")[0]))
            gradient[list(ownership.local_experts) if ownership else ...] += model.get_parameter(name).grad
        torch.testing.assert_close(gradient, parameter.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_gradients_include_the_auxiliary_loss(family, tmp_path):
    reference_model = build_model(family, router_aux_loss_coef=0.5)
    reference_model.save_pretrained(tmp_path)
    assert_gradients_match(tmp_path, reference_model)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_placement_for_each_layer_with_empty_ranks(family, tmp_path):
    reference_model = build_model(family)
    reference_model.save_pretrained(tmp_path)
    assert_gradients_match(tmp_path, reference_model, placement=IRREGULAR_PLACEMENT)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model.activation_checkpointing_enable(),
        lambda model: model.set_experts_implementation("grouped_mm"),
    ],
    ids=["activation checkpointing", "set_experts_implementation"],
)
def test_settings_do_not_change_the_gradients(prepare, directory):
    assert_gradients_match(directory, build_model("mixtral"), prepare)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_adapters_of_the_experts_can_be_combined_disabled_and_merged(family, tmp_path):
    build_model(family).save_pretrained(tmp_path)
    ids, lock = make_prompt(0, 7), threading.Lock()

    def compute_logits(model, _):
        with lock:  # the adapters' weights come from the process's generator
            model = add_adapter(model, target_modules=[], target_parameters=["experts.gate_up_proj"])
            model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
            torch.manual_seed(2)
            for name, factor in model.named_parameters():
                if "lora_" in name:
                    torch.nn.init.normal_(factor, std=0.1)
        model.base_model.set_adapter(["default", "second"])
        combined = model(ids).logits
        with model.disable_adapter():
            disabled = model(ids).logits
        assert not torch.allclose(combined, disabled, atol=0.01)
        return combined, disabled, model.merge_and_unload()(ids).logits

    expected = compute_logits(build_model(family), None)
    for logits in run_with_trainable_model(3, tmp_path, compute_logits, placement=[0, 0, 0, 2, 0, 0, 0, 0]):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_quantised_tokens_have_gradients(tmp_path):
    reference_model = build_model("olmoe", num_experts_per_tok=EXPERTS, initializer_range=0.1)
    reference_model.save_pretrained(tmp_path)

    def body(model, _):
        compute_loss(model.requires_grad_(), 0).backward()
        return model.model.layers[0].post_attention_layernorm.weight.grad

    expected = body(reference_model, None)
    for gradient in run_with_trainable_model(2, tmp_path, body, quantize="int8"):
        assert 1e-4 < (gradient - expected).norm() / expected.norm() < 0.05


def read_tensors(directory):
    return {key: value for file in directory.glob("*.safetensors") for key, value in load_file(file).items()}


@pytest.mark.parametrize("is_original", [True, False], ids=["original", "fused"])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_saved_tensors_equal_those_that_transformers_saves(family, is_original, tmp_path):
    reference_model = build_model(family)
    reference_model.save_pretrained(tmp_path / "model")

    def change_and_save(model, directory):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.5)
        model.save_pretrained(directory, save_original_format=is_original, max_shard_size="20KB")

    def body(model, _):
        assert {len(tensor) for tensor in get_expert_parameters(model).values()} <= {0, 3, 5}
        change_and_save(model, tmp_path / "model")  # replaces the files that are still mapped

    run_with_trainable_model(3, tmp_path / "model", body, placement=IRREGULAR_PLACEMENT[0])
    change_and_save(reference_model, tmp_path / "expected")
    saved = read_tensors(tmp_path / "model")
    torch.testing.assert_close(saved, read_tensors(tmp_path / "expected"), atol=0, rtol=0)
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == saved.keys()
    plain_model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same_logits(plain_model, reference_model, make_prompt(0, 7))


def test_a_vision_model_trains_and_saves(tmp_path):
    reference_model = build_vision_model("qwen3_vl_moe").requires_grad_()
    reference_model.save_pretrained(tmp_path / "model")
    inputs = make_image_prompt(0)

    def run_step(model):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    def body(model, _):
        run_step(model)
        model.save_pretrained(tmp_path / "saved")

    run_with_trainable_model(1, tmp_path / "model", body)
    run_step(reference_model)
    saved_model = AutoModelForImageTextToText.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved_model.state_dict(), reference_model.state_dict())


def test_a_failed_save_raises_on_every_rank_and_keeps_the_old_checkpoint(directory, tmp_path):
    def body(model, group):
        model.save_pretrained(tmp_path / "0")
        with pytest.raises((FileNotFoundError, tokenferry.PeerError), match="the same save_directory"):
            model.save_pretrained(tmp_path / str(group.rank))
        with pytest.raises((ValueError, tokenferry.PeerError), match="variant is not supported"):
            model.save_pretrained(tmp_path / "0", variant="other" if group.rank else None)
        with pytest.raises((ValueError, tokenferry.PeerError), match="state_dict must have this rank's"):
            model.save_pretrained(tmp_path / "0", state_dict={})

    run_with_trainable_model(2, directory, body)
    torch.testing.assert_close(read_tensors(tmp_path / "0"), read_tensors(directory))


def test_conversions_and_copies(directory, tmp_path):
    reference_model, ids = build_model("mixtral"), make_prompt(0, 6)

    def body(model, _):
        duplicate = copy.deepcopy(model)
        model.to(torch.bfloat16).save_pretrained(tmp_path)
        assert model(ids).logits.dtype == torch.bfloat16
        assert_same_logits(duplicate, reference_model, ids)
        with torch.autocast("cpu"):
            compute_loss(duplicate, 0).backward()
        assert all(parameter.grad.any() for parameter in duplicate.parameters())

    run_with_trainable_model(2, directory, body)
    expected = {key: tensor.bfloat16() for key, tensor in read_tensors(directory).items()}
    torch.testing.assert_close(read_tensors(tmp_path), expected, atol=0, rtol=0)


def test_an_error_on_one_rank_raises_on_all(directory):
    def body(model, group):
        activation = model.model.layers[1].mlp.experts.act_fn
        hook = activation.register_forward_hook(lambda *_: 1 / 0 if group.rank else None)
        with hook, pytest.raises((ZeroDivisionError, tokenferry.PeerError), match="division by zero"):
            model(make_prompt(0, 4))
        with pytest.raises((ValueError, tokenferry.PeerError), match="max_tokens"):
            model(make_prompt(0, 4 + 20 * group.rank))
        with pytest.raises((TypeError, tokenferry.PeerError), match="pass dtype= to from_pretrained"):
            (model.float() if group.rank else model)(make_prompt(0, 4))

    run_with_trainable_model(2, directory, body, dtype="bfloat16", max_tokens=16)


@pytest.mark.parametrize("option", ["mask_lost", "use_kernels"])
def test_inference_options_are_rejected(option, directory):
    with pytest.raises(ValueError, match=f"{option} requires trainable=False"):
        run_with_trainable_model(1, directory, None, **{option: True})
