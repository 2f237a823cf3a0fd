"""Names and writes record files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DEFAULT_NAME = "parity.json"


def destination(path: str, rank: int | None) -> Path:
    file = Path(path).expanduser()
    if path.endswith(("/", os.sep)) or file.is_dir():
        file /= DEFAULT_NAME
    stem = file.name.removesuffix(".json")
    if rank is None or file.name.endswith(f".rank{rank}.json"):
        return file
    return file.with_name(f"{stem}.rank{rank}.json")


def write(file: Path, records: Iterable[dict[str, Any]]) -> None:
    """A reader sees the old file or the new one, never a part."""
    text = "[" + ",".join(f"\n{json.dumps(record)}" for record in records) + "\n]\n"
    if file.exists() and not file.is_file():  # a rename would replace the device or pipe itself
        file.write_text(text, encoding="utf-8")
        return
    file = Path(os.path.realpath(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.urandom(6).hex()}.tmp")
    try:
        with partial.open("x", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
