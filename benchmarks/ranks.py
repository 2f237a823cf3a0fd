"""Is a straggler found among 256 ranks, in linear time, with the coordinating process under 1 GB?

Usage: python benchmarks/ranks.py [RANKS]...

The ranks are copies of the two real ones in two_ranks, each on a clock of its own. Once a step one rank's
host stalls while its GPU is idle, and every other rank's next collective lasts that much longer.
"""

import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "shared" / "traces" / "kineto" / "two_ranks"
LAG_US = 300_000
COORDINATOR = """
import json, sys
from flopsan import api
result = api.analyze(sys.argv[1]).to_json()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([result["findings"][0], len(result["ranks"]), int(peak.split()[1]) * 1024]))
"""


def free_moment(kernels, start, end):
    """One at which none of these kernels runs."""
    moments = range(int(start) + 1, int(end), 50)
    return next(
        at for at in moments if not any(each["ts"] <= at <= each["ts"] + each["dur"] for each in kernels)
    )


def planted(trace, is_late):
    events = [dict(each) for each in trace["traceEvents"]]
    kernels = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    steps = [each for each in events if each.get("name", "").startswith("ProfilerStep#")]
    for step in sorted(steps, key=lambda each: each["ts"]):
        own = [each for each in kernels if "nccl" in each["name"] and each["ts"] > step["ts"]]
        first = min(own, key=lambda each: each["ts"])
        if is_late:
            at = free_moment(kernels, step["ts"], first["ts"])
        else:
            others = [each for each in kernels if each is not first]
            at = free_moment(others, first["ts"], first["ts"] + first["dur"])
        for each in events:
            if each["ts"] > at:
                each["ts"] += LAG_US
            elif each["ts"] + each.get("dur", 0) > at:
                each["dur"] += LAG_US
        stall = {"cat": "python_function", "name": "data.py(8): augment", "ts": at, "dur": LAG_US, "args": {}}
        events += [{**step, **stall}] * is_late
    return events


def write_ranks(folder, count, late):
    traces = [json.loads(gzip.decompress(path.read_bytes())) for path in sorted(SOURCE.iterdir())]
    usual = [planted(each, False) for each in traces]
    for rank in range(count):
        trace = traces[rank % 2]
        events = planted(trace, True) if rank == late else usual[rank % 2]
        skewed = [{**each, "ts": each["ts"] + rank * 7919 % 101 * 1_000_000} for each in events]
        document = {**trace, "distributedInfo": {"rank": rank, "world_size": count}, "traceEvents": skewed}
        (folder / f"rank-{rank}.json.gz").write_bytes(gzip.compress(json.dumps(document).encode(), 1))


def main(counts):
    if not SOURCE.is_dir():
        sys.exit("The recorded traces are not in ../shared/traces.")
    for count in counts:
        late = count * 2 // 3
        with tempfile.TemporaryDirectory() as folder:
            write_ranks(Path(folder), count, late)
            start = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-c", COORDINATOR, folder], cwd=folder)
            seconds = time.perf_counter() - start
        first, read, peak_bytes = json.loads(output)
        found = (first["rule"], first["ranks"], first["file"], read) == (
            "straggler",
            [late],
            "data.py",
            count,
        )
        outcome = "is first, at its line" if found else f"was MISSED: {first}"
        print(
            f"{count:4} ranks: {seconds:5.1f} s, {1000 * seconds / count:4.0f} ms a rank, coordinator "
            f"{peak_bytes / 1e6:.0f} MB, the straggler {outcome}",
            flush=True,
        )


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [32, 64, 128, 256])
