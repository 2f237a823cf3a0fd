"""A tensor is grown by `cat`, which copies all that it already holds each time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import prod

from flopsan.analyzer.flops import flat_shapes
from flopsan.analyzer.groups import joined, split
from flopsan.analyzer.profile import Place, Profile
from flopsan.rules.rule import Claim, Rule, events_by_statement, how_often
from flopsan.runtime.table import NONE

CATS = ("aten::cat",)  # stack, vstack and concatenate all come down to it
# Keys and values, say, grow in turn at one statement.
INTERLEAVED = 4
FEWEST_SIZES = 3


def find(profile: Profile) -> Iterator[Claim]:
    events = profile.events
    cats = profile.where(events.name.isin(CATS) & (events.phase != "backward"))
    for place, own in events_by_statement(profile, cats):
        text = profile.text(place)
        target = re.match(r"\s*([\w.\[\]\"']+)\s*=[^=]*?(?:cat|concat\w*|stack)\s*\((.*)", text, re.DOTALL)
        feeds_itself = bool(target and re.search(rf"(?<![\w.]){re.escape(target[1])}(?!\w)", target[2]))
        fewest = 2 if feeds_itself else FEWEST_SIZES
        modules = split(own, events.module.codes[own])
        ops = joined(*(events.op[ids] for _, ids in modules if _grows(events.shapes[ids].tolist(), fewest)))
        if not ops.size:
            continue
        slices = profile.slices_of(ops, backward=True)
        if place and feeds_itself:
            freeing = profile.slices_at(place)
            slices = joined(slices, freeing[profile.slices.op[freeing] == NONE])
        count = profile.count(ops)
        is_read = bool(place and target and _is_read_in_loop(profile, place, target[1]))
        if feeds_itself and not is_read:
            advice = "Collect the parts in a list, and cat them once."
        else:
            advice = "Allocate it once at full size and write into it, as a static cache does."
        yield Claim(
            slices,
            place,
            f"A tensor is grown by cat {how_often(profile, count)}, and each copies all of it. {advice}",
            profile.callers(events.stack[own[0]]),
            count,
            confidence="high" if feeds_itself and not is_read else "medium",
        )


def _grows(cats: list[str], fewest_sizes: int) -> bool:
    """Whether most of these calls take in what one just before them put out."""
    outputs: list[int] = []
    fed = 0
    for shapes in cats:
        sizes = [prod(shape) for shape in flat_shapes(shapes) if shape]
        fed += len(sizes) > 1 and 0 < max(sizes) < sum(sizes) and max(sizes) in outputs[-INTERLEAVED:]
        outputs.append(sum(sizes))
    return fed >= max(1, len(outputs) // 2) and len(set(outputs)) >= fewest_sizes


def _is_read_in_loop(profile: Profile, place: Place, name: str) -> bool:
    source = profile.source(place.file)
    loop = source.loops_around(place.line)[-1:]
    others = [
        line
        for span in loop
        for line in range(span.line, span.end_line + 1)
        if not place.line <= line <= place.end_line
    ]
    read = re.compile(rf"(?<![\w.]){re.escape(name)}(?!\w|\s*=[^=]|\s+is\b)")
    return any(read.search(source.lines[line - 1].partition("#")[0]) for line in others)


RULE = Rule("cat-in-loop", "growing tensors", find, sure_with=["shapes"])
