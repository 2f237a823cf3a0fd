"""Results as text to read at a glance. All of it is `Text`, so nothing of the user's is taken for markup."""

from __future__ import annotations

import os
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from flopsan import units
from flopsan.agent.analysis import Analysis
from flopsan.analyzer.summary import Summary
from flopsan.report.plain import plain
from flopsan.rules.engine import Finding, Unexplained

if TYPE_CHECKING:  # these bring libcst, which the report of a trace must not wait for
    from flopsan.agent.optimize import Optimization
    from flopsan.agent.preview import Preview
    from flopsan.agent.speedup import Speedup

SHOWN_DEVICES = 8
SHOWN_SOURCE_LINES = 8
SHOWN_UNEXPLAINED = 5
SMALLEST_SHOWN_SHARE = 0.01
NOTHING = 0.0005  # a share that would show as 0.0%
# A reader wonders about these, so they are named even when they cost nothing.
SUSPECTS = ("input-bound", "host-device-copy", "host-sync", "exposed-communication", "checkpoint-stall")
PHASE_NAMES = {
    "loader": "data loading",
    "gc": "Python's own gc",
    "debug": "anomaly detection",
    "profiler": "the profiler",
}


def _line(*parts: str | tuple[str, str], indent: int = 0, wrap: bool = True) -> RenderableType:
    text = Text.assemble(
        *(plain(each) if isinstance(each, str) else (plain(each[0]), each[1]) for each in parts)
    )
    if not wrap:
        text.no_wrap, text.overflow = True, "ellipsis"
    return Padding(text, (0, 0, 0, indent), expand=False) if indent else text


def _from_here(path: Path) -> str:
    return shlex.quote(os.path.relpath(path))


def analysis_report(analysis: Analysis) -> RenderableType:
    return Group(*_analysis_lines(analysis))


def _analysis_lines(analysis: Analysis) -> Iterator[RenderableType]:
    summary = analysis.summary
    yield _line((analysis.job, "bold"), "   ", "   ".join(_figures(summary)))
    phases = [each for each in summary.phases if each.share >= SMALLEST_SHOWN_SHARE]
    shares = (f"{PHASE_NAMES.get(each.name, each.name)} {units.percent(each.share)}" for each in phases)
    yield _line("Where the time went: ", ", ".join(shares), ".")
    yield from _device_lines(summary)
    if summary.slow_steps and summary.median_step_ns:
        every = f", one in every {summary.period_steps}" if summary.period_steps else ""
        median = units.duration(summary.median_step_ns)
        yield _line(
            f"{summary.slow_steps} of {summary.steps} steps were slow{every}; the median step took {median}."
        )
    for number, finding in enumerate(analysis.findings, 1):
        yield _line()
        yield from _finding_lines(number, finding, analysis)
    yield _line()
    if not analysis.findings:
        yield _line(("No findings.", "bold green"))
    rest = [each for each in analysis.unexplained[:SHOWN_UNEXPLAINED] if each.share >= SMALLEST_SHOWN_SHARE]
    if rest:
        lined = any(each.file for each in rest)
        trains = lined and any(each.name == "backward" for each in summary.phases)
        yield _line(
            "The rest of the time", ", by line" * lined, ", each with its backward pass:" if trains else ":"
        )
        yield from map(_unexplained_line, rest)
    shown = [each for each in analysis.cleared if each.note or each.share >= NOTHING or each.rule in SUSPECTS]
    cleared = [
        f"{each.subject} ({each.note or (units.percent(each.share) if each.share >= NOTHING else 'none')})"
        for each in shown
    ]
    if others := len(analysis.cleared) - len(shown):
        cleared.append(f"{others} {'other ' * bool(shown)}rule{'s' * (others > 1)} that found nothing")
    if cleared:
        yield _line(("Not a problem: ", "green"), ", ".join(cleared), ".")
    yield from warning_lines(analysis.warnings)


def _device_lines(summary: Summary) -> Iterator[RenderableType]:
    for each in summary.devices[:SHOWN_DEVICES]:
        span, busy, idle = map(units.duration, (each.span_ns, each.busy_ns, each.idle_ns))
        whose = f"Rank {each.rank}, " * (len(summary.ranks) > 1)
        share = units.percent(each.busy_ns / max(1, each.span_ns))
        yield _line(
            f"{whose}GPU {each.device}, from its first work to its last: {span}, busy {busy} ({share}), "
            f"idle {idle}."
        )
    if len(summary.devices) > SHOWN_DEVICES:
        yield _line(f"`flopsan view devices` has all {len(summary.devices)} GPUs.")


def _unexplained_line(rest: Unexplained) -> RenderableType:
    place = (
        f"{rest.file}:{rest.line}" if rest.file else rest.symbol or "outside any op or line of the project"
    )
    detail = rest.source or (rest.symbol if rest.file else None) or ""
    share = f"{units.percent(rest.share):>4}  {'GPU idle: ' * rest.gpu_idle}"
    return _line(share, (place, "cyan"), "  ", (detail, "dim"), indent=2, wrap=False)


def warning_lines(warnings: tuple[str, ...]) -> Iterator[RenderableType]:
    return (_line(("Warning: ", "yellow"), warning) for warning in warnings)


def _figures(summary: Summary) -> Iterator[str]:
    if len(summary.ranks) > 1:
        yield f"{len(summary.ranks)} ranks"
    if summary.step_ns is None:
        yield f"no steps, {units.duration(summary.wall_ns)} in all"
    else:
        yield f"{summary.steps} step{'s' * (summary.steps != 1)}"
        yield f"{units.duration(summary.step_ns)} a step"
    if summary.gpu_busy_share is not None:
        yield f"GPU busy {units.percent(summary.gpu_busy_share)}"
    if summary.mfu is not None:
        yield f"MFU {units.percent(summary.mfu)}"
    if (rate := summary.samples_per_second) is not None:
        yield f"{rate:,.{0 if rate >= 10 else 2}f} samples/s"
    if summary.flops_per_second is not None:
        yield units.flops(summary.flops_per_second)
    if summary.startup_ns is not None:
        yield f"start-up {units.duration(summary.startup_ns)}"


def _finding_lines(number: int, finding: Finding, analysis: Analysis) -> Iterator[RenderableType]:
    steps = analysis.summary.steps
    cost = f"{units.duration(finding.cost_ns / steps)} a step" if steps else units.duration(finding.cost_ns)
    yield _line(
        (f"{number:<2} {finding.rule}", "bold"),
        f"   up to {cost} ({units.percent(finding.share)})   ",
        (finding.evidence, "dim"),
        "" if finding.ranks == analysis.summary.ranks else f"   on rank {', '.join(map(str, finding.ranks))}",
    )
    if finding.file and finding.line and finding.end_line:
        yield _line((f"{finding.file}:{finding.line}", "cyan"), f"  {finding.symbol}", indent=3)
        source = textwrap.dedent(finding.source).split("\n") if finding.source else []
        for line, text in enumerate(source[:SHOWN_SOURCE_LINES], finding.line):
            yield _line((f"{line:>{len(str(finding.end_line))}} | ", "dim"), text, indent=3, wrap=False)
    yield _line(finding.message, indent=3)
    if finding.related:
        yield _line(
            ("See also " + ", ".join(f"{each.file}:{each.line}" for each in finding.related), "dim"), indent=3
        )
    if finding.rewrite and finding.file:
        command = f"flopsan fix {_from_here(analysis.root / finding.file)} --select {finding.rule}"
        yield _line("Preview the fix: ", (command, "bold"), indent=3)


def _speedup(speedup: Speedup) -> str:
    return f"{speedup.ratio:.2f}x ({speedup.low:.2f} to {speedup.high:.2f})"


def optimization_report(result: Optimization) -> RenderableType:
    return Group(*_optimization_lines(result))


def _optimization_lines(result: Optimization) -> Iterator[RenderableType]:
    analysis = result.analysis
    yield _line((analysis.job, "bold"), "   ", "   ".join(_figures(analysis.summary)))
    yield _line()
    for candidate in result.candidates:
        verdict = candidate.verdict
        places = ", ".join(f"{each.file}:{each.line}" for each in candidate.findings)
        gain = f" {_speedup(verdict.speedup)}" if verdict.speedup else ""
        outcome = ("kept    ", "bold green") if candidate.kept else ("dropped ", "bold yellow")
        yield _line(outcome, (candidate.rewrite, "bold"), "   ", (places, "cyan"), f"   {verdict.name}{gain}")
        if not candidate.kept:
            yield _line(verdict.reason, indent=8)
    for finding in analysis.findings:
        if not finding.rewrite:
            place = f"{finding.file}:{finding.line}" if finding.file else ""
            yield _line(
                ("by hand ", "bold"),
                (finding.rule, "bold"),
                "   ",
                (place, "cyan"),
                f"   up to {units.percent(finding.share)}",
            )
            yield _line(finding.message, indent=8)
    if analysis.findings:
        yield _line()
    if result.speedup and result.patch:
        yield _line(
            (f"{_speedup(result.speedup)} as fast", "bold green"),
            ", with the same results, measured afresh against the original.",
        )
        if result.applied:
            yield _line(f"Applied. The patch is {_from_here(result.patch)}")
        else:
            here = "" if analysis.root == Path.cwd() else f" -d {_from_here(analysis.root)}"
            patch = shlex.quote(str(result.patch.relative_to(analysis.root)))
            yield _line("Your files are unchanged. To apply it: ", (f"patch{here} -p1 -i {patch}", "bold"))
    else:
        reason = "no candidate passed the gate" if result.candidates else "no finding has a rewrite"
        yield _line(f"Nothing to change: {reason}.")
    yield from warning_lines(analysis.warnings)


def preview_report(preview: Preview) -> RenderableType:
    """What goes with the diff: the level and the reason of each change, and what was left alone."""
    lines = [
        _line((f"{each.file}:{each.line}", "cyan"), f"  {each.rewrite} ({each.level}): {each.reason}")
        for each in preview.changes
    ]
    lines += [
        _line((f"{each.file}:{each.line}", "cyan"), f"  {each.rewrite} declined: {each.reason}")
        for each in preview.declined
    ]
    lines += warning_lines(preview.warnings)
    count = f"{len(preview.changes)} change{'s' * (len(preview.changes) != 1)}"
    if not preview.changes:
        lines.append(_line("Nothing to rewrite."))
    elif preview.applied:
        lines.append(_line(f"Wrote {count}, unchecked: `flopsan optimize` is what checks parity and speed."))
    else:
        lines.append(
            _line(f"{count}, not written. --apply writes them; `flopsan optimize` checks them first.")
        )
    return Group(*lines)
