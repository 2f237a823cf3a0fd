from textwrap import indent

import pytest
import torch

BLOCK = """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.MultiheadAttention(8, 2, batch_first=True)
        self.stack = nn.ModuleList([nn.MultiheadAttention(8, 2) for _ in range(2)])

    def forward(self, x):
"""
DISCARDED = {
    "index": "return self.attn(x, x, x)[0]",
    "unread": "y, w = self.attn(query=x, key=x, value=x, key_padding_mask=x[..., 0] > 9)\nreturn y",
    "asked for": "y, _ = self.attn(x, x, x, None, True)\nreturn y",
    "pair": "both = self.attn(x, x, x)\nreturn both[0]",
    "list": "for i, layer in enumerate(self.stack):\n    x, _ = layer(x, x, x)\nreturn x",
    "indexed list": "return self.stack[1](x, x, x)[0]",
}
KEPT = {
    "uses them": "y, w = self.attn(x, x, x)\nreturn y + w.sum()",
    "keeps them": "y, self.weights = self.attn(x, x, x)\nreturn y",
    "nothing in sight calls": "return self.attn(x, x, x)",
    "at run time": "return self.attn(x, x, x, need_weights=self.training)[0]",
    "unpacked": "return self.attn(x, x, x, **options)[0]",
    "hook": "self.attn.register_forward_hook(save)\nreturn self.attn(x, x, x)[0]",
    "more keys": "return self.attn(x, past, past, attn_mask=mask, is_causal=True)[0]",
    "derivatives": "return grad(self.attn(x, x, x)[0], x, create_graph=True)",
}
EAGER = [
    "model = Auto.from_pretrained(name, attn_implementation='eager', output_attentions=False)",
    "options = {'attn_implementation': 'eager'}",
    "config._attn_implementation = 'eager'",
    "model.set_attn_implementation('eager')",
    "ATTN_IMPL = 'flash_attention_2' if gpu else 'eager'\nAuto.from_config(c, attn_implementation=ATTN_IMPL)",
    "parser.add_argument('--attn-implementation', default='eager')\nAuto(attn_implementation=args.attn)",
]
STAYS_EAGER = {
    "attention weights": "model(x, output_attentions=True)",
    "masks heads": "model(x, head_mask=mask)",
    "cap the scores": "name = 'google/gemma-2-2b'",
    "has no SDPA": "name = 'microsoft/deberta-v3-base'",
    "also decides": "mask = full if impl == 'eager' else None",
}


def block(body):
    return BLOCK + indent(body, " " * 8) + "\n"


def run(code, shape):
    namespace = {}
    exec(code, namespace)
    torch.manual_seed(0)
    x = torch.randn(shape, requires_grad=True)
    y = namespace["Block"]()(x)
    return y, torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize("name", DISCARDED)
def test_weights_that_nothing_uses_are_not_asked_for(rewrite, name):
    proposal = rewrite("library-attention", block(DISCARDED[name]))
    assert len(proposal.changes) == 1
    for shape in ((2, 5, 8), (1, 8)):
        torch.testing.assert_close(run(proposal.after, shape), run(proposal.before, shape))


@pytest.mark.parametrize("reason", KEPT)
def test_weights_that_may_be_used_stay(rewrite, reason):
    proposal = rewrite("library-attention", block(KEPT[reason]))
    assert not proposal.changes
    assert reason in proposal.declined[0].reason


@pytest.mark.parametrize("code", EAGER)
def test_eager_attention_becomes_sdpa(rewrite, code):
    assert rewrite("library-attention", code).after.decode() == code.replace("eager", "sdpa")


@pytest.mark.parametrize("reason", STAYS_EAGER)
def test_attention_stays_eager_if_any_file_needs_that(rewrite, reason):
    proposal = rewrite("library-attention", EAGER[0], others={"other.py": STAYS_EAGER[reason]})
    assert not proposal.changes
    assert reason in proposal.declined[0].reason


def test_another_kind_of_eager_is_no_site(rewrite):
    proposal = rewrite("library-attention", "torch.compile(model, backend='eager')")
    assert (proposal.changes, proposal.declined) == ((), ())
