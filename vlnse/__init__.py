"""Snapshot ensembles for vision-and-language navigation. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlnse.api.navigator import load
    from vlnse.api.notebook import evaluate, find_ensemble, open_features, open_split, score, train
    from vlnse.base.errors import InputError

__version__ = "0.3.0.dev0"
__all__ = ["InputError", "evaluate", "find_ensemble", "load", "open_features", "open_split", "score", "train"]
_HOMES = {"load": "api.navigator", "InputError": "base.errors"}


def __getattr__(name: str) -> Any:
    """Each is imported on first use, so that `import vlnse` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'vlnse' has no attribute {name!r}")
    return getattr(import_module(f"vlnse.{_HOMES.get(name, 'api.notebook')}"), name)
