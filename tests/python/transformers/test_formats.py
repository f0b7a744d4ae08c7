"""Quantised and vision-language checkpoints, in the formats in which they are published."""

import pytest
import torch
from checkpoints import (
    assert_ranks_match_reference,
    assert_same_logits,
    build_model,
    build_vision_model,
    change_config,
    collect_load_errors,
    make_image_prompt,
    make_prompt,
    run_with_model,
    run_with_trainable_model,
)
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

E2M1 = torch.tensor([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def write_mxfp4(directory):
    """Writes gpt-oss with random MXFP4 experts, and returns the model with the values that they encode."""
    model = build_model("gpt_oss", hidden_size=64, intermediate_size=96, initializer_range=0.1)
    model.save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, in_features, out_features = weight.shape
            codes = torch.randint(16, (experts, out_features, in_features // 32, 32))
            exponents = torch.randint(-7, -3, codes.shape[:-1])
            weight.copy_((E2M1[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)
            del tensors[name]
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    save_file(tensors, directory / "model.safetensors")
    change_config(directory, quantization_config={"quant_method": "mxfp4"})
    return model


def write_fp8(directory, **sizes):
    """Writes DeepSeek-V3 with every projection in block FP8, and returns the dequantised model."""
    build_model("deepseek_v3", initializer_range=0.05, num_hidden_layers=2, **sizes).save_pretrained(
        directory
    )
    tensors, quantized = load_file(directory / "model.safetensors"), {}
    for key, weight in tensors.items():
        if "_proj" in key:
            rows, columns = weight.shape
            scales = 2e-3 * (1 + 3 * torch.rand(-(-rows // 128), -(-columns // 128)))
            expanded = scales[torch.arange(rows) // 128][:, torch.arange(columns) // 128]
            values = (weight / expanded).to(torch.float8_e4m3fn)
            quantized |= {key: values, f"{key}_scale_inv": scales}
            tensors[key] = values.float() * expanded
    config = AutoConfig.from_pretrained(directory)
    model = type(build_model("deepseek_v3")).from_pretrained(None, config=config, state_dict=tensors)
    save_file(tensors | quantized, directory / "model.safetensors")
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    change_config(directory, quantization_config=quantization | {"weight_block_size": [128, 128]})
    return model.requires_grad_(False)


def test_mxfp4(tmp_path):
    model = write_mxfp4(tmp_path)
    assert_ranks_match_reference(3, tmp_path, model)
    # transformers reads the same values from the file, so the test has written the published format.
    plain_model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True)
    )
    torch.testing.assert_close(plain_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("size", [256, 192, 136], ids=["whole blocks", "half block", "narrow block"])
def test_block_fp8(size, tmp_path):
    """DeepSeek-V3 has a partial block: its kv_a_proj_with_mqa has 576 rows."""
    model = write_fp8(tmp_path, hidden_size=size, moe_intermediate_size=size)
    assert_ranks_match_reference(3, tmp_path, model)


@pytest.mark.parametrize("write", [write_mxfp4, write_fp8])
def test_a_trainable_model_is_saved_unquantised(write, tmp_path):
    reference_model = write(tmp_path)
    run_with_trainable_model(2, tmp_path, lambda model, _: model.save_pretrained(tmp_path / "saved"))
    saved_model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert not hasattr(saved_model.config, "quantization_config")
    assert_same_logits(saved_model, reference_model, make_prompt(0, 7))


@pytest.mark.parametrize(
    ("write", "suffix", "change", "message"),
    [
        (
            write_mxfp4,
            "down_proj_scales",
            None,
            "but there is no model.layers.0.mlp.experts.down_proj_scales",
        ),
        (write_fp8, "o_proj.weight_scale_inv", None, "but there is no"),
        (write_fp8, "experts.3.up_proj.weight_scale_inv", torch.ones(2, 1), "its blocks require (1, 1)"),
        (write_fp8, "o_proj.weight", torch.ones(32, 32, dtype=torch.int8), "unsupported format"),
    ],
)
def test_invalid_quantised_tensors_are_rejected(write, suffix, change, message, tmp_path):
    write(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    key = min(key for key in tensors if key.endswith(suffix))
    del tensors[key]
    save_file(tensors if change is None else tensors | {key: change}, tmp_path / "model.safetensors")
    assert all(message in str(error) for error in collect_load_errors([tmp_path] * 2))


@pytest.mark.parametrize("is_transposed", [True, False], ids=["published", "saved"])
def test_qwen3_vl(is_transposed, tmp_path):
    reference_model = build_vision_model("qwen3_vl_moe")
    reference_model.save_pretrained(tmp_path, save_original_format=False)
    if is_transposed:
        tensors = load_file(tmp_path / "model.safetensors")
        tensors |= {key: tensor.mT.contiguous() for key, tensor in tensors.items() if ".experts." in key}
        save_file(tensors, tmp_path / "model.safetensors")

    def body(model, group):
        inputs = make_image_prompt(group.rank) if group.rank else {"input_ids": make_prompt(0, 5) % 60}
        torch.testing.assert_close(
            model(**inputs).logits, reference_model(**inputs).logits, atol=1e-4, rtol=0
        )
        return inputs, model.generate(**inputs, max_new_tokens=4)

    for inputs, tokens in run_with_model(2, tmp_path, body):
        assert torch.equal(tokens, reference_model.generate(**inputs, max_new_tokens=4))


def test_auto_class_selects_the_vision_model(tmp_path):
    reference_model = build_vision_model("qwen3_5_moe")
    reference_model.save_pretrained(tmp_path)
    image, text = make_image_prompt(0), {"input_ids": make_prompt(0, 5) % 60}
    for auto_class, inputs in ((None, text), (AutoModelForImageTextToText, image)):

        def body(model, _, inputs=inputs):
            return type(model).__name__, model(**inputs).logits

        for name, logits in run_with_model(2, tmp_path, body, auto_class=auto_class):
            assert name.endswith("ForConditionalGeneration" if auto_class else "ForCausalLM")
            torch.testing.assert_close(logits, reference_model(**inputs).logits, atol=1e-4, rtol=0)


def test_an_unsupported_moe_model_is_not_called_dense(tmp_path):
    build_model("llama4_text").save_pretrained(tmp_path)
    for error in collect_load_errors([tmp_path] * 2):
        assert "Mixture-of-Experts model that is not supported" in str(error)
        assert "dense" not in str(error)
