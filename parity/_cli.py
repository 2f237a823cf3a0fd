"""The command line. Exit status: 0 ok, 1 a check said no, 2 bad usage or unreadable input."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ._reading import Run, load
from ._text import brief, count, label, printable, table
from .compare import compare
from .derive import derive

_RUN = "a record file, or a folder of ranks; out.json also finds out.rank0.json and so on"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"parity: {printable(message)}; see `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        text, ok = _run(options)
    except ValueError as error:
        print(f"parity: {printable(str(error))}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    _print(text)
    return 0 if ok else 1


def _run(options: argparse.Namespace) -> tuple[str, bool]:
    if options.command == "show":
        path = options.run or os.environ.get("PARITY_OUT") or "parity.json"
        return (_as_json if options.json else _as_table)(load(path)), True
    choices = {name: getattr(options, name) for name in ("rtol", "atol", "only", "exclude")}
    if options.command == "compare":
        comparison = compare(options.base, options.new, **choices)
        return str(comparison), comparison.ok
    derivation = derive(options.runs, **choices)
    return str(derivation), derivation.ok


def _as_json(run: Run) -> str:
    parts = {part: [record.as_json() for record in records] for part, records in run.items()}
    if set(parts) <= {""}:
        return json.dumps(parts.get("", []), indent=2)
    return json.dumps([{**record, "part": part} for part in parts for record in parts[part]], indent=2)


def _as_table(run: Run) -> str:
    rows = [("tag", "value", "rtol", "atol", "note")]
    for part, records in run.items():
        for record in records:
            rtol, atol, note = record.tolerance
            value = brief(record.value)
            rows.append((label(part, record.tag), value, f"{rtol:g}", f"{atol:g}", printable(note)))
    return "\n".join([*table(rows), "", f"{count(len(rows) - 1, 'record')}."])


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head` has seen enough; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="parity",
        description="Compare what runs computed. Record one with PARITY=1 PARITY_OUT=out.json.",
        epilog="Exit status: 0 ok, 1 a check said no, 2 bad usage or unreadable input.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    comparing = commands.add_parser("compare", help="check a new run against a baseline")
    comparing.add_argument("base", metavar="BASE", help=_RUN)
    comparing.add_argument("new", metavar="NEW", help="the same, for the new run")
    deriving = commands.add_parser("derive", help="judge tolerances by the noise between repeats")
    deriving.add_argument("runs", metavar="RUN", nargs="+", help=f"two or more, each {_RUN}")
    for command in (comparing, deriving):
        for name in ("rtol", "atol"):
            command.add_argument(f"--{name}", type=float, help=f"replace the {name} of every tag")
        for name, effect in (("only", "check only"), ("exclude", "leave out")):
            advice = f"{effect} the tags that match; may be repeated"
            command.add_argument(f"--{name}", action="append", default=[], metavar="GLOB", help=advice)
    showing = commands.add_parser("show", help="print a run's records")
    showing.add_argument("run", metavar="RUN", nargs="?", help=f"{_RUN} (default: PARITY_OUT)")
    showing.add_argument("--json", action="store_true", help="print them as one JSON list")
    return parser
