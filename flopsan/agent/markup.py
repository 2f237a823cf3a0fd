"""Users' text, made safe for Markdown."""

from __future__ import annotations

import re

MARKUP = re.compile(r"[\\`*<>\[\]|@]|\b_+|_+\b")  # an underscore inside a word is no emphasis


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def fenced(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def code(words: str) -> str:
    words = " ".join(words.splitlines()).replace("|", "\N{BROKEN BAR}")
    pad = " " * ("`" in words)
    return f"{_fence(words, 1)}{pad}{words}{pad}{_fence(words, 1)}"


def text(sentence: str) -> str:
    """Code in it is already between backticks. Outside them, nothing may turn into markup or a mention."""
    pieces = re.split(r"(`[^`]+`)", " ".join(sentence.split()))
    return "".join(each if at % 2 else MARKUP.sub(_escaped, each) for at, each in enumerate(pieces))


def _escaped(match: re.Match[str]) -> str:
    return "".join(f"\\{each}" for each in match[0])
