"""`gc.collect()` or `empty_cache()` runs again and again.

A full collection walks every Python object in the process. `empty_cache()` waits for the GPU and hands
back memory that the next step must ask the driver for again.
"""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx

from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, by_statement, how_often

ALLOCATIONS = ("cudaMalloc", "hipMalloc")


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    events, samples = profile.events, profile.samples
    for own, stack in by_statement(profile, profile.slices["phase"].to_numpy() == "collector"):
        calls = samples[samples["stack"].isin(profile.slices.loc[own, "stack"])]
        count = int(calls["calls"].sum())
        if count < 2 and profile.recording.signal is None:
            continue
        place = profile.place(stack)
        if "empty_cache" in profile.text(place):
            own = own | profile.slices_of(events.loc[events["name"].isin(ALLOCATIONS), "id"])
            what = "The GPU's memory cache is emptied {}, and refilled from the driver."
        else:
            what = "A full garbage collection runs {}, and walks every Python object."
        message = f"{what.format(how_often(profile, count))} Remove it, or run it rarely."
        yield Claim(own, place, message, profile.callers(stack), count, rewrite="drop-collector")


RULE = Rule("collector-in-loop", "collectors", find)
