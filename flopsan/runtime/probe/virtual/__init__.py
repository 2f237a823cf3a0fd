"""A CUDA device that is not there: tensors stay in the host's memory, and are marked as the GPU's.

A function mode (`calls`) answers what Python asks of a tensor's device, and a dispatch mode (`ops`) carries
the marks from inputs to outputs. `device.VirtualGpu` switches both on. This module imports no torch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

HOST = -1  # a place is this, or a GPU's index
CANNOT = "The virtual GPU cannot model"  # flopsan looks for these words in a failed job's log


class Unmodelled(RuntimeError):
    def __init__(self, what: str, instead: str) -> None:
        super().__init__(f"{CANNOT} {what}. {instead}")


class _Thread(threading.local):
    aside = True  # the modes let everything pass. So they do in a native thread that inherits them
    counts = True
    call: tuple[Any, Any, Any] | None = None  # the function that Python called, with its arguments
    target: int | None = None  # the place that it asked for
    trusted = False  # its CPU version mixes places or reads values, and its CUDA version does not
    last = HOST  # where the latest op ran
    device = 0
    queues: dict[int, Any] | None = None  # of the stream that it has chosen on each device


thread = _Thread()
is_on = False


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For the probe's own arithmetic: every tensor is the host's, and nothing is counted or refused."""
    before, thread.aside = thread.aside, True
    try:
        yield
    finally:
        thread.aside = before


def uncounted() -> contextlib.AbstractContextManager[None]:
    """For the job's code, when it is the probe that runs it."""
    return setting("counts", False)
