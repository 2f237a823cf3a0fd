"""Prices each slice in the wall time of the steps that were timed with no profiler.

The trace says what a line does, and the samples say how long it really takes.
"""

from __future__ import annotations

from statistics import median

import numpy as np
import pandas as pd

from flopsan.runtime.frames import NONE
from flopsan.runtime.probe import schedule
from flopsan.runtime.probe.sampler import TICK_NS

KEY = ["host_stack", "host_phase"]
# The profiler adds a few microseconds to an op, so a stretch this long inside one is the op's own.
FIRM_NS = 25_000
# In a very short run the trace counts for as much as this many samples.
PRIOR_SAMPLES = 30
# How many lines later Python may notice a tick that fell inside an operator such as `@`.
LATE_LINES = 3


def step_weights(steps: pd.DataFrame) -> dict[int, float]:
    """How many timed steps each profiled step stands for. Slow steps stand for slow ones."""
    timed, profiled = (
        dict(zip(own["step"], own["duration_ns"], strict=True))
        for own in (steps[steps["role"] == role] for role in ("timed", "profiled"))
    )
    if not timed or not profiled:
        return dict.fromkeys(profiled, 1.0)
    numbers, durations = list(timed), list(timed.values())
    slow = {numbers[position] for position in schedule.slow_steps(durations)}
    excess = median(timed[step] for step in slow) - median(durations) if slow else float("inf")
    limit = min(profiled.values()) + excess / 2
    seen = {step for step, duration in profiled.items() if duration > limit}
    if not seen:
        # A step that was cut short stands for more, as far as time can tell.
        by_time = sum(durations) / max(1, sum(profiled.values()))
        by_count = len(timed) / len(profiled)
        return dict.fromkeys(profiled, by_time if not slow and by_time > 2 * by_count else by_count)
    usual = (len(timed) - len(slow)) / (len(profiled) - len(seen))
    return {step: len(slow) / len(seen) if step in seen else usual for step in profiled}


def price(slices: pd.DataFrame, steps: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """`slices` with `cost_ns`, which adds up to the timed steps, and a row for each line only sampled."""
    weights = step_weights(steps)
    timed = steps[steps["role"] == "timed"]
    on_host = slices["duration_ns"] * slices["host_step"].map(weights).fillna(0.0)
    if timed.empty:
        return slices.assign(cost_ns=on_host)
    total_ns = timed["duration_ns"].sum()
    firm = (slices["host_op"] != NONE) & (slices["duration_ns"] >= FIRM_NS)
    lines = slices[KEY].assign(profiled=on_host, firm=on_host.where(firm, 0.0)).groupby(KEY).sum()
    lines = _with_samples(lines, samples[samples["step"].isin(timed["step"])], total_ns)
    _return_late_ticks(lines, slices)

    # What the profiler added, it added to Python and to tiny ops, so they give way first.
    stretch = (lines["real"] / lines["profiled"]).where(lines["real"] > lines["profiled"])
    soft = ((lines["real"] - lines["firm"]) / (lines["profiled"] - lines["firm"])).clip(0, 1)
    factors = pd.DataFrame(
        {"firm": stretch.fillna((lines["real"] / lines["firm"]).clip(upper=1)), "soft": stretch.fillna(soft)}
    )
    own = factors.replace(np.inf, 0.0).fillna(0.0).reindex(pd.MultiIndex.from_frame(slices[KEY]))
    priced = slices.assign(cost_ns=on_host * np.where(firm, own["firm"], own["soft"]))
    unseen = lines[(lines["profiled"] == 0) & (lines["real"] > 0)].reset_index()
    on_gpu = bool((slices["state"] != "host").any())
    priced = pd.concat([priced, _sampled_slices(unseen, "idle" if on_gpu else "host")], ignore_index=True)
    return _with_device_time(priced, weights, total_ns) if on_gpu else priced


def _with_samples(lines: pd.DataFrame, samples: pd.DataFrame, total_ns: int) -> pd.DataFrame:
    sampled = samples.groupby(["stack", "phase"])["duration_ns"].sum().rename_axis(KEY)
    lines = lines.join(sampled.rename("sampled"), how="outer").fillna(0.0).astype(float)
    count = lines["sampled"].sum() / TICK_NS
    trust = count / (count + PRIOR_SAMPLES) if lines["profiled"].sum() else 1.0
    shares = lines[["sampled", "profiled"]] / lines[["sampled", "profiled"]].sum().clip(lower=1)
    lines["real"] = total_ns * (trust * shares["sampled"] + (1 - trust) * shares["profiled"])
    return lines


def _return_late_ticks(lines: pd.DataFrame, slices: pd.DataFrame) -> None:
    """Python looks for signals after a call but not after `a @ b`, so that op's ticks land on a later line.

    They go back from a line that has more than the trace allows, to one just before it that has less.
    """
    positions = lines.index.get_indexer(pd.MultiIndex.from_frame(slices[KEY]))
    order = positions[np.flatnonzero(np.diff(positions, prepend=NONE))]
    real, firm, profiled = (lines[column].to_numpy(copy=True) for column in ("real", "firm", "profiled"))
    phases = lines.index.get_level_values("host_phase")
    for distance in range(1, LATE_LINES + 1):
        pairs = np.unique(np.column_stack([order[:-distance], order[distance:]]), axis=0)
        for earlier, later in pairs:
            moved = min(firm[earlier] - real[earlier], real[later] - profiled[later])
            if moved > 0 and phases[earlier] == phases[later]:
                real[earlier] += moved
                real[later] -= moved
    lines["real"] = real


def _sampled_slices(lines: pd.DataFrame, state: str) -> pd.DataFrame:
    return lines[KEY].assign(
        **dict.fromkeys(("start_ns", "event", "op", "step", "host_step", "host_op"), NONE),
        duration_ns=0,
        state=state,
        stack=lines["host_stack"],
        phase=lines["host_phase"],
        module="",
        cost_ns=lines["real"],
    )


def _with_device_time(slices: pd.DataFrame, weights: dict[int, float], total_ns: int) -> pd.DataFrame:
    """The profiler does not slow a kernel, so the GPU's real idle time is the timed steps less its work."""
    idle = slices["state"] == "idle"
    work = (slices["duration_ns"] * slices["step"].map(weights).fillna(0.0)).where(~idle, 0.0)
    work *= min(1.0, total_ns / max(1.0, work.sum()))
    waiting = slices["cost_ns"].where(idle, 0.0)
    waiting *= (total_ns - work.sum()) / max(1.0, waiting.sum())
    return slices.assign(cost_ns=work + waiting)
