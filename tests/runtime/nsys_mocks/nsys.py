"""A mock of `nsys profile`, `stop` and `export`. Its report is an export, with a kernel for each product."""

import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

TEMP = Path(os.environ.get("TMPDIR", "."))
FAULT = os.environ.get("MOCK_NSYS_FAULT")
TABLES = """
CREATE TABLE NVTX_EVENTS (start, end, eventType, text, globalTid);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, globalPid, correlationId, shortName, deviceId, streamId);
CREATE TABLE StringIds (id, value);
INSERT INTO StringIds VALUES (1, 'cudaLaunchKernel_v7000'), (2, 'sm90_xmma_gemm');
"""


def write_report(options):
    log = [json.loads(line) for line in (TEMP / "nvtx.log").read_text().split("\n")[:-1]]
    log = list(itertools.dropwhile(lambda row: row[1] != options["--nvtx-capture"], log))
    report = Path(f"{options['--output']}.nsys-rep")
    if not log or report.exists() or FAULT == "report":
        return
    ranges, pushed = [], {}
    for call, text, time_ns, pid, tid in log[len(log) // 2 if FAULT == "events" else 0 :]:
        if call != "RangePop":
            ranges.append([time_ns - log[0][2], None, 34 if call == "MarkA" else 59, text, pid << 24 | tid])
        if call == "RangePushA":
            pushed.setdefault(tid, []).append(ranges[-1])
        elif call == "RangePop" and pushed.get(tid):
            pushed[tid].pop()[1] = time_ns - log[0][2]
    database = sqlite3.connect(report)
    database.executescript(TABLES)
    database.execute("INSERT INTO StringIds VALUES (3, ?)", [str(os.environ)])
    database.executemany("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?, ?)", ranges)
    for number, (start, end, _, text, owner) in enumerate(ranges):
        if text.startswith("aten::addmm"):
            call, kernel = (start + 1, start + 2, owner, number), (start + 3, end, owner, number)
            database.execute("INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (?, ?, ?, ?, 1)", call)
            database.execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?, ?, ?, ?, 2, 0, 7)", kernel)
    database.commit()


def main(verb, *words):
    flags = list(itertools.takewhile(lambda word: word.startswith("--"), words))
    options, rest = dict(flag.split("=", 1) for flag in flags), words[len(flags) :]
    if verb == FAULT:
        sys.exit(f"The mock was told to fail at {verb}.")
    if verb == "export":
        shutil.copy(*rest, options["--output"])
    elif verb == "stop":
        write_report(json.loads((TEMP / options["--session"]).read_text()))
    else:
        Path(__file__).with_name("config").touch()  # the real one writes where the job may not
        (TEMP / options["--session-new"]).write_text(json.dumps(options))
        (TEMP / "nvtx.log").touch()
        status = subprocess.call(rest, env={**os.environ, "MOCK_NVTX_LOG": str(TEMP / "nvtx.log")})
        write_report(options)
        sys.exit(status)


main(*sys.argv[1:])
