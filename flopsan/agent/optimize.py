"""The optimize loop: try each finding's rewrite, costliest first, and keep what passes the gate."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flopsan.agent.analysis import Analysis
from flopsan.agent.candidates import Rewrites, read_file
from flopsan.agent.gate import Gate, Verdict
from flopsan.agent.speedup import Speedup
from flopsan.errors import FlopsanError
from flopsan.rewriters.engine import LEVELS, Proposal, Rewrite, propose
from flopsan.rewriters.patch import apply_proposals, unified_diff
from flopsan.rules.finding import Finding
from flopsan.runtime import store
from flopsan.runtime.launch import BATCHES
from flopsan.runtime.schema import SCHEMA_VERSION

# After these verdicts one site may be to blame, so the sites of a rewrite are tried singly.
WORTH_SPLITTING = ("parity-failed", "job-failed", "over-budget")


@dataclass(frozen=True)
class Candidate:
    rewrite: str
    level: str
    findings: tuple[Finding, ...]
    verdict: Verdict
    kept: bool
    patch: Path

    def to_json(self, root: Path) -> dict[str, Any]:
        return {
            "rewrite": self.rewrite,
            "rule": self.findings[0].rule,
            "level": self.level,
            "findings": [finding.id for finding in self.findings],
            **self.verdict.to_json(),
            "kept": self.kept,
            "patch": self.patch.relative_to(root).as_posix(),
        }


@dataclass(frozen=True)
class Optimization:
    analysis: Analysis
    candidates: tuple[Candidate, ...]
    speedup: Speedup | None  # of all that was kept, measured afresh
    patch: Path | None
    applied: bool

    def to_json(self) -> dict[str, Any]:
        """What `--format json` prints."""
        root = self.analysis.root
        return {
            "schema_version": SCHEMA_VERSION,
            "run": self.analysis.folder.name,
            **_speedup_json(self.speedup or Speedup(1.0, 1.0, 1.0)),
            "patch": self.patch and self.patch.relative_to(root).as_posix(),
            "applied": self.applied,
            "candidates": [candidate.to_json(root) for candidate in self.candidates],
            "warnings": list(self.analysis.warnings),
        }


def _speedup_json(speedup: Speedup | None) -> dict[str, Any]:
    return {"speedup": speedup and speedup.ratio, "interval": speedup and [speedup.low, speedup.high]}


def optimize_job(
    analysis: Analysis, gate: Gate, rewrites: Rewrites, levels: Collection[str], apply: bool
) -> Optimization:
    fixable = [finding for finding in analysis.findings if finding.rewrite and finding.file]
    sources = {finding.file or "": read_file(analysis.root, finding.file or "") for finding in fixable}
    names = dict.fromkeys(finding.rewrite or "" for finding in fixable)
    queue = [(name, tuple(each for each in fixable if each.rewrite == name)) for name in names]
    kept: list[Finding] = []
    candidates: list[Candidate] = []
    while queue:
        name, findings = queue.pop(0)
        patch = _write_patch(
            analysis.folder / f"{len(candidates) + 1}-{name}.patch",
            proposals_for(findings, sources, rewrites),
        )
        if (level := rewrites[name].level) in levels:
            verdict = gate.judge(
                proposals_for(kept, sources, rewrites),
                proposals_for([*kept, *findings], sources, rewrites),
                name,
                _widest([*kept, *findings], rewrites),
            )
        else:
            verdict = Verdict("out-of-scope", f"pass --level {level} to allow it")
        candidates.append(Candidate(name, level, findings, verdict, verdict.name == "faster", patch))
        if verdict.name == "faster":
            kept += findings
        elif verdict.name in WORTH_SPLITTING and len(findings) > 1:
            queue[:0] = [(name, (finding,)) for finding in findings]

    shutil.rmtree(analysis.folder / BATCHES, ignore_errors=True)
    proposals = proposals_for(kept, sources, rewrites)
    # The figures that chose the candidates are the lucky ones, so the one reported is a new one.
    final = gate.time([], proposals, "the result") if kept else None
    if final is None or final.name != "faster":
        result = Optimization(
            analysis, tuple(_dropped(each, final) for each in candidates), None, None, False
        )
    else:
        patch = _write_patch(analysis.folder / "all.patch", proposals)
        result = Optimization(analysis, tuple(candidates), final.speedup, patch, False)
    store.write_document(analysis.folder, "optimization", result.to_json())
    if apply and result.patch:
        try:
            apply_proposals(analysis.root, proposals)
        except FlopsanError as error:
            raise FlopsanError(f"{error} The result is kept in {result.patch}.") from None
        result = replace(result, applied=True)
        store.write_document(analysis.folder, "optimization", result.to_json())
    return result


def proposals_for(
    findings: Sequence[Finding], sources: dict[str, bytes], rewrites: Rewrites
) -> list[Proposal]:
    requests: dict[str, dict[Rewrite, set[int]]] = {}
    for finding in findings:
        if finding.rewrite and finding.file and finding.line and finding.end_line:
            lines = requests.setdefault(finding.file, {}).setdefault(rewrites[finding.rewrite], set())
            lines.update(range(finding.line, finding.end_line + 1))
    return [propose(file, sources[file], wanted) for file, wanted in sorted(requests.items())]


def _widest(findings: Sequence[Finding], rewrites: Rewrites) -> str:
    return max((rewrites[each.rewrite or ""].level for each in findings), key=LEVELS.index)


def _dropped(candidate: Candidate, final: Verdict | None) -> Candidate:
    if final is None or not candidate.kept:
        return candidate
    return replace(candidate, kept=False, verdict=replace(final, reason=f"measured again: {final.reason}"))


def _write_patch(path: Path, proposals: Sequence[Proposal]) -> Path:
    path.write_bytes(b"".join(unified_diff(each.file, each.before, each.after) for each in proposals))
    return path
