"""Reads what the probe wrote in each process of a launch."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flopsan.runtime.table import NONE

Entry = dict[str, Any]


@dataclass
class Journal:
    pid: int
    entries: dict[str, list[Entry]] = field(default_factory=dict)
    read_bytes: int = 0

    def all(self, kind: str) -> list[Entry]:
        return self.entries.get(kind, [])

    def last(self, kind: str) -> Entry:
        """The latest entry of this kind; empty if there is none."""
        return self.entries.get(kind, [{}])[-1]

    @property
    def rank(self) -> int:
        return int(self.last("signal").get("rank") or self.last("process").get("rank", 0))


class Journals:
    """The journals in one folder, read as they grow."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._journals: dict[int, Journal] = {}

    def refresh(self) -> bool:
        """Read what is new. True if anything was."""
        grew = False
        for entry in os.scandir(self._folder):
            if entry.name.endswith(".jsonl"):
                pid = int(entry.name.removesuffix(".jsonl"))
                journal = self._journals.setdefault(pid, Journal(pid))
                if entry.stat().st_size > journal.read_bytes:
                    _read(Path(entry.path), journal)
                    grew = True
        return grew

    def having(self, kind: str) -> list[Journal]:
        return [journal for journal in self._journals.values() if kind in journal.entries]

    def main(self) -> Journal | None:
        """The process that is the job: the lowest rank of those that were stopped, or else the busiest."""

        def claim(journal: Journal) -> tuple[bool, bool, int, int, int, int]:
            end = journal.last("end")
            calls = sum(count for _, _, count in end.get("signals", ()))
            steps = len(journal.all("step"))
            return (
                end.get("stopped", False),
                steps > 0,
                -journal.rank,
                steps,
                calls,
                end.get("duration_ns", 0),
            )

        return max(self._journals.values(), key=claim, default=None)


def _read(path: Path, journal: Journal) -> None:
    with path.open("rb") as file:
        file.seek(journal.read_bytes)
        for line in file:
            if not line.endswith(b"\n"):
                break
            journal.read_bytes += len(line)
            entry = json.loads(line)
            if entry["type"] == "signal":
                for kind in ("step", "listed"):  # those were another signal's
                    journal.entries.pop(kind, None)
                for earlier in (*journal.all("samples"), *journal.all("virtual")):
                    earlier["step"] = NONE
            journal.entries.setdefault(entry["type"], []).append(entry)
