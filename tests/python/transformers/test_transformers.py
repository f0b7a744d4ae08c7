"""Expert-parallel transformers models, compared with the same model in one process."""

import copy
import gc
import io
import pickle
import shutil
import sys
import threading
import time

import numpy as np
import pytest
import torch
from checkpoints import (
    EXPERTS,
    MOE_FAMILIES,
    TOPK,
    VOCABULARY,
    assert_ranks_match_reference,
    assert_same_logits,
    build_model,
    change_config,
    collect_load_errors,
    make_prompt,
    run_with_model,
)
from safetensors.torch import load_file, save_file
from support import ROOT, make_launch_command, run, run_checked, run_on_threads, write_script
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tokenferry
from tokenferry.transformers import _experts, from_pretrained


@pytest.fixture(scope="module")
def reference_model():
    return build_model("mixtral")


@pytest.fixture(scope="module")
def checkpoint_directory(reference_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixtral")
    reference_model.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
@pytest.mark.parametrize("original", [True, False], ids=["original", "fused"])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_logits_match_one_process(family, original, shard_size, tmp_path):
    reference_model = build_model(family)
    reference_model.save_pretrained(tmp_path, save_original_format=original, max_shard_size=shard_size)
    files = list(tmp_path.glob("*.safetensors"))
    per_expert = any(".experts.0." in key for file in files for key in load_file(file))
    assert per_expert == (original and family not in ("granitemoe", "gpt_oss"))
    assert (len(files) > 1) == (shard_size == "20KB")
    assert_ranks_match_reference(3, tmp_path, reference_model)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_grouped_gemm(family, tmp_path, monkeypatch):
    monkeypatch.setattr(_experts, "_onednn_supports", lambda _: False)
    reference_model = build_model(family)
    reference_model.save_pretrained(tmp_path)
    assert_ranks_match_reference(3, tmp_path, reference_model, placement=[0, 2] * 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16"])
def test_16_bit_dtypes(dtype, tmp_path):
    reference_model = build_model(
        "olmoe", num_experts_per_tok=EXPERTS, initializer_range=0.1
    )  # rounding cannot change the routing
    reference_model.save_pretrained(tmp_path)
    for logits in run_with_model(2, tmp_path, lambda model, _: model(make_prompt(0, 9)).logits, dtype=dtype):
        assert str(dtype) in str(logits.dtype)
        torch.testing.assert_close(
            logits.float(), reference_model(make_prompt(0, 9)).logits, atol=0.05, rtol=0
        )


@pytest.mark.parametrize(
    ("rank_count", "placement"),
    [
        (1, None),
        (EXPERTS + 1, None),
        (3, [2, 0, 0, 2, 0, 2, 2, 2]),
        (3, torch.tensor([[2, 0, 0, 2, 0, 2, 2, 2], [1] * 8, [0, 1, 2, 2, 1, 0, 0, 1]])),
    ],
)
def test_placements(rank_count, placement, checkpoint_directory, reference_model):
    servers = assert_ranks_match_reference(
        rank_count, checkpoint_directory, reference_model, placement=placement
    )
    if placement is not None:
        assert servers[0].placement == np.broadcast_to(placement, (3, EXPERTS)).tolist()


def test_expert_keys_are_sorted_numerically(tmp_path):
    reference_model = build_model("olmoe", num_experts=13)
    reference_model.save_pretrained(tmp_path)
    assert_ranks_match_reference(2, tmp_path, reference_model)


def test_prompts_longer_than_max_tokens(checkpoint_directory, reference_model):
    assert_ranks_match_reference(3, checkpoint_directory, reference_model, max_tokens=11)


def test_more_rows_than_one_gemm_takes(tmp_path):
    reference_model = build_model(
        "olmoe", num_experts=3, num_experts_per_tok=3
    )  # rounding cannot change the routing
    reference_model.save_pretrained(tmp_path)
    run_with_model(
        2,
        tmp_path,
        lambda model, group: assert_same_logits(model, reference_model, make_prompt(group.rank, 51, 7)),
    )


def test_ranks_generate_independently(checkpoint_directory, reference_model):
    requests = [[(3, 12), (20, 2), (1, 5)], [(7, 4)], [], [(9, 25)]]

    def body(model, group):
        time.sleep(0.02 * group.rank)
        for length, steps in requests[group.rank]:
            ids = make_prompt(length, length, batch=2)
            options = {"max_new_tokens": steps, "num_beams": 1 + group.rank % 2}
            assert torch.equal(model.generate(ids, **options), reference_model.generate(ids, **options))
        group.barrier()  # a rank serves while it waits here

    run_with_model(4, checkpoint_directory, body, max_tokens=16)


def test_threads_of_one_rank_share_its_model(checkpoint_directory, reference_model):
    def body(model, group):
        results = {}

        def run_forward(seed):
            results[seed] = model(make_prompt(seed, 4 + seed)).logits

        threads = [threading.Thread(target=run_forward, args=(seed,)) for seed in range(4)]
        for thread in threads:
            thread.start()
        for seed, thread in enumerate(threads):
            thread.join()
            torch.testing.assert_close(
                results[seed], reference_model(make_prompt(seed, 4 + seed)).logits, atol=1e-4, rtol=0
            )

    run_with_model(2, checkpoint_directory, body)


def test_an_error_in_a_forward_pass_affects_no_other_rank(checkpoint_directory, reference_model):
    def body(model, group):
        if group.rank == 0:
            hook = model.model.layers[1].register_forward_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model.generate(make_prompt(0, 4), max_new_tokens=3)
            hook.remove()
            with pytest.raises(RuntimeError, match=r"torch\.no_grad"):
                model(inputs_embeds=torch.ones(1, 2, 32, requires_grad=True))
        for seed in range(3):
            assert_same_logits(model, reference_model, make_prompt(seed, 6))

    run_with_model(2, checkpoint_directory, body)


def test_an_error_in_the_experts_raises_on_the_requesting_rank(
    checkpoint_directory, reference_model, monkeypatch
):
    def raise_on_seven_tokens(self, rows, counts, out):
        if len(rows) == 7 * TOPK:
            raise MemoryError("out of memory")
        original_call(self, rows, counts, out)

    def body(model, group):
        if group.rank == 0:
            with pytest.raises(tokenferry.PeerError, match=r"rank 1.*out of memory"):
                model(make_prompt(0, 7))
        group.barrier()
        assert_same_logits(model, reference_model, make_prompt(0, 2))

    original_call = _experts.PackedExperts.__call__
    monkeypatch.setattr(_experts.PackedExperts, "__call__", raise_on_seven_tokens)
    run_with_model(2, checkpoint_directory, body, placement=[1] * EXPERTS)


def test_an_exception_that_ends_one_rank_fails_the_others(checkpoint_directory):
    def run_rank(group):
        model = from_pretrained(checkpoint_directory, group)
        if group.rank == 1:
            with pytest.raises(ZeroDivisionError), model.expert_server:
                raise ZeroDivisionError
        group.barrier()
        with pytest.raises(RuntimeError, match=["rank 1", "is closed"][group.rank]):
            model(make_prompt(0, 3))
        model.expert_server.close()

    run_on_threads(2, run_rank)


@pytest.mark.parametrize("quantize", ["int8", "fp8", "fp8_pow2"])
def test_quantize_rounds_the_tokens(quantize, tmp_path):
    reference_model = build_model("olmoe", num_experts_per_tok=EXPERTS, initializer_range=0.1)
    reference_model.save_pretrained(tmp_path)
    ids = make_prompt(0, 9)
    expected = reference_model(ids).logits
    for logits in run_with_model(2, tmp_path, lambda model, _: model(ids).logits, quantize=quantize):
        assert 1e-4 < (logits - expected).norm() / expected.norm() < 0.05


def test_invariant_logits_do_not_depend_on_the_placement(tmp_path):
    build_model("olmoe", num_experts_per_tok=5).save_pretrained(tmp_path)

    def body(model, group):
        return model(make_prompt(0, 9)).logits if group.rank == 0 else None

    first, *others = (
        run_with_model(rank_count, tmp_path, body, invariant=True, placement=placement)[0]
        for rank_count, placement in ((1, None), (2, None), (3, [2, 1, 0, 0, 1, 2, 1, 0]))
    )
    assert all(torch.equal(logits, first) for logits in others)


def test_mask_lost_continues_without_the_experts_of_a_failed_rank(checkpoint_directory, reference_model):
    masked_model = copy.deepcopy(reference_model)
    for layer in masked_model.model.layers:
        layer.mlp.experts.down_proj[3:6] = 0

    def run_rank(group):
        model = from_pretrained(checkpoint_directory, group, mask_lost=True)
        server, ids = model.expert_server, make_prompt(group.rank, 9)
        assert_same_logits(model, reference_model, ids)
        assert server.incomplete_token_count == 0
        group.barrier()
        if group.rank == 1:
            with pytest.raises(ZeroDivisionError), server:
                raise ZeroDivisionError
        group.barrier()
        if group.rank != 1:
            assert_same_logits(model, masked_model, ids)
            assert server.incomplete_token_count > 0
            assert server.exchange.masked_ranks() == (1,)
            assert not server.rows_per_expert()[:, 3:6].any()
            server.close()

    run_on_threads(3, run_rank)


def test_a_garbage_collected_model_serves_until_all_ranks_close(checkpoint_directory, reference_model):
    def run_rank(group):
        model = from_pretrained(checkpoint_directory, group)
        if group.rank == 1:
            del model
            gc.collect()
        group.barrier()
        if group.rank == 0:
            assert_same_logits(model, reference_model, make_prompt(0, 3))
            model.expert_server.close()
        group.barrier()

    run_on_threads(2, run_rank)


def test_rows_per_expert_yields_a_placement_for_each_layer(checkpoint_directory, reference_model):
    prompts = [make_prompt(rank, 10 + rank) for rank in range(2)]
    routes = [
        torch.stack(reference_model(ids, output_router_logits=True).router_logits).topk(TOPK).indices
        for ids in prompts
    ]
    expected = torch.nn.functional.one_hot(torch.cat(routes, 1), EXPERTS).sum((1, 2))

    def body(model, group):
        assert_same_logits(model, reference_model, prompts[group.rank])
        group.barrier()
        assert torch.equal(model.expert_server.rows_per_expert(), expected)

    run_with_model(2, checkpoint_directory, body)
    run_with_model(2, checkpoint_directory, body, placement=tokenferry.balanced_placement(expected, 2))


def test_options_and_the_generation_config_are_honoured(tmp_path):
    reference_model = build_model("mixtral")
    reference_model.generation_config.max_new_tokens = 3
    reference_model.save_pretrained(tmp_path / "inner")

    def body(model, _):
        assert model.config._attn_implementation == "eager"
        assert model.expert_server.exchange.local_experts == tuple(range(EXPERTS))
        assert model.generate(make_prompt(0, 4)).shape == (1, 7)
        assert_same_logits(model, top3_model, make_prompt(0, 4))

    top3_model = build_model("mixtral", num_experts_per_tok=3)
    run_with_model(1, tmp_path, body, subfolder="inner", attn_implementation="eager", num_experts_per_tok=3)


def test_saving_raises(checkpoint_directory, tmp_path):
    def body(model, _):
        for save in (
            lambda: model.save_pretrained(tmp_path),
            lambda: pickle.dumps(model.state_dict()),
            lambda: copy.deepcopy(model.model.layers[0].state_dict()),
            lambda: torch.save(model.state_dict(), io.BytesIO()),
            lambda: save_file(model.state_dict(), tmp_path / "model.safetensors"),
            lambda: pickle.dumps(model.expert_server),
            lambda: copy.deepcopy(model),
        ):
            with pytest.raises(RuntimeError, match="only some of its experts"):
                save()

    run_with_model(2, checkpoint_directory, body)
    assert not list(tmp_path.iterdir())


def change_tensor(directory, change):
    tensors = load_file(directory / "model.safetensors")
    key = next(key for key in tensors if "layers.1" in key and ".experts.6.w2" in key)
    changed = change(tensors.pop(key))
    save_file(tensors if changed is None else tensors | {key: changed}, directory / "changed")
    (directory / "changed").replace(directory / "model.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: build_model("llama").save_pretrained(directory), "has no experts"),
        (
            lambda directory: change_config(directory, quantization_config={"quant_method": "gptq"}),
            "is quantised",
        ),
        (lambda directory: change_config(directory, num_local_experts=4), "has 8 experts"),
        (lambda directory: change_config(directory, num_hidden_layers=4), "no weights for model.layers.3"),
        (lambda directory: change_tensor(directory, lambda _: None), "has 7 experts"),
        (lambda directory: change_tensor(directory, lambda tensor: tensor.to(torch.int8)), "is quantised"),
        (lambda directory: change_tensor(directory, lambda tensor: tensor[1:]), "for expert 6"),
        (lambda directory: (directory / "model.safetensors").unlink(), "Only safetensors"),
    ],
)
def test_an_invalid_checkpoint_fails_on_every_rank(corrupt, message, checkpoint_directory, tmp_path):
    directory = shutil.copytree(checkpoint_directory, tmp_path / "corrupted")
    corrupt(directory)
    for directories in ([directory, directory], [checkpoint_directory, directory]):
        assert all(message in str(error) for error in collect_load_errors(directories))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": [0, 1]}, "placement has shape (2,)"),
        ({"placement": [0] * 7 + [2]}, "placement[7] is 2"),
        ({"placement": [0.5] * 8}, "must list a rank"),
        ({"placement": [1] * 8}, "rank 1 has a different placement"),
        ({"dtype": torch.float64}, "must be bfloat16"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"device_map": "auto"}, "device="),
        ({"quantize": "fp4"}, "quantize is 'fp4'"),
        ({"quantize": "int8"}, "rank 1 has a different quantize"),
        ({"invariant": True}, "invariant"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_an_invalid_option_on_one_rank_fails_on_every_rank(options, message, checkpoint_directory):
    assert all(
        message in str(error) for error in collect_load_errors([checkpoint_directory] * 2, [{}, options])
    )


def test_memory_of_loading_and_an_uncaught_exception(checkpoint_directory, tmp_path):
    """Both need processes, which take seconds to import transformers."""
    large_model = build_model(
        "mixtral", hidden_size=256, intermediate_size=1024, num_local_experts=16, num_hidden_layers=6
    )
    expert_bytes_per_rank = (
        sum(tensor.nbytes for name, tensor in large_model.named_parameters() if ".experts." in name) / 2
    )
    for layout in ("original", "fused"):
        large_model.save_pretrained(tmp_path / layout, save_original_format=layout == "original")
    program = f"""
        from tokenferry._cli.bench.resident import measure_growth
        from tokenferry.transformers import from_pretrained
        from tokenferry.transformers import _scheduler

        _scheduler._EXIT_TIMEOUT_SECONDS = 1000  # the exception alone must end the rank
        group = tokenferry.Group.from_env()
        models = [from_pretrained({str(checkpoint_directory)!r}, group)]  # warm-up
        for layout in ("original", "fused"):
            model, _, peak = measure_growth(lambda: from_pretrained({str(tmp_path)!r} + "/" + layout, group))
            models.append(model)
            os.write(1, f"{{peak}}\\n".encode())
        group.barrier()
        if group.rank == 1:
            raise KeyError("injected")
        group.barrier()
    """
    result = run(make_launch_command(2, write_script(tmp_path, program)))
    ratios = [int(peak) / expert_bytes_per_rank for peak in result.stdout.split()]
    assert len(ratios) == 4, result.stderr
    assert all(0.9 < ratio <= 1.15 for ratio in ratios), ratios
    assert result.returncode == 1
    assert "KeyError: 'injected'" in result.stderr


def test_an_exiting_rank_keeps_serving_but_does_not_hang_a_barrier(checkpoint_directory, tmp_path):
    program = f"""
        import pytest, torch
        from tokenferry.transformers import from_pretrained
        from tokenferry.transformers import _scheduler

        _scheduler._EXIT_TIMEOUT_SECONDS = 3
        group = tokenferry.Group.from_env()
        model = from_pretrained({str(checkpoint_directory)!r}, group)
        if group.rank == 1:
            sys.exit()
        time.sleep(0.3)
        model(torch.tensor([[2, 3]]))
        with pytest.raises(tokenferry.PeerError):
            group.barrier()
        with pytest.raises(tokenferry.PeerError, match="rank 1.*its program ended"):
            model(torch.tensor([[2, 3]]))
    """
    run_checked(make_launch_command(2, write_script(tmp_path, program)))


def test_the_example(checkpoint_directory, reference_model, tmp_path):
    directory = shutil.copytree(checkpoint_directory, tmp_path / "model")
    word_tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}))
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, chat_template="w1 {{ messages[0].content }}"
    )
    tokenizer.save_pretrained(directory)
    prompts = ["w5 w6", "w7", "w8 w9 w10"]
    output = run_checked(
        [
            *make_launch_command(2, ROOT / "examples/generate.py"),
            "--model",
            directory,
            "--max-new-tokens",
            9,
            *prompts,
        ]
    )
    for text in prompts:
        tokens = reference_model.generate(torch.tensor([tokenizer.encode(f"w1 {text}")]), max_new_tokens=9)
        assert f"{text}\n{tokenizer.decode(tokens[0, -9:])}\n" in output


def test_the_benchmark_matches_the_baseline_logits(checkpoint_directory):
    sizes = ["--prompt-tokens", 8, "--batches", 1, 3, "--steps", 2, "--repeats", 1]
    output = run_checked(
        [
            sys.executable,
            "-m",
            "tokenferry",
            "bench",
            "--suite",
            "model",
            "--model",
            checkpoint_directory,
            *sizes,
        ]
    )
    assert output.count("transformers, all-reduce") == output.count("communicating") == 3
    assert "differ from the baseline's by 0.00%" in output
