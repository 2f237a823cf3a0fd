import pytest

HEAD = "import os\nimport torch\nimport lightning as L\nprint(os, torch, L)\n"
FILL = "torch.utils.deterministic.fill_uninitialized_memory = False  # still deterministic"
ON = "torch.autograd.set_detect_anomaly"

CHANGED = {
    "call": (f"# Find the NaN.\n{ON}(True)  # slow\ntrain()", "train()"),
    "alias": ("from torch.autograd import set_detect_anomaly as on\non(mode=True)\ntrain()", "train()"),
    "context": (
        "while x:\n    with torch.autograd.detect_anomaly():\n        # why\n        if x:\n            f(x)",
        "while x:\n    # why\n    if x:\n        f(x)",
    ),
    "one of two contexts": (f"with amp(), {ON}(True):\n    f()", "with amp():\n    f()"),
    "framework": ("L.Trainer(detect_anomaly=True)", "L.Trainer(detect_anomaly=False)"),
    "dict": ('L.Trainer(**{"detect_anomaly": True})', 'L.Trainer(**{"detect_anomaly": False})'),
    "variable": ('os.environ["CUDA_LAUNCH_BLOCKING"] = "1"\ntrain()', "train()"),
    "default variable": ('os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")\ntrain()', "train()"),
    "constant": (f"CHECK = True\n{ON}(CHECK)", f"CHECK = False\n{ON}(CHECK)"),
    "field": (
        f"class Config:\n    debug: bool = True\nif cfg.debug:\n    {ON}(True)",
        f"class Config:\n    debug: bool = False\nif cfg.debug:\n    {ON}(True)",
    ),
    "option": (
        f'p.add_argument("--find-nan", default=True)\n{ON}(args.find_nan)',
        f'p.add_argument("--find-nan", default=False)\n{ON}(args.find_nan)',
    ),
    "fill": ("torch.use_deterministic_algorithms(True)", f"torch.use_deterministic_algorithms(True)\n{FILL}"),
    "a framework's fill": ("t = L.Trainer(deterministic=True)", f"t = L.Trainer(deterministic=True)\n{FILL}"),
}
REFUSED = {
    "It follows `args.debug`": f"{ON}(args.debug)",
    "It follows `DEBUG`": f"{ON}(DEBUG)\nDEBUG = True\nsteps = 5 if DEBUG else 500",
    "skips a NaN step": f"{ON}(True)\ntry:\n    loss.backward()\nexcept RuntimeError:\n    skip()",
    "kept as an object": "mode = torch.autograd.detect_anomaly()",
    "already sets": f"torch.use_deterministic_algorithms(True)\n{FILL.replace('False', 'True')}",
}


@pytest.mark.parametrize("name", CHANGED)
def test_the_mode_is_switched_off(rewrite, name):
    before, after = CHANGED[name]
    assert rewrite("debug-off", f"{HEAD}{before}\n").after.decode() == f"{HEAD}{after}\n"


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_says_why(rewrite, reason):
    proposal = rewrite("debug-off", f"{HEAD}{REFUSED[reason]}\n", [5])
    assert not proposal.changes and reason in proposal.declined[0].reason


def test_determinism_stays_on(rewrite, monkeypatch):
    import torch

    modes = []
    monkeypatch.setattr(torch, "use_deterministic_algorithms", modes.append)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    exec(rewrite("debug-off", "import torch\ntorch.use_deterministic_algorithms(True)\n").after, {})
    assert modes == [True] and not torch.utils.deterministic.fill_uninitialized_memory
