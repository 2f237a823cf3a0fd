"""Where the lines of one version of a file are in another."""

from __future__ import annotations

import difflib


class LineMap:
    def __init__(self, before: bytes, after: bytes) -> None:
        # A line that was only indented is still the same line.
        old, new = ([line.strip() for line in text.splitlines()] for text in (before, after))
        self._exact: dict[int, int] = {}
        self._near: dict[int, int] = {}
        matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
        blocks = [("equal", 0, len(old), 0, len(new))] if old == new else matcher.get_opcodes()
        for kind, start, end, new_start, new_end in blocks:
            for line in range(start, end):
                self._near[line + 1] = max(1, min(new_start + line - start + 1, new_end))
                if kind == "equal" or (kind == "replace" and end - start == new_end - new_start):
                    self._exact[line + 1] = self._near[line + 1]

    def forward(self, line: int) -> int | None:
        """None for a line that is gone, or that became several."""
        return self._exact.get(line)

    def near(self, line: int) -> int:
        """The line itself, or one of those that took its place."""
        return self._near.get(line, line)
