"""Fine-tunes a Mixture-of-Experts model with LoRA, with its experts sharded over the ranks.

torchrun --standalone --nproc-per-node 2 examples/fine_tune.py [--model NAME_OR_PATH] [--steps N]
"""

import argparse
from typing import Any

import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

import tokenferry.transformers

TEXTS = [
    "Dispatch sends each token to the ranks of its experts.",
    "Combine returns the weighted sum of the experts' outputs.",
    "A router selects a few experts for each token.",
    "Each rank holds only its own experts.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    # Without bfloat16 instructions, torch's backward GEMMs are many times slower in bfloat16.
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--output-directory", default="adapter")
    arguments = parser.parse_args()

    training_arguments = TrainingArguments(  # this also creates torch's process group
        arguments.output_directory,
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    group = tokenferry.Group.from_torch()
    model = tokenferry.transformers.from_pretrained(
        arguments.model, group, trainable=True, dtype=arguments.dtype, output_router_logits=True
    )
    lora = LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    trainer = tokenferry.transformers.Trainer(
        get_peft_model(model, lora),
        training_arguments,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(text) for text in TEXTS],
    )
    trainer.train()
    trainer.save_model()
    if group.rank == 0:
        print(f"Saved the adapter to {arguments.output_directory}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
