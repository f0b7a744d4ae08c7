"""Invalid Python arguments raise on every rank, and the next round works."""

import ctypes
import inspect
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from support import assert_round_works, make_small_exchange, run_on_threads

import tokenferry
from tokenferry import Exchange, PeerError


def assert_both_ranks_raise(group, valid, invalid, error, message):
    with pytest.raises(error if group.rank == 1 else PeerError, match=message) as raised:
        (invalid if group.rank == 1 else valid)()
    assert group.rank == 1 or raised.value.ranks == [1]


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"x": [[0.0] * 3] * 2}, TypeError, "x is a list"),
        ({"x": np.zeros((2, 3))}, TypeError, "x is float64"),
        ({"x": np.zeros((2, 3), ">f4")}, TypeError, "x is >f4"),
        ({"x": np.zeros((2, 3), np.uint16)}, TypeError, "x is uint16"),
        ({"x": torch.zeros(2, 3).half()}, TypeError, "x is float16, but must be float32"),
        ({"x": np.zeros(6, np.float32)}, ValueError, r"x has shape \(6,\)"),
        ({"x": np.zeros((2, 4), np.float32)}, ValueError, r"x has shape \(2, 4\)"),
        ({"x": torch.zeros(2, 3, device="meta")}, ValueError, "x is on meta"),
        (
            {"x": (torch.zeros(2, 2, requires_grad=True), torch.zeros(2, 1))},
            ValueError,
            "a payload or its scales requires a gradient",
        ),
        ({"topk_ids": np.zeros((2, 2), np.float32)}, TypeError, "topk_ids is float32"),
        ({"topk_ids": np.full((2, 2), 2**32 + 1)}, ValueError, "id 4294967297 at token 0, slot 0"),
        ({"topk_weights": np.ones((2, 2), np.int32)}, TypeError, "topk_weights is int32"),
        ({"topk_weights": np.ones((2, 1))}, ValueError, "topk_weights has shape"),
        ({"align": 2.0}, TypeError, "align is 2.0"),
        ({"align": 2**70}, ValueError, "align is 1180591620717411303424"),
        ({"quantize": "é" * 300}, ValueError, "quantize is 'éé"),
    ],
)
def test_invalid_dispatch_arguments(overrides, error, message):
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        valid = {"x": x, "topk_ids": ids}
        assert_both_ranks_raise(
            group,
            lambda: exchange.dispatch(**valid),
            lambda: exchange.dispatch(**valid | overrides),
            error,
            message,
        )
        assert_round_works(exchange, x, ids)

    run_on_threads(2, run_rank)


@pytest.mark.parametrize(
    ("invalid", "error", "message"),
    [
        (lambda exchange, batch: exchange.combine(batch.rows, None), TypeError, "batch is a NoneType"),
        (lambda exchange, batch: exchange.combine(None, batch), TypeError, "y is a NoneType"),
        (
            lambda exchange, batch: exchange.combine(batch.rows[1:], batch),
            ValueError,
            r"y has shape \(3, 3\)",
        ),
        (lambda exchange, batch: exchange.notify_dispatch(batch), TypeError, "layout is a Batch"),
        (
            lambda exchange, _: exchange.notify_dispatch(tokenferry.dispatch_layout(np.array([[0]]), 5, 2)),
            ValueError,
            "layout is for 5 experts",
        ),
    ],
)
def test_invalid_combine_or_notify_arguments(invalid, error, message):
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        batch = exchange.dispatch(x, ids)
        assert_both_ranks_raise(
            group,
            lambda: exchange.combine(batch.rows, batch),
            lambda: invalid(exchange, batch),
            error,
            message,
        )
        np.testing.assert_array_equal(exchange.combine(batch.rows, batch), 2 * x)

    run_on_threads(2, run_rank)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"hidden": "8"}, TypeError, "hidden is '8'"),
        ({"hidden": 0}, ValueError, "hidden is 0"),
        ({"dtype": np.float64}, TypeError, "dtype is float64"),
        ({"device": "tpu"}, ValueError, "device is tpu"),
        ({"placement": [0]}, ValueError, "placement has 1 entries"),
        ({"placement": []}, ValueError, "placement is empty"),
        ({"placement": {0: 1, 1: 0}}, TypeError, "placement is a dict"),
        ({"way": "fast"}, ValueError, "way is 'fast'"),
        ({"simd": "mmx"}, ValueError, 'simd is "mmx"'),
    ],
)
def test_invalid_exchange_options(overrides, error, message):
    def run_rank(group):
        valid = {"num_experts": 2, "hidden": 8, "topk": 1, "max_tokens": 1}
        assert_both_ranks_raise(
            group,
            lambda: Exchange(group, **valid),
            lambda: Exchange(group, **valid | overrides),
            error,
            message,
        )
        assert_round_works(*make_small_exchange(group))

    run_on_threads(2, run_rank)


@pytest.mark.parametrize("way", ["staged", "direct"])
@pytest.mark.parametrize("invalid_id", [8, 9, -2, 2**32 + 1])
def test_out_of_range_id_is_reported_and_writes_nothing(invalid_id, way):
    def run_rank(group):
        exchange = Exchange(group, 8, 3, 2, 2, "float32", way=way)
        x, ids = np.ones((2, 3), np.float32), np.array([[0, 7], [1, 4]])
        freed_address = exchange.dispatch(x, ids).rows.ctypes.data
        assert_both_ranks_raise(
            group,
            lambda: exchange.dispatch(-x, ids),
            lambda: exchange.dispatch(-x, np.array([[0, 7], [invalid_id, 4]])),
            ValueError,
            f"expert id {invalid_id} at token 1, slot 0",
        )
        assert ctypes.string_at(freed_address, 48) == np.ones(12, np.float32).tobytes()
        group.barrier()
        assert_round_works(exchange, x, ids)

    run_on_threads(2, run_rank)


def test_too_many_tokens_error_names_the_count_and_max_tokens():
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        token_count = [5, 1][group.rank]
        with pytest.raises(
            [ValueError, PeerError][group.rank], match="0 passed 5 tokens, but max_tokens is 4"
        ):
            exchange.dispatch(x[[0] * token_count], ids[[0] * token_count])
        assert_round_works(exchange, x, ids)

    run_on_threads(2, run_rank)


def test_refuse_aborts_the_round_for_the_peers():
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        if group.rank == 1:
            exchange.refuse("the router failed")
        else:
            with pytest.raises(PeerError, match="rank 1 aborted the round: the router failed"):
                exchange.dispatch(x, ids)
        assert_round_works(exchange, x, ids)

    run_on_threads(2, run_rank)


def test_timeout_names_the_rank_operation_and_round():
    timed_out = threading.Event()

    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        if group.rank == 1:
            return timed_out.wait(20)
        with pytest.raises(tokenferry.Timeout, match=r"dispatch in round 1 .* rank 1 .* 0\.5 s") as raised:
            exchange.dispatch(x, ids)
        timed_out.set()
        return pickle.loads(pickle.dumps(raised.value))

    error = run_on_threads(2, run_rank, timeout=0.5)[0]
    assert isinstance(error, PeerError)
    assert error.ranks == [1]


def test_late_rank_within_the_timeout_is_not_an_error():
    def run_rank(group):
        arguments = make_small_exchange(group)
        time.sleep(2 * group.rank)
        assert_round_works(*arguments)

    run_on_threads(2, run_rank, timeout=5)


def test_closing_a_group_closes_its_exchanges():
    with tokenferry.Group.from_env() as group:
        assert (group.rank, group.size) == (0, 1)
        exchange, x, ids = make_small_exchange(group)
    for call in (group.barrier, lambda: exchange.dispatch(x, ids), lambda: make_small_exchange(group)):
        with pytest.raises(RuntimeError, match="closed"):
            call()


@pytest.mark.parametrize(("name", "value"), [("WORLD_SIZE", "many"), ("TOKENFERRY_TRANSPORT", "unknown")])
def test_invalid_environment_variable_raises(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        tokenferry.Group.from_env()


class Unprintable:
    def __str__(self):
        raise KeyError


@pytest.mark.parametrize(
    ("reason", "text"),
    [
        (KeyError("router"), "KeyError: 'router'"),
        (7, "7"),
        ("a\udc80", r"a\?"),
        (Unprintable(), "Unprintable"),
    ],
)
def test_refuse_takes_any_reason(reason, text):
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        if group.rank == 1:
            exchange.refuse(reason)
        else:
            with pytest.raises(PeerError, match=f"aborted the round: {text}"):
                exchange.dispatch(x, ids)
        assert_round_works(exchange, x, ids)

    run_on_threads(2, run_rank, timeout=5)


@pytest.mark.parametrize("option", ["static_rows", "stride", "scale_layout", "static", "expand", "by_rank"])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_an_option_without_a_truth_value_raises_on_every_rank(option, convert):
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        batch, options = exchange.dispatch(convert(x), ids), {option: np.ones(2)} if group.rank == 1 else {}
        call, arguments = (
            (exchange.combine, (batch.rows, batch))
            if option == "by_rank"
            else (exchange.dispatch, (convert(x), ids))
        )
        with pytest.raises((ValueError, TypeError) if group.rank == 1 else PeerError):
            call(*arguments, **options)
        assert_round_works(exchange, x, ids)

    run_on_threads(2, run_rank, timeout=5)


def test_settings_are_read_only():
    group = tokenferry.Group.from_env()
    options = list(inspect.signature(tokenferry.Exchange).parameters)[1:]
    for owner, names in [
        (make_small_exchange(group)[0], [*options, "group", "local_experts"]),
        (tokenferry.Lockstep(1, 1, 1, 1, 1), [*options, "size"]),
        (tokenferry.Heap(group, 4096), ["group", "nbytes", "device"]),
        (group, ["rank", "size", "timeout", "warn_after"]),
    ]:
        for name in names:
            with pytest.raises(AttributeError):
                setattr(owner, name, 1)
