import pytest
import torch


def function(body):
    return "import numpy as np\nimport torch\ndef run(x, device):\n    " + body.replace("\n", "\n    ") + "\n"


CHANGED = {
    "return x.float().to(device)": ("return x.to(device).float()", "exact"),
    "return (x.float() / 255).to(device)": ("return x.to(device).float() / 255", "rounding"),
    "y = x.to(torch.float32).permute(1, 0) * 2 - 1\ny = y.to(device, non_blocking=True)\nreturn y": (
        "y = x.to(device, non_blocking=True).to(torch.float32).permute(1, 0) * 2 - 1\nreturn y",
        "exact",
    ),
    "y = x.cpu()\nreturn (y * 255).to(torch.uint8)": (
        "y = x\nreturn (y * 255).to(torch.uint8).cpu()",
        "exact",
    ),
    "x = x.cpu().numpy()\nreturn np.copy((x * 255).clip(0, 255).round().astype(np.uint8))": (
        "return np.copy((x * 255).clip(0, 255).round().byte().cpu().numpy())",
        "exact",
    ),
}
LEFT = {
    "also reads `y`": "y = x.float()\nshow(y)\nreturn y.to(device)",
    "also reads `z`": "z = x.cpu()\nreturn (z * 255).byte(), z",
    "plain arithmetic": "return (x.float() - mean).to(device)",
    "also converts": "return x.float().to(device, torch.half)",
    "not yet known": "y = x.float()\ndevice = pick()\nreturn y.to(device)",
    "not the same as torch's": "return x.cpu().numpy().transpose(1, 0).astype(np.uint8)",
    "in place": "return x.cpu().mul_(255).byte()",
    "may change `x`": "y = x.cpu()\nx.zero_()\nreturn (y * 255).byte()",
}


@pytest.mark.parametrize(("old", "new"), CHANGED.items())
def test_the_narrow_type_is_copied_and_the_values_stay(rewrite, old, new):
    proposal, before, after = rewrite("copy-then-cast", function(old)), {}, {}
    assert proposal.after.decode().endswith(function(new[0]).partition("import torch\n")[2])
    assert [each.level for each in proposal.changes] == [new[1]]
    exec(proposal.before, before)
    exec(proposal.after, after)
    for x in (torch.arange(6, dtype=torch.uint8).view(2, 3), torch.linspace(0, 1, 35).view(7, 5)):
        torch.testing.assert_close(before["run"](x, "cpu"), after["run"](x, "cpu"), rtol=0, atol=0)


@pytest.mark.parametrize(("reason", "body"), LEFT.items(), ids=LEFT)
def test_it_says_why_it_declines(rewrite, reason, body):
    proposal = rewrite("copy-then-cast", function(body))
    assert not proposal.changes
    assert any(reason in each.reason for each in proposal.declined)
