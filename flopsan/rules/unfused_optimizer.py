"""The optimizer makes one pass over the weights for each term of its formula.

A fused one makes a single pass. On a GPU the default already batches the tensors, but not the terms.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flopsan.analyzer.groups import combined, split
from flopsan.analyzer.phases import OPTIMIZER_STEP
from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule
from flopsan.runtime.table import NONE, Ids

# For each optimizer that has a fused kernel, how many of the unfused passes that kernel costs.
FUSED_PASSES = {"Adam": 1.0, "AdamW": 1.0, "Adagrad": 1.0, "SGD": 1.5}
# Of the time between ops, this much goes: a fused step still gathers its tensors in Python.
BETWEEN_OPS = 0.7
TERMS = tuple(
    f"aten::{name}" for name in ("add", "add_", "mul_", "lerp_", "addcmul_", "addcdiv_", "sqrt", "div")
)
# A group for each tensor undoes the batching.
MANY_GROUPS = 16


def find(profile: Profile) -> Iterator[Claim]:
    events, slices = profile.events, profile.slices
    steps = profile.where(events.name.startswith(OPTIMIZER_STEP))
    for _, calls in split(steps, combined(events.name.codes[steps], events.stack[steps])):
        kind, stack = (
            events.name[calls[0]].removeprefix(OPTIMIZER_STEP).removesuffix(".step"),
            events.stack[calls[0]],
        )
        made = [
            each
            for each in profile.settings("optimizer")
            if stack in each.used_at and each.facts["kind"] == kind
        ]
        inside = profile.under(calls)
        inside = inside[(events.phase[inside] == "optimizer") & (events.stack[inside] == stack)]
        ops = inside[events.op[inside] == inside]
        # Apex and DeepSpeed call their fused optimizers Adam too, and launch them with no op.
        fused = events.name[inside].matches(r"^aten::_fused_|(Adam|SGD|Adagrad)\w*Functor").any()
        if (
            kind not in FUSED_PASSES
            or fused
            or not ops.size
            or not all(each.facts["can_fuse"] for each in made)
        ):
            continue
        own = profile.slices_of(calls)
        own = own[(slices.phase[own] == "optimizer") & (slices.stack[own] == stack)]
        passes = _passes(profile, ops, len(calls), made[0].facts["tensors"] if made else 0)
        computing = (slices.op[own] != NONE) & (slices.state[own] != "idle")
        count = profile.count(ops)
        each_call = count // max(1, profile.count(calls))
        message = f"{kind} updates the weights term by term, in {each_call:,} ops a call. Pass fused=True."
        if made and made[0].facts["groups"] >= MANY_GROUPS:
            message += f" Merge its {made[0].facts['groups']} parameter groups too: each is updated apart."
        places = [profile.place(each.stack) for each in made[:1]] + [profile.place(stack)]
        callers = profile.callers(made[0].stack) if made else []
        yield Claim(
            own,
            places[0],
            message,
            places + callers,
            count,
            shares=np.where(computing, max(0.0, 1 - FUSED_PASSES[kind] / passes), BETWEEN_OPS),
            rewrite="fused-optimizer" if made else None,
        )


def _passes(profile: Profile, ops: Ids, calls: int, tensors: int) -> float:
    """How many ops each tensor goes through in one update."""
    names = profile.events.name[ops]
    if (batched := names.startswith("aten::_foreach_")).any():
        counts = list(names[batched].totals().values())
        return sum(counts) / min(counts)
    if tensors:
        sized = profile.events.shapes[ops].matches(r"^\[\[\d")  # step counters are scalars
        return max(1.0, float(sized.sum()) / (calls * tensors))
    # A trace does not say how many tensors there are, but each term's op runs at least once for each.
    counts = list(names[names.isin(TERMS)].totals().values())
    return sum(counts) / min(counts) if counts else 1.0


RULE = Rule("unfused-optimizer", "the optimizer", find)
