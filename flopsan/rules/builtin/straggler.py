"""One rank arrives late at the collectives, and all the others wait for it.

In the source: saving or evaluating that only one rank does, at every step.

In the traces of several ranks: the late rank is the one whose collectives are shortest, since it waits for
nobody. No clocks are compared. The cost is the others' waiting that no kernel hides, and the line is where
the late rank spends more than they do.

Share its extra work out, or take it off the step.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flopsan.rules import (
    Across,
    Code,
    Place,
    Profile,
    RankClaim,
    Rule,
    Simulator,
    Suspicion,
    Trace,
    last_name,
    units,
)
from flopsan.rules.tables import Float64, Int64, by_place, positions, totals

HEAVY = re.compile(r"save|evaluate|validate|generate|sample|plot|upload")
# One rank is the straggler if it causes this much of the waiting. Less is jitter.
MOST_WAITING = 0.7
SMALLEST_SHARE = 0.05
Doing = tuple[Place | None, str, str]  # a statement, its function or else a phase, and its source


@dataclass(frozen=True)
class Note:
    rank: int
    wall_ns: int
    names: list[str]  # of its collectives, in order
    durations_ns: Int64
    exposed_ns: Float64
    doings: dict[Doing, float]


def note(profile: Profile) -> Note:
    events, slices = profile.events, profile.slices
    kernels = profile.where(events.category == "collective")
    kernels = kernels[
        np.argsort(events.parent[kernels], kind="stable")
    ]  # as launched, since streams overtake
    waiting, rest = (positions((slices.state == "collective") == side) for side in (True, False))
    exposed = totals(slices.event[waiting], slices.cost_ns[waiting])
    doings: dict[Doing, float] = {}
    for place, own in by_place(profile, rest, slices.stack) if kernels.size else ():
        if place:
            doings[place, profile.symbol(place), profile.text(place)] = profile.cost_ns(own)
        else:
            doings.update(
                {(None, phase, ""): ns for phase, ns in slices.phase[own].totals(slices.cost_ns[own]).items()}
            )
    exposed_ns = np.array([exposed.get(each, 0.0) for each in kernels.tolist()])
    names = events.name[kernels].tolist()
    return Note(
        profile.recording.rank, profile.total_ns, names, events.duration_ns[kernels], exposed_ns, doings
    )


def compare(notes: Sequence[Note]) -> Iterator[RankClaim]:
    # Ranks in a pipeline or in several groups run different collectives, which cannot be paired by their
    # order.
    if not notes[0].names or any(each.names != notes[0].names for each in notes):
        return
    durations = np.array([each.durations_ns for each in notes])
    waits = np.minimum(durations - durations.min(axis=0), [each.exposed_ns for each in notes]).sum(axis=0)
    caused = np.bincount(durations.argmin(axis=0), waits, len(notes))
    late, cost_ns = notes[int(caused.argmax())], float(caused.max()) / len(notes)
    if caused.max() < MOST_WAITING * caused.sum() or cost_ns < SMALLEST_SHARE * late.wall_ns:
        return
    others = [each for each in notes if each is not late]
    excess = {
        key: ns - np.mean([each.doings.get(key, 0.0) for each in others]) for key, ns in late.doings.items()
    }
    place, symbol, source = doing = max(excess, key=excess.__getitem__)
    where = "here" if place else f"in the phase `{symbol}`"
    message = (
        f"Rank {late.rank} arrives late at the collectives, and the others wait for it. It spends "
        f"{units.duration(float(excess[doing]))} more than they do {where}."
    )
    yield RankClaim(late.rank, cost_ns, message, place, symbol if place else None, source)


def check(code: Code) -> Iterator[Suspicion]:
    for call in code.nodes(ast.Call) if code.mentions(r"rank|is_main|master_process") else ():
        if HEAVY.match(last_name(call)) and any(each.kind == "rank" for each in code.guards(call)):
            heat = code.heat(call)
            if heat.hot:
                message = (
                    f"Only one rank runs {code.quote(call.func)} {heat.when}, and the others wait for it."
                )
                yield Suspicion(call, message, "medium" if heat.doubt <= 1 else "low")


def _arriving(job: Simulator, lag: float) -> None:
    """Rank 1 is later by `lag`, and a collective ends on every rank when the last has come."""
    with job.call("data.py(8): augment"):
        job.host(lag if job.rank == 1 else 1)
    job.model()
    with job.op("c10d::allreduce_"):
        job.kernel("ncclDevKernel_AllReduce", 1000 + (0 if job.rank == 1 else lag))
    job.sync()


RULE = Rule(
    "straggler",
    "late ranks",
    check,
    across=Across(note, compare, within="exposed-communication"),
    needs_gpu=True,
    cues="",
    invalid=[
        """
        for batch in loader:
            model(batch).backward()
            if rank == 0:
                evaluate(model)  # here
        """,
        Trace(lambda job: _arriving(job, lag=10_000), ranks=3),
    ],
    valid=[
        """
        for batch in loader:
            model(batch).backward()
            if rank == 0:
                print("a step")
        """,
        Trace(lambda job: _arriving(job, lag=1), ranks=3),
    ],
    traps="The rank that waits longest is not the slow one. Every rank must still make the same collectives.",
)
