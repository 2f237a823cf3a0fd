"""What a rule is, and what it hands to the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flopsan.analyzer.profile import Mask, Place, Profile

# A finding is a statement or a few. Over more lines than this, it points at the costliest.
MOST_LINES = 20
NEGLIGIBLE_SHARE = 5e-4


@dataclass(frozen=True)
class Claim:
    """A rule's case that some wall time could be given back. The engine prices it."""

    slices: NDArray[Any]  # for each of the profile's slices: whether it is claimed, or what share of it
    place: Place | None
    message: str
    related: Sequence[Place | None] = ()
    count: int | None = None
    size_bytes: int | None = None
    rewrite: str | None = None
    confidence: str = "high"
    excuse: str | None = None  # why a pattern that is there costs nothing here
    smallest_share: float = 0.02  # below this it is within what sampling can tell, and not worth an edit


@dataclass(frozen=True)
class Rule:
    name: str
    subject: str  # what it looks at, for "Not a problem: ..."
    find: Callable[[Profile, nx.DiGraph], Iterable[Claim]]
    needs_gpu: bool = False


def by_statement(profile: Profile, mask: Mask) -> Iterator[tuple[Mask, int]]:
    """These slices, a statement at a time, with its costliest stack. Negligible statements are left out."""
    costs = profile.slices.loc[mask, ["stack", "cost_ns"]].groupby("stack")["cost_ns"].sum()
    for stacks in profile.by_place(costs.index).values():
        if costs[stacks].sum() > NEGLIGIBLE_SHARE * profile.total_ns:
            yield mask & np.isin(profile.slices["stack"], stacks), int(costs[stacks].idxmax())


def events_by_statement(
    profile: Profile, events: pd.DataFrame
) -> Iterator[tuple[Place | None, pd.DataFrame]]:
    for place, stacks in profile.by_place(events["stack"].unique()).items():
        yield place, events[events["stack"].isin(stacks)]


def spanning(profile: Profile, places: Iterable[Place | None], main: Place | None) -> Place | None:
    """One place over those of `places` that are near `main` in its function."""
    if main is None:
        return None
    symbol = profile.source(main.file).symbol
    near = [main]
    for place in sorted(filter(None, places), key=lambda place: abs(place.line - main.line)):
        lines = [line for each in (*near, place) for line in (each.line, each.end_line)]
        if (
            place.file == main.file
            and symbol(place.line) == symbol(main.line)
            and max(lines) - min(lines) < MOST_LINES
        ):
            near.append(place)
    return Place(main.file, min(each.line for each in near), max(each.end_line for each in near))


def how_often(profile: Profile, count: int) -> str:
    """As `4 times a step`, or `3 times in 60 steps`."""
    steps = len(profile.timed)
    if profile.recording.signal is not None and count >= 0.95 * steps:
        each = round(count / steps)
        return "once a step" if each == 1 else f"{each:,} times a step"
    times = "once" if count == 1 else f"{count:,} times"
    return times if profile.recording.signal is None else f"{times} in {steps} steps"
