"""With FLOPSAN_GPU_REPORT naming a folder, the tests here leave a short report and their traces in it."""

import os
import platform
from pathlib import Path

import pytest

REPORT = os.environ.get("FLOPSAN_GPU_REPORT")
outcomes = []


@pytest.fixture
def report_folder(tmp_path):
    folder = Path(REPORT).resolve() if REPORT else tmp_path
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def pytest_runtest_logreport(report):
    if REPORT and "gpu" in report.keywords and (report.when == "call" or not report.passed):
        outcomes.append(report)


def pytest_sessionfinish():
    if not outcomes:
        return
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    lines = [
        "# GPU check\n",
        f"{gpu}, CUDA {torch.version.cuda}, torch {torch.__version__}, Python {platform.python_version()}.",
        f"{sum(each.passed for each in outcomes)} of {len(outcomes)} tests passed, "
        f"in {sum(each.duration for each in outcomes):.0f} s.\n",
    ]
    for each in outcomes:
        figures = "; ".join(f"{name}: {value}" for name, value in each.user_properties)
        if figures or not each.passed:
            lines.append(f"- {each.outcome}: `{each.nodeid.rpartition('::')[2]}` {figures}")
        if each.failed:
            lines += [f"      {line}" for line in ["", *each.longreprtext.splitlines()[-12:]]]
    Path(REPORT).mkdir(parents=True, exist_ok=True)
    Path(REPORT, "report.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
