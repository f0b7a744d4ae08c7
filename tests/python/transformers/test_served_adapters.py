"""LoRA adapters on a model that was loaded for inference."""

import peft
import pytest
import torch
from adapters import save_adapter
from checkpoints import (
    EXPERTS,
    assert_same_logits,
    build_model,
    make_prompt,
    run_with_model,
    run_with_trainable_model,
)
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qwen3_moe")
    build_model("qwen3_moe").save_pretrained(directory)
    return directory


def load_with_transformers(model, adapter):
    model.load_adapter(adapter)
    return model


LOADERS = [load_with_transformers, peft.PeftModel.from_pretrained]


@pytest.mark.parametrize("load", LOADERS, ids=["load_adapter", "PeftModel"])
def test_an_adapter_of_the_dense_layers(load, directory, tmp_path):
    adapted_model = save_adapter(directory, tmp_path / "adapter", target_modules=["q_proj", "o_proj"])
    base_model, ids = build_model("qwen3_moe"), make_prompt(0, 6)

    def body(model, group):
        if group.rank == 0:  # each rank chooses the adapter for its own requests
            return assert_same_logits(model, base_model, ids)
        model = load(model, str(tmp_path / "adapter"))
        assert_same_logits(model, adapted_model, ids)
        options = {"input_ids": ids, "max_new_tokens": 3}
        assert torch.equal(model.generate(**options), adapted_model.generate(**options))
        model.save_pretrained(tmp_path / "saved")
        if isinstance(model, peft.PeftModel):
            assert_same_logits(model.merge_and_unload(), adapted_model, ids)

    run_with_model(2, directory, body)
    saved = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(directory), tmp_path / "saved"
    )
    assert_same_logits(saved, adapted_model, ids)


@pytest.mark.filterwarnings("ignore:.*target_parameters")
@pytest.mark.parametrize("load", LOADERS, ids=["load_adapter", "PeftModel"])
def test_an_adapter_of_the_experts_is_rejected(load, directory, tmp_path):
    save_adapter(directory, tmp_path, target_modules=["q_proj"], target_parameters=["experts.down_proj"])

    def body(model, _):
        with pytest.raises(ValueError, match="trainable=True"):
            load(model, str(tmp_path))
        with pytest.raises(ValueError, match="trainable=True"):
            model(make_prompt(0, 3))

    run_with_model(1, directory, body)


@pytest.mark.filterwarnings("ignore:.*target_parameters")
@pytest.mark.parametrize("load", LOADERS, ids=["load_adapter", "PeftModel"])
def test_an_adapter_with_a_module_for_each_expert(load, directory, tmp_path):
    """peft wrote this format while transformers had no stacked experts. Layer 1 is dense."""
    shapes = {f"{layer}.mlp.experts.{expert}": 16 for layer in (0, 2) for expert in range(EXPERTS)}
    tensors = {}
    for name, inner in (shapes | {"1.mlp": 48}).items():
        tensors[f"base_model.model.model.layers.{name}.down_proj.lora_A.weight"] = torch.randn(4, inner) / 4
        tensors[f"base_model.model.model.layers.{name}.down_proj.lora_B.weight"] = torch.randn(32, 4) / 4
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=4, lora_alpha=4, target_modules=["down_proj"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="trainable=True"):
        run_with_model(1, directory, lambda model, _: load(model, str(tmp_path)))

    def compute_logits(model, _):
        return load(model, str(tmp_path))(make_prompt(0, 6)).logits

    expected = compute_logits(AutoModelForCausalLM.from_pretrained(directory), None)
    assert not torch.allclose(expected, build_model("qwen3_moe")(make_prompt(0, 6)).logits, atol=0.01)
    torch.testing.assert_close(run_with_trainable_model(1, directory, compute_logits)[0], expected)


def test_loading_other_experts_is_rejected(directory):
    def body(model, _):
        model.load_state_dict(model.state_dict())
        with pytest.raises(ValueError, match=r"experts\.gate_up_proj.*trainable=True"):
            model.load_state_dict(build_model("qwen3_moe").state_dict(), strict=False)

    run_with_model(1, directory, body)
