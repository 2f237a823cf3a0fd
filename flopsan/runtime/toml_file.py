"""Reads the TOML that people write, and words their mistakes."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from flopsan.errors import FlopsanError, nearest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_BYTES = 1 << 20
Shape = TypeVar("Shape", bound=msgspec.Struct)


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """In any encoding that an editor saves, with Unix line ends."""
    try:
        if path.exists() and not path.is_file():
            raise FlopsanError(f"{path} is not a file.")
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise FlopsanError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise FlopsanError(f"{path} is over the limit of {most_bytes >> 20} MB.")
    return as_text(data)


def as_text(data: bytes) -> str:
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FlopsanError(f"{path} is not valid TOML: {error}.") from None


def convert(document: object, shape: type[Shape], where: str) -> Shape:
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$.")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
            keys = shape.__struct_encode_fields__
            hint = "" if key else nearest(unknown[1], keys) or f" The keys are {', '.join(keys)}."
            raise FlopsanError(
                f"{where}: there is no key `{key[:-1]}{'.' * bool(key)}{unknown[1]}`.{hint}"
            ) from None
        if missing := re.fullmatch(r"Object missing required field (.*)", cause):
            raise FlopsanError(f"{where}: the key {missing[1]} is missing.") from None
        field = next((each for each in msgspec.structs.fields(shape) if each.encode_name == key[:-1]), None)
        if field and cause.startswith("Invalid enum"):
            cause += f"; choose from {', '.join(field.type.__args__)}"
        raise FlopsanError(f"{where}: {f'`{key} is wrong. ' if key else ''}{cause}.") from None
