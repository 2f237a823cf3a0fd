"""The `flopsan` command. Each command imports what it needs, so that `--help` stays quick."""

from __future__ import annotations

import atexit
import gc
import signal
import sys
from pathlib import Path
from typing import Any

import click

import flopsan
from flopsan.cli.agent_commands import brief, mcp
from flopsan.cli.analyze_command import analyze
from flopsan.cli.init_command import init
from flopsan.cli.job_options import JobCommand, gate_options, job_options
from flopsan.cli.output import as_json, emit, output_options
from flopsan.cli.rewrite_commands import fix, optimize
from flopsan.cli.run_commands import diff, log, report, schema
from flopsan.cli.source_commands import check, rules
from flopsan.cli.tables import query, view
from flopsan.errors import FlopsanError

INTERRUPTED = 130
YOUNG_OBJECTS = 100_000


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
        # Imports make many objects and no garbage. Collecting them is a tenth of a small trace's time.
        gc.set_threshold(YOUNG_OBJECTS)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (FlopsanError, OSError, KeyboardInterrupt) as error:
            from flopsan.report.plain import plain

            click.echo(f"flopsan: {plain(str(error)) or 'Interrupted.'}", err=True)
            sys.exit(
                INTERRUPTED if isinstance(error, KeyboardInterrupt) else getattr(error, "exit_status", 2)
            )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(flopsan.__version__, prog_name="flopsan")
def main() -> None:
    """Find where a whole PyTorch job loses time, fix it, and prove the fix."""


@main.command(cls=JobCommand)
@click.argument("script", required=False, type=click.Path(readable=False))
@click.option("--patch", metavar="FILE", help="Gate this patch, and not the working tree.")
@click.option("--base", metavar="REV", help="The original.  [default: HEAD]")
@job_options
@gate_options
@output_options("text", "json", "agent", "markdown")
def verify(output_format: str, output: Path | None, **job: Any) -> None:
    """Check that an edit computes the same and is faster.

    The job is named as for `analyze`. No file changes. It exits with 0 only if the verdict is `faster`.
    """
    from flopsan import api
    from flopsan.report.markdown import verification_markdown
    from flopsan.report.progress import progress_display
    from flopsan.report.verdicts import verification_report

    with progress_display() as progress:
        result = api.verify(progress=progress, **job)
    if output_format in ("text", "markdown"):
        emit((verification_report if output_format == "text" else verification_markdown)(result), output)
    else:
        emit(as_json(result.to_json(), output_format), output)
    sys.exit(int(result.verdict.name != "faster"))


@main.command()
@click.argument("run", required=False, type=click.Path(readable=False))
@output_options("json", "agent")
def graph(run: str | None, output_format: str, output: Path | None) -> None:
    """Print a run's structure graph, with measured times. By default, the latest run's."""
    from flopsan import api
    from flopsan.report.graph_part import graph_part

    whole = api.graph(run)
    emit(whole if output_format == "json" else as_json(graph_part(whole), output_format), output)


for command in (
    analyze,
    brief,
    check,
    diff,
    fix,
    init,
    log,
    mcp,
    optimize,
    query,
    report,
    rules,
    schema,
    view,
):
    main.add_command(command)
