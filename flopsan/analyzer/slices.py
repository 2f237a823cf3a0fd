"""Cuts the profiled steps into slices of wall time, each with one owner, so nothing is charged twice.

On a GPU a slice is a kernel's, a copy's that no kernel hides, or idle and then owned by what the host
was doing. A host that waits while the GPU works has lost nothing, and owns nothing.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from flopsan.analyzer.intervals import Ints, Owners, cover, pick
from flopsan.analyzer.join import owners_of, starts_with, step_at
from flopsan.runtime.frames import DEVICE_KINDS, HOST_KINDS, NONE

COLLECTIVE_KERNELS = ("nccl", "rccl", "msccl", "void nccl", "void rccl")


def cut_slices(events: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """One row for each stretch of time in which nothing began or ended.

    `host_*` describe the host whoever owns the slice.
    """
    profiled = steps[steps["role"] == "profiled"]
    edges = np.concatenate([profiled["start_ns"], profiled["start_ns"] + profiled["duration_ns"]])
    threads = _host_threads(events)
    marks = {kind: owners_of(events[events["kind"] == kind]) for kind in ("line", "phase", "module")}
    devices = _device_layers(events)
    cuts = np.unique(np.concatenate([edges, *(each.cuts for each in (*threads, *marks.values(), *devices))]))
    starts = cuts[:-1]

    def of(column: str, owners: Ints, default: object) -> np.ndarray:
        return pick(events[column].to_numpy(), owners, default)

    host = _first_owner(threads, starts, events["op"].to_numpy())
    device = _first_owner(devices, starts, events["id"].to_numpy())
    busy = device != NONE
    event = np.where(busy, device, host)
    host_step = step_at(steps, starts)
    host_stack = of("stack", marks["line"].at(starts), NONE)
    has_phases = len(marks["phase"].cuts) > 0
    host_phase = of("name", marks["phase"].at(starts), "other") if has_phases else of("phase", host, "other")
    # A backward op, or a kernel, is placed where it was asked for and not where Python is now.
    elsewhere = busy | (of("forward_op", event, NONE) != NONE)
    slices = pd.DataFrame(
        {
            "start_ns": starts,
            "duration_ns": np.diff(cuts),
            "state": np.where(busy, of("kind", device, ""), "idle" if devices else "host"),
            "event": event,
            "op": of("op", event, NONE),
            "step": np.where(
                busy & (of("parent", device, NONE) != NONE), of("step", device, NONE), host_step
            ),
            "stack": np.where(elsewhere, of("stack", event, NONE), host_stack),
            "phase": np.where(busy, of("phase", event, ""), host_phase),
            "module": np.where(
                elsewhere, of("module", event, ""), of("name", marks["module"].at(starts), "")
            ),
            "host_step": host_step,
            "host_stack": host_stack,
            "host_phase": host_phase,
            "host_op": of("op", host, NONE),
        }
    )
    return slices[(slices["step"] != NONE) | (host_step != NONE)].reset_index(drop=True)


def _host_threads(events: pd.DataFrame) -> list[Owners]:
    """Each thread's innermost events, the thread that runs the job's Python first."""
    host = events[events["kind"].isin(HOST_KINDS)]
    ours = set(events.loc[events["kind"].isin(("line", "phase")), "thread"])
    ours |= set(host.loc[starts_with(host["name"], ["ProfilerStep#"]), "thread"])
    # A thread with no ops only polls, as NCCL's watchdog does.
    working = ours | set(host.loc[host["kind"] == "op", "thread"]) or set(host["thread"])
    threads = sorted(host.groupby("thread"), key=lambda group: (group[0] not in ours, -len(group[1])))
    return [owners_of(own) for thread, own in threads if thread in working]


def _device_layers(events: pd.DataFrame) -> list[Owners]:
    """The busiest device's work. Compute comes first, so the rest owns only what compute does not hide."""
    work = events[events["kind"].isin(DEVICE_KINDS)]
    if work.empty:
        return []
    work = work[work["device"] == work.groupby("device")["duration_ns"].sum().idxmax()]
    collective = starts_with(work["name"], COLLECTIVE_KERNELS)
    layers = ((work["kind"] == "kernel") & ~collective, collective, work["kind"] != "kernel")
    return [
        cover(
            each["id"].to_numpy(),
            each["start_ns"].to_numpy(),
            (each["start_ns"] + each["duration_ns"]).to_numpy(),
        )
        for each in (work[layer] for layer in layers)
    ]


def _first_owner(layers: list[Owners], moments: Ints, claims: Ints) -> Ints:
    """The first layer's owner that has a claim (is an op, on the host), or else the first layer's."""
    found = layers[0].at(moments) if layers else np.full(len(moments), NONE)
    for layer in layers[1:]:
        other = layer.at(moments)
        better = (pick(claims, found, NONE) == NONE) & (pick(claims, other, NONE) != NONE)
        found = np.where(better, other, found)
    return found
