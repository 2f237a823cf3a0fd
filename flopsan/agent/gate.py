"""The gate: an edit passes if the job computes the same thing, within its memory, measurably faster."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flopsan import units
from flopsan.agent.bench import Bench
from flopsan.agent.contract import Contract
from flopsan.agent.originals import Originals
from flopsan.agent.project_tests import ProjectTests
from flopsan.agent.record import FREE_STEPS
from flopsan.agent.sameness import FORCED_STEPS, Parity, ParityCheck, check_all
from flopsan.agent.speedup import Speedup
from flopsan.agent.timing import Timing, forecast, measure
from flopsan.errors import JobError
from flopsan.rewriters.engine import Proposal
from flopsan.runtime.job import Job
from flopsan.runtime.launch import Edits

# With no budget, peak memory may grow by this factor plus this much: allocators alone move it by several
# percent.
MEMORY_GROWTH = 1.15
MEMORY_SLACK_BYTES = 128 << 20
# Start-up is timed once on each side, so less than this much more is noise.
STARTUP_GROWTH = 1.3
STARTUP_SLACK_NS = 1_000_000_000
SKETCHING_SLOWDOWN = 3


@dataclass(frozen=True)
class Verdict:
    name: str
    reason: str
    parity: Parity | None = None
    timing: Timing | None = None

    @property
    def speedup(self) -> Speedup | None:
        return self.timing.speedup if self.timing else None

    def to_json(self) -> dict[str, Any]:
        parity, timing, speedup = self.parity, self.timing, self.speedup
        sides = {"before": timing.before, "after": timing.after} if timing else {}
        return {
            "verdict": self.name,
            "reason": self.reason,
            "parity": {
                "ok": bool(parity and parity.ok),
                "first_difference": parity and parity.first_difference,
                "notes": list(parity.notes if parity else ()),
                "not_reached": list(parity.not_reached if parity else ()),
            },
            "speedup": speedup and speedup.ratio,
            "interval": speedup and [speedup.low, speedup.high],
            **dict.fromkeys(("before", "after")),
            **{
                side: {
                    "step_ns": each.duration_ns // each.steps,
                    "startup_ns": each.startup_ns,
                    "peak_host_bytes": each.host_bytes,
                    "peak_device_bytes": each.device_bytes or None,
                }
                for side, each in sides.items()
            },
            "break_even_steps": timing and timing.break_even_steps,
        }


def _edits(proposals: Sequence[Proposal]) -> Edits:
    return {proposal.file: proposal.after for proposal in proposals}


def _with(parity: Parity, difference: str | None, notes: tuple[str, ...]) -> Parity:
    return replace(parity, ok=not difference, first_difference=difference, notes=parity.notes + notes)


def out_of_scope(contract: Contract, proposals: Sequence[Proposal]) -> Verdict | None:
    for each in proposals:
        if each.after != each.before and not contract.allows(each.file):
            allowed = ", ".join(contract.files) or "none"
            return Verdict("out-of-scope", f"{each.file} is not among the contract's files ({allowed})")
    return None


class Gate:
    def __init__(
        self,
        bench: Bench,
        variants: Sequence[Job] = (),
        files: Collection[str] = (),
        contract: Contract | None = None,
        kept: Originals | None = None,
    ) -> None:
        """`files` are those that its candidates may edit."""
        others = (
            replace(bench, job=each, survey=None, name=f"variant-{at}") for at, each in enumerate(variants, 1)
        )
        self._benches, self._contract = [bench, *others], contract or Contract()
        self._checks = [ParityCheck(each, files, kept, self._contract.tolerances) for each in self._benches]
        self._tests = ProjectTests(bench, self._contract.tests)
        self.last_parity: Parity | None = None  # of the latest `check`, if it passed

    def forecast(self) -> str:
        """What one verdict takes, if the edit is sound."""
        launches = total_ns = 0
        for bench in self._benches:
            count, timing_ns = forecast(bench)
            steps = FORCED_STEPS + FREE_STEPS if bench.signal else 1
            launches += 2 + count
            total_ns += timing_ns + 2 * (bench.startup_ns + SKETCHING_SLOWDOWN * steps * bench.step_ns)
        minutes = math.ceil(total_ns / 60e9)
        return f"A verdict takes about {launches} more launches and {minutes} minute{'s' * (minutes != 1)}"

    def judge(self, kept: Sequence[Proposal], edited: Sequence[Proposal], name: str, level: str) -> Verdict:
        """Parity is against the original, so that errors cannot add up. Speed is against what is `kept`."""
        if refusal := self.check(edited, name, level):
            return refusal
        try:
            return self.time(kept, edited, name, self.last_parity)
        except JobError as error:
            return Verdict("job-failed", str(error))

    def check(self, edited: Sequence[Proposal], name: str, level: str) -> Verdict | None:
        """All but speed and memory: scope, parity, repeatability and tests. None if the edit passes."""
        self.last_parity = None
        if refusal := out_of_scope(self._contract, edited):
            return refusal
        for check in self._checks:
            check.prepare(level, edited)  # a failure here is the job's own, and no verdict on the edit
        try:
            parity = check_all(self._checks, edited, f"Checking {name}", level)
            if parity.ok and self._contract.repeatable:
                again = self._checks[0].repeats(edited, f"Checking {name}", level)
                parity = _with(parity, again.first_difference, again.notes)
        except JobError as error:
            return Verdict("job-failed", str(error))
        if parity.ok:
            parity = _with(parity, self._tests.first_broken(edited, f"Testing {name}"), self._tests.notes)
        if not parity.ok:
            reason = parity.first_difference or parity.unverified or ""
            return Verdict("unverified" if parity.unverified else "parity-failed", reason, parity)
        self.last_parity = parity
        return None

    def time(
        self, before: Sequence[Proposal], after: Sequence[Proposal], name: str, parity: Parity | None = None
    ) -> Verdict:
        """For edits that have passed parity. The job must be faster, and no variant of it slower."""
        verdicts, parity = [], parity or Parity(True)
        for number, bench in enumerate(self._benches):
            timing = measure(bench, _edits(before), _edits(after), f"Timing {name}")
            outcome, reason = self._outcome(timing, self._contract.job_steps or parity.planned_steps)
            verdicts.append(Verdict(outcome, self._under(number) + reason, parity, timing))
            if outcome not in (("faster", "no-change") if number else ("faster",)):
                return verdicts[-1]
        return verdicts[0]

    def _under(self, number: int) -> str:
        return f"with {self._benches[number].job.label}: " if number else ""

    def _outcome(self, timing: Timing, job_steps: int | None) -> tuple[str, str]:
        for place in ("host", "device"):
            before, after, most = (
                getattr(each, f"{place}_bytes") for each in (timing.before, timing.after, self._contract)
            )
            if most is not None and after > most:
                return (
                    "over-budget",
                    f"peak {place} memory is {units.size(after)}, and the budget {units.size(most)}",
                )
            if most is None and before and after > MEMORY_GROWTH * before + MEMORY_SLACK_BYTES:
                return (
                    "over-budget",
                    f"peak {place} memory rose from {units.size(before)} to {units.size(after)}",
                )
        if timing.speedup.high < 1:
            return "slower", "the same results, in more time"
        if timing.speedup.low <= 1:
            return "no-change", "the same results, and no gain that can be told from noise"
        starts_later = timing.after.startup_ns > STARTUP_GROWTH * timing.before.startup_ns + STARTUP_SLACK_NS
        if starts_later and job_steps and (timing.break_even_steps or 0) > job_steps:
            added = units.duration(timing.after.startup_ns - timing.before.startup_ns)
            return "slower", (
                f"its steps are faster, but it takes {timing.break_even_steps:,} of them to repay {added} "
                f"more start-up, and the job has {job_steps:,}"
            )
        return "faster", "the same results, in less time"
