"""How much do repeats of one job differ, and do its tolerances fit that noise?"""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._deltas import Delta, deltas
from ._reading import Source, load
from ._selection import Row, line_up
from ._text import count, label, table
from ._tolerance import Tolerance

_HEADROOM = 2  # a few repeats seldom show the worst of the noise
_SLACK = 3  # leaves room above the suggestion for rounding it up
_VACUOUS = 10  # a real change of ten times the noise would pass


@dataclass(frozen=True)
class TagNoise:
    tag: str | None  # None for a problem with a whole run or rank
    part: str  # such as "rank 1", or ""
    status: str  # identical, ok, slack, vacuous, flaky or unstable
    noise: float | None  # the largest difference between two runs; None if unstable
    tolerance: Tolerance | None
    suggested: Tolerance | None
    detail: str

    @property
    def ok(self) -> bool:
        return self.status not in ("flaky", "unstable")


@dataclass(frozen=True)
class Derivation:
    tags: tuple[TagNoise, ...]  # in the order recorded
    runs: int

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> tuple[TagNoise, ...]:
        return tuple(tag for tag in self.tags if not tag.ok)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("", "tag", "noise", "")]
        for tag in sorted(self.tags, key=lambda tag: tag.ok):
            noise = "-" if tag.noise is None else f"{tag.noise:.3g}"
            rows.append((tag.status, label(tag.part, tag.tag), noise, tag.detail))
        counts = ", ".join(f"{n} {status}" for status, n in Counter(tag.status for tag in self.tags).items())
        verdict = f"{'PASS' if self.ok else 'FAIL'}: {counts}, over {count(self.runs, 'run')}."
        return "\n".join([*table(rows), "", verdict])


def derive(
    runs: Iterable[Source] | Source,
    *more: Source,
    rtol: float | None = None,
    atol: float | None = None,
    only: Iterable[str] = (),
    exclude: Iterable[str] = (),
) -> Derivation:
    """Judge the first run's tolerances by the noise between two or more runs, in a list or one by one.

    The options are those of `compare`. Raises RecordError for input that cannot be read.
    """
    Tolerance().updated(rtol, atol)  # a bad limit is an error even where no tag would use it
    sources: list[Any] = [runs, *more] if more or isinstance(runs, (str, os.PathLike)) else list(runs)
    if len(sources) < 2 or any(isinstance(source, Mapping) and "tag" in source for source in sources):
        raise ValueError("derive needs at least two runs; record the same job again")
    rows = line_up({f"run {number}": load(source) for number, source in enumerate(sources, 1)}, only, exclude)
    return Derivation(tuple(_judge(row, rtol, atol) for row in rows), len(sources))


def _judge(row: Row, rtol: float | None, atol: float | None) -> TagNoise:
    if row.problem:
        return TagNoise(row.tag, row.part, "unstable", None, None, None, row.problem)
    tolerance = row.records[0].tolerance.updated(rtol, atol)
    # Any of the runs might have been the baseline.
    found = [delta for a, b in itertools.permutations(row.records, 2) for delta in deltas(a.value, b.value)]
    if not found:
        return TagNoise(row.tag, row.part, "identical", 0.0, tolerance, None, "")
    if broken := next((delta for delta in found if delta.problem), None):
        return TagNoise(row.tag, row.part, "unstable", None, tolerance, None, broken.describe(tolerance))
    status, detail = _status(found, tolerance)
    suggested = _suggest(found, tolerance)
    if status != "ok":
        detail += f"; try rtol={suggested.rtol:g}, atol={suggested.atol:g}"
    noise = max(delta.size for delta in found)
    return TagNoise(row.tag, row.part, status, noise, tolerance, suggested, detail)


def _status(found: Sequence[Delta], tolerance: Tolerance) -> tuple[str, str]:
    share = max(delta.share_of(tolerance) for delta in found)
    if not all(delta.passes(tolerance) for delta in found):
        return "flaky", f"the noise is {share:.3g} times the tolerance"
    width = 1 / share if share else math.inf
    detail = f"the tolerance is {width:.3g} times the noise"
    if width <= _SLACK or (not tolerance.rtol and tolerance.atol <= Tolerance().atol):
        return "ok", detail
    return "vacuous" if width > _VACUOUS else "slack", detail


def _suggest(found: Sequence[Delta], tolerance: Tolerance) -> Tolerance:
    """Relative, unless the tag has only an atol of its own, or a value is no larger than its noise."""
    absolute = not tolerance.rtol and tolerance.atol > Tolerance().atol
    if absolute or any(delta.magnitude <= delta.size for delta in found):
        return Tolerance(0.0, _with_headroom(max(delta.size for delta in found)), tolerance.note)
    relative = max(delta.size / delta.magnitude for delta in found)
    return Tolerance(rtol=_with_headroom(relative), note=tolerance.note)


def _with_headroom(noise: float) -> float:
    return float(f"{_HEADROOM * noise:.2g}")
