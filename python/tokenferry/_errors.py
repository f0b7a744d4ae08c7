"""The exceptions for failures that other ranks cause."""

from collections.abc import Iterable


class PeerError(RuntimeError):
    """A call failed because of other ranks.

    If a peer passed an invalid argument or called `Exchange.refuse`, only that round fails. If a peer died or
    closed, the exchange or heap is no longer usable, and the survivors can call `Group.shrink`.

    Args:
        message: The description of the failure.
        ranks: The ranks that caused it.
    """

    ranks: list[int]
    """The ranks that caused the failure. It is empty if they are not known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class Timeout(PeerError):
    """A wait for other ranks exceeded the group's `timeout`.

    `ranks` lists the ranks that did not arrive. The exchange or heap is no longer usable.
    """


def format_abort_reason(reason: object) -> str:
    """Formats the reason that the peers of an aborted round receive, in valid UTF-8. It never raises."""
    try:
        text = f"{type(reason).__name__}: {reason}" if isinstance(reason, BaseException) else str(reason)
    except Exception:
        text = type(reason).__name__
    return text.encode(errors="replace").decode()
