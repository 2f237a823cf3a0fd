import pytest
import torch


def function(body):
    return "import torch\ndef make(x, n: int, device):\n    " + body.replace("\n", "\n    ") + "\n"


EXACT = {
    "return torch.arange(n).to(device)": "return torch.arange(n, device=device)",
    "return torch.ones(n).to(device, torch.half)": "return torch.ones(n, device=device).to(torch.half)",
    "return torch.eye(n).type_as(x)": "return torch.eye(n, device=x.device).type_as(x)",
    "return torch.tensor(0.5).to(device)": "return torch.full((), 0.5, device=device)",
    "return torch.tensor(2, device=device)": "return torch.full((), 2, device=device)",
    "return (torch.eye(n).triu(1) == 0).to(device)": "return torch.eye(n, device=device).triu(1) == 0",
    "m = torch.tril(torch.ones(n, n))\nm = m.to(x.device)  # move\nreturn m": (
        "m = torch.tril(torch.ones(n, n, device=x.device))\nreturn m"
    ),
    "i = torch.arange(n)\nreturn (i[None] - i[:, None]).abs().to(device)": (
        "i = torch.arange(n, device=device)\nreturn (i[None] - i[:, None]).abs()"
    ),
    "m = torch.zeros(n, n)\nm.masked_fill_(torch.eye(n).bool(), -1e9)\nreturn m.to(device)": (
        "m = torch.zeros(n, n, device=device)\n"
        "m.masked_fill_(torch.eye(n, device=device).bool(), -1e9)\nreturn m"
    ),
    "return torch.arange(n).expand(2, n).to(device)": (
        "return torch.arange(n, device=device).expand(2, n).contiguous()"
    ),
}
LEFT = {
    "random numbers": "return torch.randn(n).to(device)",
    "copied with `device=` too": "return torch.tensor([1, 2]).to(device)",
    "uses `m` on the host": "m = torch.zeros(n)\nm[0] = 1\nreturn m.to(device)",
    "uses `i` on the host": "i = torch.arange(n)\nj = i.to(device)\nreturn j, i.numpy()",
    "may have to stay on the host": "return (torch.arange(n) < x).to(device)",
    "not yet known": "i = torch.arange(n)\nx = x.cuda()\nreturn i.to(x.device)",
    "every path": "i = torch.arange(n)\nreturn i.to(device) if n else None",
    "float64": "return torch.ones(n, dtype=torch.float64).float().to(device)",
    "already told": "return torch.ones(n, device='cpu').to(device)",
    "depends on `i`": "i = torch.zeros(n)\nfor _ in x:\n    i.to(device).add_(1)",
}


@pytest.mark.parametrize(("old", "new"), EXACT.items())
def test_the_tensor_is_made_on_its_device_with_the_same_values(rewrite, old, new):
    proposal, before, after = rewrite("build-on-device", function(old)), {}, {}
    assert proposal.after.decode() == function(new)
    assert {each.level for each in proposal.changes} == {"exact"}
    exec(proposal.before, before)
    exec(proposal.after, after)
    for n in (1, 5):
        made = (each["make"](torch.ones(2), n, "cpu") for each in (before, after))
        torch.testing.assert_close(*made, rtol=0, atol=0)


@pytest.mark.parametrize("made", ["torch.linspace(0, 1, n)", "(1e4 ** (torch.arange(n) / n)).sin()"])
def test_arithmetic_that_a_gpu_may_round_otherwise_is_not_called_exact(rewrite, made):
    (change,) = rewrite("build-on-device", function(f"return {made}.cuda()")).changes
    assert change.level == "rounding"


@pytest.mark.parametrize(("reason", "body"), LEFT.items(), ids=LEFT)
def test_it_says_why_it_declines(rewrite, reason, body):
    proposal = rewrite("build-on-device", function(body))
    assert not proposal.changes
    assert any(reason in each.reason for each in proposal.declined)


def test_a_line_with_two_moves_is_not_both_changed_and_declined(rewrite):
    code = "import torch\ndef forward(x):\n    return (torch.ones(3) / 3).type_as(x).to(x.device)\n"
    proposal = rewrite("build-on-device", code, {3})
    assert (len(proposal.changes), proposal.declined) == (1, ())
