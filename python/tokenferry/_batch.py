"""`Batch`: the result of a dispatch."""

from __future__ import annotations

from typing import Any

from tokenferry import _core
from tokenferry._interop.arrays import Array
from tokenferry._interop.payload import OutputConverter


class _LazyArray:
    """Converts a native field on first access. Creating a tensor costs as much as a small dispatch."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: Batch | None, owner: Any = None) -> Array:
        if batch is None:
            return self
        array = getattr(batch._native, self._name)
        value = batch.__dict__[self._name] = (
            None if array is None else batch._converter.convert_field(self._name, array)
        )
        return value


class Batch:
    """The N rows that a dispatch delivered to this rank's L experts, and the routing that `combine` needs.

    `Exchange.dispatch` creates it. With `expand=True` there is one row per (token, slot), ordered by local
    expert, source rank, token and slot. With `expand=False` there is one row per token that has an expert on
    this rank, ordered by source rank and token.

    In a static batch N is fixed in advance. Without a `stride`, the received rows come first, and the unused
    rows have `sources` of -1. The unused rows and scales are zero for torch tensors while gradients are
    enabled, and otherwise undefined.

    The arrays stay valid, and are never overwritten, for as long as they or any views of them are referenced,
    even after the exchange is closed.
    """

    rows: Array = _LazyArray()
    """`[N, H]`, the received tokens: of the exchange's dtype, or int8 or float8_e4m3fn if quantised. For a
    pair `(payload, scales)` it has the dtype and row shape of the payload. Padding rows are zero."""
    scales: Array = _LazyArray()
    """The float32 quantisation scales: `[N]` for int8 and `[N, ceil(H / 128)]` for fp8, unless `scale_layout`
    selects another layout. For a pair it has the dtype and row shape of the caller's scales. Otherwise
    None."""
    tokens_per_expert: Array = _LazyArray()
    """`[L]` int32, the number of (token, slot) pairs that selected each local expert. Padding is not
    counted."""
    sources: Array = _LazyArray()
    """`[N, 3]` int32, the source rank, token index and slot of each row. All three are -1 for padding, and
    the slot is -1 with `expand=False`."""
    weights: Array = _LazyArray()
    """`[N]` float32, the top-k weight of each row; 0 for padding. With `expand=False` it is `[N, K]`, with 0
    in the slots whose expert is on another rank."""
    expert_ids: Array = _LazyArray()
    """With `expand=False`: `[N, K]` int32, the local expert index of each slot, or -1 if its expert is not on
    this rank. Otherwise None."""
    ends: Array = _LazyArray()
    """With `expand=True`: `[L, R]` int32, the exclusive end offset in `rows` of the rows that each source
    rank sent to each local expert. Otherwise None."""
    rank_ends: Array = _LazyArray()
    """`[R, R]` int32. Entry `(i, j)` is the number of tokens that ranks 0 to `i` together sent to rank
    `j`."""
    straight_through: Array = None
    """For quantised torch rows, if some rank's `x` requires a gradient: `[N, H]` zeros of the exchange's
    dtype, which use no memory. Their gradient becomes that of `x`, as if it had not been quantised.
    `dequantize` uses them; a custom kernel takes them as an input of its autograd function. Otherwise
    None."""

    # Set by tokenferry._torch.
    _grad_flags = 0  # the gradients that some rank requires: the OR of ROWS_GRAD and WEIGHTS_GRAD
    _weights_alias: Array = None  # the autograd edge from combine to the weights of the dispatch
    _saved_ids: Any = None  # under saved-tensor hooks, detects a recomputation with other ids
    _route_args: tuple[Any, ...] | None = None  # under torch.compile, replaces `_native`

    def __init__(self, native: _core.Batch, converter: OutputConverter) -> None:
        self._native = native
        self._converter = converter

    @property
    def incomplete(self) -> Array:
        """With `mask_lost=True`: `[T]` bool, whether each of this rank's tokens has a masked expert.

        Every `combine` of the batch updates it. Without `mask_lost` it is None.
        """
        flags = self._native.incomplete
        return None if flags is None else self._converter.framework.borrow_native(flags)

    def route(self) -> Batch:
        """Returns the routing metadata alone, so that the memory of the rows can be freed. Local.

        Returns:
            A copy of this batch whose `rows` and `scales` are None. Every call that takes a batch accepts it.
        """
        route = Batch(self._native.route(), self._converter)
        route.__dict__.update(
            self.__dict__, _native=route._native, rows=None, scales=None, straight_through=None
        )
        return route

    def _replace_rows(self, native: _core.Batch, converter: OutputConverter) -> Batch:
        """Wraps the result of a redispatch, which inherits this batch's autograd state."""
        batch = Batch(native, converter)
        batch._saved_ids = self._saved_ids
        if self._grad_flags:
            batch._grad_flags = self._grad_flags
            batch._weights_alias, batch.weights = self._weights_alias, self.weights
        return batch


def get_native_batch(batch: Batch) -> _core.Batch:
    if not isinstance(batch, Batch):
        raise TypeError(f"batch is a {type(batch).__name__}, but must be what dispatch returned")
    if batch._route_args is not None:
        raise ValueError(
            "batch was created under torch.compile: only combine accepts it, with no keyword but bias"
        )
    return batch._native
