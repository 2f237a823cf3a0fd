"""The public Python API: one function for each command. docs/reference.md lists what is stable."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flopsan.agent.analysis import Analysis, analyze_job
from flopsan.agent.bench import bench_of
from flopsan.agent.gate import Gate
from flopsan.agent.optimize import Optimization, optimize_job
from flopsan.agent.preview import Preview, preview
from flopsan.errors import FlopsanError, JobError
from flopsan.rewriters.engine import LEVELS
from flopsan.rewriters.patch import apply_proposals
from flopsan.runtime import store
from flopsan.runtime.consent import require_consent
from flopsan.runtime.job import Job, find_root, resolve_job
from flopsan.runtime.launch import Progress, no_progress

__all__ = ["FlopsanError", "JobError", "analyze", "fix", "graph", "optimize"]

_Path = str | os.PathLike[str]


def analyze(
    script: _Path | None = None,
    args: Sequence[str] = (),
    *,
    steps: int | None = None,
    skip: int = 0,
    progress: Progress = no_progress,
    **options: Any,
) -> Analysis:
    """Run `script` with `args`, or with no script the command `args`, for a few steps, and rank its costs.

    The options are `cwd`, `python`, `step_at`, `timeout`, `allow_write` and `unguarded`.
    """
    return analyze_job(_job(script, args, steps, skip, **options), steps, skip, progress)[0]


def optimize(
    script: _Path | None = None,
    args: Sequence[str] = (),
    *,
    steps: int | None = None,
    skip: int = 0,
    level: str = "rounding",
    variants: Sequence[str] = (),
    apply: bool = False,
    progress: Progress = no_progress,
    **options: Any,
) -> Optimization:
    """Analyze a job, rewrite it, and keep what passes the gate. The options are those of `analyze`."""
    if level not in LEVELS:
        raise FlopsanError(f"There is no level {level}. The levels are {', '.join(LEVELS)}.")
    job = _job(script, args, steps, skip, **options)
    variant_jobs = [job.with_arguments(each) for each in variants]
    analysis, recording = analyze_job(job, steps, skip, progress)
    gate = Gate(bench_of(job, analysis.folder, recording, analysis.summary, progress), variant_jobs)
    return optimize_job(analysis, gate, LEVELS[: LEVELS.index(level) + 1], apply)


def fix(
    paths: Sequence[_Path] = (".",), *, select: Sequence[str] = (), apply: bool = False, cwd: _Path = "."
) -> Preview:
    """The rewrites for these files and folders. Runs nothing; writes only with `apply`."""
    places = [Path(cwd) / path for path in paths]
    root, measured = find_root(Path(cwd).resolve()), []
    if places and not all(place.resolve().is_relative_to(root) for place in places):
        shared = Path(os.path.commonpath([place.resolve() for place in places]))
        root = find_root(shared if shared.is_dir() else shared.parent)
    with contextlib.suppress(FlopsanError):  # there need be no run
        measured = store.read_document(store.find_run(None, root), "analysis")["findings"]
    result = preview(root, places, select, measured)
    if apply:
        apply_proposals(root, [proposal for proposal in result.proposals if proposal.changes])
    return replace(result, applied=apply and bool(result.changes))


def graph(run: str | None = None, *, cwd: _Path = ".") -> dict[str, Any]:
    """The structure graph of a run, by default the latest, in networkx's node-link form."""
    return store.read_document(store.find_run(run, Path(cwd)), "graph")


def _job(
    script: _Path | None,
    args: Sequence[str],
    steps: int | None,
    skip: int,
    *,
    cwd: _Path = ".",
    python: _Path | None = None,
    step_at: str | None = None,
    timeout: float | None = None,
    allow_write: Sequence[_Path] = (),
    unguarded: bool | Callable[[str], bool] = False,
) -> Job:
    if (steps is not None and steps < 1) or skip < 0 or (timeout is not None and not timeout > 0):
        raise FlopsanError("--steps and --timeout must be positive, and --skip cannot be negative.")
    job = resolve_job(
        script,
        args,
        cwd=Path(cwd),
        python=python,
        allow_write=allow_write,
        timeout_s=timeout,
        step_at=step_at,
    )
    require_consent(job.root, unguarded)
    return job
