"""The CAM calls, the MoE layer and transformers models on a GPU."""

import pytest
import torch
from checkpoints import MOE_FAMILIES, build_model, make_prompt
from support import make_launch_command, run_checked, run_on_threads, write_script

import tokenferry
from tokenferry import cam
from tokenferry.torch import MoE, SwiGLUExperts
from tokenferry.transformers import from_pretrained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def route_top2(x):
    weights, ids = x[:, :4].float().softmax(-1).topk(2)
    return ids, weights


@pytest.mark.parametrize("quantised", [False, True])
def test_cam_with_batches_that_grow(quantised):
    def run_rank(group):
        for token_counts in ([1, 65], [900, 0]):
            x = torch.empty(token_counts[group.rank], 40, device="cuda").uniform_(1, 2)
            ids, group_args = torch.randint(6, (len(x), 3), device="cuda"), (group, group.rank, group.size)
            layout = cam.get_dispatch_layout(ids, 6, group.size)
            rows, scales, *route, _ = cam.moe_dispatch_prefill(x, ids, None, *layout, *group_args, quantised)
            y = tokenferry.dequantize(rows, scales, "float32") if quantised else rows
            out = cam.moe_combine_prefill(y, ids, None, *route, *group_args)
            torch.testing.assert_close(out, 3 * x, rtol=0.02, atol=0)

    run_on_threads(2, run_rank)


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_layer_gradients_match_the_cpu(backend):
    def compute_gradients(device, backend=None):
        torch.manual_seed(0)
        exchange = tokenferry.Exchange(tokenferry.Group.from_env(), 4, 16, 2, 10, "float32", device)
        moe = MoE(exchange, route_top2, SwiGLUExperts(4, 16, 8).to(device))
        x = torch.randn(9, 16).to(device).requires_grad_()
        layer = torch.compile(moe, fullgraph=True, backend=backend) if backend else moe
        return torch.autograd.grad(layer(x).square().sum(), (x, *moe.parameters()))

    torch.testing.assert_close(
        compute_gradients("cuda", backend), compute_gradients("cpu"), check_device=False
    )


def test_two_process_gradients_match_the_cpu(tmp_path):
    source = """
        import torch
        from tokenferry.torch import MoE, SwiGLUExperts
        group = tokenferry.Group.from_env()

        def router(x):
            return x[:, :4].softmax(-1).topk(2)[::-1]

        def compute_gradients(device):
            torch.manual_seed(group.rank)
            exchange = tokenferry.Exchange(group, 4, 512, 2, 300, "float32", device)
            moe = MoE(exchange, router, SwiGLUExperts(2, 512, 8).to(device))
            x = torch.randn(300 - 295 * group.rank, 512).to(device).requires_grad_()
            return torch.autograd.grad(moe(x).square().sum(), (x, *moe.parameters()))

        actual, expected = compute_gradients("cuda"), compute_gradients("cpu")
        torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-3, atol=1e-4)
        print("passed")
    """
    assert run_checked(make_launch_command(2, write_script(tmp_path, source))).count("passed") == 2


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_logits_match_one_process(family, tmp_path):
    reference = build_model(family)
    reference.save_pretrained(tmp_path)

    def run_rank(group):
        model, ids = (
            from_pretrained(tmp_path, group, device="cuda"),
            make_prompt(group.rank, 5 + 6 * group.rank),
        )
        with model.expert_server:
            torch.testing.assert_close(
                model(ids.cuda()).logits.cpu(), reference(ids).logits, atol=1e-3, rtol=1e-3
            )

    run_on_threads(2, run_rank)
