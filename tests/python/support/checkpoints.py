"""Small seeded transformers models and inputs, and their comparison with expert-parallel ones."""

import json

import pytest
import torch
from support import run_on_threads
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from tokenferry.transformers import from_pretrained

VOCABULARY, EXPERTS, TOPK = 64, 8, 2

_COMMON_CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": TOPK,
    "initializer_range": 0.2,  # large enough for a wrong expert to show in the logits
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_FAMILY_CONFIGS = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    "olmoe": {"num_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS, "tie_word_embeddings": True},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        **dict.fromkeys(
            ["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8
        ),
    },
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8},  # transposed and interleaved, with biases
    "llama": {},
    "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size_mlp": 48, "head_dim": 8},
}
MOE_FAMILIES = [family for family in _FAMILY_CONFIGS if not family.startswith("llama")]


def build_model(family, **overrides):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **_COMMON_CONFIG | _FAMILY_CONFIGS[family] | overrides)
    )
    for name, tensor in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(tensor, std=0.2)
    model.set_experts_implementation("eager")
    return model.eval().requires_grad_(False)


def build_vision_model(family):
    """A Qwen vision-language model. Tokens 60 to 63 delimit and represent images and videos."""
    torch.manual_seed(0)
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 1.0,
    }
    text = {"num_experts": EXPERTS, "moe_intermediate_size": 24, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 16}
    if family == "qwen3_vl_moe":
        vision["deepstack_visual_indexes"] = [0]
    else:
        text |= {"layer_types": ["full_attention"] * 3, "shared_expert_intermediate_size": 16}
    tokens = {
        "vision_start_token_id": 60,
        "vision_end_token_id": 61,
        "image_token_id": 62,
        "video_token_id": 63,
    }
    config = AutoConfig.for_model(family, text_config=_COMMON_CONFIG | text, vision_config=vision, **tokens)
    return AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)


def save_tokenizer(directory):
    """Splits at whitespace, and maps most words to token 4."""
    names = ["?", "Paris", "is", "Water", *map(str, range(4, VOCABULARY))]
    words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "4"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    tokenizer.save_pretrained(directory)
    return tokenizer


def make_image_prompt(seed):
    """One image of 4 x 4 patches, which become 4 tokens."""
    ids = torch.tensor([[5, 60, 62, 62, 62, 62, 61, 7 + seed]])
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 62).int(),
        "pixel_values": torch.randn(16, 24, generator=torch.Generator().manual_seed(seed)),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }


def make_prompt(seed, length, batch=1):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def run_with_model(rank_count, directory, body, **options):
    """Loads the model and runs `body(model, group)` on each rank."""

    def run_rank(group):
        model = from_pretrained(directory, group, **options)
        with model.expert_server:
            return body(model, group)

    return run_on_threads(rank_count, run_rank)


def run_with_trainable_model(rank_count, directory, body, **options):
    def run_rank(group):
        model = from_pretrained(directory, group, trainable=True, **options)
        group.barrier()  # `body` runs while no other thread is building a model
        result = body(model, group)
        group.barrier()
        return result

    return run_on_threads(rank_count, run_rank)


def assert_same_logits(model, reference_model, ids):
    torch.testing.assert_close(model(ids).logits, reference_model(ids).logits, atol=1e-4, rtol=1e-4)


def assert_ranks_match_reference(rank_count, directory, reference_model, **options):
    def body(model, group):
        assert_same_logits(model, reference_model, make_prompt(group.rank, 5 + 6 * group.rank, batch=2))
        return model.expert_server

    return run_with_model(rank_count, directory, body, **options)


def collect_load_errors(directories, options=({}, {})):
    def run_rank(group):
        with pytest.raises((OSError, RuntimeError, TypeError, ValueError)) as caught:
            from_pretrained(directories[group.rank], group, **options[group.rank])
        return caught.value

    return run_on_threads(2, run_rank)


def change_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
