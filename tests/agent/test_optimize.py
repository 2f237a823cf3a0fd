"""The loop's decisions, with a gate whose verdicts are given."""

import json
import subprocess
from dataclasses import fields

import pytest

from flopsan.agent.analysis import Analysis
from flopsan.agent.bench import Usage
from flopsan.agent.candidates import Tree, confirm_rewrite
from flopsan.agent.gate import Verdict
from flopsan.agent.optimize import optimize_job
from flopsan.agent.sameness import Parity
from flopsan.agent.speedup import Speedup
from flopsan.agent.timing import Timing
from flopsan.errors import FlopsanError
from flopsan.rewriters.catalogue import REWRITES
from flopsan.rewriters.seen import Seen
from flopsan.rules.finding import Finding
from flopsan.runtime import store

SOURCE = """
import gc
import torch

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
for batch in batches:
    gc.collect()
    optimizer.step()
    torch.cuda.empty_cache()
"""
LEVELS = ("exact", "rounding")


def timed(speedup):
    return Timing(speedup, *[Usage(10**8, 1, 0, 1, 0)] * 2)


FASTER = Verdict("faster", "", Parity(True), timed(Speedup(2.0, 1.9, 2.1)))


def finding(rewrite, line):
    blank = dict.fromkeys(field.name for field in fields(Finding))
    return Finding(
        **{**blank, "file": "train.py", "line": line, "end_line": line, "rewrite": rewrite, "message": ""}
    )


class GivenGate:
    def __init__(self, judge=lambda source: FASTER, final=lambda: FASTER):
        self._judge, self._final = judge, final

    def judge(self, kept, edited, name, level):
        return self._judge(edited[0].after.decode())

    def time(self, before, after, name):
        assert before == []
        return self._final()


@pytest.fixture
def analysis(project):
    project.write("train.py", SOURCE)
    findings = (finding("drop-collector", 7), finding("fused-optimizer", 5), finding("drop-collector", 9))
    return Analysis(store.new_run(project.folder), project.folder, "train.py", None, findings, (), (), (), ())


def source_of(project):
    return (project.folder / "train.py").read_text()


def test_the_result_is_a_patch_and_the_files_are_untouched(project, analysis):
    result = optimize_job(
        analysis,
        GivenGate(final=lambda: Verdict("faster", "", None, timed(Speedup(3, 2, 4)))),
        REWRITES,
        LEVELS,
        False,
    )
    document = json.loads((analysis.folder / "optimization.json").read_text())
    assert document == result.to_json()
    assert (document["speedup"], document["interval"]) == (3, [2, 4])
    assert source_of(project) == SOURCE.lstrip()
    subprocess.run(["git", "apply", document["patch"]], cwd=project.folder, check=True)
    assert "fused=True" in source_of(project)
    assert "gc" not in source_of(project)


def test_one_bad_site_does_not_sink_the_others(project, analysis):
    gate = GivenGate(lambda source: FASTER if "empty_cache" in source else Verdict("over-budget", ""))
    result = optimize_job(analysis, gate, REWRITES, LEVELS, True)
    assert [each.kept for each in result.candidates] == [False, True, False, True]
    assert result.applied
    assert "empty_cache" in source_of(project)
    assert "gc.collect" not in source_of(project)


def test_a_gain_that_does_not_repeat_is_not_kept(project, analysis):
    result = optimize_job(analysis, GivenGate(final=lambda: Verdict("no-change", "")), REWRITES, LEVELS, True)
    assert (result.to_json()["patch"], result.to_json()["speedup"], result.applied) == (None, 1.0, False)
    assert not any(each.kept for each in result.candidates)
    assert source_of(project) == SOURCE.lstrip()


def test_a_rewrite_above_the_level_is_shown_with_the_flag_that_allows_it(analysis):
    fused = optimize_job(analysis, GivenGate(), REWRITES, ("exact",), False).candidates[1]
    assert (fused.verdict.name, fused.kept) == ("out-of-scope", False)
    assert "--level rounding" in fused.verdict.reason


def test_a_file_edited_meanwhile_is_not_overwritten(project, analysis):
    def edit_meanwhile():
        project.write("train.py", "# newer work\n")
        return FASTER

    with pytest.raises(FlopsanError, match=r"train\.py.*all\.patch"):
        optimize_job(analysis, GivenGate(final=edit_meanwhile), REWRITES, LEVELS, True)
    assert source_of(project) == "# newer work\n"


def test_a_finding_offers_a_rewrite_only_if_that_would_apply(project, analysis):
    assert (
        confirm_rewrite(finding("fused-optimizer", 5), Tree(project.folder), REWRITES, Seen()).rewrite
        == "fused-optimizer"
    )
    declined = confirm_rewrite(finding("fused-optimizer", 4), Tree(project.folder), REWRITES, Seen())
    assert declined.rewrite is None
    assert "No automatic rewrite" in declined.message
