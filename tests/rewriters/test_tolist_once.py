from textwrap import indent

import pytest

torch = pytest.importorskip("torch")


def job(*body):
    return "import torch\n\ndef run(t: torch.Tensor):\n" + indent(
        "\n".join(["out = []", *body, "return out\n"]), "    "
    )


EACH = "for i in range(len(t)):"


@pytest.mark.parametrize(
    ("code", "shapes"),
    [
        (job(EACH, "    out.append(t[i].item() + int(t[i - 1]))"), [(0,), (4,), (4, 1)]),
        (
            job(EACH, "    for j in range(t.size(1)):", "        out.append(t[i, j].item())"),
            [(2, 3), (2, 3, 1)],
        ),
        (job("out = [float(t[i]) for i in range(len(t))]"), [(4,), (4, 1)]),
        (
            job("for i, (x, y) in enumerate(zip(t, t * 2)):", "    out.append((i, x.item(), int(y)))"),
            [(4,), (4, 1)],
        ),
        (job("out = [x.item() for x in t.argmax(1)]"), [(4, 3)]),
    ],
)
def test_the_loop_gets_the_same_numbers(rewrite, code, shapes):
    proposal = rewrite("tolist-once", code)
    assert b".item()" not in proposal.after
    assert b".tolist()" in proposal.after
    old, new = {}, {}
    exec(proposal.before, old)
    exec(proposal.after, new)
    for tensor in (torch.randn(shape, generator=torch.Generator()) * 9 for shape in shapes):
        assert repr(new["run"](tensor)) == repr(old["run"](tensor))


def test_the_list_is_made_before_the_loop(rewrite):
    after = job("t_list = t.flatten().tolist()", EACH, "    print(t_list[i])")
    assert rewrite("tolist-once", job(EACH, "    print(t[i].item())")).after.decode() == after


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (job(EACH, "    t[i + 1] += t[i].item()"), "may change `t`"),
        (job(EACH, "    update(t)", "    print(t[i].item())"), "may change `t`"),
        (job("rest = t[1:]", EACH, "    rest -= t[i].item()"), "share memory"),
        (job(EACH, "    print(t[i, 0].item())"), "small part"),
        (job("for x in t:", "    print(x.item(), x.sqrt())"), "also used as a tensor"),
    ],
)
def test_it_declines_where_the_list_could_go_stale_or_cost_more(rewrite, code, reason):
    proposal = rewrite("tolist-once", code)
    assert not proposal.changes
    assert reason in proposal.declined[0].reason


@pytest.mark.parametrize("made", ["[t.sum(), t.max()]", "model(t)", "t.unbind()"])
def test_what_may_be_a_list_of_tensors_is_left_alone(rewrite, made):
    assert not rewrite("tolist-once", job(f"parts = {made}", "out = [x.item() for x in parts]")).changes
