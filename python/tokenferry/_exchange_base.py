"""The part of an exchange that owns the native object. `Exchange` and the torch modules build on it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from tokenferry import _core
from tokenferry._batch import Batch
from tokenferry._errors import format_abort_reason
from tokenferry._group import Group
from tokenferry._interop import devices as _devices
from tokenferry._interop.arrays import Array
from tokenferry._interop.call_arguments import (
    LayoutOptions,
    ReduceOptions,
    convert_combine_args,
    convert_dispatch_args,
    convert_redispatch_args,
)
from tokenferry._interop.payload import Quantize, Tokens
from tokenferry._pending import Pending

EXCHANGES: weakref.WeakValueDictionary[int, ExchangeBase] = weakref.WeakValueDictionary()
"""The live exchanges by `_key`. A compiled graph passes the key, because it cannot pass the object."""
_keys = itertools.count()


class _ClosedExchange:
    """Replaces the native exchange after `close`, so that its memory can be freed."""

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("this exchange is closed")

    def close(self, stream: int) -> None:
        pass


_CLOSED: Any = _ClosedExchange()


class ExchangeBase:
    """Converts arguments and calls the native exchange. It records nothing for autograd.

    The `round_flags` of a call are bits that the round ORs over all ranks. Autograd uses them to agree on
    which gradients are required. With `is_async`, a call returns a `Pending`. With `zero_unused_rows`, a
    static batch has zeros in its unused rows.
    """

    group: Group
    dtype: str
    local_experts: tuple[int, ...]

    def __init__(self, group: Group, options: _core.ExchangeOptions) -> None:
        self._native = _core.Exchange(group._native, options)
        self._gpu = self._native.gpu
        self._stream = _devices.make_stream_getter(self._gpu)
        self._max_in_flight = options.max_in_flight
        self._key = next(_keys)
        EXCHANGES[self._key] = self
        self._last_backward = [
            -1,
            -1,
        ]  # autograd's task id, and the call's round, of the latest backward round
        vars(self).update(
            group=group, dtype=options.dtype.name, local_experts=tuple(self._native.local_experts)
        )

    def __copy__(self) -> ExchangeBase:
        """An exchange is a connection to the peers, so copies of a model share it."""
        return self

    def __deepcopy__(self, memo: Any) -> ExchangeBase:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Exchange cannot be pickled: save the state_dict of the module that holds it")

    def _dispatch(
        self,
        x: Tokens,
        ids: Array,
        weights: Array | None,
        quantize: Quantize,
        align: int,
        expand: bool,
        static: bool,
        layout_options: LayoutOptions | None = None,
        is_async: bool = False,
        round_flags: int = 0,
        zero_unused_rows: bool = False,
    ) -> Any:
        # `_convert_or_abort`, inlined: forwarding *args would add measurably to a small dispatch.
        try:
            converter, arguments = convert_dispatch_args(
                self._gpu,
                self._stream(),
                x,
                ids,
                weights,
                quantize,
                align,
                expand,
                static,
                round_flags,
                layout_options,
                zero_unused_rows,
            )
        except Exception as error:
            self._abort_round(error)
            raise
        if not is_async:
            return Batch(self._native.dispatch(*arguments), converter)
        return Pending(
            self._native.dispatch_async(*arguments), self._stream, lambda native: Batch(native, converter)
        )

    def _redispatch(
        self,
        x: Tokens,
        batch: Batch,
        quantize: Quantize,
        is_async: bool = False,
        round_flags: int = 0,
        zero_unused_rows: bool = False,
    ) -> Any:
        converter, arguments = self._convert_or_abort(convert_redispatch_args, x, batch, quantize)
        arguments += round_flags, zero_unused_rows
        if not is_async:
            return batch._replace_rows(self._native.redispatch(*arguments), converter)
        pending, route = (
            self._native.redispatch_async(*arguments),
            batch.route(),
        )
        return Pending(pending, self._stream, lambda native: route._replace_rows(native, converter))

    def _combine(
        self,
        y: Array,
        batch: Batch,
        reduce_options: ReduceOptions | None = None,
        is_async: bool = False,
        round_flags: int | None = None,
    ) -> Any:
        """`round_flags` is None unless the caller records the call for autograd."""
        framework, arguments = self._convert_or_abort(
            convert_combine_args, y, batch, round_flags, reduce_options
        )
        out = reduce_options and reduce_options[2]
        if is_async:
            convert = framework.from_native if out is None else lambda _: out
            return Pending(self._native.combine_async(*arguments), self._stream, convert)
        result = self._native.combine(*arguments)
        return framework.from_native(result) if out is None else out

    def _convert_or_abort(self, convert: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `convert(gpu, stream, *arguments)`. If that raises, aborts the round first."""
        try:
            return convert(self._gpu, self._stream(), *arguments)
        except Exception as error:
            self._abort_round(error)
            raise

    def _abort_round(self, reason: object) -> None:
        """Aborts the next round, so that the peers raise `PeerError` and do not wait for this rank."""
        self._native.refuse(format_abort_reason(reason), self._stream())

    def _is_closed(self) -> bool:
        return self._native is _CLOSED

    def _close(self) -> None:
        native, self._native = self._native, _CLOSED
        native.close(self._stream())
