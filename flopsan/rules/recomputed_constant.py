"""Each step computes again what depends on no input and no parameter: a mask, a table, a window.

The evidence is the FX graph, so this sees only what runs inside a module.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from flopsan.analyzer.groups import joined
from flopsan.analyzer.profile import Place, Profile
from flopsan.rules.rule import Claim, Rule, how_often, spanning

# On their own these are as likely to be a state or an output that must be fresh each time.
FACTORIES = frozenset(
    {"zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "detach_", "to"}
)


def find(profile: Profile) -> Iterator[Claim]:
    if not profile.recording.fx:
        return
    by_statement: dict[Place, list[dict[str, Any]]] = defaultdict(list)
    for _, node in profile.graph.nodes(data=True):
        if "constant" in node and node["file"]:
            by_statement[profile.statement(node["file"], node["line"])].append(node)
    by_function: dict[tuple[str, str], list[Place]] = defaultdict(list)
    for place, nodes in by_statement.items():
        if any(node["constant"] for node in nodes):
            by_function[place.file, profile.symbol(place)].append(place)
    for places in by_function.values():
        nodes = [node for place in places for node in by_statement[place] if node["constant"]]
        if all(node["name"] in FACTORIES for node in nodes):
            continue
        slices = profile.slices_of(np.array([event for node in nodes for event in node["events"]], np.int32))
        whole = [place for place in places if all(node["constant"] for node in by_statement[place])]
        for own in map(profile.slices_at, whole):
            slices = joined(slices, own[profile.slices.phase[own] == "forward"])
        stack = profile.costliest_stack(slices)
        costliest = max(nodes, key=lambda node: node["time_ns"])
        count = sum(node["count"] for node in nodes if _same_op(node, costliest))
        inside = f" in {costliest['library']}" if costliest["library"] else ""
        yield Claim(
            slices,
            spanning(profile, whole, profile.place(stack)),
            f"A tensor that depends on no input and no parameter is computed{inside} "
            f"{how_often(profile, count)} ({costliest['name']}, {costliest['shapes'][0]}). "
            "Compute it once for each shape, device and dtype.",
            profile.callers(stack),
            count,
        )


def _same_op(node: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether these are one op of the source, in two layers."""
    same_place = all(node[key] == other[key] for key in ("name", "line", "library"))
    return node is other or (same_place and node["module"] != other["module"])


RULE = Rule("recomputed-constant", "recomputed constants", find, sure_with=["fx"])
