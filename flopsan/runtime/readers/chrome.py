"""Reads a torch.profiler Chrome trace."""

from __future__ import annotations

import gzip
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from flopsan.errors import FlopsanError
from flopsan.runtime.readers.trace import Advance, Gpu, Trace, no_advance
from flopsan.runtime.schema import DEVICE_KINDS, Events, Memory
from flopsan.runtime.table import NONE

KINDS = {
    **dict.fromkeys(("cpu_op", "operator"), "op"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), "runtime"),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), "copy"),
    **dict.fromkeys(("gpu_memset", "memset"), "memset"),
    "user_annotation": "annotation",
    "kernel": "kernel",
    "python_function": "function",
    "overhead": "overhead",
}
_ANNOTATIONS = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)", "DistributedDataParallel.")
_COLUMNS = (
    *("kind", "name", "start_ns", "duration_ns", "thread", "device", "stream"),
    *("correlation", "sequence", "size_bytes", "shapes", "dtypes", "scalars", "call_stack"),
)


def _content(path: Path) -> bytes:
    data = path.read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def looks_like_chrome(path: Path) -> bool:
    return b'"ph"' in _content(path)


def read_chrome(path: Path, advance: Advance = no_advance) -> Trace:
    try:
        whole = json.loads(_content(path), parse_float=Decimal)
    except (OSError, EOFError, ValueError) as error:
        raise FlopsanError(f"Cannot read the trace {path}: {error}.") from None
    whole = whole if isinstance(whole, dict) else {"traceEvents": whole}
    base_ns = whole.get("baseTimeNanoseconds", 0)
    rows: list[Any] = []
    memory: list[Any] = []
    for event in whole["traceEvents"]:
        args, name = event.get("args") or {}, event.get("name", "")
        if name == "[memory]":
            device = args["Device Id"] if args["Device Type"] else NONE
            totals = args.get("Total Allocated", NONE), args.get("Total Reserved", NONE)
            memory.append((int(event["ts"] * 1000) + base_ns, device, *totals))
        kind = KINDS.get(event.get("cat", "").lower())
        if kind is None or event["ph"] != "X":
            continue
        if kind == "op" and name.startswith((*_ANNOTATIONS, "nccl:", "gloo:")):
            kind = "annotation"
        texts = [args.get(key) for key in ("Input Dims", "Input type", "Concrete Inputs")]
        rows.append(
            (
                *(kind, re.sub(r" at 0x[0-9a-f]+", "", name)),
                *(int(event["ts"] * 1000) + base_ns, int(event["dur"] * 1000)),
                NONE if kind in DEVICE_KINDS else int(event["tid"]) % 2**31,
                *(args.get(key, NONE) for key in ("device", "stream", "correlation")),
                *(args.get("Sequence number", NONE), args.get("bytes", NONE)),
                *("" if each is None else json.dumps(each) for each in texts),
                args.get("Call stack", ""),
            )
        )
    advance(1.0)
    gpus = {
        each["id"]: Gpu(each["name"], each["totalGlobalMem"]) for each in whole.get("deviceProperties", ())
    }
    rank = whole.get("distributedInfo", {}).get("rank")
    return Trace(rank, Events.from_rows(rows, _COLUMNS), Memory.from_rows(memory), gpus)
