from pathlib import Path

import pytest

from flopsan.analyzer.graph import build_graph
from flopsan.analyzer.profile import build_profile
from flopsan.rules.catalogue import RULES
from flopsan.rules.engine import diagnose
from flopsan.runtime.frames import EVENTS, SAMPLES, STACKS, STEPS, table
from flopsan.runtime.recording import Recording

US = 1_000
EVENT_COLUMNS = (
    "kind",
    "name",
    "start_ns",
    "duration_ns",
    "thread",
    "device",
    "stack",
    "correlation",
    "size_bytes",
    "shapes",
)


class Synthetic:
    """A made-up recording, in microseconds. Stack N is line N + 1 of train.py."""

    def __init__(self, folder):
        self.folder = folder
        self.events, self.steps, self.samples, self.settings = [], [], [], []

    def event(self, kind, name, start, length, *, line=0, correlation=-1, size_bytes=-1, shapes=""):
        thread, device = (-1, 0) if kind in ("kernel", "copy") else (1, -1)
        self.events.append(
            (kind, name, start * US, length * US, thread, device, line - 1, correlation, size_bytes, shapes)
        )

    def line(self, line, start, length, phase=None):
        self.event("line", "", start, length, line=line)
        if phase:
            self.event("phase", phase, start, length)

    def launch(self, op, at, kind, name, start, length, **facts):
        """An op at `at` that puts some work on the GPU."""
        correlation = len(self.events)
        self.event("op", op, at, 10)
        self.event("runtime", "cudaLaunchKernel", at + 4, 4, correlation=correlation)
        self.event(kind, name, start, length, correlation=correlation, **facts)

    def step(self, number, role, length, start=0, shapes=""):
        self.steps.append((0, number, role, start * US, length * US, 0, shapes))

    def sample(self, step, line, length, phase="other", callee=""):
        self.samples.append((0, step, line - 1, phase, callee, callee, length * US, 0))

    def profile(self, source="a()\n" * 9, **facts):
        (self.folder / "train.py").write_text(source)
        stacks = [(stack, -1, "train.py", stack + 1, "<module>", 0) for stack in range(source.count("\n"))]
        tables = table(STEPS, self.steps), table(STACKS, stacks), table(SAMPLES, self.samples)
        events = table(EVENTS, self.events, EVENT_COLUMNS)
        recording = Recording(events, *tables, ("optimizer", 0), settings=tuple(self.settings), **facts)
        return build_profile(recording, self.folder)

    def diagnose(self, *source):
        return diagnosis_of(self.profile(*source))


def diagnosis_of(profile):
    return diagnose(profile, build_graph(profile, "job"), RULES)


@pytest.fixture
def synthetic(tmp_path):
    return Synthetic(tmp_path)


@pytest.fixture(scope="session")
def recorded(traces):
    """The profile and diagnosis of a real GPU trace, by name, with its profiler steps as the steps."""
    from flopsan.runtime.chrome import read_trace

    def load(name):
        events = read_trace(traces / "kineto" / f"{name}.json.gz")
        marks = events[events["name"].str.startswith("ProfilerStep#")].sort_values("start_ns")
        first, last = events["start_ns"].min(), (events["start_ns"] + events["duration_ns"]).max()
        spans = list(zip(marks["start_ns"], marks["duration_ns"], strict=True)) or [(first, last - first)]
        steps = table(STEPS, [(0, number, "profiled", *span, 0, "") for number, span in enumerate(spans)])
        profile = build_profile(Recording(events, steps, signal=("optimizer", 0)), Path())
        return profile, diagnosis_of(profile)

    return load
