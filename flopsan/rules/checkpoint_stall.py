"""The loop stands still while `torch.save` writes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flopsan.analyzer.groups import positions
from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, by_statement

# A run that is stopped early may hold one save that a real run makes far more rarely.
FEWEST_SAVES = 2


def find(profile: Profile) -> Iterator[Claim]:
    samples = profile.samples.take(profile.samples.phase == "checkpoint")
    for own, stack in by_statement(profile, positions(profile.slices.phase == "checkpoint")):
        count = len(set(samples.step[np.isin(samples.stack, profile.slices.stack[own])].tolist())) or 1
        if profile.recording.signal is not None:
            yield Claim(
                own,
                profile.place(stack),
                f"Saving blocks the loop in {count} of {len(profile.timed)} steps. Save less often, or copy "
                "the state to the host and write it from a thread.",
                profile.callers(stack),
                count,
                confidence="high" if count >= FEWEST_SAVES else "medium",
            )


RULE = Rule("checkpoint-stall", "checkpoints", find, sure_with=["python"])
