"""The gate's first question: does the edited job compute the same thing?"""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flopsan.agent.bench import Bench
from flopsan.agent.differences import Sketches, first_difference, free_run_difference
from flopsan.analyzer.structure import parse_source
from flopsan.rewriters.engine import Proposal
from flopsan.runtime.launch import NO_EDITS, Edits

FORCED_STEPS = 12
FREE_STEPS = 4


@dataclass(frozen=True)
class Parity:
    ok: bool
    first_difference: str | None = None
    unverified: str | None = None  # why the runs could not tell


@dataclass(frozen=True)
class _Record:
    ranks: Sequence[Sketches]
    lines: Mapping[str, set[int]]


class ParityCheck:
    """Runs the original twice, once, and compares every candidate with it."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._baselines: dict[int, tuple[_Record, _Record]] = {}

    def baseline(self, steps: int = FORCED_STEPS) -> tuple[_Record, _Record]:
        if steps not in self._baselines:
            first = self._record("Recording the original", steps, NO_EDITS, seed=1)
            again = self._record("Recording the original again", steps, NO_EDITS, seed=2, norms=_norms(first))
            self._baselines[steps] = first, again
        return self._baselines[steps]

    def check(self, proposals: Sequence[Proposal], doing: str) -> Parity:
        edits = {proposal.file: proposal.after for proposal in proposals}
        # A changed line may run only now and then. The analysis saw it within its own length.
        for steps in sorted({FORCED_STEPS, max(FORCED_STEPS, self._bench.last_step + 2)}):
            expected, again = self.baseline(steps)
            if not any(step for rank in expected.ranks for step in rank.steps):
                return Parity(
                    False,
                    unverified="the job calls no module and no backward, so there is nothing to compare",
                )
            if noise := _first_of_ranks(expected, again):
                return Parity(
                    False, unverified=f"the unchanged job differs from itself between runs ({noise})"
                )
            actual = self._record(doing, steps, edits, seed=1, norms=_norms(expected), watch=list(edits))
            difference = _first_of_ranks(expected, actual)
            for ranks in zip(expected.ranks, again.ranks, actual.ranks, strict=False):
                difference = difference or free_run_difference(*ranks)
            if difference:
                return Parity(False, difference)
            missed = next(filter(None, (_never_ran(each, actual.lines) for each in proposals)), None)
            if missed is None:
                return Parity(True)
        return Parity(False, unverified=f"{missed} was changed, and never ran")

    def _record(self, doing: str, steps: int, edits: Edits, **plan: Any) -> _Record:
        plan.update(task="parity", steps=steps, free_steps=FREE_STEPS)
        with self._bench.launch(plan, edits) as launch:
            main = launch.wait(self._bench.progress, doing)
        stepping = launch.journals.having("signal") if self._bench.ranks > 1 else [main]
        ranks = [
            Sketches(
                steps=[entry["sketches"] for entry in journal.all("sketches")] or [{}],
                forced=steps,
                narrow=journal.last("sketches").get("narrow", False),
            )
            for journal in sorted(stepping, key=lambda journal: journal.rank)
        ]
        lines: dict[str, set[int]] = {}
        for journal in launch.journals.having("coverage"):
            for file, numbers in journal.last("coverage")["lines"].items():
                lines.setdefault(file, set()).update(numbers)
        return _Record(ranks, lines)


def _norms(record: _Record) -> dict[str, float]:
    """The size of the original's gradients, which the noise takes on every side and every rank."""
    return {
        f"{number} {tag}": sketch["norm"]
        for number, step in enumerate(record.ranks[0].steps)
        for tag, sketch in step.items()
        if tag.startswith("gradient")
    }


def _first_of_ranks(expected: _Record, actual: _Record) -> str | None:
    if len(expected.ranks) != len(actual.ranks):
        return f"the job has {len(actual.ranks)} ranks, not {len(expected.ranks)}"
    for rank, sides in enumerate(zip(expected.ranks, actual.ranks, strict=True)):
        if difference := first_difference(*sides):
            return f"rank {rank}, {difference}" if len(expected.ranks) > 1 else difference
    return None


def _never_ran(proposal: Proposal, lines: Mapping[str, set[int]]) -> str | None:
    """The first run of new statements of which none was executed."""
    ran = lines.get(proposal.file, set())
    statements = parse_source(proposal.after).statements
    matcher = difflib.SequenceMatcher(None, proposal.before.splitlines(), proposal.after.splitlines(), False)
    for action, _, _, start, end in matcher.get_opcodes():
        new = [
            each
            for each in statements
            if action != "equal" and max(start, each.line - 1) < min(end, each.end_line)
        ]
        if new and not any(ran.intersection(range(each.line, each.end_line + 1)) for each in new):
            return f"{proposal.file}:{new[0].line} (as edited)"
    return None
