"""Copies between host and GPU that no kernel hides.

The cost is the copy, and the time that the GPU idles while the host stages it.
"""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx
import numpy as np
import pandas as pd

from flopsan import units
from flopsan.analyzer.intervals import pick
from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, events_by_statement, how_often
from flopsan.runtime.frames import NONE

DIRECTIONS = {"HtoD": "to the GPU", "DtoH": "to the host"}
# Reading one number is a sync. The bus is not what it waits for.
SCALAR_READS = ("aten::item", "aten::_local_scalar_dense", "aten::is_nonzero")
# The host's part of a copy takes at most this many times the transfer; any more is another wait.
STAGING = 2.0
# This many large uploads from one statement in one step is a model's weights, not a batch.
WEIGHT_TENSORS = 16


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    events = profile.events
    op_names = pick(events["name"].to_numpy(), events["op"].to_numpy(), "")
    copies = events[(events["kind"] == "copy") & (events["step"] != NONE) & ~np.isin(op_names, SCALAR_READS)]
    idle = profile.slices["state"].to_numpy() == "idle"
    for direction, towards in DIRECTIONS.items():
        for place, own in events_by_statement(profile, copies[copies["name"].str.contains(direction)]):
            launches = own.loc[own["parent"] != NONE, "parent"]
            exposed, staging = profile.slices_of(own["id"]), profile.slices_of(launches) & idle
            most_ns = STAGING * float(own["duration_ns"] @ profile.weights[own["id"]])
            slices = exposed + staging * min(1.0, most_ns / max(1.0, profile.cost_ns(staging)))
            count = profile.count(own["id"])
            sized = own[own["size_bytes"] != NONE]
            size_bytes = round(float(sized["size_bytes"] @ profile.weights[sized["id"]])) or None
            message = f"Data is copied {towards} {how_often(profile, count)}"
            if size_bytes:
                speed = sized["size_bytes"].sum() * 1e9 / max(1, sized["duration_ns"].sum())
                message += f", {units.size(size_bytes / count)} at a time, at {units.size(speed)}/s"
            stack = int(own["stack"].iloc[0])
            message = f"{message}, and no kernel hides it. {_advice(direction, own)}"
            yield Claim(slices, place, message, profile.callers(stack), count, size_bytes)


def _advice(direction: str, copies: pd.DataFrame) -> str:
    by_step = copies[copies["size_bytes"] > 1 << 16].groupby("step")["size_bytes"].agg(tuple)
    if len(by_step) and by_step.nunique() == 1 and len(by_step.iloc[0]) >= WEIGHT_TENSORS:
        return "The same many tensors move each time, as weights do: keep them on the GPU if they fit."
    pageable = copies["name"].str.contains("Pageable")
    if direction == "DtoH":
        return "Keep it on the GPU, or copy less of it" + (", into pinned memory." if pageable.any() else ".")
    if copies.loc[pageable, "duration_ns"].sum() > copies["duration_ns"].sum() / 2:
        return "The memory is pageable: pin it, and pass non_blocking=True."
    return "Copy the next batch on a second stream while this one is computed, or send a narrower type."


RULE = Rule("host-device-copy", "copies", find, needs_gpu=True)
