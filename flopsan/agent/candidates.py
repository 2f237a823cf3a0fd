"""Turns findings into edits of the project's files, in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from flopsan.errors import FlopsanError
from flopsan.rewriters.catalogue import REWRITES
from flopsan.rewriters.engine import Proposal, Rewrite, propose
from flopsan.rules.engine import Finding


def read_file(root: Path, file: str) -> bytes:
    try:
        return (root / file).read_bytes()
    except OSError as error:
        raise FlopsanError(f"Cannot read {file}: {error.strerror}.") from None


def proposals_for(findings: Iterable[Finding], sources: Mapping[str, bytes]) -> list[Proposal]:
    """One proposal for each file, with the rewrites of all of these findings in it."""
    requests: dict[str, dict[Rewrite, set[int]]] = {}
    for finding in findings:
        if finding.rewrite and finding.file and finding.line and finding.end_line:
            lines = requests.setdefault(finding.file, {}).setdefault(REWRITES[finding.rewrite], set())
            lines.update(range(finding.line, finding.end_line + 1))
    return [propose(file, sources[file], wanted) for file, wanted in sorted(requests.items())]


def confirm_rewrite(finding: Finding, root: Path) -> Finding:
    """`finding`, less its rewrite if that declines to touch this source, and then with the reason."""
    if not finding.rewrite or not finding.file:
        return finding
    try:
        (proposal,) = proposals_for([finding], {finding.file: read_file(root, finding.file)})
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
