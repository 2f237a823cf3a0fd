"""Shows what flopsan is doing, on standard error: a spinner on a terminal, and a line a stage elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True, highlight=False, markup=False)
    # Started by the first message, since a question may come before it. Slow, to spare the timed job.
    spinner = console.status("", refresh_per_second=3)
    stage = None

    def show(message: str) -> None:
        nonlocal stage
        if console.is_terminal:
            spinner.update(Text(message))
            spinner.start()
        elif message.partition(":")[0] != stage:
            stage = message.partition(":")[0]
            console.print(f"{stage}...")

    try:
        yield show
    finally:
        spinner.stop()
