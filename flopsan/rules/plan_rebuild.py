"""An op's host time jumps at the first sight of each shape, because a library plans or tunes for it.

cuDNN's attention, `cudnn.benchmark`, oneDNN and Triton's autotuner all do. The first steps are warm-up and
do not count. The evidence is an op in the trace, or else a line that is slow in the steps with new shapes.
"""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx
import numpy as np

from flopsan import units
from flopsan.analyzer.join import starts_with
from flopsan.analyzer.profile import Mask, Profile
from flopsan.rules.rule import Claim, Rule, events_by_statement, how_often
from flopsan.runtime.frames import NONE
from flopsan.runtime.probe.schedule import SLOW_EXCESS

# A first call is a rebuild when it takes this many times its repeats, and this much longer.
JUMP = 4.0
JUMP_NS = 1_000_000
# One slow first call may be chance. A plan is built for every new shape.
FEWEST_SHAPES = 2
ADVICE = {
    "cudnn_attention": "cuDNN builds a plan for each shape: use sdpa_kernel without its back end, or pad",
    "cudnn_conv": "With cudnn.benchmark on, cuDNN tunes for each shape: turn that off, or pad",
    "convolution": "The convolution is planned for each shape (see cudnn.benchmark): pad",
}


def find(profile: Profile, graph: nx.DiGraph) -> Iterator[Claim]:
    explained = np.zeros(len(profile.slices), bool)
    for claim in _slow_first_calls(profile):
        explained |= claim.slices > 0
        yield claim
    yield from _slow_first_steps(profile, explained)


def _slow_first_calls(profile: Profile) -> Iterator[Claim]:
    events, slices = profile.events, profile.slices
    ops = events[(events["kind"] == "op") & (events["shapes"].str.contains(r"\d"))]
    inner_ns = ops.groupby("parent")["duration_ns"].sum()
    ops = ops.assign(own_ns=ops["duration_ns"] - ops["id"].map(inner_ns).fillna(0))
    first = ~ops.duplicated(["name", "shapes"])
    repeats_ns = ops[~first].groupby(["name", "shapes"])["own_ns"].median().rename("usual_ns")
    firsts = ops[first].join(repeats_ns, on=["name", "shapes"])
    # For a shape that is not seen again, the yardstick is the slowest repeat of the same op at that place.
    alike_ns = ops[~first].groupby(["name", "stack"])["own_ns"].max().rename("alike_ns")
    firsts = firsts.join(alike_ns, on=["name", "stack"])
    firsts["usual_ns"] = firsts["usual_ns"].fillna(JUMP * firsts["alike_ns"])
    jumps = firsts[(firsts["own_ns"] > JUMP * firsts["usual_ns"] + JUMP_NS) & (firsts["step"] != NONE)]
    jumps = jumps.assign(usual_ns=jumps[["usual_ns", "alike_ns"]].min(axis=1))
    recurs = jumps.groupby("name")["step"].transform("nunique") >= FEWEST_SHAPES
    jumps = jumps[recurs | (jumps["own_ns"] > _new_shape_excess_ns(profile) / JUMP)]
    waiting = slices["state"].isin(("host", "idle")).to_numpy()
    for place, own in events_by_statement(profile, jumps):
        worst = own.loc[own["own_ns"].idxmax()]
        count = profile.count(own.loc[own["name"] == worst["name"], "id"])
        advice = next((text for name, text in ADVICE.items() if name in worst["name"]), "Pad")
        tuning = profile.on_gpu and "conv" in worst["name"]  # its trial kernels are lost time too
        inside = profile.slices_of(own["id"]) & (waiting | tuning)
        usual, new = units.duration(worst["usual_ns"]), units.duration(worst["own_ns"])
        yield Claim(
            inside * (1 - own["usual_ns"].sum() / own["own_ns"].sum()),
            place,
            f"{worst['name']} takes {usual}, but {new} on a new shape, {how_often(profile, count)}. "
            f"{advice} the inputs to a few sizes.",
            [profile.place(profile.costliest_stack(inside)), *profile.callers(worst["stack"])],
            count,
        )


def _new_and_old_steps(profile: Profile) -> tuple[list[int], list[int]]:
    """The timed steps whose inputs have a new shape, and the others. Neither, if either kind is rare."""
    steps = profile.recording.steps
    steps = steps[steps["role"] != "profiled"]
    is_new = profile.timed["step"].isin(steps.loc[~steps.duplicated("shapes"), "step"])
    new, old = (profile.timed.loc[mask, "step"].tolist() for mask in (is_new, ~is_new))
    return (new, old) if min(len(new), len(old)) >= FEWEST_SHAPES else ([], [])


def _new_shape_excess_ns(profile: Profile) -> float:
    """How much longer a step with a new shape takes, if it is slow. Otherwise infinity."""
    durations = profile.timed.set_index("step")["duration_ns"]
    new_ns, old_ns = (durations[steps].median() for steps in _new_and_old_steps(profile))
    return float(new_ns - old_ns) if new_ns > (1 + SLOW_EXCESS) * old_ns else float("inf")


def _slow_first_steps(profile: Profile, explained: Mask) -> Iterator[Claim]:
    new, old = _new_and_old_steps(profile)
    if not new:
        return
    slices = profile.slices
    samples = profile.samples[profile.samples["phase"].isin(("forward", "backward", "other"))]
    samples = samples[~samples["stack"].isin(slices.loc[explained, "host_stack"])]
    for place, own in events_by_statement(profile, samples):
        by_step = own.groupby("step")["duration_ns"].sum()
        fresh, usual_ns = (
            by_step.reindex(new, fill_value=0),
            by_step.reindex(old, fill_value=0).mean(),
        )
        # Most new shapes must show it, or it is a periodic cost that fell on some of them.
        if place is None or fresh.quantile(0.3) < JUMP * usual_ns + JUMP_NS:
            continue
        inside = (slices["host_stack"].isin(own["stack"]) & slices["state"].isin(("host", "idle"))).to_numpy()
        leaves = profile.library_calls(inside, "leaf")
        compiles = (
            leaves[starts_with(leaves.index.to_series(), ["torch._dynamo", "torch._inductor"])].sum() > 0.1
        )
        yield Claim(
            inside * (1 - usual_ns * len(profile.timed) / by_step.sum()),
            place,
            f"This takes {units.duration(usual_ns)} in most steps, but {units.duration(fresh.mean())} in the "
            f"{len(new)} of {len(profile.timed)} whose inputs have a new shape. "
            + ("torch.compile compiles again: pass dynamic=True, or pad" if compiles else "Pad")
            + " the inputs to a few sizes.",
            profile.callers(int(own["stack"].iloc[0])),
            len(new),
        )


RULE = Rule("plan-rebuild", "rebuilt plans", find)
