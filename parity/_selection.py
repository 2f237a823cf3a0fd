"""Lines up the records of several runs by rank and tag."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ._reading import Record, Run


@dataclass(frozen=True)
class Row:
    """One tag's record in each run, or the reason why the runs cannot be lined up here."""

    part: str
    tag: str | None  # None for a problem with a whole run or rank
    records: tuple[Record, ...] = ()
    problem: str | None = None


def line_up(runs: Mapping[str, Run], only: Iterable[str] | None, exclude: Iterable[str] | None) -> list[Row]:
    """Problems with whole ranks, then tags in the order recorded. `runs` is keyed by what to call each."""
    if empty := [name for name, run in runs.items() if not any(run.values())]:
        return [Row("", None, problem=f"{name} is empty") for name in empty]
    wanted, unwanted = _globs(only), _globs(exclude)
    whole: list[Row] = []
    placed: list[tuple[int, Row]] = []
    for part in dict.fromkeys(part for run in runs.values() for part in run):
        if problem := _part_problem(part, runs):
            whole.append(Row(part, None, problem=problem))
            continue
        by_run = {name: _by_tag(run[part]) for name, run in runs.items()}
        for position, tag in enumerate(dict.fromkeys(tag for tags in by_run.values() for tag in tags)):
            if (not wanted or _matches(tag, wanted)) and not _matches(tag, unwanted):
                placed.append((position, _row(part, tag, by_run)))
    if not whole and not placed:
        return [Row("", None, problem="no tag is left to check after --only and --exclude")]
    return whole + [row for _, row in sorted(placed, key=lambda pair: pair[0])]


def _part_problem(part: str, runs: Mapping[str, Run]) -> str | None:
    for name, run in runs.items():
        if part not in run:
            return f"missing from {name}" if part else f"{name} has only records of ranks"
        if not run[part]:
            return f"empty in {name}"
    return None


def _row(part: str, tag: str, by_run: Mapping[str, Mapping[str, Sequence[Record]]]) -> Row:
    for number, (name, tags) in enumerate(by_run.items()):
        if tag not in tags:
            return Row(part, tag, problem=f"{'an extra tag, ' if number == 0 else ''}missing from {name}")
        if len(tags[tag]) > 1:
            problem = f"repeated {len(tags[tag])} times in {name}; give each record its own tag"
            return Row(part, tag, problem=problem)
    return Row(part, tag, tuple(tags[tag][0] for tags in by_run.values()))


def _by_tag(records: Iterable[Record]) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for record in records:
        found.setdefault(record.tag, []).append(record)
    return found


def _globs(globs: Iterable[str] | None) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs or ())


def _matches(tag: str, globs: Iterable[str]) -> bool:
    return any(tag == glob or fnmatchcase(tag, glob) for glob in globs)  # "loss[3]" matches itself
