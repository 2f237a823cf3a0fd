"""A rule's mistakes stay its own."""

import sys

import pytest

from flopsan.rules import Across, Rule
from flopsan.rules.engine import diagnose
from flopsan.rules.ranks import merge_diagnoses


def unruly(argument):
    print("chatter")
    sys.exit(3)


@pytest.mark.parametrize(
    "sides",
    [
        {"find": unruly},
        {"across": Across(unruly, lambda notes: (), "other")},
        {"across": Across(lambda profile: 1, unruly, "other")},
    ],
    ids=["find", "note", "compare"],
)
def test_a_side_that_prints_and_exits_is_a_warning_and_clears_nothing(synthetic, capsys, sides):
    synthetic.step(5, "profiled", 100)
    synthetic.event("op", "aten::add", 0, 50)
    rules = [Rule("unruly", **sides)]
    rank = diagnose(synthetic.profile(), rules)
    merged = merge_diagnoses([rank, rank], 100_000, rules)
    assert "The rule unruly failed: SystemExit: 3" in merged.warnings[0]
    assert not merged.cleared and not capsys.readouterr().out
