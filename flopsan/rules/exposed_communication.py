"""Collectives that no kernel hides. They include the wait for a rank that arrives late."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flopsan import units
from flopsan.analyzer.groups import positions
from flopsan.analyzer.intervals import union_ns
from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, common_stack, how_often, short
from flopsan.rules.transfers import each_step
from flopsan.runtime.table import Ids

DDP_FORWARD = "DistributedDataParallel.forward"
# Below this a message's time is all latency.
SMALL_BYTES = 1 << 16
# No link between GPUs is this slow, so the rest is waiting.
SLOWEST_BYTES_A_SECOND = 1e9


def find(profile: Profile) -> Iterator[Claim]:
    events, slices = profile.events, profile.slices
    own, kernels = positions(slices.state == "collective"), profile.where(events.category == "collective")
    if not own.size or not kernels.size:
        return
    stack, count, size_bytes = common_stack(profile, own), profile.count(kernels), profile.size_bytes(kernels)
    exposed = min(
        1.0,
        slices.duration_ns[own].sum() / max(1, union_ns(events.start_ns[kernels], events.end_ns(kernels))),
    )
    name = short(next(iter(events.name[slices.event[own]].totals(slices.cost_ns[own]))))
    yield Claim(
        own,
        profile.place(stack),
        "Collectives run "
        f"{how_often(profile, count)}{f' ({each_step(profile, size_bytes)})' if size_bytes else ''}, and no "
        f"kernel hides {units.percent(exposed)} of their time, most of it in {name}. "
        f"{_advice(profile, kernels)}",
        profile.callers(stack),
        count,
        size_bytes,
    )


def _advice(profile: Profile, kernels: Ids) -> str:
    events = profile.events
    forwards = profile.where(events.name == DDP_FORWARD)
    reducing = events.parent[kernels[events.phase[kernels] == "backward"]]
    updates = profile.where(events.name.startswith("Optimizer.step#"))
    if 0 < 2 * len(updates) <= len(np.unique(np.searchsorted(forwards, reducing))):
        return "Gradients are reduced for each micro-batch: run all but the last under no_sync()."
    sized = kernels[events.size_bytes[kernels] > 0]
    if (
        sized.size
        and np.median(events.size_bytes[sized]) < SMALL_BYTES
        and len(sized) > 4 * len(profile.timed)
    ):
        return "Most messages are tiny: gather them into one tensor, and send that."
    if (
        sized.size
        and events.size_bytes[sized].sum() * 1e9 < SLOWEST_BYTES_A_SECOND * events.duration_ns[sized].sum()
    ):
        return "They take far longer than their bytes need, so this rank waits for a slower one."
    return "Overlap them with compute, or send less. If the ranks differ in this, the one with least is late."


RULE = Rule("exposed-communication", "communication", find, needs_gpu=True, sure_with=["collectives"])
