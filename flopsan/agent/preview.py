"""What `flopsan fix` would change, from the source alone."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from flopsan.agent.candidates import read_file
from flopsan.agent.packs import Catalogue
from flopsan.agent.settings import Choice, listed
from flopsan.errors import FlopsanError
from flopsan.rewriters.engine import Change, Declined, Proposal, Rewrite, propose
from flopsan.rewriters.patch import unified_diff
from flopsan.rules.suppressions import Suppressions
from flopsan.runtime.schema import SCHEMA_VERSION

Known = Sequence[Mapping[str, Any]]  # findings as JSON has them: the latest run's, and the source's


@dataclass(frozen=True)
class Preview:
    root: Path
    proposals: tuple[Proposal, ...]
    warnings: tuple[str, ...]
    applied: bool = False

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(change for proposal in self.proposals for change in proposal.changes)

    @property
    def declined(self) -> tuple[Declined, ...]:
        return tuple(each for proposal in self.proposals for each in proposal.declined)

    @property
    def diff(self) -> bytes:
        return b"".join(
            unified_diff(each.file, each.before, each.after) for each in self.proposals if each.changes
        )

    def to_json(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return {
            "schema_version": SCHEMA_VERSION,
            "changes": [asdict(change) for change in self.changes],
            "declined": [asdict(each) for each in self.declined],
            "diff": self.diff.decode(errors="surrogateescape"),
            "applied": self.applied,
            "warnings": list(self.warnings),
        }


def preview(
    files: Mapping[Path, bool],
    rewrites: Sequence[Rewrite],
    choice: Choice,
    known: Known,
    warnings: Sequence[str],
) -> Preview:
    """`files` says of each whether the user named it."""
    root, proposals, skipped = choice.root, [], []
    for path, named in sorted(files.items()):
        if path.is_symlink():  # a patch cannot go through one
            continue
        file = Path(os.path.relpath(path, root)).as_posix()
        wanted = [each for each in rewrites if choice.wants(each.rule, file)]
        try:
            proposals.append(_propose(file, read_file(root, file), wanted, known))
        except FlopsanError as error:
            if named:
                raise
            skipped.append(str(error))
    return Preview(
        root, tuple(each for each in proposals if each.changes or each.declined), (*warnings, *skipped)
    )


def _propose(file: str, source: bytes, rewrites: Sequence[Rewrite], known: Known) -> Proposal:
    """The sites that the source shows, and those that only a finding could, such as a call that is hot."""
    proposal = propose(file, source, dict.fromkeys(rewrites))
    text = source.decode("utf-8-sig", errors="replace").splitlines()
    shown = {(change.rewrite, change.line) for change in proposal.changes}
    sites = [(change.rewrite, change.rule, change.line, change.end_line) for change in proposal.changes]
    for finding in known:
        if finding["file"] == file and (
            rewrite := next((each for each in rewrites if _serves(each, finding)), None)
        ):
            line, end_line = finding["line"], finding["end_line"]
            is_current = finding["evidence"] == "static" or text[line - 1 : end_line] == finding[
                "source"
            ].split("\n")
            if is_current and not any(
                each.line <= end_line and line <= each.end_line for each in proposal.changes
            ):
                sites.append((rewrite.name, rewrite.rule, line, end_line))
    suppressions = Suppressions("\n".join(text))
    sites = [site for site in sites if not suppressions.hide(*site[1:])]
    if {(name, line) for name, _, line, _ in sites} == shown:
        return proposal
    lines: dict[Rewrite, set[int]] = {each: set() for each in rewrites}
    for name, _, line, end_line in sites:
        own = [line] if (name, line) in shown else range(line, end_line + 1)
        lines[next(each for each in rewrites if each.name == name)].update(own)
    return propose(file, source, lines)


def _serves(rewrite: Rewrite, finding: Mapping[str, Any]) -> bool:
    """A pack's rewrite is tried at all of its rule's findings, so that it says why it leaves one alone."""
    return rewrite.name == finding["rewrite"] or (rewrite.at_findings and rewrite.rule == finding["rule"])


def rules_selected(select: Sequence[str], catalogue: Catalogue) -> list[str]:
    """`fix` is given rules, or their rewrites by name."""
    rewrites, names = catalogue.rewrites, listed(select)
    rules = [each.rule for each in rewrites.values()]
    for name in names:
        if name in catalogue.origins and name not in rules:
            raise FlopsanError(f"The rule {name} has no rewrite. These have one: {', '.join(rules)}.")
    return [rewrites[name].rule if name in rewrites else name for name in names]
