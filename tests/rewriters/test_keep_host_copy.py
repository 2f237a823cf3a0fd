import pytest
import torch
from torch import nn

STAGE = """\
import torch


class Stage:
    def __init__(self, vae, device, offload=True):
        self.vae, self.device, self.offload = vae, device, offload

    def __call__(self, x):
        self.vae = self.vae.to(self.device)
        try:
            return self.vae(x)
        finally:
            if self.offload:
                self.vae.to("cpu")
"""
APART = """\
class Stage:
    def __init__(self):
        self.vae = Vae().half()
        self.vae.load_state_dict(saved)
    def load(self):
        self.vae.cuda()
    def unload(self):
        self.vae.cpu()
"""


def trip(between, rest=""):
    return f"import torch\n{rest}\ndef run(vae, x):\n    vae.to(device)\n    {between}\n    vae.to('cpu')\n"


CHANGING = {
    "training": trip("vae(x).backward()"),
    "an optimizer": trip("optimizer.step()"),
    "a checkpoint": trip("vae.load_state_dict(saved)"),
    "a cast": trip("vae.half()"),
    "a cast by to": trip("vae.to(torch.bfloat16)"),
    "an adapter": trip("pipe.fuse_lora()"),
    "a loop": trip("for p in vae.parameters(): p.mul_(0.5)"),
    "an alias": trip("w = vae.head.weight; w[0] = 0"),
    "an unseen function": trip("finetune(vae)"),
    "a function": trip("decay(vae)", "def decay(m):\n    m.head.weight.data *= 0.9"),
    "its own forward": trip(
        "vae(x)", "class V:\n    def forward(self, x):\n        self.codes.data.copy_(x)"
    ),
    "a renormalized embedding": trip("vae(x)", "table = nn.Embedding(4, 4, max_norm=1)"),
    "the body of a context": trip("yield", "def reload(m):\n    m.load_state_dict(saved)"),
    "a stay of several rounds": (
        "for i in rounds:\n    if i == 0: vae.cuda()\n    if i == 9: vae.cpu()\n    optimizer.step()"
    ),
    "another method": APART + "    def reload(self):\n        self.vae.load_state_dict(saved)",
}
KEPT = {
    "across methods": APART,
    "a frozen module in training": trip("unet(vae(x)).backward()", "vae.requires_grad_(False)"),
    "a change on the host": trip("y = vae.decode(x).float().clamp_(0, 1)") + "    vae.load_state_dict(saved)",
    "an alias": "def run(self):\n    vae = self.vae.cuda().eval()\n    if flag: vae.cpu()",
    "two functions": "def up(m):\n    m.to(device)\ndef down(net):\n    net.to(offload_device)",
    "a loop over modules": "for block in blocks:\n    block.cuda()\n    x = block(x)\n    block.cpu()",
}


def test_the_jobs_own_moves_stay_and_a_second_application_changes_nothing(rewrite):
    after = rewrite("keep-host-copy", STAGE, {14}).after.decode()
    assert "        _keep_host_copy(self.vae)\n        self.vae = self.vae.to(self.device)\n" in after
    assert '                _drop_device_copy(self.vae)\n                self.vae.to("cpu")\n' in after
    assert rewrite("keep-host-copy", STAGE, {9}).after.decode() == after
    assert not rewrite("keep-host-copy", after, set(range(60))).changes


@pytest.mark.parametrize("code", KEPT.values(), ids=KEPT)
def test_it_reads_the_ways_in_which_modules_are_offloaded(rewrite, code):
    after = rewrite("keep-host-copy", code).after.decode()
    assert after.count("_keep_host_copy(") == after.count("_drop_device_copy(") == 2


@pytest.mark.parametrize("code", CHANGING.values(), ids=CHANGING)
def test_weights_that_may_change_on_the_device_are_still_copied_back(rewrite, code):
    proposal = rewrite("keep-host-copy", code)
    assert not proposal.changes
    assert "may change the weights of `vae`" in proposal.declined[0].reason


def test_a_change_in_another_file_is_seen(rewrite):
    others = {"tune.py": "def tune(stage):\n    stage.vae.head.bias.zero_()"}
    assert "tune.py:2" in rewrite("keep-host-copy", APART, others=others).declined[0].reason


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("x = x.cuda()\nx = x.cpu()", "may not be a torch.nn.Module"),
        ("pipe.cuda()\npipe.cpu()", "may not be a torch.nn.Module"),
        ("class W: ...\nw = W()\nw.cuda()\nw.cpu()", "may not be a torch.nn.Module"),
        ("vae.to(device, torch.half)\nvae.cpu()", "also converts"),
        ("flag and vae.cuda()\nvae.cpu()", "larger statement"),
    ],
)
def test_it_says_why_it_declines(rewrite, code, reason):
    assert reason in rewrite("keep-host-copy", code).declined[0].reason


def test_pinning_can_be_left_out_where_host_memory_is_short(rewrite):
    assert b"pin_memory" not in rewrite("keep-host-copy", STAGE, option="pageable").after


class Travelling(nn.Sequential):
    """Its device is float64, so that a move there copies each tensor as one to a GPU does."""

    def to(self, device):
        self.copied = [name for name, each in self.state_dict().items() if each.dtype == torch.float64]
        return super().to(torch.float32 if device == "cpu" else torch.float64)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_buffers_come_back_and_tied_weights_stay_tied(rewrite, mode):
    scope, vae = {}, Travelling(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    exec(rewrite("keep-host-copy", STAGE).after, scope)
    vae[1].weight = vae[0].weight
    keys, weight = list(vae.state_dict()), vae[0].weight.detach().clone()
    for _ in range(2):
        with mode():
            scope["Stage"](vae, "device")(torch.ones(4, 3, dtype=torch.float64))
    assert vae.copied == ["2.running_mean", "2.running_var"]
    assert vae[2].running_mean.any()
    assert vae[1].weight is vae[0].weight and torch.equal(vae[0].weight, weight)
    assert list(vae.state_dict()) == keys


def test_on_the_cpu_a_module_can_still_be_trained_after_inference(rewrite):
    scope, vae = {}, nn.Linear(3, 3)
    exec(rewrite("keep-host-copy", STAGE).after, scope)
    with torch.inference_mode():
        scope["Stage"](vae, "cpu")(torch.ones(4, 3))
    vae(torch.ones(4, 3, requires_grad=True)).sum().backward()
    assert vae.weight.grad is not None
