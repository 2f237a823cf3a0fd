"""Fetches the trace of one window that the probe profiled."""

from __future__ import annotations

from pathlib import Path

from flopsan.runtime.journals import Entry
from flopsan.runtime.readers.chrome import read_chrome
from flopsan.runtime.readers.trace import Trace


def read_window(window: Entry) -> Trace:
    """The window's file is removed, since the store takes its place."""
    path = Path(window["trace"])
    trace = read_chrome(path)
    path.unlink()
    return trace
