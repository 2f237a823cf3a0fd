"""The public Python API: one function for each command. docs/reference.md lists what is stable.

Each function imports what it needs: libcst, networkx and pandas together take longer than a trace does.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flopsan.errors import FlopsanError, JobError
from flopsan.runtime import store
from flopsan.runtime.job import Job, find_root, resolve_job
from flopsan.runtime.readers.formats import names_trace

if TYPE_CHECKING:
    import pandas as pd

    from flopsan.agent.analysis import Analysis
    from flopsan.agent.optimize import Optimization
    from flopsan.agent.preview import Preview

__all__ = ["FlopsanError", "JobError", "analyze", "fix", "graph", "optimize", "query", "table", "view"]

_Path = str | os.PathLike[str]
_Progress = Callable[[str], None]


def _silent(message: str) -> None:
    """Progress that shows nothing."""


def analyze(
    script: _Path | Sequence[_Path] | None = None,
    args: Sequence[str] = (),
    *,
    source: _Path | None = None,
    steps: int | None = None,
    skip: int = 0,
    cwd: _Path = ".",
    progress: _Progress = _silent,
    **options: Any,
) -> Analysis:
    """Rank the costs of recorded traces, or of a job, which is run for a few steps.

    `script` is a trace, a folder of traces or a list of them, for which `source` may name the checkout. Or
    it is run with `args`; with no script, `args` is the command. A job's options are `python`, `step_at`,
    `timeout`, `allow_write`, `unguarded` and `profiler`.
    """
    named = [] if script is None else [script] if isinstance(script, (str, os.PathLike)) else list(script)
    if named and all(names_trace(Path(cwd) / each) for each in named):
        from flopsan.agent.trace_analysis import analyze_traces

        given = {"steps": steps, "skip": skip, **options, "unguarded": None}
        if args or (option := next((name for name, value in given.items() if value), None)):
            what = "Arguments after `--` are" if args else f"--{option or ''} is".replace("_", "-")
            raise FlopsanError(
                f"{what} for a job that flopsan runs, and {os.fspath(named[0])} is not a script."
            )
        label, folder = " ".join(os.fspath(each) for each in named), Path(cwd).resolve()
        checkout = None if source is None else (folder / source).resolve()
        return analyze_traces([Path(cwd) / each for each in named], label, checkout, folder, progress)
    if len(named) > 1:
        raise FlopsanError(
            f"Unexpected {os.fspath(named[1])}: a command, or a script's arguments, go after `--`."
        )
    if source is not None:
        raise FlopsanError(
            "--source is for a recorded trace. A job that flopsan runs has its source with it."
        )
    from flopsan.agent.job_analysis import analyze_job

    job = _job(named[0] if named else None, args, steps, skip, cwd=cwd, **options)
    return analyze_job(job, steps, skip, progress)[0]


def optimize(
    script: _Path | None = None,
    args: Sequence[str] = (),
    *,
    steps: int | None = None,
    skip: int = 0,
    level: str = "rounding",
    variants: Sequence[str] = (),
    apply: bool = False,
    progress: _Progress = _silent,
    **options: Any,
) -> Optimization:
    """Analyze a job, rewrite it, and keep what passes the gate. The options are those of `analyze`."""
    from flopsan.agent.bench import bench_of
    from flopsan.agent.gate import Gate
    from flopsan.agent.job_analysis import analyze_job
    from flopsan.agent.optimize import optimize_job
    from flopsan.rewriters.engine import LEVELS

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
    from flopsan.agent.preview import preview
    from flopsan.rewriters.patch import apply_proposals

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


def graph(run: _Path | None = None, *, cwd: _Path = ".") -> dict[str, Any]:
    """The structure graph of a run, by default the latest, in networkx's node-link form."""
    folder = _run(run, cwd)
    if not (folder / "graph.json").exists() and store.read_document(folder, "run").get("traces"):
        from flopsan.agent.trace_analysis import trace_graph

        store.write_document(folder, "graph", trace_graph(folder))
    return store.read_document(folder, "graph")


def view(name: str, run: _Path | None = None, *, cwd: _Path = ".") -> pd.DataFrame:
    """One of the views that `flopsan view` lists."""
    from flopsan.analyzer.views import find_view

    return query(find_view(name).sql, run, cwd=cwd)


def query(sql: str, run: _Path | None = None, *, cwd: _Path = ".") -> pd.DataFrame:
    """The answer to one read-only DuckDB query over a run's tables."""
    from flopsan.analyzer.query import frame

    return frame(_run(run, cwd), sql)


def table(name: str, run: _Path | None = None, *, cwd: _Path = ".") -> pd.DataFrame:
    """One of a run's tables, whole."""
    from flopsan.analyzer.query import TABLE_NAMES

    if name not in TABLE_NAMES:
        raise FlopsanError(f"There is no table {name}. The tables are {', '.join(TABLE_NAMES)}.")
    return query(f"FROM {name}", run, cwd=cwd)


def _run(run: _Path | None, cwd: _Path, progress: _Progress = _silent) -> Path:
    """A run by its name or folder, or a trace's, which is analyzed if it has not been."""
    if (
        run is not None
        and (path := Path(cwd) / run).exists()
        and not (path / "run.json").exists()
        and names_trace(path)
    ):
        return analyze(run, cwd=cwd, progress=progress).folder
    return store.find_run(None if run is None else os.fspath(run), Path(cwd))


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
    profiler: str | None = None,
) -> Job:
    from flopsan.runtime.consent import require_consent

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
        profiler=profiler or "torch",
    )
    require_consent(job.root, unguarded)
    return job
