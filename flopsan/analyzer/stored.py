"""A profile as the store's tables, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flopsan.analyzer.groups import Forest
from flopsan.analyzer.profile import Profile
from flopsan.analyzer.source import Source
from flopsan.analyzer.summary import Summary
from flopsan.runtime.readers.trace import Gpu
from flopsan.runtime.recording import Recording
from flopsan.runtime.schema import Devices, Slices
from flopsan.runtime.table import NONE, Table

RECORDED = ("events", "steps", "stacks", "samples", "memory")


def tables_of(profile: Profile, summary: Summary) -> dict[str, Table]:
    recording, rows = profile.recording, []
    for each in summary.devices:
        gpu = recording.gpus.get(each.device, Gpu("", NONE))
        rows.append((each.device, gpu.name, gpu.capacity_bytes, each.span_ns, each.busy_ns, each.idle_ns))
    recorded = {name: getattr(recording, name) for name in RECORDED}
    slices = Slices.of() if profile.modelled else profile.slices  # the cost model's figures are no times
    return {**recorded, "slices": slices, "devices": Devices.from_rows(rows)}


def profile_of(
    tables: Mapping[str, Any], label: str, summary: Summary, sources: Mapping[str, Source]
) -> Profile:
    recording = Recording(
        **{name: tables[name] for name in RECORDED},
        rank=summary.ranks[0],
        signal=(summary.step_signal, 0) if summary.step_signal else None,
        startup_ns=summary.startup_ns,
    )
    return Profile(label, recording, tables["slices"], Forest(recording.events.parent), sources, ())
