"""A debugging mode is left on: anomaly detection, blocking launches, or the filling of new tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator

import networkx as nx

from flopsan.analyzer.intervals import pick
from flopsan.analyzer.join import BACKWARD_NODE, starts_with
from flopsan.analyzer.profile import Mask, Profile
from flopsan.rules.rule import Claim, Rule, how_often
from flopsan.runtime.frames import NONE

# Anomaly detection tests every gradient with these, directly under the backward node.
NAN_CHECKS = ("aten::isnan", "aten::_is_any_true", "aten::any", "aten::ne", "aten::item")
FILLED = ("aten::empty", "aten::resize_")


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    events = profile.events
    parents = events["parent"].to_numpy()

    def directly_under(*prefixes: str) -> Mask:
        return pick(starts_with(events["name"], prefixes), parents, False)

    checks = events[events["name"].isin(NAN_CHECKS) & directly_under(BACKWARD_NODE)]
    tracebacks = profile.slices["phase"].to_numpy() == "debug"
    if (checks["name"] == "aten::isnan").any() or (tracebacks.any() and profile.settings("anomaly")):
        yield _claim(
            profile,
            tracebacks | profile.slices_of(checks["id"]),
            ("anomaly", r"detect_anomaly|anomaly_enabled"),
            "Anomaly detection is on: each forward op records a traceback, and each gradient is checked for "
            "NaN. Turn it off except while debugging.",
        )
    fills = events[(events["name"] == "aten::fill_") & directly_under(*FILLED)]
    if not fills.empty:
        yield _claim(
            profile,
            profile.slices_of(fills["id"]),
            ("deterministic", r"deterministic"),
            f"Deterministic mode fills every new tensor, {how_often(profile, profile.count(fills['id']))}. "
            "Set torch.utils.deterministic.fill_uninitialized_memory = False; the algorithms stay the same.",
        )
    if profile.settings("launch-blocking") and profile.on_gpu:
        # With each launch waited for, the GPU idles through all of the host's work for the next op.
        slices = profile.slices
        in_model = slices["phase"].isin(("forward", "backward", "optimizer")) | (slices["op"] != NONE)
        yield _claim(
            profile,
            ((slices["state"] == "idle") & in_model).to_numpy(),
            ("launch-blocking", r"CUDA_LAUNCH_BLOCKING"),
            "CUDA_LAUNCH_BLOCKING=1 makes the host wait for every kernel. Unset it except while debugging.",
        )


def _claim(profile: Profile, slices: Mask, setting: tuple[str, str], message: str) -> Claim:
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
