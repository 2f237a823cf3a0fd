"""Reads a torch.profiler Chrome trace into the events table."""

from __future__ import annotations

import gzip
import re
from pathlib import Path

import msgspec
import pandas as pd

from flopsan.errors import FlopsanError
from flopsan.runtime.frames import DEVICE_KINDS, EVENTS, NONE, table

KINDS = {
    "cpu_op": "op",
    "Operator": "op",
    "user_annotation": "annotation",
    "cuda_runtime": "runtime",
    "cuda_driver": "runtime",
    "Runtime": "runtime",
    "kernel": "kernel",
    "Kernel": "kernel",
    "gpu_memcpy": "copy",
    "Memcpy": "copy",
    "gpu_memset": "memset",
    "Memset": "memset",
}
# Older versions of torch file these ranges among the ops.
_ANNOTATIONS = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)", "DistributedDataParallel.")
_COLUMNS = (
    *("kind", "name", "start_ns", "duration_ns", "thread", "device", "stream"),
    *("correlation", "sequence", "size_bytes", "shapes", "dtypes", "scalars"),
)
_ABSENT = msgspec.Raw(b"")


class _Arguments(msgspec.Struct, gc=False):
    shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    dtypes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    scalars: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")
    sequence: int = msgspec.field(default=NONE, name="Sequence number")
    memory_device: int = msgspec.field(default=NONE, name="Device Id")
    allocated: int = msgspec.field(default=NONE, name="Total Allocated")
    correlation: int = NONE
    device: int = NONE
    stream: int | str = NONE
    bytes: int | str = NONE


class _Event(msgspec.Struct, gc=False):
    name: str = ""
    cat: str = ""
    ph: str = ""
    tid: int | str = 0
    ts: msgspec.Raw = _ABSENT  # epoch microseconds with three decimals do not fit a float
    dur: float = 0.0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Trace(msgspec.Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")


_arguments = msgspec.json.Decoder(_Arguments).decode


def read_trace(path: Path) -> pd.DataFrame:
    """The host, device and memory events of a trace, on the trace's own clock."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        events = msgspec.json.decode(data, type=_Trace).events
    except (OSError, EOFError, UnicodeError, msgspec.DecodeError) as error:
        raise FlopsanError(f"Cannot read the trace {path}: {error}.") from None
    texts: dict[bytes, str] = {}

    def text(raw: msgspec.Raw) -> str:
        key = bytes(raw)
        if key not in texts:  # in one spelling, however the trace was laid out
            texts[key] = msgspec.json.format(key, indent=0).decode(errors="replace") if key else ""
        return texts[key]

    rows = []
    for event in events:
        kind = KINDS.get(event.cat) if event.ph == "X" else "memory" if event.name == "[memory]" else None
        if kind is None:
            continue
        args = _arguments(event.args)
        if kind == "op" and event.name.startswith(_ANNOTATIONS):
            kind = "annotation"
        device, size = (args.memory_device, args.allocated) if kind == "memory" else (args.device, args.bytes)
        rows.append(
            (
                *(kind, event.name, _nanoseconds(event.ts), max(0, round(event.dur * 1000))),
                NONE if kind in DEVICE_KINDS else _number(event.tid),
                *(device, _number(args.stream), args.correlation, args.sequence, _number(size)),
                *(text(args.shapes), text(args.dtypes), text(args.scalars)),
            )
        )
    return table(EVENTS, rows, _COLUMNS)


def _nanoseconds(microseconds: msgspec.Raw) -> int:
    whole, _, fraction = bytes(microseconds).partition(b".")
    return int(whole + fraction[:3].ljust(3, b"0"))


def _number(value: int | str) -> int:
    if isinstance(value, int):
        return value if abs(value) < 2**63 else value % 2**63
    digits = re.search(r"\d+", value)
    return int(digits[0]) % 2**63 if digits else NONE
