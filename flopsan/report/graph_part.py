"""The part of a graph that is worth reading first, or the part around one node."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from flopsan.errors import FlopsanError, nearest

STRUCTURE = ("job", "phase", "function", "loop", "module", "layer")
WRAPPING = 0.99  # a function that holds this much of the time says nothing of where it goes


def graph_part(graph: Mapping[str, Any], node: str | None = None, kind: str | None = None) -> dict[str, Any]:
    """Nodes, costliest first. By default there are no ops, and a layer stands for its blocks."""
    nodes = {each["id"]: each for each in graph["nodes"]}
    kinds = Counter(each["kind"] for each in nodes.values())
    if kind is not None and kind not in kinds:
        raise FlopsanError(f"The graph has no node of kind {kind}. Its kinds are {', '.join(kinds)}.")
    if node is not None and node not in nodes:
        raise FlopsanError(f"The graph has no node {node}.{nearest(node, nodes)}")
    if node is not None:
        edges = (each for each in graph["edges"] if node in (each["source"], each["target"]))
        chosen = [
            {**nodes[each["target"]], "edge": each["kind"]}
            if each["source"] == node
            else {**nodes[each["source"]], "edge": f"{each['kind']} this"}
            for each in edges
        ]
    elif kind is None:
        blocks = tuple(f"{each['target']}." for each in graph["edges"] if each["kind"] == "repeats")
        whole_ns = WRAPPING * (nodes["job"]["time_ns"] or math.inf)
        chosen = [
            each
            for key, each in nodes.items()
            if each["kind"] in STRUCTURE
            and not f"{key}.".startswith(blocks)
            and not (each["kind"] == "function" and (each["time_ns"] or 0) > whole_ns)
        ]
    else:
        chosen = list(nodes.values())
    shown = [{**each, "name": None} if each["id"].endswith(each["name"]) else each for each in chosen]
    return {
        **{key: graph[key] for key in ("schema_version", "run")},
        **{key: graph["graph"].get(key) for key in ("steps", "wall_ns")},
        "kinds": dict(kinds),
        "node": nodes.get(node),
        "nodes": sorted(
            (each for each in shown if kind in (None, each["kind"])),
            key=lambda each: (
                each["kind"] != "job",
                -(each["time_ns"] or 0),
            ),  # start-up may outlast the steps
        ),
    }
