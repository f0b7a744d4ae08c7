"""Expert-parallel inference and training for Mixture-of-Experts models of Hugging Face transformers."""

from typing import TYPE_CHECKING, Any

from tokenferry._extras import require_extra

with require_extra(__name__, "transformers"):
    from tokenferry.transformers._load import from_pretrained
    from tokenferry.transformers._server import ExpertServer

if TYPE_CHECKING:
    from tokenferry.transformers._trainer import Trainer

__all__ = ["ExpertServer", "Trainer", "from_pretrained"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenferry.transformers._trainer import Trainer  # deferred: a slow import that inference never needs

    return Trainer
