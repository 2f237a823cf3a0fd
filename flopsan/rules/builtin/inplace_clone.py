"""An in-place SiLU, Mish, Hardswish, Hardsigmoid or ReLU6 needs its input for the backward pass, so
autograd clones it first. That saves no memory.

In the source: one of them with `inplace=True`. An in-place ReLU needs only its output, and does not clone.

In a run: those clones.

Leave out `inplace=True`.
"""

from __future__ import annotations

from collections.abc import Iterator

from flopsan.rules import (
    Claim,
    Code,
    Profile,
    Rule,
    Simulator,
    Suspicion,
    Trace,
)
from flopsan.rules.builtin.mentions import mentions
from flopsan.rules.builtin.model_calls import model_places

CLONING = {
    "SiLU": "silu",
    "Mish": "mish",
    "Hardswish": "hardswish",
    "Hardsigmoid": "hardsigmoid",
    "ReLU6": "relu6",
}
OPS = [f"aten::{name}_" for name in (*CLONING.values(), "hardtanh")]
ADVICE = "Leave out inplace=True: it saves no memory there."


def check(code: Code) -> Iterator[Suspicion]:
    for module, function in CLONING.items():
        for position, name in enumerate((f"torch.nn.{module}", f"torch.nn.functional.{function}")):
            for call in code.calls(name):
                inplace = code.argument(call, "inplace", position)
                is_made = code.value(call.func).kind == "reference"
                if is_made and inplace and inplace.constant is True and not code.heat(call).no_grad:
                    yield Suspicion(call, f"In training, an in-place {module} clones its input. {ADVICE}")


def find(profile: Profile) -> Iterator[Claim]:
    events = profile.events
    clones = profile.where(events.name == "aten::clone")
    clones = clones[events.name.pick(events.parent[clones]).isin(OPS)]
    if not clones.size:
        return
    # One claim for them all: each layer's part is small, and one edit removes them together.
    own = profile.slices_of(clones)
    stack = profile.costliest_stack(own)
    made = mentions(profile, rf"(?i)({'|'.join(CLONING)}|hardtanh)\b.*(inplace|True)|inplace\s*=\s*True")
    yield Claim(
        own,
        profile.place(stack),
        f"An in-place activation clones its input for the backward pass. {ADVICE}",
        [*made[:3], *model_places(profile, stack)],
        profile.count(clones),
        profile.size_bytes(clones),
        rewrite="out-of-place",
    )


def _activating(job: Simulator, clones: bool) -> None:
    with job.op("aten::silu_"):
        if clones:
            job.run("aten::clone", "elementwise_kernel", 2000)
        job.kernel("elementwise_kernel", 2000)
    job.sync()


RULE = Rule(
    "inplace-clone",
    "in-place activations",
    check,
    find,
    rewrite="out-of-place",
    cues="SiLU|silu|Mish|mish|ardswish|ardsigmoid|ReLU6|relu6",
    invalid=["act = nn.SiLU(inplace=True)", Trace(lambda job: _activating(job, clones=True))],
    valid=["act = nn.ReLU(inplace=True)", Trace(lambda job: _activating(job, clones=False))],
    traps="An in-place ReLU makes no copy, so leave it. A caller may count on its tensor being changed.",
)
