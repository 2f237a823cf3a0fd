"""The host waits for the GPU, and so loses its lead: afterwards the GPU waits for the host.

The wait itself costs nothing, since the GPU works. The cost is the GPU's idle time from then until its
queue is full again, and at most the lead that the host gave up.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flopsan import units
from flopsan.analyzer.groups import changes, positions, split
from flopsan.analyzer.links import QUEUED_NS
from flopsan.analyzer.profile import Profile
from flopsan.analyzer.slices import cover_of
from flopsan.rules.rule import Claim, Rule, events_by_statement, how_often
from flopsan.runtime.schema import DEVICE_KINDS
from flopsan.runtime.table import NONE, Ids

# A sync returns within this long of the end of the work.
WAKING_NS = 100_000
ADVICE = {
    (
        "aten::item",
        "aten::_local_scalar_dense",
    ): "Keep the value on the GPU, and read it only when it is logged.",
    ("aten::is_nonzero", "aten::equal"): "Branch with torch.where, or test less often.",
    ("aten::nonzero", "aten::index", "aten::masked_select", "aten::index_put_", "aten::where"): (
        "Its result's size depends on the data: keep the shape fixed, and multiply by the mask."
    ),
    ("aten::to", "aten::copy_", "aten::_to_copy"): (
        "A blocking copy waits for the whole queue: make the tensor where it is used, or pass "
        "non_blocking=True for an upload."
    ),
}


def find(profile: Profile) -> Iterator[Claim]:
    events, slices = profile.events, profile.slices
    waits = _waits(profile)
    if not waits.size:
        return
    starts, ends = events.start_ns[waits], events.end_ns(waits)
    work = positions(events.kind.isin(DEVICE_KINDS))
    busy = cover_of(events, work)
    # One op may wait twice, as a copy and then a sync do.
    owners = np.where(events.op[waits] == NONE, waits, events.op[waits])
    first = changes(owners)
    lead_ns = np.add.reduceat(busy.held_before(ends) - busy.held_before(starts), np.flatnonzero(first))
    syncs, starts, ends = owners[first], starts[first], np.maximum.reduceat(ends, np.flatnonzero(first))
    launched = work[events.parent[work] != NONE]
    # A sync that finds the GPU idle gives up no lead, so what follows it is still the earlier one's doing.
    # Nor does the last, which ends the recording.
    leads = (lead_ns > 0) & (ends < events.start_ns[events.parent[launched]].max(initial=NONE))
    syncs, starts, ends, lead_ns = (each[leads] for each in (syncs, starts, ends, lead_ns))
    if not syncs.size:
        return

    queued = launched[events.start_ns[launched] - events.end_ns(events.parent[launched]) > QUEUED_NS]
    refills = np.append(np.sort(events.start_ns[events.parent[queued]]), np.iinfo(np.int64).max)
    idle = positions((slices.state == "idle") & (slices.duration_ns > 0))
    moments = slices.start_ns[idle]
    cause = np.searchsorted(starts, moments, "right") - 1
    # A GPU that seems idle while the host waits for it is doing work that the trace lacks.
    after = (cause != NONE) & (moments >= ends[cause] - WAKING_NS)
    after &= moments < refills[np.searchsorted(refills, ends)][cause]
    idle, cause = idle[after], cause[after]
    durations = slices.duration_ns[idle]
    before_ns = np.cumsum(durations) - durations
    before_ns -= np.maximum.accumulate(np.where(changes(cause), before_ns, 0))
    shares = np.clip((lead_ns[cause] - before_ns) / durations, 0, 1)

    every = owners[first]
    for _, by_op in split(every, np.where(events.stack[every] == NONE, events.name.codes[every], NONE)):
        for place, own in events_by_statement(profile, by_op):
            ours = np.isin(syncs, own)
            rows = positions(ours[cause] & (shares > 0))
            if not rows.size:
                continue
            name, count = next(iter(events.name[syncs[ours]].totals(lead_ns[ours]))), profile.count(own)
            advice = next(
                (text for names, text in ADVICE.items() if name in names), "Remove it, or do it less often."
            )
            yield Claim(
                idle[rows],
                place,
                f"{name} makes the host wait for the GPU {how_often(profile, count)}, "
                f"{units.duration(lead_ns[ours].sum() / len(own))} each time. The GPU then idles until its "
                f"queue fills again. {advice}",
                profile.callers(events.stack[own[0]]),
                count,
                shares=shares[rows],
            )


def _waits(profile: Profile) -> Ids:
    """Syncs, and copies that return only when done, on the threads that feed the GPU."""
    events = profile.events
    calls = profile.where(events.category.isin(("sync", "copy")))
    copies = positions(events.category.isin(("upload", "download")) & (events.parent != NONE))
    blocking = events.parent[copies[events.end_ns(events.parent[copies]) >= events.start_ns[copies]]]
    feeding = np.unique(events.thread[events.category == "launch"])
    waits = (events.category[calls] == "sync") | np.isin(calls, blocking)
    return calls[waits & np.isin(events.thread[calls], feeding)]


RULE = Rule("host-sync", "syncs", find, needs_gpu=True)
