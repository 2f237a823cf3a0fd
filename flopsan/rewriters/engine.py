"""Run rewrites over one file's bytes and say what changed, what did not, and why."""

from __future__ import annotations

import ast
import difflib
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import libcst as cst

from flopsan.errors import FlopsanError
from flopsan.rewriters.edits import Edit, Refusal, apply_edits
from flopsan.rewriters.source import Source
from flopsan.rewriters.tidy import tidy

LEVELS = ("exact", "rounding", "precision", "behaviour")


@dataclass(frozen=True)
class Rewrite:
    name: str
    rule: str
    level: str
    summary: str
    # What a site is, to finish the sentence "This line is not ...".
    subject: str
    # Patterns that must all occur in a file for it to be worth a libcst pass.
    triggers: tuple[bytes, ...]
    # Yields every site in the file. It is given the lines that a run showed to be costly, where it
    # may take as settled what the source leaves open; the engine picks the sites that were asked for.
    find: Callable[[Source, Collection[int]], Iterable[Edit | Refusal]]
    # Whether it is also given the lines of its rule's findings in the source, which no run has confirmed.
    at_findings: bool = False


@dataclass(frozen=True)
class Change:
    rewrite: str
    rule: str
    level: str
    file: str
    line: int
    end_line: int
    reason: str


@dataclass(frozen=True)
class Declined:
    rewrite: str
    rule: str
    file: str
    line: int
    reason: str


@dataclass(frozen=True)
class Proposal:
    file: str
    before: bytes
    after: bytes
    changes: tuple[Change, ...]
    declined: tuple[Declined, ...]


def propose(file: str, source: bytes, requests: Mapping[Rewrite, Collection[int] | None]) -> Proposal:
    """Apply each rewrite at every site (None) or at the sites that include the given lines.

    All line numbers, given and returned, are those of `source`.
    """
    live = [r for r in requests if all(re.search(trigger, source) for trigger in r.triggers)]
    # libcst has the last word on syntax: it reads newer Python than the running interpreter may.
    parsed = _parse(file, source) if live or _syntax_error(source) else None
    edits: list[tuple[Rewrite, Edit]] = []
    declined: list[Declined] = []
    for rewrite, lines in requests.items():
        try:
            found = list(rewrite.find(parsed, lines or ())) if parsed and rewrite in live else []
        except Exception as error:  # a pack's, which must not stop the others
            reason = f"The rewrite failed: {type(error).__name__}: {error}."
            declined.append(Declined(rewrite.name, rewrite.rule, file, min(lines or [1]), reason))
            continue
        for site in _select(rewrite, found, lines):
            if isinstance(site, Edit):
                edits.append((rewrite, site))
            else:
                declined.append(Declined(rewrite.name, rewrite.rule, file, site.line, site.reason))

    after = _write(parsed, source, [edit for _, edit in edits]) if parsed and edits else source
    if after is None:
        reason = "The file cannot be written back with only this change, so make it by hand."
        declined += [Declined(r.name, r.rule, file, edit.line, reason) for r, edit in edits]
        after, edits = source, []
    changes = [Change(r.name, r.rule, r.level, file, e.line, e.end_line, e.reason) for r, e in edits]
    return Proposal(
        file,
        source,
        after,
        tuple(sorted(changes, key=lambda change: change.line)),
        tuple(sorted(dict.fromkeys(declined), key=lambda refusal: refusal.line)),
    )


def _select(
    rewrite: Rewrite, found: Iterable[Edit | Refusal], lines: Collection[int] | None
) -> list[Edit | Refusal]:
    if lines is None:
        return [site for site in found if isinstance(site, Edit) or not site.quiet]
    chosen: list[Edit | Refusal] = []
    unanswered = set(lines)
    for site in found:
        own = {*range(site.line, site.end_line + 1), *(site.other_lines if isinstance(site, Edit) else ())}
        if own.intersection(lines):
            chosen.append(site)
            unanswered -= own
    return chosen + [Refusal(line, line, f"This line is not {rewrite.subject}.") for line in unanswered]


def _parse(file: str, source: bytes) -> Source:
    try:
        return Source(cst.parse_module(source))
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, ValueError, RecursionError) as error:
        cause = _syntax_error(source) or str(error).splitlines()[0]
        raise FlopsanError(f"Cannot read {file} as Python: {cause}. Correct it or leave it out.") from error


def _syntax_error(source: bytes) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(source)
    except SyntaxError as error:
        return f"{error.msg} (line {error.lineno})" if error.lineno else error.msg
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def _write(parsed: Source, source: bytes, edits: list[Edit]) -> bytes | None:
    imports = {code for edit in edits for code in edit.imports}
    after = tidy(parsed, apply_edits(parsed, edits), imports).bytes
    printed = parsed.module.bytes
    if printed != source:
        # libcst drops a few rare spaces and form feeds. Take the lines that no edit touched from the source.
        originals, olds, news = (text.splitlines(keepends=True) for text in (source, printed, after))
        if len(originals) != len(olds):
            return None
        for old, new, size in difflib.SequenceMatcher(None, olds, news, autojunk=False).get_matching_blocks():
            news[new : new + size] = originals[old : old + size]
        after = b"".join(news)
    return None if _syntax_error(after) and not _syntax_error(source) else after
