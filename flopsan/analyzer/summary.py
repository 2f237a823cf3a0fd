"""The figures at the head of a report: step time, throughput, and where the time went."""

from __future__ import annotations

from dataclasses import dataclass

from flopsan.analyzer.gpus import peak_flops
from flopsan.analyzer.intervals import union_ns
from flopsan.analyzer.profile import Profile
from flopsan.runtime.frames import DEVICE_KINDS, NONE
from flopsan.runtime.probe import schedule


@dataclass(frozen=True)
class Device:
    rank: int
    device: int
    span_ns: int
    busy_ns: int
    idle_ns: int


@dataclass(frozen=True)
class Phase:
    name: str
    cost_ns: int
    share: float


@dataclass(frozen=True)
class Summary:
    steps: int  # 0 for a job that is analyzed whole
    step_ns: int | None
    median_step_ns: int | None
    slow_steps: int
    period_steps: int | None
    step_signal: str | None
    wall_ns: int
    startup_ns: int | None
    profiled_steps: int
    profiled_step_ns: int | None
    placed_share: float | None  # of top-level op time, on a line of the project
    samples_per_second: float | None
    flops_per_second: float | None
    mfu: float | None
    gpu_busy_share: float | None
    peak_host_bytes: int | None
    peak_device_bytes: int | None
    devices: tuple[Device, ...]
    phases: tuple[Phase, ...]


def summarize(profile: Profile) -> Summary:
    recording, slices, ops = profile.recording, profile.slices, profile.ops
    total_ns = max(1, profile.total_ns)
    stepped = recording.signal is not None
    durations = profile.timed["duration_ns"].tolist()
    slow = schedule.slow_steps(durations) if stepped else []
    profiled = recording.steps.loc[recording.steps["role"] == "profiled", "duration_ns"]
    flops = float((profile.events["flops"] * profile.weights).sum()) * 1e9 / total_ns
    peak = peak_flops(recording.machine.get("gpu"))
    # The median, since a step that holds an evaluation also holds all of its batches.
    batch = float(profile.timed["batch"].median()) if stepped else 0.0
    by_phase = slices.groupby("phase")["cost_ns"].sum().sort_values(ascending=False)
    placed_ns = ops.loc[ops["stack"] != NONE, "duration_ns"].sum()
    return Summary(
        steps=len(durations) if stepped else 0,
        step_ns=total_ns // len(durations) if stepped else None,
        median_step_ns=int(profile.timed["duration_ns"].median()) if stepped else None,
        slow_steps=len(slow),
        period_steps=schedule.period(slow) if len(slow) > 2 else None,
        step_signal=recording.signal[0] if recording.signal else None,
        wall_ns=total_ns,
        startup_ns=recording.startup_ns,
        profiled_steps=len(profiled) if stepped else 0,
        profiled_step_ns=int(profiled.mean()) if stepped and len(profiled) else None,
        placed_share=float(placed_ns / ops["duration_ns"].sum()) if ops["duration_ns"].sum() else None,
        samples_per_second=batch * len(durations) * 1e9 / total_ns if batch > 0 else None,
        flops_per_second=flops or None,
        mfu=flops / peak if peak and flops else None,
        gpu_busy_share=profile.cost_ns(slices["state"].to_numpy() != "idle") / total_ns
        if profile.on_gpu
        else None,
        peak_host_bytes=recording.machine.get("host_bytes"),
        peak_device_bytes=recording.machine.get("device_bytes") or None,
        devices=_devices(profile),
        phases=tuple(Phase(name, round(ns), ns / total_ns) for name, ns in by_phase.items() if ns >= 1),
    )


def _devices(profile: Profile) -> tuple[Device, ...]:
    work = profile.events[profile.events["kind"].isin(DEVICE_KINDS)]
    steps = profile.recording.steps
    profiled = steps[steps["role"] == "profiled"].sort_values("start_ns")
    # Steps that do not follow one another are separate windows, and the time between is no device's.
    openings = profiled.loc[profiled["step"].diff() != 1, "start_ns"].to_numpy()
    work = work[work["step"] != NONE] if len(openings) > 1 else work
    devices = []
    for (rank, device), own in work.groupby(["rank", "device"]):
        starts, ends = own["start_ns"], own["start_ns"] + own["duration_ns"]
        windows = openings[1:].searchsorted(starts.to_numpy(), "right")
        span_ns = int((ends.groupby(windows).max() - starts.groupby(windows).min()).sum())
        busy_ns = union_ns(starts.to_numpy(), ends.to_numpy())
        devices.append(Device(max(0, int(rank)), int(device), span_ns, busy_ns, span_ns - busy_ns))
    return tuple(devices)
