"""A Python loop updates a model tensor by tensor: an EMA, a scaling, a clipping, a hand-written optimizer."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import networkx as nx
import numpy as np
import pandas as pd

from flopsan.analyzer.intervals import pick
from flopsan.analyzer.join import starts_with
from flopsan.analyzer.profile import Place, Profile
from flopsan.rules.rule import MOST_LINES, Claim, Rule, events_by_statement, how_often
from flopsan.runtime.frames import NONE

OVER_PARAMETERS = re.compile(
    r"\bfor\b.*\bin\b.*(param|state_dict|buffers|grads|weights|shadow|\bema|_ema\b|sd\b)",
    re.IGNORECASE | re.DOTALL,
)
FEWEST_TENSORS = 8


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    slices = profile.slices
    ops = profile.ops[profile.ops["phase"].isin(("other", "optimizer")) & (profile.ops["stack"] != NONE)]
    loops: dict[Place, list[pd.DataFrame]] = defaultdict(list)
    for place, own in events_by_statement(profile, ops):
        if place and (loop := _loop_over_parameters(profile, place)):
            loops[loop].append(own)
    for loop, parts in loops.items():
        own = pd.concat(parts)
        repeats = own.groupby(["step", "line", "name"]).size()
        runs_model = (profile.slices_at(loop) & slices["phase"].isin(("forward", "backward"))).any()
        if (
            repeats.max() < FEWEST_TENSORS
            or runs_model
            or starts_with(own["name"], ["aten::_foreach_"]).all()
        ):
            continue
        inside = profile.slices_at(loop)
        # In a tiny op the time is the call and not the arithmetic, and that is what batching saves.
        computing = inside & profile.computing
        # The costliest term is what one batched op would still take.
        names = pick(profile.events["name"].to_numpy(), slices["op"].to_numpy(), "")
        terms = slices[computing].groupby(names[computing])["cost_ns"].sum()
        stays = terms.max() / terms.sum() if terms.sum() else 0.0
        stack = profile.costliest_stack(inside)
        count = profile.count(own["id"])
        yield Claim(
            inside * np.where(computing, 1 - stays, 1.0),
            loop if loop.end_line - loop.line < MOST_LINES // 2 else profile.place(stack),
            f"A loop over the model's tensors calls an op {how_often(profile, count)}. "
            "torch._foreach_* ops take the whole list at once.",
            [loop, *profile.callers(stack)],
            count,
        )


def _loop_over_parameters(profile: Profile, place: Place) -> Place | None:
    for loop in reversed(profile.source(place.file).loops_around(place.line)):
        if OVER_PARAMETERS.search(loop.header) and not re.search(r"\bin\s+t?range\((?!len\()", loop.header):
            return Place(place.file, loop.line, loop.end_line)
    return place if OVER_PARAMETERS.search(profile.text(place)) else None  # a comprehension


RULE = Rule("per-parameter-loop", "loops over parameters", find)
