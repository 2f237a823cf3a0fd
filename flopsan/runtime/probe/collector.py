"""Stands in for `gc.collect` from the start, since a job may import it by name before it imports torch."""

from __future__ import annotations

import functools
import gc
from typing import Any

collect = gc.collect  # the hooks wrap this one, later


def install() -> None:
    @functools.wraps(collect)
    def stand_in(*args: Any, **kwargs: Any) -> int:
        return collect(*args, **kwargs)

    gc.collect = stand_in
