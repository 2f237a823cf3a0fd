"""The computation-structure graph: source, modules and ops in one networkx graph, with measured time.

Times, counts and FLOPs are over the timed steps, and a node's time includes all that runs inside it.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from typing import Any

import networkx as nx
import pandas as pd

from flopsan.analyzer.op_nodes import add_node, add_ops, add_schedule
from flopsan.analyzer.profile import Place, Profile
from flopsan.runtime.frames import NONE

JOB = "job"


def build_graph(profile: Profile, label: str) -> nx.DiGraph:
    graph = nx.DiGraph(steps=len(profile.timed) if profile.recording.signal else 0, wall_ns=profile.total_ns)
    anchor = profile.place(profile.recording.signal_stack) or profile.place(
        profile.costliest_stack(profile.slices["stack"].to_numpy() != NONE)
    )
    add_node(graph, JOB, "job", label, anchor, time_ns=profile.total_ns, count=1)
    _add_phases(graph, profile)
    scopes = _add_source(graph, profile)
    _add_modules(graph, profile, scopes)
    _add_layers(graph)
    add_ops(graph, profile, scopes)
    add_schedule(graph, profile)
    for _, node in graph.nodes(data=True):
        if (
            node["file"] is None and anchor
        ):  # code that no project frame was above, such as a library's thread
            node.update(file=anchor.file, line=anchor.line)
        node.update(time_ns=round(node["time_ns"]), count=round(node["count"]), flops=round(node["flops"]))
    graph.nodes[JOB]["flops"] = round(float((profile.events["flops"] * profile.weights).sum()))
    return graph


def node_link(graph: nx.DiGraph) -> dict[str, Any]:
    data = dict(nx.node_link_data(graph, edges="edges"))
    for node in data["nodes"]:
        node.pop("events", None)
    return data


def _work(profile: Profile) -> pd.DataFrame:
    return profile.events.assign(work=profile.events["flops"] * profile.weights, weight=profile.weights)


def _add_phases(graph: nx.DiGraph, profile: Profile) -> None:
    events = _work(profile)
    flops = events.groupby("phase")["work"].sum()
    ranges = events[events["kind"] == "phase"]
    counts = ranges.groupby("name")["weight"].sum()
    for name, own in profile.slices.groupby("phase"):
        entered = ranges.loc[ranges["name"] == name, "stack"]
        stack = own.groupby("host_stack")["cost_ns"].sum().idxmax() if entered.empty else entered.iloc[0]
        facts = {"time_ns": own["cost_ns"].sum(), "flops": flops.get(name, 0), "count": counts.get(name, 0)}
        add_node(graph, f"phase:{name}", "phase", name, profile.place(stack), **facts)
        graph.add_edge(JOB, f"phase:{name}", kind="contains")
    if profile.recording.startup_ns is not None:
        outermost = profile.place([NONE, *profile.chain(profile.recording.signal_stack)][-1])
        top = Place(outermost.file, 1, 1) if outermost else None
        add_node(
            graph, "phase:start-up", "phase", "start-up", top, time_ns=profile.recording.startup_ns, count=1
        )
        graph.add_edge("phase:start-up", JOB, kind="next")


def _add_source(graph: nx.DiGraph, profile: Profile) -> dict[int, str]:
    """Add the functions and loops that ran. Returns the innermost of them for each stack."""
    steps = profile.recording.steps
    scale = len(profile.timed) / max(1, (steps["role"] == "profiled").sum())
    times = profile.slices.groupby("stack")["cost_ns"].sum()
    flops = _work(profile).groupby("stack")["work"].sum()
    scopes: dict[int, str] = {NONE: JOB}
    enclosing: dict[int, frozenset[str]] = {NONE: frozenset()}
    hits: Counter[tuple[str, int]] = Counter()
    for stack in profile.recording.stacks.itertuples():
        source = profile.source(stack.file)
        function = source.function(stack.line)
        name = function.name if function else "<module>"
        own = [f"function:{stack.file}:{name}"]
        if own[0] not in graph:
            line = function.def_line if function else 1
            add_node(graph, own[0], "function", name, Place(stack.file, line, line), count=int(not function))
        if scopes[stack.caller] != own[0] and not _is_inline(stack.function):
            graph.add_edge(scopes[stack.caller], own[0], kind="calls")
        if function and stack.line <= function.def_line:
            graph.nodes[own[0]]["count"] += stack.hits * scale
        hits[stack.file, stack.line] += 0 if _is_inline(stack.function) else stack.hits
        for loop in source.loops_around(stack.line):
            own.append(f"loop:{stack.file}:{loop.line}")
            if own[-1] not in graph:
                add_node(graph, own[-1], "loop", loop.header, Place(stack.file, loop.line, loop.end_line))
                graph.add_edge(own[-2], own[-1], kind="contains")
        scopes[stack.id] = own[-1]
        enclosing[stack.id] = enclosing[stack.caller] | set(own)
        for each in enclosing[stack.id]:
            graph.nodes[each]["time_ns"] += times.get(stack.id, 0.0)
            graph.nodes[each]["flops"] += flops.get(stack.id, 0.0)
    for file, source in profile.sources.items():
        for loop in source.loops:
            if (key := f"loop:{file}:{loop.line}") in graph:
                # The header runs once more than the body, and a body's first line may run in several parts.
                graph.nodes[key]["count"] = min(hits[file, loop.line], hits[file, loop.body_line]) * scale
    return scopes


def _is_inline(function: str) -> bool:
    """Whether this frame is a comprehension's or a lambda's, and so part of the statement that holds it."""
    return function.startswith("<") and function != "<module>"


def _add_modules(graph: nx.DiGraph, profile: Profile, scopes: dict[int, str]) -> None:
    events = _work(profile)
    calls = events[(events["kind"] == "module") & (events["weight"] > 0)]
    counts = calls.groupby("name")["weight"].sum()
    # A module's range begins on its caller's line.
    lines = events[events["kind"] == "line"]
    firsts = pd.merge_asof(
        calls.drop_duplicates("name")[["name", "start_ns"]], lines[["start_ns", "stack"]], on="start_ns"
    )
    called_at = dict(zip(firsts["name"], firsts["stack"].fillna(NONE).astype(int), strict=True))
    forward = profile.ops[(profile.ops["forward_op"] == NONE) & profile.ops["shapes"].str.match(r"\[\[\d")]
    shapes = forward.drop_duplicates("module").set_index("module")["shapes"]
    for module in profile.recording.modules:
        key, parent = f"module:{module.name}", f"module:{module.name.rpartition('.')[0]}"
        stack = called_at.get(module.name, NONE)
        defined = Place(module.file, module.line, module.line) if module.file and module.line else None
        above = graph.nodes[parent] if parent in graph else None
        inherited = Place(above["file"], above["line"], above["line"]) if above and above["file"] else None
        add_node(
            graph,
            key,
            "module",
            module.name,
            defined or profile.place(stack) or inherited,
            count=counts.get(module.name, 0),
            type=module.kind,
            parameters=module.parameters,
            input_shapes=json.loads(shapes[module.name]) if module.name in shapes else None,
        )
        graph.add_edge(parent if above else scopes[stack], key, kind="contains" if above else "calls")
    for column, totals in (
        ("time_ns", profile.slices.groupby("module")["cost_ns"].sum()),
        ("flops", events.groupby("module")["work"].sum()),
    ):
        for name, value in totals.items():
            while name:
                if f"module:{name}" in graph:
                    graph.nodes[f"module:{name}"][column] += value
                name = name.rpartition(".")[0]


def _add_layers(graph: nx.DiGraph) -> None:
    """A layer stands for the like blocks of one list, such as a transformer's twelve."""
    alike: dict[tuple[str, str, int], list[str]] = defaultdict(list)
    for key, node in graph.nodes(data=True):
        parent, _, index = node["name"].rpartition(".")
        if node["kind"] == "module" and index.isdecimal():
            alike[parent, node["type"], node["parameters"]].append(key)
    for (parent, kind, parameters), keys in alike.items():
        if len(keys) > 1 and parameters:
            members = [graph.nodes[key] for key in keys]
            totals = {
                column: sum(each[column] for each in members) for column in ("time_ns", "count", "flops")
            }
            layer = f"layer:{members[0]['name']}"
            add_node(graph, layer, "layer", f"{parent}.*", None, type=kind, repeat=len(keys), **totals)
            graph.nodes[layer].update(file=members[0]["file"], line=members[0]["line"])
            graph.add_edge(f"module:{parent}", layer, kind="contains")
            graph.add_edges_from(((layer, key) for key in keys), kind="repeats")
