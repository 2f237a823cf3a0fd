"""A recording joined to its source: everything that the graph and the rules read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from flopsan.analyzer.costs import FIRM_NS, price, step_weights
from flopsan.analyzer.intervals import outermost, pick
from flopsan.analyzer.join import join
from flopsan.analyzer.slices import cut_slices
from flopsan.analyzer.source import Source, read_sources
from flopsan.runtime.frames import NONE
from flopsan.runtime.recording import Recording, Setting

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Place:
    """A statement, or a few in a row."""

    file: str
    line: int
    end_line: int


@dataclass(frozen=True, eq=False)
class Profile:
    recording: Recording
    events: pd.DataFrame  # joined; an event's id is its position
    slices: pd.DataFrame  # priced
    sources: Mapping[str, Source]
    warnings: tuple[str, ...]

    @cached_property
    def timed(self) -> pd.DataFrame:
        """The steps that costs are measured over."""
        steps = self.recording.steps
        return steps[steps["role"] == ("timed" if (steps["role"] == "timed").any() else "profiled")]

    @cached_property
    def total_ns(self) -> int:
        return int(self.timed["duration_ns"].sum())

    @cached_property
    def samples(self) -> pd.DataFrame:
        samples = self.recording.samples
        return samples[samples["step"].isin(self.timed["step"])]

    @cached_property
    def on_gpu(self) -> bool:
        return bool((self.slices["state"] != "host").any())

    @cached_property
    def computing(self) -> Mask:
        """The slices that are arithmetic, as opposed to the calls that set it going."""
        slices = self.slices
        firm = (slices["state"] == "host") & (slices["op"] != NONE) & (slices["duration_ns"] >= FIRM_NS)
        return np.asarray(firm | (slices["state"] == "kernel"))

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """For each event, how many like it the timed steps hold."""
        return np.asarray(self.events["step"].map(step_weights(self.recording.steps)).fillna(0.0))

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The top-level ops of the profiled steps."""
        return self.events[(self.events["op"] == self.events["id"]) & (self.events["step"] != NONE)]

    def count(self, ids: Iterable[int]) -> int:
        return round(float(self.weights[list(ids)].sum()))

    def marked(self, ids: Iterable[int]) -> Mask:
        mask = np.zeros(len(self.events), bool)
        mask[list(ids)] = True
        return mask

    def under(self, ids: Iterable[int]) -> Mask:
        """The events that are these, or that ran or were launched inside them."""
        return np.asarray(outermost(self.events["parent"].to_numpy(), self.marked(ids)) != NONE)

    def slices_of(self, ids: Iterable[int], backward: bool = False) -> Mask:
        """The slices of these events and all under them, and if asked, of the backward ops that they made."""
        inside = self.under(ids)
        if backward:
            inside = inside | pick(inside, self.events["forward_op"].to_numpy(), False)
        return pick(inside, self.slices["event"].to_numpy(), False)

    def slices_at(self, place: Place) -> Mask:
        inside = [
            each.file == place.file and place.line <= each.line <= place.end_line for each in self._places
        ]
        return pick(np.array(inside, bool), self.slices["stack"].to_numpy(), False)

    @cached_property
    def _callers(self) -> list[int]:
        return list(self.recording.stacks["caller"])

    @cached_property
    def _places(self) -> list[Place]:
        stacks = self.recording.stacks
        return list(map(self.statement, stacks["file"], stacks["line"]))

    def chain(self, stack: int) -> list[int]:
        """`stack` and the stacks of its callers, innermost first."""
        chain = []
        while stack != NONE:
            chain.append(stack)
            stack = self._callers[stack]
        return chain

    def place(self, stack: int) -> Place | None:
        return None if stack == NONE else self._places[stack]

    def by_place(self, stacks: Iterable[int]) -> dict[Place | None, list[int]]:
        places: dict[Place | None, list[int]] = defaultdict(list)
        for stack in stacks:
            places[self.place(stack)].append(stack)
        return places

    def callers(self, stack: int) -> list[Place]:
        return [place for each in self.chain(stack)[1:] if (place := self.place(each))]

    def source(self, file: str) -> Source:
        return self.sources.get(file) or Source()

    def statement(self, file: str, line: int) -> Place:
        span = self.source(file).statement(line)
        return Place(file, span.line, span.end_line)

    def text(self, place: Place | None) -> str:
        return "\n".join(self.source(place.file).lines[place.line - 1 : place.end_line]) if place else ""

    def costliest_stack(self, mask: Mask) -> int:
        """The costliest stack, among these slices, at their costliest statement."""
        by_stack = self.slices.loc[mask, ["stack", "cost_ns"]].groupby("stack")["cost_ns"].sum()
        by_place: dict[Place | None, float] = defaultdict(float)
        for stack, cost_ns in by_stack.items():
            by_place[self.place(stack)] += cost_ns
        return int(
            max(by_stack.index, key=lambda each: (by_place[self.place(each)], by_stack[each]), default=NONE)
        )

    def cost_ns(self, mask: Mask) -> float:
        return float(self.slices["cost_ns"].to_numpy()[mask].sum())

    def library_calls(self, mask: Mask, column: str = "callee") -> pd.Series:
        """The share of these slices' sampled time in each library function, largest first; "" is none."""
        keys = pd.MultiIndex.from_frame(self.slices.loc[mask, ["host_stack", "host_phase"]].drop_duplicates())
        own = self.samples[pd.MultiIndex.from_frame(self.samples[["stack", "phase"]]).isin(keys)]
        times = own.groupby(column)["duration_ns"].sum().sort_values(ascending=False)
        return times / max(1, times.sum())

    def settings(self, name: str) -> list[Setting]:
        return [setting for setting in self.recording.settings if setting.name == name]


def build_profile(recording: Recording, root: Path) -> Profile:
    stacks = recording.stacks
    sources, warnings = read_sources(root, stacks["file"])
    events = join(recording.events, recording.steps, stacks)
    slices = price(cut_slices(events, recording.steps), recording.steps, recording.samples)
    return Profile(recording, events, slices, sources, (*recording.warnings, *warnings))
