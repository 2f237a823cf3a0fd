"""How far apart two tensors are, judged from their sketches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

Sketch = Mapping[str, Any]


def mismatch(expected: Sketch, actual: Sketch) -> str | None:
    """A difference that no tolerance excuses."""
    for key in ("error", "shape", "dtype"):
        if expected.get(key) != actual.get(key):
            return f"its {key} is {actual.get(key)}, not {expected.get(key)}"
    if not math.isclose(expected.get("irregular", 0.0), actual.get("irregular", 0.0), rel_tol=1e-9):
        return "its NaNs or infinities are not the same"
    return None


def relative_error(expected: Sketch, actual: Sketch, allowance: float = 0.0) -> float:
    """An estimate of (|actual - expected| - allowance) / |expected|, in the 2-norm.

    The square of each random projection of a tensor is on average the square of its norm.
    """
    if "projections" not in expected:
        return 0.0
    distance = math.dist(expected["projections"], actual["projections"]) / math.sqrt(
        len(actual["projections"])
    )
    distance = max(distance, abs(expected["norm"] - actual["norm"]))
    if distance <= allowance:
        return 0.0
    error = (distance - allowance) / expected["norm"] if expected["norm"] else math.inf
    return math.inf if math.isnan(error) else float(error)
