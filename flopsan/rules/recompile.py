"""torch.compile compiles again after warm-up, because a guard has failed."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from flopsan.analyzer.groups import positions
from flopsan.analyzer.profile import Profile
from flopsan.analyzer.slices import LOST
from flopsan.rules.rule import Claim, Rule, by_statement, how_often
from flopsan.runtime.table import NONE

# `Torch-Compiled Region: 2/1` is the second version of the third graph.
REGION = re.compile(r"Torch-Compiled Region: !?(?:\d+/)?(\d+)/(\d+)")


def find(profile: Profile) -> Iterator[Claim]:
    events, slices = profile.events, profile.slices
    compiling = positions(slices.phase == "compile")
    if not compiling.size:
        return
    regions = {name: found for name in events.name.values if (found := REGION.match(name))}
    again = profile.where(events.name.isin(name for name, found in regions.items() if int(found[2])))
    if not profile.live or profile.recording.signal is None:
        # What a job's first step compiles is warm-up, unless the graph that then runs is a later version.
        runs = positions(events.name.isin(regions))
        following = np.append(runs, NONE)[np.searchsorted(events.start_ns[runs], slices.start_ns[compiling])]
        first_step = profile.recording.steps.step.min()
        compiling = compiling[(slices.step[compiling] > first_step) | np.isin(following, again)]
        if not compiling.size:
            yield Claim(compiling, None, "", excuse="only the first compilation")
    graphs = len({found[1] for found in regions.values()})
    breaks = f" The model runs as {graphs} graphs; TORCH_LOGS=graph_breaks says why." if graphs > 1 else ""
    for own, stack in by_statement(profile, compiling):
        samples = profile.samples
        waited = (samples.phase == "compile") & np.isin(
            samples.stack, slices.host_stack[own[slices.state[own].isin(LOST)]]
        )
        count = len(set(samples.step[waited].tolist())) or 1
        yield Claim(
            own,
            profile.place(stack),
            f"torch.compile compiles again after warm-up, {how_often(profile, count)}. TORCH_LOGS=recompiles "
            f"names the guard that fails. If it is a size, use mark_dynamic or dynamic=True.{breaks}",
            profile.callers(stack),
            count,
        )


RULE = Rule("recompile", "recompilation", find, sure_with=["compiled"])
