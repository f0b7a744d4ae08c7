"""The custom operators, and layers under torch.compile."""

import pytest
import torch
from dense_reference import make_exchange, make_inputs, make_leaves
from support import make_launch_command, run_checked, write_script

import tokenferry
from tokenferry._torch import custom_ops as _custom_ops


@pytest.mark.parametrize("expand", [True, False])
def test_opcheck(expand):
    exchange = make_exchange(tokenferry.Group.from_env())
    x, ids, weights, target = make_inputs([6])[0][0]
    batch = exchange.dispatch(x, ids, weights, expand=expand)
    key, options = exchange._key, (1, expand, False)
    rows, row_weights = batch.rows.clone(), batch.weights.clone()
    remote_slots = None if expand else batch.expert_ids < 0
    tables = [torch.from_numpy(array.to_numpy()) for array in exchange._native.export_route(batch._native)]
    for operator, arguments in [
        (
            _custom_ops.dispatch_op,
            (None, *make_leaves(x), None, ids, *make_leaves(weights), None, *options, 5, 1),
        ),
        (_custom_ops.dispatch_op, (None, x, None, ids, None, "int8", *options, 5, 1)),
        (_custom_ops.dispatch_op, (None, ids, weights, ids, None, None, *options, 5, 1)),
        (
            _custom_ops.combine_op,
            (*make_leaves(rows, target), None, key, *make_leaves(row_weights), *tables, 6, *options),
        ),
        (_custom_ops.dispatch_backward_op, (rows, row_weights, remote_slots, *tables, 3, 6, *options)),
        (_custom_ops.combine_backward_op, (target, rows, *tables, 6, *options)),
    ]:
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        if operator is not _custom_ops.dispatch_op:  # its tables contain the round, so two runs differ
            checks.append("test_aot_dispatch_dynamic")
        assert set(torch.library.opcheck(operator, (key, *arguments), test_utils=checks).values()) == {
            "SUCCESS"
        }


@pytest.mark.timeout(600)
def test_two_ranks_compile_with_fullgraph(tmp_path):
    source = """
        import torch
        from dense_reference import *
        exchange = make_exchange(tokenferry.Group.from_env())
        rank = exchange.group.rank
        for run, backend in ((run_checkpointed_layer, "inductor"), (run_layer, "aot_eager")):
            compiled = torch.compile(run, fullgraph=True, backend=backend)
            batches = [[3, 5], [3, 5]] if backend == "inductor" else [[3, 5], [0, 9], [4, 0]]
            for seed, tokens in enumerate(batches):
                assert_gradients_match(exchange, tokens, compiled, layer_count=2, seed=seed)

        torch.compiler.reset()
        for options in ({}, {"expand": False}, {"static": True}):  # rank 0 runs in eager mode
            run = torch.compile(run_layer, fullgraph=True, backend="aot_eager") if rank else run_layer
            assert_gradients_match(exchange, [3, 5], run, **options)
        run = torch.compile(run_layer, fullgraph=True) if rank else run_layer
        assert_gradients_match(exchange, [3, 5], run, layer_count=2)

        inputs, matrices = make_inputs([3, 5])
        x, ids, weights, target = inputs[rank]
        (x,) = make_leaves(x) if rank else (x,)
        out = compiled(exchange, x, ids, weights, matrices[list(exchange.local_experts)])
        (out * target).sum().backward()
        if rank:
            torch.testing.assert_close(x.grad, compute_expected_gradients(inputs, matrices)[0][1][0])

        @torch.compile(fullgraph=True)
        def serve(x):
            batch = exchange.dispatch(x, ids, weights, "fp8")
            return x + 1 if rank == 0 else batch.scales

        rows_before = exchange.rows_per_expert().sum()
        with torch.no_grad():
            serve(x)
        expected_rows = sum((ids >= 0).sum() for _, ids, _, _ in inputs)
        assert exchange.rows_per_expert().sum() - rows_before == expected_rows
        print("passed")
    """
    assert (
        run_checked(make_launch_command(2, write_script(tmp_path, source)), timeout=580).count("passed") == 2
    )
