"""A debugging mode is left on: anomaly detection, blocking launches, or the filling of new tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from flopsan.analyzer.groups import joined, positions
from flopsan.analyzer.phases import BACKWARD_NODE
from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, how_often
from flopsan.runtime.table import NONE, Ids

# Anomaly detection tests every gradient with these, directly under the backward node.
NAN_CHECKS = ("aten::isnan", "aten::_is_any_true", "aten::any", "aten::ne", "aten::item")
FILLED = ("aten::empty", "aten::resize_")
# Launches block if nearly all return after their kernels end. A tiny kernel may end first by chance.
BLOCKED_SHARE = 0.95
TELLING_KERNEL_NS = 20_000
FEWEST_LAUNCHES = 10


def find(profile: Profile) -> Iterator[Claim]:
    events, slices = profile.events, profile.slices

    def directly_under(names: tuple[str, ...], *prefixes: str) -> Ids:
        ids = profile.where(events.name.isin(names))
        return ids[events.name.pick(events.parent[ids]).startswith(*prefixes)]

    checks, tracebacks = directly_under(NAN_CHECKS, BACKWARD_NODE), positions(slices.phase == "debug")
    # A custom backward function may test for NaN itself. Anomaly detection tests after every node.
    testing = len(set(events.name.pick(events.parent[checks[events.name[checks] == "aten::isnan"]]).tolist()))
    if testing > 1 or (tracebacks.size and profile.settings("anomaly")):
        yield _claim(
            profile,
            joined(tracebacks, profile.slices_of(checks)),
            ("anomaly", r"detect_anomaly|anomaly_enabled"),
            "Anomaly detection is on: each forward op records a traceback, and each gradient is checked for "
            "NaN. Turn it off except while debugging.",
        )
    if (fills := directly_under(("aten::fill_",), *FILLED)).size:
        yield _claim(
            profile,
            profile.slices_of(fills),
            ("deterministic", r"deterministic"),
            f"Deterministic mode fills every new tensor, {how_often(profile, profile.count(fills))}. "
            "Set torch.utils.deterministic.fill_uninitialized_memory = False; the algorithms stay the same.",
        )
    if profile.on_gpu and (profile.settings("launch-blocking") or _launches_block(profile)):
        # With each launch waited for, the GPU idles through all of the host's work for the next op.
        in_model = slices.phase.isin(("forward", "backward", "optimizer")) | (slices.op != NONE)
        yield _claim(
            profile,
            positions((slices.state == "idle") & in_model),
            ("launch-blocking", r"CUDA_LAUNCH_BLOCKING"),
            "CUDA_LAUNCH_BLOCKING=1 makes the host wait for every kernel. Unset it except while debugging.",
        )


def _launches_block(profile: Profile) -> bool:
    events = profile.events
    kernels = profile.where((events.kind == "kernel") & (events.duration_ns > TELLING_KERNEL_NS))
    kernels = kernels[events.name.pick(events.parent[kernels]).matches("Launch.*Kernel")]
    if len(kernels) < FEWEST_LAUNCHES:
        return False
    launches = events.parent[kernels]
    # By their lengths too, since a device's clock may lag the host's.
    waited = (events.end_ns(launches) >= events.end_ns(kernels) - TELLING_KERNEL_NS // 2) & (
        events.duration_ns[launches] >= events.duration_ns[kernels]
    )
    return bool(np.mean(waited) >= BLOCKED_SHARE)


def _claim(profile: Profile, slices: Ids, setting: tuple[str, str], message: str) -> Claim:
    """Placed where the source names the mode: a framework may be what switched it on."""
    name, spelling = setting
    stack = next((each.stack for each in profile.settings(name)), NONE)
    called = profile.place(stack)
    mentions = [
        profile.statement(file, number)
        for file, source in profile.sources.items()
        for number, line in enumerate(source.lines, 1)
        if re.search(spelling, line.partition("#")[0])
    ]
    place = called if called in mentions or not mentions else mentions[0]
    return Claim(slices, place, message, [called, *profile.callers(stack)])


RULE = Rule("debug-mode", "debug modes", find)
