"""What an `Edit` can ask for, in files of any layout."""

import libcst as cst
import pytest

from flopsan.rewriters import Edit, Rewrite
from flopsan.rewriters.engine import propose


def edited(code, *makers):
    """Each maker is given the source and the statement that calls `work`."""

    def rewrite(number, make):
        def find(source, lines):
            (call,) = source.calls["work"]
            yield Edit(source.line(call), source.line(call), "", **make(source, source.statement(call)))

        return Rewrite(f"r{number}", "rule", "exact", "", "work", (), find)

    line = next(at for at, text in enumerate(code.splitlines(), 1) if "work(" in text)
    proposal = propose("job.py", code.encode(), {rewrite(*each): [line] for each in enumerate(makers)})
    assert not proposal.declined
    assert [each.line for each in proposal.changes] == [line] * len(makers)
    return proposal.after.decode()


@pytest.mark.parametrize(("indent", "end"), [("    ", "\n"), ("\t", "\r\n"), ("  ", "\n")])
def test_new_blocks_take_the_indentation_and_line_ends_of_the_file(indent, end):
    def layout(text):
        return text.replace("    ", indent).replace("\n", end)

    after = edited(
        layout("def f():\n    a = 1\n\n    # why\n    work(a)  # note\n"),
        lambda source, work: {"before": {work: ["# new", "if a:\n    a = 2"]}, "after": {work: ["done()"]}},
    )
    assert after == layout(
        "def f():\n    a = 1\n\n    # new\n    if a:\n        a = 2\n"
        "    # why\n    work(a)  # note\n    done()\n"
    )


def test_statements_that_share_a_line_are_parted_for_code_between_them():
    after = edited("for x in xs: a(); work()  # note\n", lambda source, work: {"before": {work: ["b()"]}})
    assert after == "for x in xs:\n    a()\n    b()\n    work()  # note\n"


def test_a_run_of_statements_goes_under_a_header():
    def wrap(source, work):
        return {"wrapped": {(work, source.all(cst.If)[0]): "with c():"}}

    after = edited("a()\n# why\nwork(\n    1,\n)\nif b:\n    b()\nd()\n", wrap)
    assert after == "a()\n# why\nwith c():\n    work(\n        1,\n    )\n    if b:\n        b()\nd()\n"


def test_a_compound_statement_is_replaced():
    def replace(source, work):
        return {"statements": {source.enclosing(work, cst.For): ["work(xs)"]}}

    assert edited("a()\n\n# all\nfor x in xs:\n    work(x)\n", replace) == "a()\n\n# all\nwork(xs)\n"


def test_imports_join_their_kind_and_definitions_follow_them():
    def define(source, work):
        name, imports = source.spell("functools.cache", work)
        return {"definitions": [f"@{name}\ndef table():\n    return 1"], "imports": imports}

    after = edited('"""Doc."""\n\nimport argparse\nimport os\n\nimport torch\n\nwork()\n', define)
    assert after == (
        '"""Doc."""\n\nimport argparse\nimport functools\nimport os\n\nimport torch\n\n\n'
        "@functools.cache\ndef table():\n    return 1\n\n\nwork()\n"
    )


@pytest.mark.parametrize(
    ("head", "spelt"),
    [
        ("import torch as th\n", "th.nn.functional.relu"),
        ("import torch\nimport torch.nn.functional as F\n", "F.relu"),
        ("from torch import nn\n", "nn.functional.relu"),
        ("import torch.optim\n", "torch.nn.functional.relu"),
    ],
)
def test_a_name_is_spelt_through_the_imports_that_are_there(head, spelt):
    def call(source, work):
        name, imports = source.spell("torch.nn.functional.relu", work)
        return {"after": {work: [name]}, "imports": imports}

    assert edited(f"{head}work()\n", call) == f"{head}work()\n{spelt}\n"


def test_each_rewrite_sees_what_the_one_before_it_wrote():
    after = edited(
        "work()\n",
        lambda source, work: {"wrapped": {(work, work): "with a():"}},
        lambda source, work: {"statements": {work: ["b = work()"]}},
    )
    assert after == "with a():\n    b = work()\n"
