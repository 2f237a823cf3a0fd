"""Makes a long torch.profiler trace by repeating a real one.

Usage: python benchmarks/long_trace.py SOURCE TARGET MEGABYTES

Each repeat follows the last in time, with ids and step numbers of its own. The text keeps the source's
layout. A TARGET that ends in .gz is compressed; the size is that of the text.
"""

import gzip
import math
import re
import sys
from pathlib import Path

import msgspec
import numpy as np

# The text before a number that must move. Numbers that refer to one another move together.
SHIFTED = {
    "time": rb'"(?:ts|external ts)":\s*',
    "link": rb'"(?:correlation|id|[Ee]xternal id|wait_on_cuda_event_record_corr_id)":\s*',
    "sequence": rb'"Sequence number":\s*',
    "index": rb'"(?:Ev Idx|Python id|Python parent id)":\s*',
    "step": rb'"ProfilerStep#',
}
NUMBER = re.compile(b"(?:%b)(\\d+)" % b"|".join(b"(%b)" % each for each in SHIFTED.values()))
# Above the largest error of a float timestamp, so that repeats never overlap.
GAP_US = 2


class Document(msgspec.Struct, rename="camel"):
    trace_events: msgspec.Raw


class Event(msgspec.Struct):
    ph: str = ""
    ts: float = 0
    dur: float = 0


def repeat(source, target, size_bytes):
    """Write the fewest whole repeats that reach `size_bytes`, and return how many."""
    text = Path(source).read_bytes()
    text = gzip.decompress(text) if text.startswith(b"\x1f\x8b") else text
    events = bytes(msgspec.json.decode(text, type=Document).trace_events)
    head, _, tail = text.partition(events)
    template, numbers, strides = _template(events)
    repeats = max(1, math.ceil((size_bytes - len(head) - len(tail)) / len(events)))
    packed = Path(target).suffix == ".gz"
    with gzip.open(target, "wb", compresslevel=1) if packed else open(target, "wb") as file:
        file.write(head)
        for count in range(repeats):
            file.write(b"," if count else b"[")
            file.write(template % tuple((numbers + count * strides).tolist()))
        file.write(b"]" + tail)
    return repeats


def _template(events):
    """The events with a hole for each number that moves; the numbers; and how far each moves in a repeat."""
    groups, numbers = [], []

    def hole(match):
        *prefixes, number = match.groups()
        group = next(position for position, prefix in enumerate(prefixes) if prefix)
        groups.append(group)
        numbers.append(int(number))
        return prefixes[group] + b"%d"

    template = NUMBER.sub(hole, events[1:-1].replace(b"%", b"%%"))
    groups, numbers = np.array(groups), np.array(numbers, np.int64)
    strides = np.zeros_like(numbers)
    for group, name in enumerate(SHIFTED):
        if (own := groups == group).any():
            strides[own] = _span_us(events) if name == "time" else np.ptp(numbers[own]) + 1
    return template, numbers, strides


def _span_us(events):
    complete = [each for each in msgspec.json.decode(events, type=list[Event]) if each.ph == "X"]
    return (
        math.ceil(max(each.ts + each.dur for each in complete) - min(each.ts for each in complete)) + GAP_US
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(repeat(sys.argv[1], sys.argv[2], int(float(sys.argv[3]) * 10**6)), "repeats")
