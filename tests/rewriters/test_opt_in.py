from textwrap import dedent

import pytest

from flopsan.rewriters.catalogue import REWRITES
from flopsan.rewriters.engine import Change, Proposal, opted_in, propose

CHANGE = Change("r", "rule", "exact", "job.py", 1, 1, "")
SWITCH = '# Set FAST=1 in the environment for the faster code.\nFAST = os.environ.get("FAST") == "1"\n'


def merged(before, after):
    texts = (dedent(each).lstrip("\n").encode() for each in (before, after))
    return opted_in(Proposal("job.py", *texts, (CHANGE,), ()), "FAST")


def test_only_the_statements_that_differ_are_behind_the_variable():
    before = """
        import gc
        import math

        def f(x):
            # Why.
            y = math.sqrt(x)
            for each in x:
                use(each)
                gc.collect()
            return y
    """
    after = """
        import torch

        def f(x):
            # Why.
            y = torch.sqrt(x)
            for each in x:
                use(each)
            done()
            return y
    """
    assert merged(
        before, after
    ).after.decode() == f"import gc\nimport math\nimport os\nimport torch\n\n{SWITCH}" + dedent(
        """
        def f(x):
            # Why.
            if FAST:
                y = torch.sqrt(x)
            else:
                y = math.sqrt(x)
            for each in x:
                use(each)
                if not FAST:
                    gc.collect()
            if FAST:
                done()
            return y
        """
    )


PAIRS = [
    ("out = []\nfor i in (1, 2): out.append(i)\n", "out = []\nfor i in (1, 2): out.append(-i)\n"),
    ("def f():\n    return 1\nout = f()\n", "def g():\n    return 2\ndef f():\n    return g()\nout = f()\n"),
    ("def f():\n    return 1\nout = f()\n", "@(lambda f: lambda: 2)\ndef f():\n    return 1\nout = f()\n"),
    ("out = 1\nimport os\n", "out = 2\nimport os\n"),
    ("from math import e, pi\nout = e\n", "from math import pi\nout = pi\n"),
    (
        "try:\n    out = 1\nfinally:\n    out += 1\n",
        "try:\n    out = 1\nfinally:\n    out += 2\n",
    ),
    ("if 0:\r\n\tout = 0\r\nelif 1:\r\n\tout = 1\r\n", "if 0:\r\n\tout = 0\r\nelif 1:\r\n\tout = 2\r\n"),
    ("class A:\n    size = 1\nout = A.size\n", "class A:\n    size = 2\nout = A.size\n"),
]


@pytest.mark.parametrize(("before", "after"), PAIRS)
def test_the_default_is_the_old_program_and_the_variable_gives_the_new(before, after, monkeypatch):
    def out(code):
        exec(code, names := {})
        return names["out"]

    both = opted_in(Proposal("job.py", before.encode(), after.encode(), (CHANGE,), ()), "FAST").after
    assert (out(both), both.count(b"\r\n")) == (out(before), both.count(b"\n") * ("\r" in before))
    monkeypatch.setenv("FAST", "1")
    assert out(both) == out(after) != out(before)


def test_a_second_application_changes_nothing():
    code = b"import gc, torch\nopt = torch.optim.Adam(ps)\nfor x in data:\n    work()\n    gc.collect()\n"
    requests = {REWRITES[name]: None for name in ("drop-collector", "fused-optimizer")}
    once = opted_in(propose("job.py", code, requests), "FAST")
    assert len(once.changes) == 2
    assert propose("job.py", once.after, requests).after == once.after


@pytest.mark.parametrize(
    ("line", "reason"), [("FAST = 3", "another name"), ("torch.jit.script(f)", "TorchScript")]
)
def test_it_declines_where_the_variable_cannot_work(line, reason):
    proposal = merged(f"{line}\nx = 1\n", f"{line}\nx = 2\n")
    assert (proposal.after, proposal.changes) == (proposal.before, ())
    assert reason in proposal.declined[0].reason


def test_a_function_with_annotations_can_opt_in():
    before = "def f(x: int) -> int:\n    return slow(x)\n"
    assert b"if FAST" in merged(before, before.replace("slow", "quick")).after
