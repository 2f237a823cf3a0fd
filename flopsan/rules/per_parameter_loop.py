"""A Python loop updates a model tensor by tensor: an EMA, a scaling, a clipping, a hand-written optimizer."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from flopsan.analyzer.groups import combined, joined
from flopsan.analyzer.profile import Place, Profile
from flopsan.rules.rule import MOST_LINES, Claim, Rule, events_by_statement, how_often
from flopsan.runtime.table import NONE, Ids

OVER_PARAMETERS = re.compile(
    r"\bfor\b.*\bin\b.*(param|state_dict|buffers|grads|weights|shadow|\bema|_ema\b|sd\b)",
    re.IGNORECASE | re.DOTALL,
)
FEWEST_TENSORS = 8


def find(profile: Profile) -> Iterator[Claim]:
    events, slices, ops = profile.events, profile.slices, profile.ops
    ops = ops[events.phase[ops].isin(("other", "optimizer")) & (events.stack[ops] != NONE)]
    loops: dict[Place, list[Ids]] = defaultdict(list)
    for place, own in events_by_statement(profile, ops):
        if place and (loop := _loop_over_parameters(profile, place)):
            loops[loop].append(own)
    for loop, parts in loops.items():
        own, inside = joined(*parts), profile.slices_at(loop)
        alike = combined(events.step[own], events.stack[own], events.name.codes[own])
        if (
            np.unique(alike, return_counts=True)[1].max() < FEWEST_TENSORS
            or slices.phase[inside].isin(("forward", "backward")).any()
            or events.name[own].startswith("aten::_foreach_").all()
        ):
            continue
        # In a tiny op the time is the call and not the arithmetic, and that is what batching saves.
        computing = profile.computing(inside)
        # The costliest term is what one batched op would still take.
        terms = (
            events.name.pick(slices.op[inside[computing]]).totals(slices.cost_ns[inside[computing]]).values()
        )
        stays = max(terms) / sum(terms) if terms else 0.0
        stack, count = profile.costliest_stack(inside), profile.count(own)
        yield Claim(
            inside,
            loop if loop.end_line - loop.line < MOST_LINES // 2 else profile.place(stack),
            f"A loop over the model's tensors calls an op {how_often(profile, count)}. "
            "torch._foreach_* ops take the whole list at once.",
            [loop, *profile.callers(stack)],
            count,
            shares=np.where(computing, 1 - stays, 1.0),
        )


def _loop_over_parameters(profile: Profile, place: Place) -> Place | None:
    for loop in reversed(profile.source(place.file).loops_around(place.line)):
        if OVER_PARAMETERS.search(loop.header) and not re.search(r"\bin\s+t?range\((?!len\()", loop.header):
            return Place(place.file, loop.line, loop.end_line)
    return place if OVER_PARAMETERS.search(profile.text(place)) else None  # a comprehension


RULE = Rule("per-parameter-loop", "loops over parameters", find, sure_with=["source"])
