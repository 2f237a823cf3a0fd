"""The graph's ops: FX nodes matched to the events that ran them, and the order of a step's transfers."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from flopsan.analyzer.flops import flat_shapes, fx_flops
from flopsan.analyzer.intervals import pick
from flopsan.analyzer.join import BACKWARD_NODE, starts_with
from flopsan.analyzer.profile import Place, Profile
from flopsan.runtime.frames import NONE
from flopsan.runtime.recording import FxGraph, FxOp

# dynamo's graphs keep Python's names for operators.
ATEN_NAMES = {
    "truediv": "div",
    "iadd": "add_",
    "imul": "mul_",
    "isub": "sub_",
    "lift_fresh_copy": "lift_fresh",
}
SYNC_CALLS = tuple(
    f"{api}{what}Synchronize" for api in ("cuda", "hip") for what in ("Device", "Stream", "Event")
)
COLLECTIVE_OPS = ("c10d::", "_c10d_functional::")


def add_node(graph: nx.DiGraph, key: str, kind: str, name: str, place: Place | None, **facts: Any) -> None:
    where = {"file": place.file if place else None, "line": place.line if place else None}
    graph.add_node(key, kind=kind, name=name, **where, **{"time_ns": 0, "count": 0, "flops": 0, **facts})


def add_ops(graph: nx.DiGraph, profile: Profile, scopes: dict[int, str]) -> None:
    """Add a node for each FX op, and for each op that ran and that FX did not see.

    Each node lists the ids of its `events`, and a backward node points at its forward op.
    """
    events, ops = profile.events, profile.ops
    times = np.bincount(profile.slices["op"] + 1, profile.slices["cost_ns"], len(events) + 1)[1:]
    flops = np.bincount(events["op"] + 1, events["flops"] * profile.weights, len(events) + 1)[1:]
    candidates = _add_fx_ops(graph, profile)
    turns: dict[tuple[Any, ...], int] = defaultdict(int)
    nodes: dict[int, str] = {}
    made: dict[tuple[Any, ...], str] = {}
    origins = pick(events["op"].to_numpy(), ops["forward_op"].to_numpy(), NONE)
    for op, origin in zip(ops.itertuples(), origins, strict=True):
        place = profile.place(op.stack)
        name = op.name.removeprefix("aten::").removeprefix(BACKWARD_NODE)
        key = None
        for signature in ((op.module, name, place), (op.module, name, None)):
            if key is None and op.phase != "backward" and (options := candidates.get(signature)):
                # Like ops of one statement take their turns in order; shapes settle it where they can.
                first = [shape for shape in flat_shapes(op.shapes) if shape][:1]
                options = [
                    each for each in options if graph.nodes[each]["input_shapes"][:1] == first
                ] or options
                turn = (op.step, *signature, options[0])
                key, turns[turn] = options[turns[turn] % len(options)], turns[turn] + 1
        if key is None:
            identity = (op.phase, op.module, place, name, nodes.get(origin))
            if (key := made.get(identity)) is None:
                key = made[identity] = f"op:{op.phase}:{len(made)}"
                shapes = json.loads(op.shapes) if op.shapes else None
                add_node(
                    graph,
                    key,
                    "op",
                    name,
                    place,
                    origin="events",
                    input_shapes=shapes,
                    shapes=None,
                    events=[],
                )
                module = f"module:{op.module}"
                graph.add_edge(module if module in graph else scopes[op.stack], key, kind="contains")
                if origin in nodes:
                    graph.add_edge(nodes[origin], key, kind="gradient")
        node = graph.nodes[nodes.setdefault(op.id, key)]
        node.update(phase=op.phase, module=op.module or None)
        node["events"].append(op.id)
        node["time_ns"] += times[op.id]
        node["flops"] += flops[op.id]
        node["count"] += profile.weights[op.id]


def _add_fx_ops(graph: nx.DiGraph, profile: Profile) -> dict[tuple[str, str, Place | None], list[str]]:
    candidates: dict[tuple[str, str, Place | None], list[str]] = defaultdict(list)
    for fx in profile.recording.fx:
        for position, op in enumerate(fx.ops):
            key, module = f"op:{fx.model}:{position}", _module_of(graph, fx, op)
            name = ATEN_NAMES.get(op.name, op.name)
            own = profile.statement(op.file, op.line) if op.file and op.line else None
            add_node(
                graph,
                key,
                "op",
                name,
                Place(own.file, op.line, op.line) if own and op.line else profile.place(fx.stack),
                origin=fx.method,
                phase="forward",
                module=module,
                library=op.library,
                input_shapes=op.input_shapes,
                shapes=op.shapes,
                dtype=op.dtype,
                constant=op.constant,
                flops_a_call=fx_flops(name, op.input_shapes, op.shapes),
                events=[],
            )
            if f"module:{module}" in graph:
                graph.add_edge(f"module:{module}", key, kind="contains")
            graph.add_edges_from(((f"op:{fx.model}:{each}", key) for each in op.inputs), kind="feeds")
            candidates[module, name, own].append(key)
    return candidates


def _module_of(graph: nx.DiGraph, fx: FxGraph, op: FxOp) -> str:
    """A piece of a broken graph names its modules from where the piece begins, which may be unknown."""
    name = f"{fx.model}.{op.module}" if op.module else fx.model
    return name if f"module:{name}" in graph else fx.model


def add_schedule(graph: nx.DiGraph, profile: Profile) -> None:
    """Chain the copies, syncs and collectives of the profiled step that has most of them, in order."""
    events = profile.events[profile.events["step"] != NONE]
    kinds = np.select(
        [
            events["kind"] == "copy",
            events["name"].isin(SYNC_CALLS),
            starts_with(events["name"], COLLECTIVE_OPS) & ~events["name"].str.contains("wait"),
        ],
        ["copy", "sync", "collective"],
        "",
    )
    moves: pd.DataFrame = events.assign(move=kinds)[kinds != ""]
    schedule: list[str] = []
    graph.graph["schedule"] = schedule
    if moves.empty:
        return
    moves = moves[moves["step"] == moves["step"].value_counts().idxmax()]
    for move in moves.itertuples():
        key = f"{move.move}:{len(schedule)}"
        size_bytes = None if move.size_bytes == NONE else move.size_bytes
        add_node(graph, key, move.move, move.name, profile.place(move.stack), size_bytes=size_bytes)
        graph.nodes[key].update(time_ns=move.duration_ns, count=1, phase=move.phase)
        if f"phase:{move.phase}" in graph:
            graph.add_edge(f"phase:{move.phase}", key, kind="contains")
        if schedule:
            graph.add_edge(schedule[-1], key, kind="next")
        schedule.append(key)
