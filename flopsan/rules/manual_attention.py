"""Attention is spelt out, so the whole matrix of scores is stored and passed over several times.

However the source spells them, the two products come down to `bmm` with a softmax between them. The
cost is all that touches the scores, less the products' arithmetic, which a fused kernel must do as well.
"""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from math import prod

import networkx as nx
import numpy as np
import pandas as pd

from flopsan.analyzer.flops import flat_shapes
from flopsan.analyzer.join import starts_with
from flopsan.analyzer.profile import Place, Profile
from flopsan.rules.rule import Claim, Rule, how_often, spanning
from flopsan.runtime.frames import NONE

PRODUCTS = {"aten::bmm": slice(0, 2), "aten::baddbmm": slice(1, 3)}  # and where their factors are
SOFTMAXES = ("aten::_softmax",)
FUSED = ("aten::scaled_dot_product_attention", "aten::_native_multi_head_attention", "aten::_transformer_")
NO_KERNEL = "it is spelt out, but the CPU has no fused kernel with dropout; a GPU has"
# How many other products may come between: a relative position bias is one or two.
REACH = 4
# The products also write and read the scores. That costs about this many times the softmax's own
# passes over them, and never more than this share of the products.
PRODUCT_TRAFFIC = 0.8
MOST_TRAFFIC = 0.5
# Against that, a fused kernel computes the scores again for the backward pass: a seventh product.
RECOMPUTED = 1 / 6


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    events = profile.events
    by_place: dict[Place | None, list[tuple[int, int, int]]] = defaultdict(list)
    for first, softmax, last in _patterns(profile):
        by_place[profile.place(events.at[softmax, "stack"])].append((first, softmax, last))
    for place, patterns in by_place.items():
        ops = pd.concat([_on_scores(profile, *pattern) for pattern in patterns])
        drops = (profile.under(ops["id"]) & (events["name"] == "aten::bernoulli_")).any()
        if drops and not profile.on_gpu:
            yield Claim(np.zeros(len(profile.slices)), place, "", excuse=NO_KERNEL)
            continue
        largest = max(patterns, key=lambda pattern: prod(flat_shapes(events.at[pattern[1], "shapes"])[0]))
        first, softmax, last = (events.loc[each] for each in largest)
        ends = [profile.place(first["stack"]), profile.place(last["stack"])]
        spelt_here = "softmax" in profile.text(place).lower() or ends[0] != ends[1]
        count = profile.count(pattern[1] for pattern in patterns)
        if spelt_here:
            advice = "F.scaled_dot_product_attention does it in one kernel."
        else:
            advice = (
                f"It is in a library ({softmax['module'] or 'no module'}): ask that for its fused path, with "
                'attn_implementation="sdpa" or need_weights=False.'
            )
        yield Claim(
            _saving(profile, ops, [pattern[1] for pattern in patterns], spelt_here),
            spanning(profile, ends, place),
            f"Attention stores its {flat_shapes(softmax['shapes'])[0]} scores and passes over them op by op, "
            f"{how_often(profile, count)}. {advice}",
            [*ends, *profile.callers(softmax["stack"])],
            count,
            rewrite="sdpa" if spelt_here else None,
        )


def _saving(profile: Profile, ops: pd.DataFrame, softmaxes: list[int], spelt_here: bool) -> np.ndarray:
    events = profile.events
    slices = profile.slices_of(ops["id"], backward=True)
    products = slices & profile.slices_of(events.loc[events["name"].isin(PRODUCTS), "id"])
    if spelt_here:  # what is left at these statements is freeing the scores
        for place in filter(None, {profile.place(stack) for stack in ops["stack"]}):
            slices = slices | (profile.slices_at(place) & (profile.slices["op"].to_numpy() == NONE))
    softmax_ns = profile.cost_ns(profile.slices_of(softmaxes, backward=True))
    traffic = PRODUCT_TRAFFIC * softmax_ns / max(1.0, profile.cost_ns(products))
    return np.where(products, np.clip(traffic - RECOMPUTED, 0.0, MOST_TRAFFIC), slices)


def _patterns(profile: Profile) -> Iterator[tuple[int, int, int]]:
    """The ids of each product, softmax and product that pass one matrix of scores along."""
    events = profile.events
    fused = profile.under(events.loc[starts_with(events["name"], FUSED), "id"])
    forward = (events["forward_op"] == NONE) & (events["step"] != NONE) & ~fused
    rows = list(
        events[forward & events["name"].isin((*PRODUCTS, *SOFTMAXES)) & (events["shapes"] != "")].itertuples()
    )
    factors = [flat_shapes(row.shapes)[PRODUCTS.get(row.name, slice(0, 1))] for row in rows]
    for position, row in enumerate(rows):
        if row.name not in SOFTMAXES:
            continue
        scores, keys = prod(factors[position][0]), _key_lengths(factors[position][0], row.scalars)
        before, after = (
            [
                (int(rows[each].id), factors[each][0], factors[each][1])
                for each in itertools.takewhile(lambda each: rows[each].name in PRODUCTS, near)
                if rows[each].step == row.step
            ]
            for near in (range(position - 1, -1, -1)[:REACH], range(position + 1, len(rows))[:REACH])
        )
        # The first product lays the keys out along one side, and the second sums over them.
        makers = [n for n, a, b in before if prod(a[:-1]) * b[-1] == scores and keys & {a[-2], b[-1]}]
        users = [n for n, a, b in after if scores in (prod(a), prod(b)) and a[-1] in keys]
        if makers and users:
            yield makers[0], row.id, users[0]


def _key_lengths(shape: list[int], scalars: str) -> set[int]:
    """The length of the axis that a softmax runs over; of every axis, if the trace does not say which."""
    try:
        return {shape[int(json.loads(scalars)[1])]}
    except (ValueError, IndexError):
        return set(shape)


def _on_scores(profile: Profile, first: int, softmax: int, last: int) -> pd.DataFrame:
    """The ops from the first product to the last that take or make the scores."""
    events = profile.events
    scores = prod(flat_shapes(events.at[softmax, "shapes"])[0])
    ops = [events.at[each, "op"] for each in (first, last)]
    if ops[0] == ops[1]:  # all inside one custom op
        between, ops = events.loc[first:last], [first, last]
    else:
        between = profile.ops.loc[ops[0] : ops[1]]
    takes = [scores in map(prod, flat_shapes(shapes)) for shapes in between["shapes"]]
    return between[np.array(takes, bool) | between["id"].isin(ops)]


RULE = Rule("manual-attention", "attention", find)
