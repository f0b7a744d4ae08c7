"""`Lockstep`: all ranks of an exchange in one process, driven by one thread."""

from collections.abc import Sequence
from typing import Any

from tokenferry import _core
from tokenferry._batch import Batch, get_native_batch
from tokenferry._exchange import OPTION_NAMES, make_exchange_options
from tokenferry._interop import arguments as _arguments
from tokenferry._interop import devices as _devices
from tokenferry._interop.arrays import Array, get_framework, make_weights_view, view
from tokenferry._interop.payload import Quantize, Tokens, convert_payload
from tokenferry._interop.tensor_checks import check_not_traced
from tokenferry._settings import ReadOnlySettings


class Lockstep(ReadOnlySettings):
    """Runs all ranks of an exchange from one thread.

    It runs the same protocol as separate ranks, and gives the same results as ranks that use the same `way`.
    Its calls take and return lists with one entry per rank, so none of them is collective. On a GPU all ranks
    share the device, and whole rounds can be captured in a CUDA graph. It has no asynchronous calls and no
    gradients.

    Args:
        size: R, the number of ranks.
        *arguments: The positional arguments of `Exchange` after `group`, starting with `num_experts`.
        **options: The keyword arguments of `Exchange`.

    Raises:
        ValueError: An argument is out of range.
        TypeError: An argument has the wrong type, or is not an option of `Exchange`.
    """

    _SETTINGS = OPTION_NAMES | {"size"}

    size: int
    """R, the number of ranks."""

    def __init__(self, size: int, *arguments: Any, **options: Any) -> None:
        self._native = _core.Lockstep(size, make_exchange_options(*arguments, **options))
        self._gpu = self._native.gpu
        self._stream = _devices.make_stream_getter(self._gpu)
        vars(self)["size"] = size

    def dispatch(
        self,
        x: Sequence[Tokens],
        topk_ids: Sequence[Array],
        topk_weights: Sequence[Array] | None = None,
        quantize: Quantize = None,
        align: int = 1,
        *,
        expand: bool = True,
        static: bool = False,
    ) -> list[Batch]:
        """Runs `Exchange.dispatch` for all ranks.

        Args:
            x: For each rank, `[T, H]` of the exchange's dtype, or a pair `(payload, scales)`.
            topk_ids: For each rank, `[T, K]` int32 or int64, the expert of each slot; -1 skips the slot.
            topk_weights: For each rank, `[T, K]` floats, the weights that `combine` applies. None means all
                ones.
            quantize: None, `"int8"`, `"fp8"` or `"fp8_pow2"`, as for `Exchange.dispatch`.
            align: Pad each expert's rows to a multiple of this.
            expand: True gives one row per (token, slot), and False one per (token, rank).
            static: Size the batches for the worst case, so that the call never synchronises with the GPU.

        Returns:
            The batch of each rank.

        Raises:
            ValueError: A list does not have R entries, or a shape, an expert id or an option is invalid.
            TypeError: An argument has the wrong type or dtype.
        """
        payloads = self._convert_payloads(x)
        weights = () if topk_weights is None else topk_weights
        batches = self._native.dispatch(
            [(rows, scales) for _, rows, scales in payloads],
            _arguments.convert_quantization(quantize),
            [view("topk_ids", ids, self._gpu) for ids in topk_ids],
            [make_weights_view("topk_weights", array, self._gpu) for array in weights],
            _arguments.check_integer("align", align),
            bool(expand),
            bool(static),
            self._stream(),
            any(converter.framework.needs_zero_unused_rows() for converter, _, _ in payloads),
        )
        return [Batch(batch, converter) for batch, (converter, _, _) in zip(batches, payloads, strict=True)]

    def redispatch(
        self, x: Sequence[Tokens], batches: Sequence[Batch], quantize: Quantize = None
    ) -> list[Batch]:
        """Runs `Exchange.redispatch` for all ranks.

        Args:
            x: For each rank, `[T, H]` of the exchange's dtype, or a pair `(payload, scales)`.
            batches: The result of the dispatch whose routing is reused.
            quantize: None, `"int8"`, `"fp8"` or `"fp8_pow2"`, as for `Exchange.dispatch`.

        Returns:
            The new batch of each rank.

        Raises:
            ValueError: A list does not have R entries, or a shape is invalid.
            TypeError: An argument has the wrong type or dtype.
        """
        payloads = self._convert_payloads(x)
        results = self._native.redispatch(
            [(rows, scales) for _, rows, scales in payloads],
            _arguments.convert_quantization(quantize),
            list(map(get_native_batch, batches)),
            self._stream(),
            any(converter.framework.needs_zero_unused_rows() for converter, _, _ in payloads),
        )
        return [Batch(batch, converter) for batch, (converter, _, _) in zip(results, payloads, strict=True)]

    def combine(self, y: Sequence[Array], batches: Sequence[Batch]) -> list[Array]:
        """Runs `Exchange.combine` for all ranks.

        Args:
            y: For each rank, `[N, H]` of the exchange's dtype, the output of its experts.
            batches: The result of `dispatch` or `redispatch`.

        Returns:
            For each rank, `[T, H]` of the exchange's dtype, the weighted sum for each of its tokens.

        Raises:
            ValueError: A list does not have R entries, or a shape is invalid.
            TypeError: An argument has the wrong type or dtype.
        """
        check_not_traced()
        views = [view("y", rows, self._gpu) for rows in y]
        outs = self._native.combine(views, list(map(get_native_batch, batches)), self._stream())
        return [get_framework("y", rows).from_native(out) for out, rows in zip(outs, y, strict=True)]

    def empty_like(self, rank: int, batch: Batch) -> Array:
        """Allocates a buffer for the output of one rank's experts, as `Exchange.empty_like` does.

        Args:
            rank: The rank, from 0 to R - 1.
            batch: That rank's batch.

        Returns:
            Uninitialised `[N, H]` of the exchange's dtype.
        """
        rows = self._native.empty_like(rank, get_native_batch(batch), self._stream())
        return batch._converter.framework.from_native(rows)

    def check(self) -> None:
        """Waits for the current stream, and raises any deferred GPU error.

        Raises:
            ValueError: A kernel found an invalid argument, such as an expert id out of range.
        """
        self._native.check(self._stream())

    def _convert_payloads(self, x: Sequence[Tokens]) -> list[Any]:
        check_not_traced()
        return [convert_payload(tokens, self._gpu) for tokens in x]
