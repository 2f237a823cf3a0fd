"""Records what a job computed, and compares two runs. Standard library only."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._recorder import enabled, flush, record, record_lazy, reset, set_default_tolerance, set_enabled
from ._tolerance import Tolerance

if TYPE_CHECKING:
    from . import compare, derive
    from ._reading import RecordError

__all__ = [
    "RecordError",
    "Tolerance",
    "compare",
    "derive",
    "enabled",
    "flush",
    "record",
    "record_lazy",
    "reset",
    "set_default_tolerance",
    "set_enabled",
]


def __getattr__(name: str) -> Any:
    """A job that only records does not pay for importing the comparison."""
    if name in ("compare", "derive"):
        return importlib.import_module(f".{name}", __name__)
    if name == "RecordError":
        return importlib.import_module("._reading", __name__).RecordError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
