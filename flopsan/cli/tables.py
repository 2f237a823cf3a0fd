"""`flopsan view` and `flopsan query`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import click

from flopsan.analyzer.views import VIEWS, find_view
from flopsan.cli.output import emit, output_options

TEXT_ROWS = 50

_limit = click.option(
    "--limit",
    type=click.IntRange(0, 2**31),
    metavar="N",
    help=f"At most N rows; 0 for all.  [default: {TEXT_ROWS} as text, otherwise all]",
)
_VIEW_LIST = "\n".join(f"  {name:14} {view.summary}" for name, view in VIEWS.items())


@click.command(help=f"Show one view of a run, by default the latest.\n\n\b\n{_VIEW_LIST}")
@click.argument("name", required=False)
@click.argument("run", required=False)
@click.option("--rank", type=click.IntRange(0, 2**31), metavar="N", help="Only this rank.")
@_limit
@output_options("text", "json", "csv")
def view(
    name: str | None,
    run: str | None,
    rank: int | None,
    limit: int | None,
    output_format: str,
    output: Path | None,
) -> None:
    if name is None:
        click.echo(f"The views, for `flopsan view NAME`:\n{_VIEW_LIST}")
        return
    found = find_view(name)
    if rank is None:
        _show(found.sql, found.if_empty, run, limit, output_format, output)
    else:
        sql, note = f"FROM ({found.sql}) WHERE rank = {rank}", f"The view has nothing for rank {rank}."
        _show(sql, note, run, limit, output_format, output)


@click.command()
@click.argument("sql")
@click.argument("run", required=False)
@_limit
@output_options("text", "json", "csv")
def query(sql: str, run: str | None, limit: int | None, output_format: str, output: Path | None) -> None:
    """Run read-only SQL (DuckDB) over a run, by default the latest.

    \b
      flopsan query 'SHOW TABLES'
      flopsan query 'DESCRIBE events'
      flopsan query "SELECT name, sum(duration_ns) FROM events WHERE kind = 'kernel' GROUP BY 1"
    """
    _show(sql, None, run, limit, output_format, output)


def _show(
    sql: str,
    if_empty: str | None,
    run: str | None,
    limit: int | None,
    output_format: str,
    output: Path | None,
) -> None:
    """`if_empty` is a view's, and a query has none."""
    from flopsan import api
    from flopsan.analyzer.query import ask
    from flopsan.report.answers import answer_csv, answer_json, answer_text
    from flopsan.report.progress import progress_display

    with progress_display() as progress:
        folder = api._run(run, ".", progress)
    answer = ask(folder, sql, TEXT_ROWS if limit is None and output_format == "text" else limit or None)
    answer = answer if answer.rows else replace(answer, note=answer.note or if_empty)
    if output_format == "text":
        emit(answer_text(answer, for_people=if_empty is not None), output)
    else:
        emit(answer_json(answer) if output_format == "json" else answer_csv(answer), output)
