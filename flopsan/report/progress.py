"""Shows what flopsan is doing, on standard error: a spinner or a bar on a terminal, and lines elsewhere."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Iterator

from flopsan.report.plain import plain
from flopsan.runtime.progress import Progress

PERCENT = re.compile(r" (\d+)%$")
LOG_EVERY_S = 2.0


@contextlib.contextmanager
def progress_display() -> Iterator[Progress]:
    """A message is `STAGE` or `STAGE: DETAIL`, and ends in a percentage where the work's length is known.

    A whole sentence stays on the screen.
    """
    if not sys.stderr.isatty():
        yield _logging()
        return
    from rich.console import Console
    from rich.progress import BarColumn, SpinnerColumn, TextColumn
    from rich.progress import Progress as Display

    text = TextColumn("{task.description}", markup=False)
    # Slow, to spare a timed job.
    display = Display(
        SpinnerColumn(), text, console=Console(stderr=True), transient=True, refresh_per_second=3
    )
    task = display.add_task("")

    def show(message: str) -> None:
        if message.endswith("."):
            display.console.print(plain(message), markup=False, highlight=False)
            return
        percent = PERCENT.search(message)
        display.columns = (BarColumn() if percent else display.columns[0], text)
        display.update(task, description=plain(message), completed=int(percent[1]) if percent else 0)
        display.start()  # by the first message, since a question may come before it

    try:
        yield show
    finally:
        if display.live.is_started:
            display.stop()


def _logging() -> Progress:
    stage, shown_s = "", time.monotonic()

    def show(message: str) -> None:
        nonlocal stage, shown_s
        percent = PERCENT.search(message)
        if message.endswith("."):
            print(message, file=sys.stderr, flush=True)
        elif time.monotonic() > shown_s + LOG_EVERY_S if percent else message.partition(":")[0] != stage:
            stage, shown_s = message.partition(":")[0], time.monotonic()
            print(f"{stage}...{percent[0] if percent else ''}", file=sys.stderr, flush=True)

    return show
