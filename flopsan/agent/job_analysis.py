"""From a job to its ranked findings, stored as a run."""

from __future__ import annotations

import shutil
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from flopsan.agent.analysis import Analysis
from flopsan.agent.candidates import Tree, confirm_rewrite
from flopsan.agent.judging import Judge
from flopsan.agent.observations import observe, write_seen
from flopsan.analyzer.graph import node_link
from flopsan.analyzer.job_profile import job_profile
from flopsan.analyzer.profile import Profile
from flopsan.analyzer.stored import tables_of
from flopsan.analyzer.summary import summarize
from flopsan.errors import FlopsanError
from flopsan.runtime import store
from flopsan.runtime.capture import capture
from flopsan.runtime.counts import Counts
from flopsan.runtime.job import Job
from flopsan.runtime.launch import Edits, Progress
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
    analysis, profile = _diagnose(job, run, recording, job.root, judge)
    with closing(TableWriter(run)) as writer:
        writer.add(recording.rank, tables_of(profile, analysis.summary))
    store.write_document(run, "graph", {"run": run.name, **node_link(profile.graph)})
    if diff:
        (run / "dirty.diff").write_bytes(diff)
    store.finish_run(run, {**provenance(job, recording.machine), "dirty": bool(diff)})
    return analysis, recording


def analyze_edited(
    job: Job, steps: int | None, skip: int, judge: Judge, progress: Progress, folder: Path, edits: Edits
) -> None:
    """For the optimize loop. Only the findings and the logs are kept, in `folder`."""
    shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
    recording = capture(
        job, folder, steps, skip, lambda message: progress(f"Diagnosing again: {message}"), edits
    )
    sources, tree = folder / "sources", Tree(job.root, edits)
    for file in {*recording.files, *recording.stacks.file.values}:
        if file.endswith(".py") and (sources / file).resolve().is_relative_to(sources.resolve()):
            with suppress(FlopsanError):
                (sources / file).parent.mkdir(parents=True, exist_ok=True)
                (sources / file).write_bytes(tree.read(file))
    _diagnose(job, folder, recording, sources, judge)
    for bulky in (sources, *folder.glob("launches/*/scratch"), *folder.glob("launches/*/records")):
        shutil.rmtree(bulky, ignore_errors=True)


def _virtual_warnings(recording: Recording) -> list[str]:
    if (counted := recording.counted) is None:
        return []
    unused = "The job put nothing on the GPU. If it has an option for its device, pass that after `--`."
    faults = (f"A fault at {each}" if each.file else str(each) for each in counted.faults)
    return [*faults, *counted.notes, *[unused] * (counted.total() == Counts())]


def _diagnose(
    job: Job, folder: Path, recording: Recording, sources: Path, judge: Judge
) -> tuple[Analysis, Profile]:
    profile = job_profile(recording, sources, job.label)
    diagnosis = judge.chosen(judge.diagnose(profile, sources), sources)
    seen = observe(profile, sources)
    findings = tuple(
        confirm_rewrite(finding, Tree(sources), judge.catalogue.rewrites, seen)
        for finding in diagnosis.findings
    )
    analysis = Analysis(
        folder=folder,
        root=job.root,
        job=job.label,
        summary=summarize(profile),
        findings=findings,
        cleared=diagnosis.cleared,
        unexplained=diagnosis.unexplained,
        warnings=(*_virtual_warnings(recording), *profile.warnings, *diagnosis.warnings),
        suspicions=diagnosis.judged,
    )
    write_seen(folder, replace(seen, findings=(*findings, *diagnosis.minor)))
    store.write_document(folder, "analysis", analysis.to_json())
    return analysis, profile
