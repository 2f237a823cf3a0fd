"""From a job to its ranked findings, stored as a run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from flopsan.agent.candidates import confirm_rewrite
from flopsan.analyzer.graph import build_graph, node_link
from flopsan.analyzer.profile import build_profile
from flopsan.analyzer.summary import Summary, summarize
from flopsan.rules.catalogue import RULES
from flopsan.rules.engine import Cleared, Finding, Unexplained, diagnose
from flopsan.runtime import store
from flopsan.runtime.capture import capture
from flopsan.runtime.frames import SCHEMA_VERSION
from flopsan.runtime.job import Job
from flopsan.runtime.launch import Progress
from flopsan.runtime.provenance import dirty_diff, provenance
from flopsan.runtime.recording import Recording


@dataclass(frozen=True)
class Analysis:
    folder: Path
    root: Path
    job: str
    summary: Summary
    findings: tuple[Finding, ...]
    cleared: tuple[Cleared, ...]
    unexplained: tuple[Unexplained, ...]
    warnings: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return {
            "schema_version": SCHEMA_VERSION,
            "run": self.folder.name,
            "job": self.job,
            **asdict(self.summary),
            "findings": [asdict(each) for each in self.findings],
            "not_a_problem": [asdict(each) for each in self.cleared],
            "unexplained": [asdict(each) for each in self.unexplained],
            "warnings": list(self.warnings),
        }


def analyze_job(job: Job, steps: int | None, skip: int, progress: Progress) -> tuple[Analysis, Recording]:
    run = store.new_run(job.root)
    diff = dirty_diff(job.root)
    recording = capture(job, run, steps, skip, progress)
    progress("Joining events to the source")
    profile = build_profile(recording, job.root)
    graph = build_graph(profile, job.label)
    diagnosis = diagnose(profile, graph, RULES)
    analysis = Analysis(
        folder=run,
        root=job.root,
        job=job.label,
        summary=summarize(profile),
        findings=tuple(confirm_rewrite(finding, job.root) for finding in diagnosis.findings),
        cleared=diagnosis.cleared,
        unexplained=diagnosis.unexplained,
        warnings=profile.warnings,
    )
    recording = replace(recording, events=profile.events)
    store.write_tables(run, recording)
    store.write_document(run, "graph", {"run": run.name, **node_link(graph)})
    store.write_document(run, "analysis", analysis.to_json())
    if diff:
        (run / "dirty.diff").write_bytes(diff)
    # Last, because this is the file that makes the run a finished one.
    store.write_document(
        run, "run", {"run": run.name, **provenance(job, recording.machine), "dirty": bool(diff)}
    )
    return analysis, recording
