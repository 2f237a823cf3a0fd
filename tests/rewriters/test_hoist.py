from textwrap import dedent, indent

import pytest
import torch

from flopsan.rewriters.catalogue import REWRITES
from flopsan.rewriters.engine import propose

HEAD = """import copy
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2)).eval()
ema = copy.deepcopy(model)
words, config, log = "a b c a".split(), {"scale": [2.0]}, []


def count(net):
    return sum(p.numel() for p in net.parameters() if p.requires_grad)


def evaluate(net):
    net.eval()
    log.append(net(torch.ones(2, 4)).sum().item())


def learn(x):
    model(x).sum().backward()
    for p in model.parameters():
        p.data.sub_(p.grad, alpha=0.01)


"""
FIRST = HEAD.count("\n") + 2


def job(body, header="for step, x in enumerate(batches):"):
    return f"{HEAD}{header}\n{indent(dedent(body).strip(), '    ')}\n    learn(x)\n"


def outcome(code, turns):
    names = {"batches": [torch.full((3, 4), 1.0 + each).cumsum(0) for each in range(turns)]}
    exec(code, names)
    states = [each.tolist() for name in ("model", "ema") for each in names[name].state_dict().values()]
    return names["log"], states, [each.training for each in names["model"].modules()]


MOVED = {
    "mode": "model.train()",
    "mode after a use": "log.append(model(x).sum().item()); pass\nmodel.train()",
    "mode and an evaluation": "model.train()\nif step % 2:\n    evaluate(model)",
    "mode after a skipped turn": "if step == 0: continue\nmodel.train()",
    "modules": "modules = list(model.modules())\nlog.append(len(modules))",
    "count": "log.append(sum(p.numel() for p in model.parameters()) / 1e6)",
    "count by a function": "n = count(model)\nlog.append(n * step)",
    "clipping": "nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    "filtered": "ws = [p for n, p in model.named_parameters() if 'w' in n]\nlog.append(ws[0].tolist())",
    "weights": "log.append(sum(p.norm().item() + (p * 2).sum().item() for p in model.parameters()))",
    "a list that is changed": "own = list(model.modules())\nown.pop()\nlog.append(len(own))",
    "average": "for k, v in ema.state_dict().items():\n    v.copy_(v * 0.5 + model.state_dict()[k] * 0.5)",
    "loss": "log.append(nn.MSELoss(reduction='sum').to('cpu')(x, x * 2).item())",
    "vocabulary": "index = {w: i for i, w in enumerate(sorted(set(words)))}\nlog.append(index['b'] + step)",
    "copy": "own = copy.deepcopy(config)\nlog.append(own['scale'][0] * step)",
}


@pytest.mark.parametrize("name", MOVED)
def test_the_job_does_the_same_with_any_number_of_turns(rewrite, name):
    before = job(MOVED[name]) + "log.append(model(torch.ones(2, 4)).sum().item())\n"
    lines = range(FIRST, FIRST + 4)
    proposal = rewrite("hoist", before, lines)
    assert proposal.changes, proposal.declined
    for turns in (0, 4):
        assert outcome(proposal.after, turns) == outcome(before, turns)
    assert propose("job.py", proposal.after, {REWRITES["hoist"]: lines}).after == proposal.after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "for i in range(9):\n    model.train()\n    model(i)",
            "model.train()\nfor i in range(9):\n    model(i)",
        ),
        (
            "for i, x in enumerate(xs, 1):\n    model.eval()\n    model(x)",
            "for i, x in enumerate(xs, 1):\n    if i == 1:\n        model.eval()\n    model(x)",
        ),
        (
            "for e in range(3):\n    for x in xs:\n        loss = nn.L1Loss()  # robust\n        loss(x, x)",
            "loss = nn.L1Loss()  # robust\nfor e in range(3):\n    for x in xs:\n        loss(x, x)",
        ),
    ],
)
def test_what_it_writes(rewrite, before, after):
    head = "from torch import nn\n"
    assert rewrite("hoist", f"{head}{before}\n").after.decode() == f"{head}{after}\n"


REFUSED = [
    ("model.train()\nmodel[1].eval()", "may switch a submodule"),
    ("model.train()\nmodel[1].training = False", "no longer be reset"),
    ("model.train(step > 1)", "same mode"),
    ("trainer.train()", "not known to be a module"),
    ("best = copy.deepcopy(model)", "stays the same"),
    ("best = copy.deepcopy(model.state_dict())", "reads weights"),
    ("n = count(model)\nmodel[0].requires_grad_(False)", "structure"),
    ("state = model.state_dict()\nmodel[0].weight.data = x", "structure"),
    ("own = copy.deepcopy(config)\nown['scale'].append(step)", "needs its own"),
    ("own = sorted(words)\nwords.append('d')", "may be changed inside"),
    ("own = [w * step for w in words]", "set inside the loop"),
    ("layer = [nn.Linear(2, 2) for _ in words]", "not known to give the same"),
    ("own = model.parameters()\nlog.append(len(list(own)))", "iterator"),
]


@pytest.mark.parametrize(("body", "reason"), REFUSED)
def test_a_refusal_says_why(rewrite, body, reason):
    proposal = rewrite("hoist", job(body), [FIRST])
    assert not proposal.changes and reason in proposal.declined[0].reason


def test_a_submodule_switched_in_another_file_is_seen(rewrite):
    others = {"checks.py": "def probe(net):\n    net.encoder.eval()\n"}
    code = "from checks import probe\nfor i in range(9):\n    model.train()\n    model(i)\n    probe(model)\n"
    assert "submodule" in rewrite("hoist", code, [3], others=others).declined[0].reason


def test_data_that_is_built_up_in_many_lines_is_read_once_for_each(rewrite):
    built = "".join(f"w{each + 1} = w{each} + w{each}\n" for each in range(30))
    code = f"w0 = ['a']\n{built}for i in range(9):\n    print(sorted(w30)[i])\n"
    assert rewrite("hoist", code).changes
