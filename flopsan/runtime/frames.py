"""The tables of a run. docs/store.md describes every column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

SCHEMA_VERSION = 1
NONE = -1  # in an integer column: does not apply, or not known. In a text column that is "".

_INT, _TEXT = pa.int64(), pa.string()

EVENTS = pa.schema(
    [
        ("id", _INT),
        ("rank", _INT),
        ("kind", _TEXT),
        ("name", _TEXT),
        ("start_ns", _INT),
        ("duration_ns", _INT),
        ("thread", _INT),
        ("device", _INT),
        ("stream", _INT),
        ("correlation", _INT),
        ("sequence", _INT),
        ("size_bytes", _INT),
        ("shapes", _TEXT),
        ("dtypes", _TEXT),
        ("scalars", _TEXT),
        # The join fills in the rest.
        ("parent", _INT),
        ("op", _INT),
        ("forward_op", _INT),
        ("step", _INT),
        ("phase", _TEXT),
        ("module", _TEXT),
        ("stack", _INT),
        ("file", _TEXT),
        ("line", _INT),
        ("flops", _INT),
    ]
)
STEPS = pa.schema(
    [
        ("rank", _INT),
        ("step", _INT),
        ("role", _TEXT),
        ("start_ns", _INT),
        ("duration_ns", _INT),
        ("batch", _INT),
        ("shapes", _TEXT),
    ]
)
STACKS = pa.schema(
    [("id", _INT), ("caller", _INT), ("file", _TEXT), ("line", _INT), ("function", _TEXT), ("hits", _INT)]
)
SAMPLES = pa.schema(
    [
        ("rank", _INT),
        ("step", _INT),
        ("stack", _INT),
        ("phase", _TEXT),
        ("callee", _TEXT),
        ("leaf", _TEXT),
        ("duration_ns", _INT),
        ("calls", _INT),
    ]
)
TABLES = {"events": EVENTS, "steps": STEPS, "stacks": STACKS, "samples": SAMPLES}

HOST_KINDS = ("op", "annotation", "runtime")
DEVICE_KINDS = ("kernel", "copy", "memset")


def table(schema: Any, rows: Sequence[Sequence[Any]], columns: Sequence[str] | None = None) -> pd.DataFrame:
    """`rows`, which hold `columns`, as a table with all of the schema's columns."""
    given = dict(zip(columns or schema.names, zip(*rows, strict=True), strict=False))
    return pd.DataFrame(
        {
            field.name: pd.Series(
                given.get(field.name, NONE if field.type == _INT else ""),
                index=range(len(rows)),
                dtype="int64" if field.type == _INT else object,
            )
            for field in schema
        }
    )
