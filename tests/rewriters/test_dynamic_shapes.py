import pytest

from .model_jobs import measured, reasons

IMPORTS = "import re, torch\nfrom functools import partial\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("model = torch.compile(model)", "model = torch.compile(model, dynamic=True)"),
        ("f = torch.compile(f, dynamic=False, mode=m)", "f = torch.compile(f, dynamic=True, mode=m)"),
        ("m = Net()\nm.compile()", "m = Net()\nm.compile(dynamic=True)"),
        ("@torch.compile\ndef f(x): ...", "@torch.compile(dynamic=True)\ndef f(x): ..."),
        ("@torch.compile(mode=m)\ndef f(x): ...", "@torch.compile(mode=m, dynamic=True)\ndef f(x): ..."),
        ("c = partial(torch.compile, mode=m)", "c = partial(torch.compile, mode=m, dynamic=True)"),
        ('o = {"dynamic": False}\ntorch.compile(f, **o)', 'o = {"dynamic": True}\ntorch.compile(f, **o)'),
        ("re.compile(text)\nkeras.compile(loss=f)", "re.compile(text)\nkeras.compile(loss=f)"),
    ],
)
def test_each_spelling_becomes_dynamic(rewrite, before, after):
    assert rewrite("dynamic-shapes", f"{IMPORTS}{before}\n").after.decode() == f"{IMPORTS}{after}\n"


@pytest.mark.parametrize(
    ("arguments", "why"),
    [("dynamic=True", "already"), ("dynamic=args.dynamic", "args.dynamic"), ("**load()", "may already")],
)
def test_it_declines(rewrite, arguments, why):
    assert why in reasons(rewrite("dynamic-shapes", f"{IMPORTS}torch.compile(f, {arguments})\n", [3]))


def test_only_what_recompiles_is_changed(rewrite):
    code = f"{IMPORTS}model = torch.compile(net)\nupdate = torch.compile(step)\nmodel(x)\n"
    seen = measured("job.py", 5, ("job.py", 3), ("job.py", 4), source="model(x)")
    after = rewrite("dynamic-shapes", code, [3, 4, 5], seen).after.decode()
    assert after == code.replace("(net)", "(net, dynamic=True)")
