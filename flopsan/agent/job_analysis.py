"""From a job to its ranked findings, stored as a run."""

from __future__ import annotations

from contextlib import closing

from flopsan.agent.analysis import Analysis
from flopsan.agent.candidates import Tree, confirm_rewrite
from flopsan.agent.judging import Judge
from flopsan.agent.observations import observe, write_seen
from flopsan.analyzer.graph import node_link
from flopsan.analyzer.job_profile import job_profile
from flopsan.analyzer.stored import tables_of
from flopsan.analyzer.summary import summarize
from flopsan.runtime import store
from flopsan.runtime.capture import capture
from flopsan.runtime.job import Job
from flopsan.runtime.launch import Progress
from flopsan.runtime.parquet import TableWriter
from flopsan.runtime.provenance import dirty_diff, provenance
from flopsan.runtime.recording import Recording


def analyze_job(
    job: Job, steps: int | None, skip: int, judge: Judge, progress: Progress
) -> tuple[Analysis, Recording]:
    run = store.new_run(job.root)
    diff = dirty_diff(job.root)
    recording = capture(job, run, steps, skip, progress)
    progress("Joining events to the source")
    profile = job_profile(recording, job.root, job.label)
    diagnosis = judge.chosen(judge.diagnose(profile))
    seen = observe(profile, job.root)
    analysis = Analysis(
        folder=run,
        root=job.root,
        job=job.label,
        summary=summarize(profile),
        findings=tuple(
            confirm_rewrite(finding, Tree(job.root), judge.catalogue.rewrites, seen)
            for finding in diagnosis.findings
        ),
        cleared=diagnosis.cleared,
        unexplained=diagnosis.unexplained,
        warnings=(*profile.warnings, *diagnosis.warnings),
        suspicions=diagnosis.judged,
    )
    with closing(TableWriter(run)) as writer:
        writer.add(recording.rank, tables_of(profile, analysis.summary))
    store.write_document(run, "graph", {"run": run.name, **node_link(profile.graph)})
    store.write_document(run, "analysis", analysis.to_json())
    write_seen(run, seen)
    if diff:
        (run / "dirty.diff").write_bytes(diff)
    store.finish_run(run, {**provenance(job, recording.machine), "dirty": bool(diff)})
    return analysis, recording
