"""`ReadOnlySettings`: rejects assignments that would be stored, but have no effect."""

from typing import Any, ClassVar


class ReadOnlySettings:
    """A base class whose `_SETTINGS` cannot be assigned. The constructor stores them through `vars(self)`."""

    _SETTINGS: ClassVar[frozenset[str]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._SETTINGS:
            raise AttributeError(
                f"{name} cannot be changed after the {type(self).__name__} is created: create another one"
            )
        super().__setattr__(name, value)
