"""Did the new run compute what the baseline did?"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ._deltas import deltas
from ._reading import Source, load
from ._selection import Row, line_up
from ._text import count, label, table
from ._tolerance import Tolerance


@dataclass(frozen=True)
class TagComparison:
    tag: str | None  # None for a problem with a whole run or rank
    part: str  # such as "rank 1", or ""
    ok: bool
    delta: float | None  # of the element that uses most of its tolerance; None if no distance applies
    tolerance: Tolerance | None
    detail: str


@dataclass(frozen=True)
class Comparison:
    tags: tuple[TagComparison, ...]  # in the order recorded

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> tuple[TagComparison, ...]:
        return tuple(tag for tag in self.tags if not tag.ok)

    @property
    def first_difference(self) -> str | None:
        return next((f"{label(tag.part, tag.tag)}: {tag.detail}." for tag in self.failures), None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("", "tag", "delta", "")]
        for tag in sorted(self.tags, key=lambda tag: tag.ok):
            delta = "-" if tag.delta is None else f"{tag.delta:.3g}"
            rows.append(("ok" if tag.ok else "FAIL", label(tag.part, tag.tag), delta, tag.detail))
        if self.ok:
            return "\n".join([*table(rows), "", f"PASS: {count(len(self.tags), 'tag')} within tolerance."])
        verdict = f"FAIL: {len(self.failures)} of {count(len(self.tags), 'check')} failed."
        return "\n".join([f"First difference: {self.first_difference}", "", *table(rows), "", verdict])


def compare(
    base: Source,
    new: Source,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    only: Iterable[str] = (),
    exclude: Iterable[str] = (),
) -> Comparison:
    """Check `new` against `base`: each a file, a folder of ranks or a list of records.

    The tolerances are the baseline's, never the new run's. `rtol` and `atol` each replace that part of
    every tolerance. Raises RecordError for input that cannot be read.
    """
    Tolerance().updated(rtol, atol)  # a bad limit is an error even where no tag would use it
    rows = line_up({"the baseline": load(base), "the new run": load(new)}, only, exclude)
    return Comparison(tuple(_compare(row, rtol, atol) for row in rows))


def _compare(row: Row, rtol: float | None, atol: float | None) -> TagComparison:
    if row.problem:
        return TagComparison(row.tag, row.part, False, None, None, row.problem)
    base, new = row.records
    tolerance = base.tolerance.updated(rtol, atol)
    worst = max(
        deltas(base.value, new.value),
        key=lambda delta: (not delta.passes(tolerance), delta.share_of(tolerance)),
        default=None,
    )
    if worst is None:
        return TagComparison(row.tag, row.part, True, 0.0, tolerance, "identical")
    ok, detail = worst.passes(tolerance), worst.describe(tolerance)
    if not ok and worst.passes(new.tolerance) and new.tolerance != base.tolerance:
        detail += "; the new run's wider tolerance does not count"
    return TagComparison(row.tag, row.part, ok, None if worst.problem else worst.size, tolerance, detail)
