"""Seeded LoRA adapters."""

import peft
import torch
from transformers import AutoModelForCausalLM


def add_adapter(model, **options):
    """Adds a LoRA adapter whose weights are all random, so that it changes the logits."""
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


def save_adapter(model_directory, adapter_directory, **options):
    model = add_adapter(AutoModelForCausalLM.from_pretrained(model_directory), **options)
    model.save_pretrained(adapter_directory)
    return model.eval().requires_grad_(False)
