"""The projections of a numpy array, which are the same whether or not torch is loaded."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ._projections import COLUMNS, PROJECTIONS, ROWS_AT_A_TIME


def sketch_array(array: Any) -> dict[str, Any]:
    numpy = sys.modules["numpy"]
    values = array.reshape(-1)
    if values.dtype.kind == "c":
        values = numpy.stack([values.real, values.imag], axis=-1).reshape(-1)
    projections, squares, irregular, nans = numpy.zeros(PROJECTIONS), 0.0, 0.0, 0
    size = COLUMNS * ROWS_AT_A_TIME
    with numpy.errstate(all="ignore"):
        for number, start in enumerate(range(0, len(values), size)):
            wide = values[start : start + size].astype(numpy.float64)
            finite = numpy.isfinite(wide)
            if not finite.all():
                kinds = numpy.where(finite, 0.0, numpy.nan_to_num(wide, nan=1.0, posinf=2.0, neginf=3.0))
                irregular += float(abs(_project(kinds, number)).sum())
                nans += int(numpy.isnan(wide).sum())
                wide[~finite] = 0.0
            squares += float(wide @ wide)
            projections += _project(wide, number)
    return {"norm": squares**0.5, "projections": projections.tolist(), "irregular": irregular, "nans": nans}


def _project(chunk: Any, number: int) -> Any:
    matrix = sys.modules["numpy"].pad(chunk, (0, -len(chunk) % COLUMNS)).reshape(-1, COLUMNS)
    return ((matrix @ _weights(COLUMNS, -1)) * _weights(ROWS_AT_A_TIME, number)[: len(matrix)]).sum(0)


@functools.lru_cache(maxsize=32)
def _weights(count: int, seed: int) -> Any:
    # RandomState's stream is frozen across numpy's versions; Generator's is not.
    return sys.modules["numpy"].random.RandomState(seed + 2).standard_normal((count, PROJECTIONS))
