"""Turns findings into edits of the project's files, in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from flopsan.errors import FlopsanError
from flopsan.rewriters.engine import Change, Proposal, Rewrite, propose
from flopsan.rules.finding import Finding

Rewrites = Mapping[str, Rewrite]


def read_file(root: Path, file: str) -> bytes:
    try:
        return (root / file).read_bytes()
    except OSError as error:
        raise FlopsanError(f"Cannot read {file}: {error.strerror}.") from None


def proposals_for(
    findings: Iterable[Finding], sources: Mapping[str, bytes], rewrites: Rewrites
) -> list[Proposal]:
    """One proposal for each file, with the rewrites of all of these findings in it."""
    requests: dict[str, dict[Rewrite, set[int]]] = {}
    for finding in findings:
        if finding.rewrite and finding.file and finding.line and finding.end_line:
            lines = requests.setdefault(finding.file, {}).setdefault(rewrites[finding.rewrite], set())
            lines.update(range(finding.line, finding.end_line + 1))
    return [propose(file, sources[file], wanted) for file, wanted in sorted(requests.items())]


def confirm_rewrite(finding: Finding, root: Path, rewrites: Rewrites) -> Finding:
    """`finding`, less its rewrite if that declines to touch this source, and then with the reason."""
    if not finding.rewrite or not finding.file:
        return finding
    if finding.evidence == "static" or finding.rewrite not in rewrites:
        return replace(finding, rewrite=None)
    try:
        (proposal,) = proposals_for([finding], {finding.file: read_file(root, finding.file)}, rewrites)
    except FlopsanError as error:
        reason = str(error)
    else:
        if proposal.changes:
            return finding
        # A line that merely is no site says less than the site that was refused.
        reason = min(
            (each.reason for each in proposal.declined), key=lambda text: text.startswith("This line")
        )
    return replace(finding, rewrite=None, message=f"{finding.message} No automatic rewrite: {reason}")


def static_changes(findings: Sequence[Finding], source: bytes, rewrites: Rewrites) -> list[Change]:
    """What `fix` would change in the file of these findings, with no run."""
    requests: dict[Rewrite, set[int] | None] = {}
    for finding in findings:
        rewrite, lines = (
            rewrites[finding.rewrite or ""],
            range(finding.line or 0, (finding.end_line or 0) + 1),
        )
        requests[rewrite] = {*(requests.get(rewrite) or ()), *lines} if rewrite.at_findings else None
    try:
        return list(propose(findings[0].file or "", source, requests).changes)
    except FlopsanError:
        return []
