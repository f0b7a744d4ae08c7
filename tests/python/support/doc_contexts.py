"""Runs every Python block of the docs, as one of two ranks, in an empty directory.

A block runs as a complete program, unless it has a context here. That is given `run` and a new group.
`run(**names)` executes the block with those names, and returns the names that it ends with. Rank 0 must call
it; the other rank may play another part, such as closing its group.
"""

import contextlib
import io
import itertools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import checkpoints
import doc_blocks
import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import tokenferry
import tokenferry.torch
import tokenferry.transformers

CONTEXTS = {}
_STORE_INDICES = itertools.count()
TOKENS, HIDDEN, TOPK, EXPERTS = 6, 256, 2, 4


def context(page, marker):
    """Register a context for the one block of `page` that contains `marker`."""

    def register(function):
        blocks = [
            block
            for block in doc_blocks.find_blocks("python")
            if block.page == page and marker in block.source
        ]
        assert len(blocks) == 1, f"{len(blocks)} blocks of {page} have '{marker}'"
        CONTEXTS[blocks[0]] = function
        return function

    return register


def make_exchange(group, **options):
    return tokenferry.Exchange(group, EXPERTS, HIDDEN, TOPK, TOKENS, "float32", **options)


def make_tokens(seed):
    """x, ids and weights. A token's weights add up to 1, so experts that double their rows double x."""
    random = np.random.default_rng(seed)
    x = random.integers(-9, 9, (TOKENS, HIDDEN)).astype(np.float32)
    ids = random.random((TOKENS, EXPERTS)).argsort()[:, :TOPK].copy()
    return x, ids, np.full((TOKENS, TOPK), 1 / TOPK, np.float32)


def save_model(directory, group):
    """A small model with a tokenizer. A local directory takes precedence over the hub."""
    model = checkpoints.build_model("granitemoe")
    if group.rank == 0:
        model.save_pretrained(directory)
        checkpoints.save_tokenizer(directory)
    group.barrier()
    return model


@context("README.md", "exchange.combine(")
def run_readme(run, group):
    result = run()
    np.testing.assert_allclose(result.out, 2 * result.x, rtol=1e-6)


@context("docs/balance.md", "expert_server")
def run_model_placement(run, group):
    whole, ids = save_model("model", group), checkpoints.make_prompt(group.rank, 9)
    model = tokenferry.transformers.from_pretrained("model", group)
    model(ids)
    result = run(tokenferry=tokenferry, group=group, model=model, name="model")
    with result.model.expert_server:
        torch.testing.assert_close(result.model(ids).logits, whole(ids).logits, atol=1e-4, rtol=1e-4)


def make_masking_names(group):
    """Token t has experts t and t + 1 of 8, of which rank 0 owns the first four."""
    ids = (np.arange(8)[:, None] + [0, 1]) % 8
    x, weights = np.ones((8, 64), np.float32), np.full((8, 2), 0.5, np.float32)
    return {"tokenferry": tokenferry, "group": group, "x": x, "ids": ids, "weights": weights}


@context("docs/reliability.md", "mask_lost=True")
def run_masking(run, group):
    if group.rank == 1:
        return tokenferry.Exchange(group, 8, 64, 2, 16, "float32", mask_lost=True).close()
    result = run(**make_masking_names(group))
    np.testing.assert_array_equal(result.retry, (result.ids >= 4).any(axis=1))


@context("docs/moe-layer.md", "model = data_parallel(")
@context("docs/moe-layer.md", "fully_shard(model")
@context("docs/moe-layer.md", "dcp.save(")
def run_training(run, group):
    store = Path(f"store-{next(_STORE_INDICES)}").absolute().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=group.rank, world_size=group.size)
    x, ids, weights = map(torch.from_numpy, make_tokens(group.rank))

    class Router(torch.nn.Linear):
        def forward(self, x):
            return ids, weights * super().forward(x).sigmoid()

    def make_layer(exchange):
        experts = tokenferry.torch.SwiGLUExperts(len(exchange.local_experts), HIDDEN, 8)
        return tokenferry.torch.MoE(exchange, Router(HIDDEN, TOPK), experts)

    model = make_layer(make_exchange(group))
    sizes = {"num_experts": EXPERTS, "hidden": HIDDEN, "topk": TOPK, "max_tokens": TOKENS}
    result = run(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), make_layer=make_layer, x=x, **sizes
    )
    result.model(x).sum().backward()
    assert tokenferry.torch.clip_grad_norm_(result.model, 1.0) > 0
    group.barrier()
    dist.destroy_process_group()


@context("README.md", "model.generate(")
@context("docs/transformers.md", "model.generate(")
def run_generation(run, group):
    whole = save_model("ibm-granite/granite-3.1-1b-a400m-instruct", group)
    result = run()
    result.model.expert_server.close()
    prompt = result.tokenizer(result.prompt, return_tensors="pt")
    assert torch.equal(result.tokens, whole.generate(**prompt, max_new_tokens=20))


@contextlib.contextmanager
def imitate_torchrun(group, store_name):
    """Provides the process group and the variables that accelerate would otherwise get from torchrun."""
    variables = dict.fromkeys(["RANK", "LOCAL_RANK"], str(group.rank))
    variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(group.size))
    store = Path(store_name).absolute().as_uri()
    with mock.patch.dict(os.environ, variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}):
        dist.init_process_group("gloo", init_method=store, rank=group.rank, world_size=group.size)
        yield
        dist.destroy_process_group()


def load_trainable_model(group):
    save_model("base", group)
    return tokenferry.transformers.from_pretrained("base", group, trainable=True)


def assert_saved_and_trained(model, directory):
    ids = checkpoints.make_prompt(0, 9)
    saved_model = AutoModelForCausalLM.from_pretrained(directory)
    checkpoints.assert_same_logits(model.eval(), saved_model, ids)
    assert not torch.equal(saved_model(ids).logits, checkpoints.build_model("granitemoe")(ids).logits)


@context("docs/fine-tuning.md", "TrainingArguments(")
def run_trainer(run, group):
    save_model("ibm-granite/granite-3.1-1b-a400m-instruct", group)
    with imitate_torchrun(group, "trainer-store"):
        assert_saved_and_trained(run().model, "fine-tuned")


@context("docs/fine-tuning.md", "LoraConfig(")
def run_lora(run, group):
    model = run(model=load_trainable_model(group)).model
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert all("lora_" in name for name in trainable)
    assert any(".experts." in name for name in trainable)


@context("docs/fine-tuning.md", "data_parallel(")
def run_fine_tuning_loop(run, group):
    model = load_trainable_model(group)
    with imitate_torchrun(group, "loop-store"):
        run(model=model, batches=[checkpoints.make_prompt(group.rank, 6)])
        assert_saved_and_trained(model, "fine-tuned")


def run_block(block):
    def run(**names):
        # The blank lines give tracebacks the page's line numbers.
        code = compile("\n" * (block.line - 1) + block.source, doc_blocks.ROOT / block.page, "exec")
        with contextlib.redirect_stdout(io.StringIO()):
            exec(code, names)
        if rank == 0:
            print("ran", block)
        return SimpleNamespace(**names)

    with (
        tokenferry.Group.from_env(timeout=60) as barrier_group,
        tokenferry.Group.from_env(timeout=60) as group,
    ):
        rank = group.rank
        CONTEXTS.get(block, lambda run, group: run(__name__="__main__"))(run, group)
        barrier_group.barrier()  # no rank closes `group` before the other is done with it


if __name__ == "__main__":
    for block in doc_blocks.find_blocks("python"):
        run_block(block)
