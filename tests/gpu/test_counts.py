"""The virtual GPU's counts, against the profiler's and torch's own warnings on a real one."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
from cuda_cases import CASES, prepare
from torch.profiler import ProfilerActivity, profile

from flopsan import api

pytestmark = pytest.mark.gpu

TRACED = """
import runpy, sys, torch
trace, sys.argv = sys.argv[1], sys.argv[2:]
sys.path.insert(0, ".")
with torch.profiler.profile(with_stack=False, record_shapes=True) as profiler:
    runpy.run_path(sys.argv[0], run_name="__main__")
profiler.export_chrome_trace(trace)
"""


@pytest.mark.parametrize("name", CASES)
def test_the_profiler_shows_the_copies_that_are_counted(name, tmp_path):
    case = CASES[name]
    prepare(case)()  # a library's first call makes copies of its own
    run = prepare(case)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    copies = [each for each in events if each.get("cat") == "gpu_memcpy"]
    for way, count, size_bytes in (
        ("HtoD", case.uploads, case.upload_bytes),
        ("DtoH", case.downloads, case.download_bytes),
    ):
        sizes = [each["args"]["bytes"] for each in copies if way in each["name"]]
        assert len(sizes) == count, way
        assert size_bytes in (None, sum(sizes)), way


@pytest.mark.parametrize("name", CASES)
def test_torch_warns_of_the_syncs_that_are_counted(name):
    run = prepare(CASES[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == CASES[name].warned


@pytest.mark.parametrize(
    ("example", "command"),
    [("pipeline", ["serve.py", "--requests", "4"]), ("finetune", ["train.py", "--clips", "24"])],
)
def test_a_small_trace_of_each_example_is_kept_and_read(project, report_folder, example, command):
    project.copy_example(example)
    trace = report_folder / f"{example}.json.gz"
    subprocess.run([sys.executable, "-c", TRACED, trace, *command], cwd=project.folder, check=True)
    (device,) = api.analyze(trace, cwd=project.folder).summary.devices
    assert 0 < device.busy_ns <= device.span_ns
