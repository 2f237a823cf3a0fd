import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import parity


@pytest.fixture(autouse=True)
def clean_parity(monkeypatch, tmp_path):
    for name in ("PARITY", "PARITY_OUT", "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    yield
    parity.reset()
    parity.set_enabled(None)
    parity.set_default_tolerance()


@pytest.fixture
def recorded():
    """Records one value, and returns the list that was written."""

    def run(value, **options):
        parity.set_enabled(True)
        parity.reset()
        parity.record("x", value, **options)
        return json.loads(Path(parity.flush("recorded.json")).read_text())

    return run


@pytest.fixture
def records():
    """Builds a run from tags and values, and saves it if given a path."""

    def build(path=None, rtol=0, atol=1e-12, **values):
        limits = {"rtol": rtol, "atol": atol, "note": ""}
        found = [{"tag": tag, "value": value, "error_tolerance": limits} for tag, value in values.items()]
        if path:
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_text(json.dumps(found))
        return found

    return build


@pytest.fixture
def job():
    """Runs a script with recording on, and returns the tags of each file that it left."""

    def run(source, **variables):
        Path("job.py").write_text("import os, sys, parity\n" + textwrap.dedent(source))
        environment = {**os.environ, "PARITY": "1", "PARITY_OUT": "out.json", **variables}
        done = subprocess.run([sys.executable, "job.py"], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {file.name: [r["tag"] for r in json.loads(file.read_text())] for file in Path().glob("*.json")}

    return run
