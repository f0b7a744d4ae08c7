"""Runs the fine-tuning scenarios that need processes. It imports torch once, and forks each job's ranks.

Each scenario compares its results with plain transformers in one process, and prints its name if it passes.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from adapters import add_adapter
from checkpoints import assert_same_logits, build_model, make_prompt, save_tokenizer
from support import ROOT
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, TrainingArguments

import tokenferry
from tokenferry._cli import launcher
from tokenferry._cli.bench import gloo, model_rank
from tokenferry._cli.bench import model as model_benchmark
from tokenferry._cli.bench.resident import measure_growth
from tokenferry.torch import clip_grad_norm_, data_parallel, fully_shard
from tokenferry.transformers import Trainer, from_pretrained

BATCH_SIZE, STEPS = 12, 6
DATASET = [{"input_ids": ids, "labels": ids} for ids in make_prompt(0, 8, batch=BATCH_SIZE * STEPS)]
PROMPT = make_prompt(1, 9)
LORA = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def run_ranks(rank_count, body):
    """Runs `body()` in new processes, with a process group and the environment of torchrun."""

    def run_rank(rank):
        # Recreates torch's thread pool after the fork. Autograd's threads would race to do so, and abort.
        torch.set_num_threads(1)
        if rank_count > 1:
            os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(rank_count))
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
            dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=rank_count)
        body()
        exit_barrier.wait(30)  # an exit closes sockets that a peer's last collective call may still use

    store = Path("store").absolute()
    store.unlink(missing_ok=True)
    fork = multiprocessing.get_context("fork")
    exit_barrier = fork.Barrier(rank_count)
    processes = [fork.Process(target=run_rank, args=(rank,), daemon=True) for rank in range(rank_count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * rank_count


def load_model(directory="model", **options):
    if not dist.is_initialized():
        return AutoModelForCausalLM.from_pretrained(directory)
    return from_pretrained(directory, tokenferry.Group.from_torch(timeout=30), trainable=True, **options)


def make_trainer(model, directory, trainer_class=None, **options):
    rank_count = dist.get_world_size() if dist.is_initialized() else 1
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH_SIZE // rank_count // 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # otherwise Adam amplifies the rounding errors of gradients near zero
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_steps": STEPS // 2,
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
    }
    trainer_class = trainer_class or (Trainer if rank_count > 1 else transformers.Trainer)
    arguments = TrainingArguments(directory, **settings | options)
    trainer = trainer_class(model, arguments, train_dataset=DATASET, eval_dataset=DATASET[:BATCH_SIZE])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(model, directory, checkpoint=None, **options):
    trainer = make_trainer(model, directory, **options)
    trainer.train(checkpoint)
    trainer.save_model()
    trainer.save_state()


def assert_same_history(directory):
    def read_history(directory):
        state = transformers.TrainerState.load_from_json(f"{directory}/trainer_state.json")
        return torch.tensor([(log["loss"], log["grad_norm"]) for log in state.log_history if "loss" in log])

    expected = read_history("expected")
    assert len(expected) == STEPS
    torch.testing.assert_close(read_history(directory), expected, atol=1e-4, rtol=1e-4)


def load_adapted_model(adapter):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), adapter)


@scenario
def train_on_two_ranks_resume_on_three_and_export():
    build_model("qwen3_moe").save_pretrained("model")
    run_ranks(1, lambda: train(load_model(), "expected"))
    run_ranks(2, lambda: train(load_model(), "two", activation_checkpointing=True))
    run_ranks(3, lambda: train(load_model(placement=[2, 0, 1, 2, 2, 0, 2, 2]), "three", "two/checkpoint-3"))
    for directory in ("two", "three"):
        assert_same_history(directory)
        assert_same_logits(load_model(directory), load_model("expected"), PROMPT)


@scenario
def train_lora_on_experts_and_resume_with_either_trainer():
    def resume_and_merge():
        model = add_adapter(load_model(placement=[1, 1, 1, 2, 1, 1, 1, 1]), **LORA)
        train(model, "three", "two/checkpoint-3", trainer_class=transformers.Trainer)
        model.merge_and_unload().save_pretrained("merged")

    def load_for_inference():
        model = load_model()
        model.load_adapter("three")
        assert_same_logits(model, load_adapted_model("expected"), PROMPT)

    build_model("gpt_oss").save_pretrained("model")
    run_ranks(1, lambda: train(add_adapter(load_model(), **LORA), "expected"))
    run_ranks(2, lambda: train(add_adapter(load_model(), **LORA), "two", activation_checkpointing=True))
    run_ranks(3, resume_and_merge)
    run_ranks(2, load_for_inference)
    for directory in ("two", "three"):
        assert_same_history(directory)
    for model in (load_adapted_model("two"), load_model("merged")):
        assert_same_logits(model, load_adapted_model("expected"), PROMPT)


@scenario
def load_the_best_model_and_log_the_norm_without_clipping():
    options = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "max_grad_norm": 0}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}  # selects the first checkpoint
    build_model("granitemoe").save_pretrained("model")
    run_ranks(1, lambda: train(load_model(), "expected", **options | {"load_best_model_at_end": False}))
    run_ranks(2, lambda: train(load_model(), "two", **options))
    assert_same_history("two")
    assert_same_logits(load_model("two"), load_model("expected/checkpoint-3"), PROMPT)


@scenario
def train_with_accelerate_fsdp_and_copies_of_the_experts():
    def run_step(model, optimizer, clip=clip_grad_norm_):
        ids = make_prompt(0, 8, batch=4)
        ids = ids.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else ids
        model(ids, labels=ids).loss.backward()
        clip(model, 0.5)
        optimizer.step()

    def train_reference():
        model = load_model()
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        run_step(
            model, optimizer, lambda model, norm: torch.nn.utils.clip_grad_norm_(model.parameters(), norm)
        )
        model.save_pretrained("expected")

    def train_ranks():
        accelerator, model = Accelerator(cpu=True), load_model()
        wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        run_step(wrapped, optimizer)
        state = accelerator.get_state_dict(wrapped)
        model.save_pretrained("accelerate", is_main_process=accelerator.is_main_process, state_dict=state)
        earlier_shard = Path(f"earlier{dist.get_rank()}/model-00001-of-00002.safetensors")
        earlier_shard.parent.mkdir()
        earlier_shard.touch()
        for save in (
            lambda: accelerator.save_state("state"),
            lambda: accelerator.save_state("state", safe_serialization=False),
            lambda: accelerator.save_model(wrapped, earlier_shard.parent),
            lambda: accelerator.save({"weights": state}, "state/weights.pt"),
        ):
            with pytest.raises(ValueError, match="only the main process's experts"):
                save()
        assert earlier_shard.exists()
        assert not any(Path("state").iterdir())
        accelerator.save({"step": 1}, "step.pt")
        dist.barrier()
        assert torch.load("step.pt") == {"step": 1}
        with pytest.raises(ValueError, match="has 2 of 8 experts, and does not record which"):
            model.load_state_dict({key: value + 0 for key, value in state.items()})

        model = fully_shard(load_model(), mesh=init_device_mesh("cpu", (4,)))
        run_step(model, torch.optim.SGD(model.parameters(), 1.0))
        model.save_pretrained("fsdp")

        pair = tokenferry.Group.from_torch(init_device_mesh("cpu", (2, 2)).get_group(1))
        model = from_pretrained("model", pair, trainable=True)
        run_step(data_parallel(model), torch.optim.SGD(model.parameters(), 1.0))
        model.save_pretrained("copies")

    build_model("olmoe").save_pretrained("model")
    run_ranks(1, train_reference)
    run_ranks(4, train_ranks)
    for directory in ("accelerate", "fsdp", "copies"):
        assert_same_logits(load_model(directory), load_model("expected"), PROMPT)


@scenario
def generate_unequal_lengths_and_reject_incorrect_uses():
    def body():
        model, length = load_model(), 2 + 4 * dist.get_rank()
        expected = build_model("mixtral").generate(PROMPT, max_new_tokens=length)
        assert torch.equal(model.generate(PROMPT, max_new_tokens=length), expected)
        with pytest.raises(ValueError, match=r"use tokenferry\.transformers\.Trainer"):
            make_trainer(model, "output", transformers.Trainer)
        with pytest.raises(ValueError, match=r"use tokenferry\.transformers\.Trainer"):
            make_trainer(model.requires_grad_(False), "output", transformers.Trainer)
        with pytest.raises(ValueError, match="save_on_each_node"):
            make_trainer(model, "output", save_on_each_node=True)
        with pytest.raises(ValueError, match="trainable=True"):
            make_trainer(build_model("mixtral"), "output")
        adapted_model = add_adapter(load_model(), target_modules=["q_proj"], modules_to_save=["experts"])
        with pytest.raises(ValueError, match="instead of modules_to_save"):
            adapted_model(PROMPT)
        with pytest.raises((ValueError, tokenferry.PeerError), match="merge_and_unload"):
            adapted_model.get_base_model().save_pretrained("output")
        dist.destroy_process_group()
        with pytest.raises(ValueError, match="launch with torchrun"):
            bool(model.is_distributed_loading_by_transformers)

    build_model("mixtral").save_pretrained("model")
    run_ranks(2, body)


@scenario
def load_and_save_within_the_memory_of_one_share():
    def save_model():
        sizes = {
            "hidden_size": 256,
            "intermediate_size": 512,
            "num_local_experts": 32,
            "num_hidden_layers": 4,
        }
        build_model("mixtral", **sizes).save_pretrained("large")

    def load_and_save():
        model = load_model("large")
        model.save_pretrained("saved")
        return model

    def body():
        load_model().save_pretrained("saved")  # warm-up
        model, _, peak_bytes = measure_growth(load_and_save)
        assert 0.9 < peak_bytes / sum(parameter.nbytes for parameter in model.parameters()) <= 1.2

    build_model("mixtral").save_pretrained("model")
    run_ranks(1, save_model)
    run_ranks(2, body)


@scenario
def run_the_example():
    def body():
        sys.argv[1:] = ["--model", "model", "--steps", "4"]
        runpy.run_path(str(ROOT / "examples/fine_tune.py"), run_name="__main__")

    build_model("granitemoe").save_pretrained("model")
    tokenizer = save_tokenizer("model")
    run_ranks(2, body)
    ids = torch.tensor([tokenizer.encode("Each rank holds only its own experts.")])
    model = load_adapted_model("adapter")
    assert model(ids, labels=ids).loss < load_model()(ids, labels=ids).loss
    assert all(factor.any() for name, factor in model.named_parameters() if "lora_B" in name)


@scenario
def run_the_benchmark():
    def run_forked_job(program, rank_count):
        def run_rank():
            sys.argv = program[2:]
            with (
                mock.patch.object(tokenferry.Group, "from_env", tokenferry.Group.from_torch),
                mock.patch.object(gloo, "open_process_group", return_value=contextlib.nullcontext()),
            ):
                model_rank.main()

        run_ranks(rank_count, run_rank)

    parser = argparse.ArgumentParser()
    model_benchmark.add_arguments(parser)
    with (
        mock.patch.object(launcher, "run_job", run_forked_job),
        contextlib.redirect_stdout(io.StringIO()) as file,
    ):
        model_benchmark.run_suite(parser.parse_args(["--train", "16,64,16,2,4", "--repeats", "1"]))
    output = file.getvalue()
    assert output.count("\n  transformers, ") == 5
    assert output.count("torch, all-to-all") == output.count("communicating") == 1
    assert "Losses differ by at most 0.00%" in output


if __name__ == "__main__":
    torch.set_num_threads(1)  # a forked process cannot use its parent's thread pool
    transformers.utils.logging.disable_progress_bar()
    root = Path.cwd()
    for function in SCENARIOS:
        if function.__name__ in sys.argv[1:] or not sys.argv[1:]:
            (root / function.__name__).mkdir()
            os.chdir(root / function.__name__)
            function()
            print("passed", function.__name__, flush=True)
