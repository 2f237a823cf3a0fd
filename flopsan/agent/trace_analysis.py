"""From recorded traces to their ranked findings, stored as a run."""

from __future__ import annotations

import contextlib
import importlib
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from flopsan.agent.analysis import Analysis, read_analysis
from flopsan.agent.judging import Judge
from flopsan.analyzer.recorded.checkout import Checkout
from flopsan.analyzer.recorded.trace_profile import trace_profile
from flopsan.analyzer.source import python_files
from flopsan.analyzer.stored import profile_of, tables_of
from flopsan.analyzer.summary import merge_summaries, summarize
from flopsan.errors import FlopsanError
from flopsan.rules.finding import Finding
from flopsan.rules.ranks import merge_diagnoses
from flopsan.runtime import reuse, store
from flopsan.runtime.provenance import trace_provenance
from flopsan.runtime.readers.formats import find_traces, read_ranks
from flopsan.runtime.readers.trace import Advance

READING_SHARE = 0.7  # of a trace's time, for the progress bar


def analyze_traces(
    paths: Sequence[Path],
    label: str,
    source: Path | None,
    cwd: Path,
    judge: Judge,
    progress: Callable[[str], None],
) -> Analysis:
    if source is not None and not source.is_dir():
        raise FlopsanError(f"--source {source} is not a folder.")
    files = find_traces(paths)
    checkout = [source, *python_files(source)] if source else []
    key = reuse.stamp([*files, *checkout, *judge.catalogue.files], judge.identity())
    if run := reuse.recall(cwd, key):
        with contextlib.suppress(FlopsanError):  # a damaged run is made again
            analysis = replace(read_analysis(run, source or cwd), job=label)
            store.make_latest(run)
            return analysis
    run = store.new_run(cwd)
    try:
        analysis = _analyze(files, run, label, source, judge, progress)
        store.write_document(run, "analysis", analysis.to_json())
        store.finish_run(run, trace_provenance(files, source, cwd))
    except BaseException:
        shutil.rmtree(run, ignore_errors=True)
        raise
    reuse.remember(cwd, key, run)
    return analysis


def _analyze(
    files: Sequence[Path],
    run: Path,
    label: str,
    source: Path | None,
    judge: Judge,
    progress: Callable[[str], None],
) -> Analysis:
    checkout = Checkout(source) if source else None
    summaries, diagnoses, warnings = [], [], list[str]()
    current = files[0]

    def show(doing: str, share: float) -> None:
        progress(f"{doing}: {current.name} {(files.index(current) + share) / len(files):.0%}")

    def advancing(path: Path) -> Advance:
        nonlocal current
        current = path
        return lambda share: show("Reading", READING_SHARE * share)

    # Loading pyarrow and writing the tables leave Python free for much of their time, so they run alongside.
    with ThreadPoolExecutor(1) as background, contextlib.ExitStack() as stack:
        parquet = background.submit(importlib.import_module, "flopsan.runtime.parquet")
        writer = None
        for rank, trace in read_ranks(files, advancing, warnings):
            show("Joining", READING_SHARE)
            profile = trace_profile(trace, rank, label, checkout)
            summaries.append(summarize(profile))
            show("Ranking", (1 + READING_SHARE) / 2)
            writer = writer or stack.enter_context(contextlib.closing(parquet.result().TableWriter(run)))
            written = background.submit(writer.add, rank, tables_of(profile, summaries[-1]))
            try:
                diagnoses.append(judge.diagnose(profile))
            finally:
                written.result()
            warnings += profile.warnings
            del trace, profile  # before the next is read
    ranks = sorted(zip(summaries, diagnoses, strict=True), key=lambda each: each[0].ranks)
    summary = merge_summaries([each for each, _ in ranks])
    diagnosis = judge.chosen(
        merge_diagnoses([each for _, each in ranks], summary.wall_ns, judge.catalogue.rules)
    )
    return Analysis(
        folder=run,
        root=source or run.parents[2],
        job=label,
        summary=summary,
        findings=tuple(
            _with_rewrite(finding, source, judge, bool(summary.devices)) for finding in diagnosis.findings
        ),
        cleared=diagnosis.cleared,
        unexplained=diagnosis.unexplained,
        warnings=tuple(dict.fromkeys((*warnings, *diagnosis.warnings))),
        suspicions=diagnosis.judged,
    )


def _with_rewrite(finding: Finding, source: Path | None, judge: Judge, on_gpu: bool) -> Finding:
    """A rewrite is offered only for source that is here."""
    if not (finding.rewrite and finding.source and source):
        return replace(finding, rewrite=None)
    from flopsan.agent.candidates import Tree, confirm_rewrite  # libcst is slow to import
    from flopsan.rewriters.seen import Seen

    seen = Seen(device="cuda" if on_gpu else "cpu")
    return confirm_rewrite(finding, Tree(source), judge.catalogue.rewrites, seen)


def trace_graph(run: Path) -> dict[str, Any]:
    """The first rank's graph, from the run's tables. It is built on demand, as most looks never ask."""
    from flopsan.analyzer.graph import node_link
    from flopsan.runtime.parquet import read_rank

    analysis, source = read_analysis(run, run), store.read_document(run, "run").get("source")
    tables = read_rank(run, analysis.summary.ranks[0])
    checkout = Checkout(Path(source)) if source else None
    sources = {file: checkout.source(file) for file in tables["stacks"].file.values} if checkout else {}
    return {"run": run.name, **node_link(profile_of(tables, analysis.job, analysis.summary, sources).graph)}
