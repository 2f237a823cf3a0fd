"""Copies between host and GPU that no kernel hides.

The cost is the copy, and the time that the GPU idles while the host stages it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, events_by_statement, how_often
from flopsan.rules.transfers import bandwidth, copies_of, each_step, host_memory
from flopsan.runtime.table import NONE, Ids

DIRECTIONS = {"upload": ("to the GPU", "from"), "download": ("to the host", "into")}
# The host's part of a copy takes at most this many times the transfer; any more is another wait.
STAGING = 2.0
# This many large uploads from one statement in one step is a model's weights, not a batch.
WEIGHT_TENSORS = 16
LARGE_BYTES = 1 << 16
FSDP = r"^FSDP|^FullySharded"
# Pinning is one line, and a copy is timed by the device, so a large pageable one is told from a small share.
WORTH_PINNING_BYTES = 1 << 20
PAGEABLE_SHARE = 0.005


def find(profile: Profile) -> Iterator[Claim]:
    events = profile.events
    for direction, (towards, preposition) in DIRECTIONS.items():
        for place, own in events_by_statement(profile, copies_of(profile, direction)):
            exposed, staging = (
                profile.slices_of(own),
                profile.slices_of(events.parent[own[events.parent[own] != NONE]]),
            )
            staging = staging[profile.slices.state[staging] == "idle"]
            most_ns = STAGING * float(events.duration_ns[own] @ profile.weights(own))
            shares = np.repeat(
                [1.0, min(1.0, most_ns / max(1.0, profile.cost_ns(staging)))], [len(exposed), len(staging)]
            )
            count, size_bytes, memory = profile.count(own), profile.size_bytes(own), host_memory(profile, own)
            message = f"Data is copied {towards} {how_often(profile, count)}"
            message += f" {preposition} {memory} memory" if memory else ""
            message += (
                f", {each_step(profile, size_bytes)} at {bandwidth(profile, own)}" if size_bytes else ""
            )
            easy = (
                memory == "pageable"
                and direction == "upload"
                and events.size_bytes[own].max() > WORTH_PINNING_BYTES
            )
            yield Claim(
                np.concatenate([exposed, staging]),
                place,
                f"{message}, and no kernel hides it. {_advice(profile, direction, own)}",
                profile.callers(events.stack[own[0]]),
                count,
                size_bytes,
                shares,
                smallest_share=PAGEABLE_SHARE if easy else Claim.smallest_share,
            )


def _advice(profile: Profile, direction: str, copies: Ids) -> str:
    events, pageable = profile.events, host_memory(profile, copies) == "pageable"
    if direction == "download":
        return "Keep it on the GPU, or copy less of it" + (", into pinned memory." if pageable else ".")
    large = copies[events.size_bytes[copies] > LARGE_BYTES]
    sizes, steps = Counter(events.size_bytes[large].tolist()), len(set(events.step[large].tolist()))
    many = len(sizes) > 1 and len(large) >= WEIGHT_TENSORS * steps
    # A copy's launch may be missing from the trace, so any range of FSDP's will do for many large ones.
    in_fsdp = profile.ranges(copies).matches(FSDP).mean() > 0.5
    if in_fsdp or (many and len(large) > 2 * len(sizes) and events.name.matches(FSDP).any()):
        return (
            "The trace's ranges name FSDP, which offloads its weights to the CPU: turn that off if they fit."
        )
    if many and all(each % steps == 0 for each in sizes.values()):
        return "Many tensors of fixed sizes move, as weights do: keep them on the GPU if they fit."
    if pageable:
        return "Pin it, and pass non_blocking=True."
    return "Copy the next batch on a second stream while this one is computed, or send a narrower type."


RULE = Rule("host-device-copy", "copies", find, needs_gpu=True, sure_with=())
