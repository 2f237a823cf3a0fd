"""How far a value may move."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Tolerance(NamedTuple):
    """A value passes if |actual - expected| <= atol + rtol * |expected|."""

    rtol: float = 0.0
    atol: float = 1e-12
    note: str = ""

    def allowed(self, magnitude: float) -> float:
        return self.atol + (self.rtol * magnitude if self.rtol and magnitude else 0.0)  # inf * 0 is NaN

    def updated(self, rtol: Any = None, atol: Any = None, note: Any = None) -> Tolerance:
        """This tolerance with the parts that are not None replaced."""
        return Tolerance(
            self.rtol if rtol is None else limit("rtol", rtol),
            self.atol if atol is None else limit("atol", atol),
            self.note if note is None else str(note),
        )

    def updated_from(self, other: Any) -> Tolerance:
        """The same, given None, or a dict or an object with any of rtol, atol and note."""
        if other is None:
            return self
        if isinstance(other, Mapping):
            if unknown := [key for key in other if key not in self._fields]:
                raise ValueError(f"a tolerance has rtol, atol and note, but no {unknown[0]!r}")
            return self.updated(**other)
        if not any(hasattr(other, field) for field in self._fields):
            raise TypeError(f"a tolerance is a dict or an object with rtol, atol and note, not {other!r}")
        return self.updated(*(getattr(other, field, None) for field in self._fields))


def limit(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and float(value) >= 0:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{name} must be a number that is 0 or more, not {value!r}")
