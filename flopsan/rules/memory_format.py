"""Convolutions run channels-last, so the library converts each tensor on the way in and on the way out."""

from __future__ import annotations

from collections.abc import Iterator

from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, common_stack, how_often


def find(profile: Profile) -> Iterator[Claim]:
    kernels = profile.where(profile.events.category == "layout")
    if kernels.size:
        own, count = profile.slices_of(kernels), profile.count(kernels)
        stack = common_stack(profile, own)
        yield Claim(
            own,
            profile.place(stack),
            f"A tensor's layout is converted around a convolution {how_often(profile, count)}. Move the "
            "model and its input to memory_format=torch.channels_last.",
            profile.callers(stack),
            count,
        )


RULE = Rule("memory-format", "layouts", find, needs_gpu=True, sure_with=["convolutions"])
