"""Plain Python holds up the step: a walk over the whole model, or any line that is slow with no op in it.

The Python between one op and the next is the price of eager mode, and is not reported here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import networkx as nx
import numpy as np

from flopsan.analyzer.join import starts_with
from flopsan.analyzer.profile import Mask, Place, Profile
from flopsan.rules.rule import Claim, Rule, by_statement, events_by_statement
from flopsan.runtime.frames import NONE

WALKS = {
    "copy.deepcopy": "deepcopy copies its argument",
    **{
        f"torch.nn.modules.module.{name}": f"{name.removeprefix('named_')}() walks every module"
        for name in (
            *("train", "eval", "state_dict", "load_state_dict", "apply", "to", "requires_grad_"),
            *("modules", "named_modules", "parameters", "named_parameters", "buffers", "named_buffers"),
        )
    },
}
SMALLEST_SHARE = 0.05  # for a line that is only slow, and may well be needed
# A statement is plain Python when it spends this long for each op that it runs.
PYTHON_AN_OP_NS = 300_000
IMPORT = re.compile(r"\s*(import|from)\s")


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    slices = profile.slices
    lost = (slices["state"].isin(("host", "idle")) & slices["phase"].isin(("other", "forward"))).to_numpy()
    python = lost & (slices["op"].to_numpy() == NONE)
    with_ops = {place: profile.count(own["id"]) for place, own in events_by_statement(profile, profile.ops)}
    computing = {
        profile.place(each) for stack in profile.ops["stack"].unique() for each in profile.chain(stack)
    }
    plain: dict[object, Mask] = {}
    for own, stack in by_statement(profile, lost):
        place = profile.place(stack)
        if place is None or IMPORT.match(profile.text(place)):
            continue
        callees = profile.library_calls(own)
        walks = callees[callees.index.isin(WALKS)]
        if walks.sum() > 0.5 and profile.recording.signal is not None:
            message = (
                f"{WALKS[walks.index[0]]} inside the loop. Do it once outside, or only when it is needed."
            )
            yield Claim(own, place, message, profile.callers(stack))
            continue
        python_ns = profile.cost_ns(own & python)
        # Time in torch's own Python with no op under it is tensors being freed.
        leaves = profile.library_calls(own, "leaf")
        in_torch = leaves[starts_with(leaves.index.to_series(), ["torch."])].sum() * profile.cost_ns(own)
        beyond_ops = python_ns > max(PYTHON_AN_OP_NS * with_ops.get(place, 0), profile.cost_ns(own) / 2)
        if beyond_ops and in_torch < python_ns / 2:
            scope = _scope(profile, place, computing)
            plain[scope] = plain.get(scope, np.zeros_like(own)) | (own & python)
    for own in plain.values():
        stack = profile.costliest_stack(own)
        callees = profile.library_calls(own)
        inside = (
            f", mostly in {callees.index[0]}"
            if len(callees) and callees.index[0] and callees.iloc[0] > 0.5
            else ""
        )
        waiting = "The GPU waits while this runs" if profile.on_gpu else "This runs outside torch's ops"
        message = f"{waiting}{inside}. Do it less often or outside the loop, or replace it with tensor ops."
        if profile.recording.signal is None:
            message = f"{waiting}{inside}. Cache its result, or replace it with tensor ops."
        yield Claim(
            own,
            profile.place(stack),
            message,
            profile.callers(stack),
            confidence="medium",
            smallest_share=SMALLEST_SHARE,
        )


def _scope(profile: Profile, place: Place, computing: set[Place | None]) -> object:
    """The outermost loop around `place` that runs no op, whose statements are one cost; or `place`."""
    for loop in profile.source(place.file).loops_around(place.line):
        if not any(each and each.file == place.file and loop.holds(each.line) for each in computing):
            return place.file, loop
    return place


RULE = Rule("host-overhead", "Python overhead", find)
