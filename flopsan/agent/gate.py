"""The gate: an edit passes if the job computes the same thing, in no more memory, measurably faster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flopsan import units
from flopsan.agent.bench import Bench
from flopsan.agent.sameness import Parity, ParityCheck
from flopsan.agent.speedup import Speedup
from flopsan.agent.timing import Timing, measure
from flopsan.errors import JobError
from flopsan.rewriters.engine import Proposal
from flopsan.runtime.job import Job
from flopsan.runtime.launch import Edits

# Peak memory may grow by this factor plus this much: allocators alone move it by several percent.
MEMORY_GROWTH = 1.15
MEMORY_SLACK_BYTES = 128 << 20


@dataclass(frozen=True)
class Verdict:
    name: str
    reason: str
    parity: Parity | None = None
    speedup: Speedup | None = None


def _edits(proposals: Sequence[Proposal]) -> Edits:
    return {proposal.file: proposal.after for proposal in proposals}


class Gate:
    def __init__(self, bench: Bench, variants: Sequence[Job] = ()) -> None:
        self._benches = [bench, *(replace(bench, job=each) for each in variants)]
        self._checks = [ParityCheck(each) for each in self._benches]

    def judge(self, kept: Sequence[Proposal], edited: Sequence[Proposal], name: str) -> Verdict:
        """Parity is against the original, so that errors cannot add up. Speed is against what is `kept`."""
        for check in self._checks:
            check.baseline()  # a failure here is the job's own, and no verdict on the edit
        try:
            for number, check in enumerate(self._checks):
                parity = check.check(edited, f"Checking {name}")
                if not parity.ok:
                    reason = self._under(number) + (parity.first_difference or parity.unverified or "")
                    return Verdict("unverified" if parity.unverified else "parity-failed", reason, parity)
            return self.time(kept, edited, name)
        except JobError as error:
            return Verdict("job-failed", str(error))

    def time(self, before: Sequence[Proposal], after: Sequence[Proposal], name: str) -> Verdict:
        """For edits that have passed parity. The job must be faster, and no variant of it slower."""
        verdicts = []
        for number, bench in enumerate(self._benches):
            timing = measure(bench, _edits(before), _edits(after), f"Timing {name}")
            outcome, reason = _outcome(timing)
            verdicts.append(Verdict(outcome, self._under(number) + reason, Parity(True), timing.speedup))
            if outcome not in (("faster", "no-change") if number else ("faster",)):
                return verdicts[-1]
        return verdicts[0]

    def _under(self, number: int) -> str:
        return f"with {self._benches[number].job.label}: " if number else ""


def _outcome(timing: Timing) -> tuple[str, str]:
    for place in ("host", "device"):
        before, after = (getattr(each, f"{place}_bytes") for each in (timing.before, timing.after))
        if before and after > MEMORY_GROWTH * before + MEMORY_SLACK_BYTES:
            return "over-budget", f"peak {place} memory rose from {units.size(before)} to {units.size(after)}"
    if timing.speedup.low > 1:
        return "faster", "the same results, in less time"
    if timing.speedup.high < 1:
        return "slower", "the same results, in more time"
    return "no-change", "the same results, and no gain that can be told from noise"
