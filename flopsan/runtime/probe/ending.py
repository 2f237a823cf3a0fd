"""The job's side of loops that the gate cuts short, and what their functions hold when the job ends."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from .tensors import tensor_like

MOST_FRAMES = 8
MOST_VARIABLES = 64
MOST_ELEMENTS = 1 << 26  # a larger tensor is the data set, and no result


class Ending:
    def __init__(self, is_due: Callable[[], bool]) -> None:
        self._is_due = is_due
        self._frames: dict[str, FrameType] = {}  # a frame that is held keeps its variables
        builtins.__dict__.update(__flopsan_few__=self._few, __flopsan_more__=self._more)

    def _hold(self, frame: FrameType) -> None:
        if frame.f_code.co_name in self._frames or len(self._frames) < MOST_FRAMES:
            self._frames[frame.f_code.co_name] = frame

    def _few(self, items: Iterable[Any]) -> Iterator[Any]:
        """A loop that begins later still gets one turn."""
        self._hold(sys._getframe(1))
        for item in items:
            yield item
            if self._is_due():
                return

    def _more(self) -> bool:
        self._hold(sys._getframe(1))
        return not self._is_due()

    def variables(self) -> list[tuple[str, Any]]:
        """The tensors and arrays, also among the attributes of `self`. Plain numbers may be times."""
        found = []
        for function, frame in self._frames.items():
            own = dict(frame.f_locals)
            own.update(
                {f"self.{key}": value for key, value in getattr(own.get("self"), "__dict__", {}).items()}
            )
            for name, value in own.items():
                if type(value).__name__ == "ndarray" and value.size <= MOST_ELEMENTS:
                    value = tensor_like(value)
                if isinstance(value, torch.Tensor) and value.numel() <= MOST_ELEMENTS:
                    found.append((f"`{name}` at the end of {function}", value))
        return found[-MOST_VARIABLES:]
