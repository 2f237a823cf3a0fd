"""How often does the gate's timing call a job faster than itself?

Usage: python benchmarks/gate_noise.py [TRIALS]
"""

import sys
import tempfile
from pathlib import Path

from plants import ORIGINAL

from flopsan.agent.bench import bench_of
from flopsan.agent.job_analysis import analyze_job
from flopsan.agent.judging import Judge
from flopsan.agent.packs import Catalogue
from flopsan.agent.settings import Choice
from flopsan.agent.timing import measure
from flopsan.runtime.job import resolve_job
from flopsan.runtime.launch import no_progress


def main(trials):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "train.py").write_text(ORIGINAL)
        job = resolve_job("train.py", [], cwd=Path(folder))
        analysis, recording = analyze_job(job, None, 0, Judge(Choice(job.root), Catalogue()), no_progress)
        bench = bench_of(job, analysis.folder, recording, analysis.summary, no_progress)
        speedups = [measure(bench, {}, {}, "").speedup for _ in range(trials)]
    ratios = [each.ratio for each in speedups]
    faster, slower = sum(each.low > 1 for each in speedups), sum(each.high < 1 for each in speedups)
    print(
        f"{faster} of {trials} called faster, {slower} slower; ratios {min(ratios):.3f} to {max(ratios):.3f}"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 12)
