"""Compares the sketches of two runs, and names the first difference that is more than rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from parity._sketch import Sketch, mismatch, relative_error

Step = Mapping[str, Sketch]  # by tag: a kind, a space and a name


@dataclass(frozen=True)
class Limit:
    """On the relative error of a step's worst tensor."""

    every_step: float
    median: float


# ReLU after BatchNorm gives sound edits gradient errors of 1e-2 at single steps, hence the medians.
FLOAT32 = {
    "input": Limit(1e-4, 1e-4),  # one model's input may be another's output; integers must be equal
    "output": Limit(1e-4, 1e-4),
    "loss": Limit(1e-4, 1e-4),
    "gradient": Limit(5e-2, 1e-3),
    "update": Limit(5e-2, 1e-3),
    "state": Limit(5e-2, 1e-4),
}
# bfloat16 rounds each value by up to 4e-3, and a deep model adds several such errors up.
NARROW = {
    **dict.fromkeys(("input", "output", "loss", "state"), Limit(3e-2, 2e-2)),
    "gradient": Limit(2e-1, 5e-2),
    "update": Limit(5e-2, 1e-2),
}
NARROW_DTYPES = ("bfloat16", "float16")
# A gradient this far below the total is rounding noise, as a key bias's is under softmax.
NEGLIGIBLE_GRADIENT = 1e-5
NARROW_NEGLIGIBLE_GRADIENT = 2e-3
EQUAL = 1e-12
# In the free run a loss may stray by this many times what another seed does, plus this share of itself.
SPREAD = 3.0
SPREAD_FLOOR = 1e-3


@dataclass(frozen=True)
class Sketches:
    """What one rank computed."""

    steps: Sequence[Step]
    forced: int  # the steps from here on ran free
    narrow: bool


def first_difference(expected: Sketches, actual: Sketches) -> str | None:
    """The earliest difference in the steps before the free run."""
    if len(expected.steps) != len(actual.steps):
        return f"the job ran {len(actual.steps)} steps, not {len(expected.steps)}"
    narrow = expected.narrow or any(each.get("dtype") in NARROW_DTYPES for each in expected.steps[0].values())
    limits = NARROW if narrow else FLOAT32
    worst: dict[str, dict[int, tuple[float, str]]] = {kind: {} for kind in limits}
    faults: list[tuple[int, int, str]] = []
    # The last forced step takes its noise from the seed, so its update is left out.
    for number, (ours, theirs) in enumerate(
        zip(expected.steps[: expected.forced], actual.steps, strict=False)
    ):
        for order, tag, error, fault in _errors(ours, theirs, narrow):
            kind = tag.partition(" ")[0]
            if number == expected.forced - 1 and kind == "update":
                continue
            if not fault and error > limits[kind].every_step:
                fault = _excess(error, limits[kind].every_step)
            if fault:
                faults.append((number, order, f"{tag}: {fault}"))
            worst[kind][number] = max(worst[kind].get(number, (0.0, "")), (error, tag))
    for kind, by_step in worst.items():
        limit = limits[kind].median
        if by_step and median(error for error, _ in by_step.values()) > limit:
            number, (error, tag) = next(each for each in by_step.items() if each[1][0] > limit)
            faults.append(
                (number, list(expected.steps[number]).index(tag), f"{tag}: {_excess(error, limit)}")
            )
    return "step {}, {}".format(*min(faults)[::2]) if faults else None


def _excess(error: float, limit: float) -> str:
    return f"relative error {error:.1e}, over the limit of {limit:.0e}"


def _errors(expected: Step, actual: Step, narrow: bool) -> Iterator[tuple[int, str, float, str | None]]:
    total = math.hypot(*(each["norm"] for tag, each in expected.items() if tag.startswith("gradient")))
    negligible = total * (NARROW_NEGLIGIBLE_GRADIENT if narrow else NEGLIGIBLE_GRADIENT)
    for order, tag in enumerate({**expected, **actual}):
        if tag not in expected or tag not in actual:
            # State may come and go, as a cached mask does. What the job computes may not.
            if not tag.startswith("state"):
                yield order, tag, 0.0, "it is missing" if tag in expected else "it is new"
            continue
        ours, theirs = expected[tag], actual[tag]
        if fault := mismatch(ours, theirs):
            yield order, tag, 0.0, fault
        elif not (tag.startswith("gradient") and max(ours["norm"], theirs["norm"]) < negligible):
            error = relative_error(ours, theirs, ours.get("rounding", 0.0))
            whole_numbers = "float" not in ours.get("dtype", "") and "complex" not in ours.get("dtype", "")
            yield order, tag, error, "its values differ" if whole_numbers and error > EQUAL else None


def free_run_difference(expected: Sketches, reseeded: Sketches, actual: Sketches) -> str | None:
    """Left to their real gradients, the losses must stay finite and within the spread between seeds."""
    losses = [
        (number, tag, loss, reseeded.steps[number].get(tag, loss), actual.steps[number].get(tag))
        for number in range(expected.forced, min(len(each.steps) for each in (expected, reseeded, actual)))
        for tag, loss in expected.steps[number].items()
    ]
    spread = max((relative_error(ours, other) for _, _, ours, other, _ in losses), default=0.0)
    limit = SPREAD * spread + (NARROW["loss"].every_step if expected.narrow else SPREAD_FLOOR)
    for number, tag, ours, _, theirs in losses:
        fault = "it is missing" if theirs is None else mismatch(ours, theirs)
        if theirs is not None and not fault and (error := relative_error(ours, theirs)) > limit:
            fault = _excess(error, limit)
        if fault:
            return f"step {number} (running free), {tag}: {fault}"
    return None
