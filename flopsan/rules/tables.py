"""For rules on events: tools over their columns, and the names that torch's profiler gives things."""

from flopsan.analyzer.categories import PRODUCT_KERNELS
from flopsan.analyzer.flops import flat_shapes
from flopsan.analyzer.groups import changes, combined, joined, numbered, positions, split, totals
from flopsan.analyzer.intervals import union_ns
from flopsan.analyzer.links import QUEUED_NS, main_thread
from flopsan.analyzer.phases import LOADER, OPTIMIZER_STEP
from flopsan.analyzer.recorded.blind_spots import HOW
from flopsan.analyzer.slices import LOST, cover_of
from flopsan.rules.finding import MOST_RELATED
from flopsan.rules.statements import (
    MOST,
    MOST_LINES,
    by_place,
    by_statement,
    common_stack,
    events_by_statement,
    short,
    spanning,
)
from flopsan.runtime.listing import PLAN
from flopsan.runtime.probe.schedule import SLOW_EXCESS
from flopsan.runtime.readers.trace import BACKWARD_NODE
from flopsan.runtime.recording import Setting
from flopsan.runtime.schema import DEVICE_KINDS
from flopsan.runtime.table import NONE, Float64, Ids, Int64, Mask

__all__ = [
    "BACKWARD_NODE",
    "DEVICE_KINDS",
    "HOW",
    "LOADER",
    "LOST",
    "MOST",
    "MOST_LINES",
    "MOST_RELATED",
    "NONE",
    "OPTIMIZER_STEP",
    "PLAN",
    "PRODUCT_KERNELS",
    "QUEUED_NS",
    "SLOW_EXCESS",
    "Float64",
    "Ids",
    "Int64",
    "Mask",
    "Setting",
    "by_place",
    "by_statement",
    "changes",
    "combined",
    "common_stack",
    "cover_of",
    "events_by_statement",
    "flat_shapes",
    "joined",
    "main_thread",
    "numbered",
    "positions",
    "short",
    "spanning",
    "split",
    "totals",
    "union_ns",
]
