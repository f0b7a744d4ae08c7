"""`Pending`: the handle of an asynchronous call."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tokenferry import _core

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """The handle of an asynchronous call, such as `Exchange.dispatch_async`.

    The call's input arrays may already be modified. A rank may wait for its handles in any order, or drop
    them without waiting: that blocks no peer.
    """

    __slots__ = ("_convert", "_native", "_result", "_stream")

    def __init__(
        self,
        native: _core.PendingBatch | _core.PendingArray,
        stream: Callable[[], int],
        convert: Callable[[Any], Result],
    ) -> None:
        self._native = native
        self._stream = stream
        self._convert: Any = convert
        self._result: Result | None = None

    def wait(self) -> Result:
        """Waits for the call to complete. Local.

        Calls that were started earlier complete first. Calling it again returns the same result, or raises
        the same error.

        Returns:
            The `Batch` of a dispatch or redispatch, or the `[T, H]` array of a combine. On a GPU it is ready
            to use on the current stream.

        Raises:
            ValueError: The ranks disagreed on an option of this round, or this rank's input was invalid.
            PeerError: Another rank failed this round.
        """
        native = self._native.wait(self._stream())
        if self._result is None:
            self._result = self._convert(native)
            self._convert = None  # it may hold the call's inputs
        return self._result

    def _append_step(self, step: Callable[[Result], Result]) -> None:
        """Makes `wait` return `step(result)`."""
        convert = self._convert
        self._convert = lambda native: step(convert(native))
