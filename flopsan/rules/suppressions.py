"""The comments `# flopsan: ignore[rule]` and `# flopsan: ignore-file[rule]`."""

from __future__ import annotations

import contextlib
import io
import re
import tokenize
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from flopsan.errors import nearest

COMMENT = re.compile(r"#\s*flopsan\s*:\s*ignore(-file)?(?![\w-])\s*(?:\[([^\]]*)\]?)?", re.IGNORECASE)
WHOLE_FILE = 0


@dataclass(frozen=True)
class Suppression:
    written_at: int
    line: int  # that it applies to, or WHOLE_FILE
    rules: tuple[str, ...]  # none is all


class Suppressions:
    def __init__(self, source: str) -> None:
        self._all = list(_read(source)) if COMMENT.search(source) else []

    def hide(self, rule: str, line: int, end_line: int) -> bool:
        return any(
            (each.line == WHOLE_FILE or line <= each.line <= end_line) and rule in (each.rules or (rule,))
            for each in self._all
        )

    def mistakes(self, file: str, rules: Collection[str]) -> Iterator[str]:
        """A name that is far from every rule's may be that of a pack which is not loaded."""
        for each in self._all:
            for name in each.rules:
                if name not in rules and (hint := nearest(name, rules, cutoff=0.8)):
                    yield f"{file}:{each.written_at} ignores {name}, which is no rule.{hint}"


def _read(source: str) -> Iterator[Suppression]:
    """A comment on a line of its own applies to the next line of code."""
    waiting: list[tuple[int, tuple[str, ...]]] = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            line, column = token.start
            if token.type == tokenize.COMMENT and (found := COMMENT.search(token.string)):
                rules = tuple(re.findall(r"[^\s,]+", found[2] or ""))
                if found[1] or token.line[:column].strip():
                    yield Suppression(line, WHOLE_FILE if found[1] else line, rules)
                else:
                    waiting.append((line, rules))
            elif token.type != tokenize.COMMENT and token.string.strip():
                yield from (Suppression(written_at, line, rules) for written_at, rules in waiting)
                waiting = []
