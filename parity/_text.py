"""Text from records, made safe and short enough to print."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._snapshot import KIND

_LONGEST_VALUE = 60  # keeps a row of a table on one line


def printable(text: str) -> str:
    """Control characters, which could repaint a terminal or forge a line, become escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def brief(value: Any) -> str:
    if isinstance(value, dict) and KIND in value:
        if value[KIND] == "unreadable":
            return printable(f"unreadable: {value.get('what')}")
        content = f"norm {value['norm']:.6g}" if "norm" in value else brief(value["values"])
        return printable(f"{value[KIND]} {value['dtype']}{value['shape']} {content}")
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def label(part: str, tag: str | None) -> str:
    """A tag, with its rank if it has one."""
    if tag is None:
        return printable(part or "the run")
    return printable(f"{tag} ({part})" if part else tag)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
