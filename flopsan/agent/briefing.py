"""`flopsan brief`: finds a finding of a stored run, and what has become of its lines since."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from flopsan.agent.analysis import Analysis, read_analysis
from flopsan.agent.brief import Brief, Subject, brief_of
from flopsan.agent.contract import Contract
from flopsan.agent.last_run import at_its_line
from flopsan.agent.ledger import recent_candidates
from flopsan.agent.observations import digest, read_seen
from flopsan.agent.packs import Catalogue
from flopsan.errors import FlopsanError
from flopsan.rules.finding import Finding
from flopsan.runtime import revisions, store

NO_RULE = "No rule explains this line's time. It may be work that the job needs."


def root_of_run(run: Path) -> Path:
    """Where its findings' files are: the checkout of a trace, or the project that holds the run."""
    return Path(store.read_document(run, "run").get("source") or run.resolve().parents[2])


def brief_in(run: Path, name: str, contract: Contract, catalogue: Catalogue) -> Brief:
    root = root_of_run(run)
    analysis, ran = read_analysis(run, root), read_seen(run).files
    was = _named(analysis, name)
    has_source = bool(ran or store.read_document(run, "run").get("source") or was.source)

    def read(file: str) -> bytes:  # a trace may name any path
        is_inside = has_source and (root / file).resolve().is_relative_to(root.resolve())
        return revisions.on_disk(root, file) if is_inside else b""

    def is_stale(file: str) -> bool:
        return file in ran and ran[file] != digest(read(file))

    finding = at_its_line(was, root) if was.file and was.id and is_stale(was.file) else was
    if finding is None or (not was.id and is_stale(was.file or "")):
        raise FlopsanError(f"{was.file} has changed since it was analyzed. Run `flopsan analyze` again.")
    subject = Subject(
        finding, was, analysis.summary.steps, read, lambda file, line: None if is_stale(file) else line
    )
    return brief_of(run, subject, contract, catalogue, recent_candidates(run.parents[2]), analysis.job)


def _named(analysis: Analysis, name: str) -> Finding:
    """By its number, its id or its place. A costly line that is no finding has a place too."""
    place = re.fullmatch(r"(?:\./)?(.+):([0-9]{1,9})", name)
    file, line = (place[1], int(place[2])) if place else ("", 0)
    for number, each in enumerate(analysis.findings, 1):
        if name in (str(number), each.id) or (place and each.covers(file, line, line)):
            return each
    for rest in analysis.unexplained:
        if (rest.file, rest.line) == (file, line):
            blank = Finding(
                "",
                "unexplained",
                file,
                line,
                line,
                rest.symbol,
                "high",
                (),
                None,
                None,
                (),
                "measured",
                0,
                0,
                NO_RULE,
                None,
                "",
            )
            return replace(blank, cost_ns=rest.cost_ns, share=rest.share)
    count = len(analysis.findings)
    known = f"Its findings are numbered 1 to {count}" if count else "It has none"
    raise FlopsanError(
        f"The run {analysis.folder.name} has no finding {name}. {known}. "
        "A line from the rest of its time is named as FILE:LINE."
    )
