"""Counts what the virtual GPU is asked to do, and knows which copies may not have ended yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import thread

Clock = dict[Any, int]  # for each queue, how many of its asynchronous copies come before some moment
FAULTS = {
    "early-read": "An asynchronous download is read before any sync, so on a GPU it may hold stale values. "
    "Drop non_blocking=True, or wait on an event first.",
    "early-write": "Pinned memory is overwritten while its asynchronous upload may still be reading it. "
    "Wait on an event first, or use a fresh buffer.",
}


class Queue:
    """What a stream has been given. Its work is done at once, but the host may not yet know that."""

    def __init__(self, place: int, number: int) -> None:
        self.place, self.number = place, number
        self.clock: Clock = {}


class Copy(NamedTuple):
    direction: str  # "upload" or "download"
    size_bytes: int
    pinned: bool = False
    blocking: bool = True
    weight: bool = False
    redundant: bool = False  # these bytes went up in this step or the last, or come back as they went up
    number: int = -1  # of the upload; of a download, that of the upload which it brings back


# Told of each launch, copy, sync and plan: its kind, the op's name, its tensors, and the copy or the reason.
Listener = Callable[[str, str, Sequence[Any], Any], None]


class Tally:
    def __init__(self, locate: Callable[[], tuple[str | None, int | None]]) -> None:
        self.listener: Listener | None = None
        self.used = self.in_bad_fork = self.in_flight = False
        self.locate = locate
        self._counts: Counter[str] = Counter()
        self._faults: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._notes: dict[str, None] = {}
        self._issued: Clock = {}
        self._done: Clock = {}
        self._default_queues: dict[int, Queue] = {}
        self._uploads = 0
        self._sent: tuple[set[Any], set[Any]] = (set(), set())  # in this step, and in the last
        self._plans: set[Any] = set()

    def use(self) -> None:
        if self.in_bad_fork:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must "
                "use the 'spawn' start method"
            )
        self.used = True

    def take(self) -> dict[str, Any]:
        """All since the last call, which ends a step."""
        taken = {"counts": self._counts, "faults": list(self._faults.values()), "notes": list(self._notes)}
        self._counts, self._faults, self._notes, self._sent = Counter(), {}, {}, (set(), self._sent[0])
        return taken

    def note(self, message: str) -> None:
        self._notes[message] = None

    def fault(self, kind: str) -> None:
        if thread.counts:
            file, line = self.locate()
            self._faults[kind, file, line] = {
                "kind": kind,
                "message": FAULTS[kind],
                "file": file,
                "line": line,
            }

    def launch(self, name: str, tensors: Sequence[Any]) -> None:
        if thread.counts:
            self._counts["launches"] += 1
            if self.listener:
                self.listener("launch", name, tensors, None)

    def plan(self, name: str, tensors: Sequence[Any], key: Any, reason: str) -> None:
        """A library sees these shapes. `reason` is "float32" where it would plan only for a narrower type."""
        if thread.counts and (name, key) not in self._plans:
            self._plans.add((name, key))
            self._counts["plans"] += reason != "float32"
            if self.listener:
                self.listener("plan", name, tensors, reason)

    def upload_of(self, digest: Any) -> tuple[int, bool]:
        """The number of a new upload of these bytes, and whether they have just been sent."""
        self._uploads += 1
        repeated = digest is not None and any(digest in each for each in self._sent)
        if thread.counts:
            self._sent[0].add(digest)
        return self._uploads, repeated

    def copy(self, name: str, tensors: Sequence[Any], copy: Copy) -> None:
        if not thread.counts:
            return
        counts, size_bytes = self._counts, copy.size_bytes
        counts[f"{copy.direction}s"] += 1
        counts[f"{copy.direction}_bytes"] += size_bytes
        if copy.direction == "upload":
            counts["pageable_upload_bytes"] += size_bytes * (not copy.pinned)
            counts["repeated_upload_bytes"] += size_bytes * copy.redundant
        else:
            counts["weight_download_bytes"] += size_bytes * copy.weight
            counts["unchanged_download_bytes"] += size_bytes * copy.redundant
        if copy.blocking:
            counts["syncs"] += 1
            self.reach(self.queue().clock)
        if self.listener:
            self.listener("copy", name, tensors, copy)

    def sync(self, name: str, clock: Clock | None = None) -> None:
        """The host waits for the work before `clock`, or for all of it."""
        if thread.counts:
            self._counts["syncs"] += 1
            self.reach(self._issued if clock is None else clock)
            if self.listener:
                self.listener("sync", name, (), None)

    # Streams

    def queue(self, place: int | None = None) -> Queue:
        """That of this thread's current stream."""
        place = thread.device if place is None else place
        return (thread.queues or {}).get(place) or self.default_queue(place)

    def default_queue(self, place: int) -> Queue:
        if place not in self._default_queues:
            self._default_queues[place] = Queue(place, 0)
        return self._default_queues[place]

    def issue(self) -> tuple[Queue, int]:
        """A ticket for an asynchronous copy on the current stream."""
        queue = self.queue()
        queue.clock[queue] = self._issued[queue] = self._issued.get(queue, 0) + 1
        self.in_flight = True
        return queue, self._issued[queue]

    def reach(self, clock: Clock) -> None:
        if self.in_flight:
            merge(self._done, clock)
            self.in_flight = self._done != self._issued

    def is_pending(self, ticket: tuple[Queue, int]) -> bool:
        return ticket[0] in self._issued and self._done.get(ticket[0], 0) < ticket[1]


def merge(clock: Clock, other: Clock) -> None:
    for queue, count in other.items():
        clock[queue] = max(count, clock.get(queue, 0))
