"""The options that choose rules and packs."""

from __future__ import annotations

import click

from flopsan.cli.job_options import Command


def pack_options(command: Command) -> Command:
    pack = click.option(
        "--pack",
        "packs",
        metavar="PATH",
        multiple=True,
        help="Load this rule pack, TOML or Python. Repeatable.",
    )
    trust = click.option(
        "--trust-packs", is_flag=True, help="Run the Python packs that the project itself names."
    )
    return pack(trust(command))


def rule_options(command: Command) -> Command:
    select = click.option(
        "--select", metavar="RULE,...", multiple=True, help="Only these rules. `*` matches any text."
    )
    ignore = click.option("--ignore", metavar="RULE,...", multiple=True, help="Not these rules.")
    return select(ignore(pack_options(command)))
