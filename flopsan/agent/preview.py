"""What `flopsan fix` would change, from the source alone."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from flopsan.agent.candidates import read_file
from flopsan.analyzer.source import python_files
from flopsan.errors import FlopsanError
from flopsan.rewriters.catalogue import REWRITES
from flopsan.rewriters.engine import Change, Declined, Proposal, Rewrite, propose
from flopsan.rewriters.patch import unified_diff
from flopsan.rules.catalogue import RULES
from flopsan.runtime.schema import SCHEMA_VERSION

Measured = Sequence[Mapping[str, Any]]  # the findings of the latest run, as stored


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


def preview(root: Path, paths: Sequence[Path], select: Sequence[str], measured: Measured) -> Preview:
    rewrites = select_rewrites(select)
    proposals, warnings = [], []
    for path, named in dict(_python_files(paths)).items():
        file = Path(os.path.relpath(path, root)).as_posix()
        try:
            source = read_file(root, file)
            proposals.append(_propose(file, source, rewrites, measured))
        except FlopsanError as error:
            if named:
                raise
            warnings.append(str(error))
    return Preview(root, tuple(each for each in proposals if each.changes or each.declined), tuple(warnings))


def _propose(file: str, source: bytes, rewrites: Sequence[Rewrite], measured: Measured) -> Proposal:
    """The sites that the source shows, and those that only a run could: a call that turned out to be hot."""
    proposal = propose(file, source, dict.fromkeys(rewrites))
    text = source.decode(errors="replace").splitlines()
    lines = {
        each: {change.line for change in proposal.changes if change.rewrite == each.name} for each in rewrites
    }
    more = False
    for finding in measured:
        rewrite = REWRITES.get(finding["rewrite"])
        if rewrite in lines and finding["file"] == file:
            span = range(finding["line"], finding["end_line"] + 1)
            unchanged = text[span.start - 1 : span.stop - 1] == finding["source"].split("\n")
            if unchanged and not any(
                each.line <= span[-1] and span[0] <= each.end_line for each in proposal.changes
            ):
                lines[rewrite].update(span)
                more = True
    return propose(file, source, lines) if more else proposal


def select_rewrites(select: Sequence[str]) -> list[Rewrite]:
    """The rewrites with these names, or of the rules with these names. With no names, all."""
    names = [name.strip() for each in select for name in each.split(",") if name.strip()]
    known = {name: rewrite for rewrite in REWRITES.values() for name in (rewrite.rule, rewrite.name)}
    for name in names:
        if name not in known:
            rules = ", ".join(rewrite.rule for rewrite in REWRITES.values())
            if any(rule.name == name for rule in RULES):
                raise FlopsanError(f"The rule {name} has no rewrite. These have one: {rules}.")
            near = difflib.get_close_matches(name, known, 1)
            raise FlopsanError(
                f"There is no rule {name}. " + (f"Did you mean {near[0]}?" if near else f"Try {rules}.")
            )
    return [
        rewrite for rewrite in REWRITES.values() if not names or {rewrite.rule, rewrite.name} & set(names)
    ]


def _python_files(paths: Sequence[Path]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether the user named it."""
    for path in paths:
        if not path.exists():
            raise FlopsanError(f"There is no {path}.")
        if not path.is_dir():
            yield path.resolve(), True
        yield from ((each, False) for each in python_files(path.resolve()))
