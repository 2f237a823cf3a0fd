"""Which rank this process is, and whether the record file is its to write."""

from __future__ import annotations

import os
import sys


class Process:
    def __init__(self) -> None:
        self._rank: int | None = None
        self._forked = False
        self._inherited_rank = False

    def note_rank(self) -> None:
        """Jobs often destroy their process group before they exit."""
        distributed = sys.modules.get("torch.distributed")
        initialized = getattr(distributed, "is_initialized", None)  # absent from some builds
        if distributed and initialized and initialized():
            self._rank = int(distributed.get_rank())

    def note_fork(self) -> None:
        self._forked, self._inherited_rank = True, self._rank is not None

    def rank(self) -> int | None:
        self.note_rank()
        if self._rank is not None or self.is_child():
            return self._rank
        # A launcher's variables tell ranks apart that never recorded while their group was alive.
        rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        return int(rank) if rank.isdecimal() and size.isdecimal() and int(size) > 1 else None

    def is_child(self) -> bool:
        multiprocessing = sys.modules.get("multiprocessing")
        return self._forked or bool(multiprocessing and multiprocessing.parent_process())

    def is_worker(self) -> bool:
        """A DataLoader's worker, or any fork of a rank."""
        data = sys.modules.get("torch.utils.data")
        return self._inherited_rank or bool(data and data.get_worker_info())

    def owns_file(self) -> bool:
        """A child has a file of its own only if it joined a process group itself."""
        return not self.is_worker() and (not self.is_child() or self.rank() is not None)
