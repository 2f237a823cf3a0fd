"""A job as a benchmark: what its analysis taught us about how to run it again."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flopsan.analyzer.summary import Summary
from flopsan.runtime.job import Job
from flopsan.runtime.launch import Edits, Launch, Progress
from flopsan.runtime.recording import Recording

# Two copies fit when together they take no more than this share of the memory.
ROOM_FOR_TWO = 0.8
CUDA_CONTEXT_BYTES = 1 << 30


@dataclass(frozen=True)
class Bench:
    job: Job
    run: Path
    progress: Progress
    signal: tuple[str, int] | None  # None: the job is taken whole
    first_step: int
    last_step: int
    step_ns: int
    period_steps: int  # 1 if there is none
    spiky: bool
    ranks: int
    fits_twice: bool

    def launch(self, plan: Mapping[str, object], edits: Edits) -> Launch:
        steps = {"signal": self.signal, "first": self.first_step} if self.signal else {"whole": True}
        return Launch(self.job, self.run, {**plan, **steps}, edits)


def bench_of(job: Job, run: Path, recording: Recording, summary: Summary, progress: Progress) -> Bench:
    timed = recording.steps.step[recording.steps.role == "timed"]
    machine = recording.machine
    host_fits = 2 * machine["host_bytes"] < ROOM_FOR_TWO * os.sysconf("SC_PAGE_SIZE") * os.sysconf(
        "SC_PHYS_PAGES"
    )
    device_bytes = machine["device_bytes"] and machine["device_bytes"] + CUDA_CONTEXT_BYTES
    return Bench(
        job=job,
        run=run,
        progress=progress,
        signal=recording.signal,
        first_step=int(timed.min()),
        last_step=int(timed.max()),
        step_ns=summary.step_ns or summary.wall_ns,
        period_steps=summary.period_steps or 1,
        spiky=summary.slow_steps > 0,
        ranks=recording.ranks,
        fits_twice=host_fits and 2 * device_bytes <= ROOM_FOR_TWO * machine["device_capacity_bytes"],
    )
