"""What every reader returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from flopsan.runtime.schema import Events, Memory

Advance = Callable[[float], None]  # told what share of the file has been read


def no_advance(share: float) -> None:
    """An `Advance` that shows nothing."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capacity_bytes: int  # NONE if the trace does not say


@dataclass(frozen=True)
class Trace:
    """One process's part of a recording. Its events are in no order, and not yet joined."""

    rank: int | None
    events: Events
    memory: Memory = field(default_factory=Memory.of)
    gpus: Mapping[int, Gpu] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    profiler: str = "torch"  # or "nsys"
    world: int = 0  # how many ranks its job had, if it says
