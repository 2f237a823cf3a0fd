"""The project's other files, for a precondition that one file cannot settle."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property


class Project:
    def __init__(self, read: Callable[[], Mapping[str, bytes]] = dict) -> None:
        """`read` gives each Python file's bytes by its path. It is called only if a rewrite asks."""
        self._read = read

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        return self._read()

    def matching(self, pattern: bytes) -> Iterator[tuple[str, bytes]]:
        search = re.compile(pattern).search
        return ((file, data) for file, data in self.files.items() if search(data))
