"""The layout options of dispatch, and the keyword arguments of combine."""

import numpy as np
import pytest
from support import assert_round_works, make_small_exchange, run_on_threads

from tokenferry import PeerError


def test_stride_with_column_major_scales():
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        packed = exchange.dispatch(x, ids, quantize="fp8_pow2")
        columns = exchange.dispatch(x, ids, quantize="fp8_pow2", stride=5, scale_layout="columns")
        ue8m0 = exchange.dispatch_async(x, ids, quantize="fp8_pow2", stride=5, scale_layout="ue8m0").wait()
        assert (columns.rows.shape, columns.scales.shape) == ((5, 3), (1, 5))
        np.testing.assert_array_equal(columns.scales[:, :4], packed.scales.T)
        np.testing.assert_array_equal(2.0 ** (ue8m0.scales[:, :4] - 127), packed.scales.T)
        assert packed.rank_ends.tolist() == [[2, 2], [4, 4]]
        assert len(exchange.dispatch(x, ids, static_rows=7).rows) == 7

    run_on_threads(2, run_rank)


def test_combine_with_weights_biases_and_out():
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group, invariant=True)
        batch, out, weights = exchange.dispatch(x, ids), np.empty_like(x), np.full(ids.shape, 3.0)
        assert exchange.combine(batch.rows, batch, topk_weights=weights, bias=(x, x), out=out) is out
        np.testing.assert_array_equal(out, 8 * x)
        assert exchange.combine_async(batch.rows, batch, out=out, by_rank=True).wait() is out
        np.testing.assert_array_equal(out, 2 * x)

    run_on_threads(2, run_rank)


def test_invalid_options_raise_on_the_peers():
    def run_rank(group):
        exchange, x, ids = make_small_exchange(group)
        batch, is_invalid = exchange.dispatch(x, ids), group.rank == 1
        with pytest.raises(ValueError if is_invalid else PeerError, match="scale_layout is 'tiles'"):
            exchange.dispatch(x, ids, scale_layout="tiles" if is_invalid else "rows")
        with pytest.raises(ValueError if is_invalid else PeerError, match="contiguous"):
            exchange.combine(batch.rows, batch, out=np.empty_like(x, order="F" if is_invalid else "C"))
        assert_round_works(exchange, x, ids)

    run_on_threads(2, run_rank)
