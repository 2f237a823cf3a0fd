"""What `verify` prints."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Group, RenderableType

from flopsan import units
from flopsan.agent.verify import Verification
from flopsan.report.lines import line

SHOWN_FILES = 4


def verification_report(result: Verification) -> RenderableType:
    return Group(*_lines(result))


def _lines(result: Verification) -> Iterator[RenderableType]:
    verdict, more = result.verdict, len(result.files) - SHOWN_FILES
    parity, timing = verdict.parity, verdict.timing
    yield line(
        (result.job, "bold"),
        "   ",
        (", ".join(result.files[:SHOWN_FILES]) + f" and {more} more" * (more > 0), "cyan"),
        f"   level {result.level}",
    )
    yield line()
    yield line(
        (verdict.name, "bold green" if verdict.name == "faster" else "bold yellow"),
        f": {verdict.reason.rstrip('.')}.",
    )
    if timing:
        speedup, sides = timing.speedup, (timing.before, timing.after)
        steps = " to ".join(units.duration(each.duration_ns / each.steps) for each in sides)
        yield line(
            f"A step:    {steps}, {speedup.ratio:.2f}x ({speedup.low:.2f} to {speedup.high:.2f})", indent=2
        )
        if timing.before.startup_ns:
            repaid = f", repaid in {timing.break_even_steps:,} steps" if timing.break_even_steps else ""
            yield line(
                f"Start-up:  {' to '.join(units.duration(each.startup_ns) for each in sides)}{repaid}",
                indent=2,
            )
        memory = f"host {' to '.join(units.size(each.host_bytes) for each in sides)}"
        if timing.before.device_bytes:
            memory += f", device {' to '.join(units.size(each.device_bytes) for each in sides)}"
        yield line(f"Memory:    {memory}", indent=2)
    if parity:
        yield from map(line, parity.notes)
        if parity.not_reached and not parity.first_difference:
            yield line(("Not reached, and so not compared: ", "yellow"), ", ".join(parity.not_reached), ".")
