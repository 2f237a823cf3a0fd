"""Users' text, made safe for a terminal."""

from __future__ import annotations

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return _CONTROLS.sub("\ufffd", re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text))
