"""Joins each event to its parent, op, step, phase, module and line."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from flopsan.analyzer.flops import event_flops
from flopsan.analyzer.intervals import Ints, Owners, nest, outermost, pick
from flopsan.runtime.frames import DEVICE_KINDS, HOST_KINDS, NONE

BACKWARD_NODE = "autograd::engine::evaluate_function: "
# Where the probe marked no phases, torch's own ranges do.
PHASE_RANGES = {
    "enumerate(DataLoader)": "loader",
    "Optimizer.step#": "optimizer",
    BACKWARD_NODE: "backward",
}
# An op is placed by a moment this far inside it, which absorbs the error between the two clocks.
INSIDE_NS = 3_000


def owners_of(events: pd.DataFrame) -> Owners:
    """The innermost of these events at each moment."""
    starts = events["start_ns"].to_numpy()
    return nest(events["id"].to_numpy(), starts, starts + events["duration_ns"].to_numpy())[1]


def starts_with(names: pd.Series, prefixes: Iterable[str]) -> np.ndarray:
    prefixes = tuple(prefixes)
    return names.isin([name for name in names.unique() if name.startswith(prefixes)]).to_numpy(copy=True)  # type: ignore[no-any-return]


def join(events: pd.DataFrame, steps: pd.DataFrame, stacks: pd.DataFrame) -> pd.DataFrame:
    """`events` in order of time, numbered by position, with the join's columns filled in."""
    events = events.sort_values(["start_ns", "duration_ns"], ascending=[True, False], ignore_index=True)
    events["id"] = np.arange(len(events))
    events["parent"] = parents = _parents(events)
    events["op"] = outermost(parents, (events["kind"] == "op").to_numpy())
    moments = (events["start_ns"] + np.minimum(events["duration_ns"] // 2, INSIDE_NS)).to_numpy()
    # Work on a device belongs to the moment of its launch.
    launched = events["kind"].isin(DEVICE_KINDS).to_numpy() & (parents != NONE)
    moments = np.where(launched, moments[parents], moments)

    def column_at(kind: str, column: str, default: object) -> np.ndarray:
        return pick(events[column].to_numpy(), owners_of(events[events["kind"] == kind]).at(moments), default)

    events["step"] = step_at(steps, moments)
    events["phase"] = _phases(events, column_at("phase", "name", "other"))
    stack, module = column_at("line", "stack", NONE), column_at("module", "name", "")
    nodes = _innermost(parents, starts_with(events["name"], [BACKWARD_NODE]))
    forward = pick(_forward_ops(events), nodes, NONE)
    # A hook, a custom backward or a recomputation runs the project's own lines, and keeps them.
    inherits = (forward != NONE) & (stack == stack[nodes])
    events["forward_op"] = np.where(inherits, forward, NONE)
    events["stack"] = stack = np.where(inherits, stack[forward], stack)
    events["module"] = np.where(inherits, module[forward], module)
    events["file"] = pick(stacks["file"].to_numpy(), stack, "")
    events["line"] = pick(stacks["line"].to_numpy(), stack, NONE)
    flops = np.array(list(map(event_flops, events["name"], events["shapes"], events["scalars"])), np.int64)
    events["flops"] = np.where(outermost(parents, flops > 0) == events["id"], flops, 0)
    return events


def step_at(steps: pd.DataFrame, moments: Ints) -> Ints:
    profiled = steps[steps["role"] == "profiled"].sort_values("start_ns")
    return owners_of(profiled.assign(id=profiled["step"])).at(moments)


def _parents(events: pd.DataFrame) -> Ints:
    parents = np.full(len(events), NONE)
    for _, own in events[events["kind"].isin(HOST_KINDS)].groupby("thread"):
        ids, starts = own["id"].to_numpy(), own["start_ns"].to_numpy()
        parents[ids] = nest(ids, starts, starts + own["duration_ns"].to_numpy())[0]
    correlated = events[events["correlation"] != NONE]
    work = correlated[correlated["kind"].isin(DEVICE_KINDS)]
    parents[work["id"]] = _match(work, correlated[correlated["kind"] == "runtime"], "correlation", "nearest")
    return parents


def _match(left: pd.DataFrame, right: pd.DataFrame, key: str, direction: str) -> Ints:
    """For each of `left`, the closest in time of `right` with its key: keys repeat across launches."""
    merged = pd.merge_asof(
        left[["start_ns", key]], right[["start_ns", key, "id"]], on="start_ns", by=key, direction=direction
    )
    return merged["id"].fillna(NONE).to_numpy(np.int64)  # type: ignore[no-any-return]


def _innermost(parents: Ints, marked: np.ndarray) -> Ints:
    found = np.arange(len(parents))
    while (climbing := np.flatnonzero((found != NONE) & ~marked[found])).size:
        found[climbing] = parents[found[climbing]]
    return found


def _forward_ops(events: pd.DataFrame) -> Ints:
    """For each backward node, the op that made it: the last one with its sequence number.

    The number only advances when a node is made, so earlier ops that needed no gradient share it.
    """
    is_node = starts_with(events["name"], [BACKWARD_NODE])
    numbered = (events["sequence"] != NONE).to_numpy()
    node_body = pick(is_node, events["parent"].to_numpy(), False)
    forward = np.full(len(events), NONE)
    makers = events[numbered & ~is_node & ~node_body]
    forward[is_node & numbered] = _match(events[is_node & numbered], makers, "sequence", "backward")
    return forward


def _phases(events: pd.DataFrame, marked: np.ndarray) -> np.ndarray:
    if (events["kind"] == "phase").any():
        return marked
    for prefix, phase in PHASE_RANGES.items():
        inside = outermost(events["parent"].to_numpy(), starts_with(events["name"], [prefix])) != NONE
        marked = np.where(inside, phase, marked)
    return marked.astype(object)
