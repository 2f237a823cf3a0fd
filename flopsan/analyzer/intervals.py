"""Sweeps over time intervals, held as arrays of starts and ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flopsan.runtime.frames import NONE

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Owners:
    """Who owns each moment: `owners[i]` from `cuts[i]` until the next cut, and NONE before the first."""

    cuts: Ints
    owners: Ints

    def at(self, moments: Ints) -> Ints:
        return np.concatenate([[NONE], self.owners]).astype(np.int64)[
            np.searchsorted(self.cuts, moments, "right")
        ]


def nest(ids: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Owners]:
    """Each interval's parent, and the innermost interval at each moment.

    The intervals are sorted by start, the longer first. One that outlasts its parent is cut short.
    """
    parents: list[int] = []
    cuts: list[int] = []
    owners: list[int] = []
    entered: list[tuple[int, int]] = []

    def close_until(moment: float) -> None:
        while entered and entered[-1][1] <= moment:
            cuts.append(entered.pop()[1])
            owners.append(entered[-1][0] if entered else NONE)

    for number, start, end in zip(ids.tolist(), starts.tolist(), ends.tolist(), strict=True):
        close_until(start)
        parents.append(entered[-1][0] if entered else NONE)
        entered.append((number, min(end, entered[-1][1]) if entered else end))
        cuts.append(start)
        owners.append(number)
    close_until(float("inf"))
    return np.array(parents, np.int64), Owners(np.array(cuts, np.int64), np.array(owners, np.int64))


def cover(ids: Ints, starts: Ints, ends: Ints) -> Owners:
    """For intervals sorted by start that may overlap: at each moment, the earliest that is running."""
    reached = np.maximum.accumulate(np.concatenate([starts[:1], ends]))[:-1]
    begins = np.maximum(starts, reached)
    adds = ends > begins
    cuts = np.column_stack([begins[adds], ends[adds]]).ravel()
    return Owners(cuts, np.column_stack([ids[adds], np.full(adds.sum(), NONE)]).ravel())


def union_ns(starts: Ints, ends: Ints) -> int:
    cuts = cover(np.zeros_like(starts), starts, ends).cuts
    return int((cuts[1::2] - cuts[::2]).sum())


def outermost(parents: Ints, marked: NDArray[np.bool_]) -> Ints:
    """For each node of a forest, its outermost marked ancestor, itself included, or NONE."""
    found = np.where(marked, np.arange(len(parents)), NONE)
    above = parents.copy()
    while (climbing := np.flatnonzero(above != NONE)).size:
        ancestors = above[climbing]
        found[climbing] = np.where(marked[ancestors], ancestors, found[climbing])
        above[climbing] = parents[ancestors]
    return found


def pick(values: NDArray[Any], positions: Ints, default: object) -> NDArray[Any]:
    """`values[positions]`, with `default` where a position is NONE."""
    return np.append(values, np.array([default], dtype=values.dtype))[positions]
