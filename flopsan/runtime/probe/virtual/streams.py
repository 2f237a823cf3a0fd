"""Streams, events and generators. Work is done at once, so a stream only orders the asynchronous copies."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from . import HOST, setting, thread
from .placement import device_at, place_named
from .tally import Clock, Queue, Tally, merge

_numbers = itertools.count(1)
_RealGenerator = torch.Generator


def place_or_current(device: Any) -> int:
    place = HOST if device is None else place_named(device)
    return thread.device if place < 0 else place


class Stream:
    tally: ClassVar[Tally]

    def __init__(
        self, device: Any = None, priority: int = 0, queue: Queue | None = None, **kwargs: Any
    ) -> None:
        self.queue = queue or Queue(place_or_current(device), next(_numbers))
        self.device, self.device_index, self.priority = (
            device_at(self.queue.place),
            self.queue.place,
            priority,
        )
        self.stream_id = self.cuda_stream = self.queue.number
        self._outer: list[Any] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.queue is self.queue

    def __hash__(self) -> int:
        return hash(self.queue)

    def __enter__(self) -> Stream:
        self._outer.append(thread.queues)
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        thread.queues = self._outer.pop()

    def synchronize(self) -> None:
        self.tally.sync("cudaStreamSynchronize", self.queue.clock)

    def query(self) -> bool:
        self.tally.reach(self.queue.clock)
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_stream(self, stream: Stream) -> None:
        merge(self.queue.clock, stream.queue.clock)

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event


def current_stream(device: Any = None) -> Stream:
    return Stream(queue=Stream.tally.queue(place_or_current(device)))


def default_stream(device: Any = None) -> Stream:
    return Stream(queue=Stream.tally.default_queue(place_or_current(device)))


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        thread.queues = {**(thread.queues or {}), stream.queue.place: stream.queue}


def using_stream(stream: Stream | None) -> Any:
    return contextlib.nullcontext() if stream is None else stream


def set_device(device: Any) -> None:
    thread.device = place_or_current(device)


@contextlib.contextmanager
def using_device(device: Any) -> Iterator[None]:
    with setting("device", place_or_current(device)):
        yield


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device: torch.device | None = None
        self._clock: Clock = {}
        self._moment_s = 0.0

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        self.device, self._clock, self._moment_s = (
            stream.device,
            dict(stream.queue.clock),
            time.perf_counter(),
        )

    def wait(self, stream: Stream | None = None) -> None:
        merge((stream or current_stream()).queue.clock, self._clock)

    def query(self) -> bool:
        Stream.tally.reach(self._clock)
        return True

    def synchronize(self) -> None:
        Stream.tally.sync("cudaEventSynchronize", self._clock)

    def elapsed_time(self, end: Event) -> float:
        Stream.tally.note("The job timed CUDA events. What it printed from them is this CPU's time.")
        return (end._moment_s - self._moment_s) * 1000


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return _RealGenerator(device) if place_named(device) == HOST else _CudaGenerator(place_named(device))


class Generator(metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`."""


class _CudaGenerator(_RealGenerator):
    """It draws what the CPU's would, so that the job computes what it does on a CPU."""

    def __new__(cls, place: int) -> _CudaGenerator:
        return super().__new__(cls)

    def __init__(self, place: int) -> None:
        self._place = place

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return device_at(self._place)

    def __reduce__(self) -> Any:
        return _CudaGenerator, (self._place,), super().__reduce__()[2]
