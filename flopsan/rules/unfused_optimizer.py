"""The optimizer makes one pass over the weights for each term of its formula.

A fused one makes a single pass. On a GPU the default already batches the tensors, but not the terms.
"""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx
import numpy as np
import pandas as pd

from flopsan.analyzer.join import starts_with
from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule
from flopsan.runtime.frames import NONE

STEP = "Optimizer.step#"
# For each optimizer that has a fused kernel, how many of the unfused passes that kernel costs.
FUSED_PASSES = {"Adam": 1.0, "AdamW": 1.0, "Adagrad": 1.0, "SGD": 1.5}
# Of the time between ops, this much goes: a fused step still gathers its tensors in Python.
BETWEEN_OPS = 0.7
# A group for each tensor undoes the batching.
MANY_GROUPS = 16


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    events, slices = profile.events, profile.slices
    steps = events[starts_with(events["name"], [STEP]) & (events["step"] != NONE)]
    for (name, stack), calls in steps.groupby(["name", "stack"]):
        kind = name.removeprefix(STEP).removesuffix(".step")
        made = [
            each
            for each in profile.settings("optimizer")
            if stack in each.used_at and each.facts["kind"] == kind
        ]
        inside = (
            profile.under(calls["id"])
            & (events["phase"] == "optimizer").to_numpy()
            & (events["stack"] == stack).to_numpy()
        )
        ops = events[inside & (events["op"] == events["id"])]
        fused = starts_with(ops["name"], ["aten::_fused_"]).any()
        if kind not in FUSED_PASSES or fused or ops.empty or not all(each.facts["can_fuse"] for each in made):
            continue
        own = (
            profile.slices_of(calls["id"])
            & ((slices["phase"] == "optimizer") & (slices["stack"] == stack)).to_numpy()
        )
        passes = _passes(ops, len(calls), made[0].facts["tensors"] if made else 0)
        computing = (slices["op"].to_numpy() != NONE) & (slices["state"].to_numpy() != "idle")
        share = np.where(computing, max(0.0, 1 - FUSED_PASSES[kind] / passes), BETWEEN_OPS)
        count = profile.count(ops["id"])
        each_call = count // max(1, profile.count(calls["id"]))
        message = f"{kind} updates the weights term by term, in {each_call:,} ops a call. Pass fused=True."
        if made and made[0].facts["groups"] >= MANY_GROUPS:
            message += f" Merge its {made[0].facts['groups']} parameter groups too: each is updated apart."
        places = [profile.place(each.stack) for each in made[:1]] + [profile.place(stack)]
        callers = profile.callers(made[0].stack) if made else []
        yield Claim(
            own * share,
            places[0],
            message,
            places + callers,
            count,
            rewrite="fused-optimizer" if made else None,
        )


def _passes(ops: pd.DataFrame, calls: int, tensors: int) -> float:
    """How many ops each tensor goes through in one update."""
    batched = starts_with(ops["name"], ["aten::_foreach_"])
    if batched.any():
        counts = ops.loc[batched, "name"].value_counts()
        return float(counts.sum() / counts.min())
    shapes = ops.loc[ops["shapes"].str.match(r"\[\[\d"), "shapes"]  # step counters are scalars
    return max(1.0, len(shapes) / (calls * tensors)) if tensors else 1.0


RULE = Rule("unfused-optimizer", "the optimizer", find)
