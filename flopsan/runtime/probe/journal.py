"""What one process tells flopsan: JSON lines, written as they happen so that a kill loses nothing."""

from __future__ import annotations

import json
import os
from typing import Any


class Journal:
    def __init__(self, folder: str) -> None:
        self._stem = os.path.join(folder, str(os.getpid()))
        self._file: Any = None

    def path(self, suffix: str) -> str:
        return self._stem + suffix

    def write(self, kind: str, /, **fields: Any) -> None:
        if self._file is None:
            self._file = open(self.path(".jsonl"), "ab")  # noqa: SIM115
        self._file.write(json.dumps({"type": kind, **fields}, default=repr).encode() + b"\n")
        self._file.flush()
