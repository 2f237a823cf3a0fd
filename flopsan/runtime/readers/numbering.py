"""Gives each trace of a job its rank, and says which ranks are not there."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

RANK_IN_NAME = re.compile(r"rank\W?_?(\d{1,6})(?!\d)", re.IGNORECASE)
SHOWN_RANGES = 8


def rank_in_name(path: Path) -> int | None:
    return int(found[1]) if (found := RANK_IN_NAME.search(path.name)) else None


class RankNumbering:
    """Traces are given to it in the order of their names."""

    def __init__(self) -> None:
        self._paths: dict[int, Path] = {}
        self._unnumbered: set[Path] = set()
        self._left_out: list[str] = []

    def rank(self, path: Path, stated: int | None) -> int | None:
        """None for a trace that is left out."""
        if stated in self._paths:
            other = self._paths[stated].name
            self._left_out.append(
                f"Left out {path.name}: like {other} it is rank {stated}. Analyze it apart."
            )
            return None
        rank = rank_in_name(path) if stated is None else stated
        if rank is None or rank in self._paths:
            rank = next(number for number in itertools.count() if number not in self._paths)
            self._unnumbered.add(path)
        self._paths[rank] = path
        return rank

    def warnings(self) -> Iterator[str]:
        yield from self._left_out
        if (count := len(self._unnumbered)) > 1:
            yield f"{count} traces do not say their rank, and are taken as ranks in order of name."


def missing_ranks(present: Collection[int], world: int) -> str | None:
    """`world` is the number of ranks, or 0 where that is not known."""
    edges = [-1, *sorted(present), max(world, max(present) + 1)]
    gaps = [(low + 1, high - 1) for low, high in itertools.pairwise(edges) if high > low + 1]
    if not gaps:
        return None
    named = [str(first) if first == last else f"{first} to {last}" for first, last in gaps[:SHOWN_RANGES]]
    several = len(gaps) > 1 or gaps[0][0] != gaps[0][1]
    ranks = f"rank{'s' * several} {', '.join(named)}{' and others' * (len(gaps) > SHOWN_RANGES)}"
    return f"Nothing was read of {ranks}, so a late rank may be missed or misnamed."
