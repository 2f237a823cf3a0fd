from textwrap import dedent, indent

import pytest

torch = pytest.importorskip("torch")


def job(body):
    return "import numpy as np\nimport torch\n\ndef run(self, rows):\n" + indent(
        dedent(body).strip("\n"), "    "
    )


def grown(seed, *body, loop="for i, row in enumerate(rows):", name="out"):
    return job("\n".join([f"{name} = {seed}", loop, indent("\n".join(body), "    "), f"return {name}\n"]))


def outcome(code, turns):
    names = {}
    exec(code, names)
    return names["run"](torch.nn.Module(), torch.arange(turns * 6.0).view(turns, 2, 3))


GROWN = {
    "empty seed": grown("torch.empty(0)", "out = torch.cat([out, row * 2], dim=1)"),
    "first element": grown("torch.ones(2, 3)", "out = torch.cat((out, row, -row), 0)"),
    "None": grown("None", "out = row if out is None else torch.cat([out, row])"),
    "None in an if": grown(
        "None", "if out is not None:", "    out = torch.cat([out, row])", "else:", "    out = row"
    ),
    "counter": grown("None", "if i == 0:", "    out = row", "else:", "    out = torch.cat([out, row], -1)"),
    "rows": grown("None", "out = row.unsqueeze(1) if out is None else torch.cat([out, row.unsqueeze(1)], 1)"),
    "in front": grown("torch.empty(0)", "out = torch.cat([row, out])"),
    "attribute": grown(
        "None", "self.all = row if self.all is None else torch.cat([self.all, row])", name="self.all"
    ),
    "some turns": grown("torch.empty(0)", "if i % 2:", "    out = torch.cat([out, row])"),
    "two loops": grown("torch.empty(0)", "for each in row:", "    out = torch.cat([out, each])"),
    "vstack": grown("torch.ones(3)", "out = torch.vstack([out, row])"),
    "numpy": grown("np.empty((0, 3))", "out = np.concatenate([out, row.numpy()], axis=0)"),
    "numpy's append": grown("np.array([])", "out = np.append(out, row.numpy())"),
    "reused buffer": grown(
        "torch.empty(0); state = torch.zeros(2, 3)", "state += row", "out = torch.cat([out, state[None]])"
    ),
    "no_grad inside": grown(
        "torch.empty(0); weight = torch.ones(1, requires_grad=True)",
        "with torch.no_grad():",
        "    out = torch.cat([out, weight])",
    ),
}


@pytest.mark.parametrize("case", GROWN)
def test_one_join_gives_the_same_result_for_any_number_of_turns(rewrite, case):
    proposal = rewrite("cat-once", GROWN[case])
    assert proposal.changes, proposal.declined
    for turns in (0, 1, 4):
        old, new = outcome(proposal.before, turns), outcome(proposal.after, turns)
        torch.testing.assert_close(new, old, rtol=0, atol=0)
        assert getattr(new, "requires_grad", None) == getattr(old, "requires_grad", None)


def test_the_parts_go_into_a_list(rewrite):
    assert (
        rewrite("cat-once", GROWN["None"]).after.decode()
        == job("""
        out = None
        out_parts = []
        for i, row in enumerate(rows):
            out_parts.append(row)
        if out_parts:
            out = torch.cat(out_parts)
        return out
    """).rstrip()
    )


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (grown("rows[0]", "out = torch.cat([out, self(out)])"), "partial `out` is used"),
        (grown("rows[0]", "out = torch.cat([out, row])", "if len(out) > 4: break"), "partial `out` is used"),
        (grown("rows[0]", "out = torch.cat([out, row], i)"), "arguments change"),
        (grown("rows[0]", "out = torch.stack([out, row])"), "another shape"),
        (grown("None", "out = row if i % 2 == 0 else torch.cat([out, row])"), "afresh"),
        (grown("None", "if skip: continue", "out = row if i == 0 else torch.cat([out, row])"), "afresh"),
        (job("self.keys = torch.cat([self.keys, rows])"), "from call to call"),
        (
            grown("rows[0]", "self.all = torch.cat([self.all, row])", "self.report()", name="self.all")
            + "\ndef report(self): print(self.all)",
            "`report` uses",
        ),
        (
            job("try:\n    for row in rows:\n        out = torch.cat([out, row])\nfinally:\n    print(out)"),
            "An error",
        ),
    ],
)
def test_it_declines_where_the_partial_result_matters(rewrite, code, reason):
    proposal = rewrite("cat-once", code)
    assert not proposal.changes
    assert reason in proposal.declined[0].reason
