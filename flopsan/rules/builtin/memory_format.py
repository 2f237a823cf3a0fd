"""Convolutions run channels-last, so the library converts each tensor on the way in and on the way out.

In the source: convolutions under autocast in a file that never names `channels_last`. The gain depends on the
model, so it is not shown by default.

In a run on a GPU: the conversions' kernels.

Move the model and its input to `memory_format=torch.channels_last`. A later `.view` may then need to be a
`.reshape`.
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
    how_often,
)
from flopsan.rules.tables import common_stack

ADVICE = "Move the model and its input to memory_format=torch.channels_last."


def find(profile: Profile) -> Iterator[Claim]:
    kernels = profile.where(profile.events.category == "layout")
    if kernels.size:
        own, count = profile.slices_of(kernels), profile.count(kernels)
        stack = common_stack(profile, own)
        yield Claim(
            own,
            profile.place(stack),
            f"A tensor's layout is converted around a convolution {how_often(profile, count)}. {ADVICE}",
            profile.callers(stack),
            count,
        )


def check(code: Code) -> Iterator[Suspicion]:
    if not code.mentions("channels_last") and code.calls("torch.nn.Conv2d", "torchvision.models.*"):
        for call in code.calls_named("autocast")[:1]:
            yield Suspicion(call, f"In 16 bits, convolutions are fastest channels-last. {ADVICE}", "low")


def _convolving(job: Simulator, *conversions: str) -> None:
    with job.op("aten::cudnn_convolution"):
        for kernel in (*conversions, "sm90_xmma_fprop_implicit_gemm_bf16"):
            job.kernel(kernel, 2000)
    job.sync()


RULE = Rule(
    "memory-format",
    "layouts",
    check,
    find,
    needs_gpu=True,
    sure_with=["convolutions"],
    cues="Conv2d|autocast|torchvision",
    invalid=[Trace(lambda job: _convolving(job, "nchwToNhwcKernel"))],
    valid=[Trace(_convolving)],
)
