"""The plugin's manifests, and every command of its skills."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import flopsan

REPOSITORY = Path(__file__).parents[2]
JOB = """
import gc, sys, torch
model = torch.nn.Linear(8, 8).requires_grad_(False)
gc.freeze()
kept = [[] for _ in range(200_000)]
for step in range(10_000):
    model(torch.ones(int(sys.argv[-1]), 8))
    gc.collect()
"""


def read(name):
    return json.loads((REPOSITORY / name).read_text())


def test_the_manifests_agree_and_name_what_is_there():
    claude, codex = (read(f".{each}-plugin/plugin.json") for each in ("claude", "codex"))
    assert claude.items() <= codex.items() and claude["version"] == flopsan.__version__
    assert (REPOSITORY / codex["skills"]).is_dir()
    (server,) = read(codex["mcpServers"])["mcpServers"].values()
    assert [server["command"], *server["args"]] == ["flopsan", "mcp"]
    for name in (".claude-plugin/marketplace.json", ".agents/plugins/marketplace.json"):
        assert [each["name"] for each in read(name)["plugins"]] == [claude["name"]]


class Skill:
    """Runs a skill's commands in their order, with the words in capitals filled in."""

    def __init__(self, name, project, **words):
        text = (REPOSITORY / "skills" / name / "SKILL.md").read_text()
        assert re.match(rf"---\nname: {name}\ndescription: [^\n:]+\n---\n", text)
        blocks = re.findall(r"(?s)```sh\n(.*?)```", text)
        self.left = [line.strip() for block in blocks for line in block.splitlines() if line.strip()]
        assert not re.search(r"`(flopsan|git) [a-z]", text), "a command outside a block is not run"
        self._project, self.words = project, words

    def run(self, start, status=0):
        line = re.sub(r"\b[A-Z]{2,}\b", lambda word: self.words.get(word[0], word[0]), self.left.pop(0))
        assert line.startswith(start)
        output = shell(self._project, line, status)
        return json.loads(output) if "--format agent" in line else output


def shell(project, line, status=0):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        line, shell=True, cwd=project.folder, env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stdout


@pytest.fixture
def repository(project):
    project.write("train.py", JOB)
    project.write("flopsan.toml", 'command = "train.py 2"\nselect = ["collector-in-loop"]')
    shell(project, "git init -q && git config user.name flopsan && git config user.email ''")
    shell(project, "git config commit.gpgsign false && git add . && git commit -qm original")
    return project


def test_the_init_skill(repository):
    words = {
        "SCRIPT": "train.py",
        "ARGS": "2",
        "GOAL": "run",
        "TIME": "'6 h'",
        "LEVEL": "exact",
        "VARIANT": "7",
    }
    skill = Skill("init", repository, **words)
    skill.run("flopsan init")
    assert "--diff-lines" in skill.run("flopsan init --help")
    skill.run("git add")
    skill.run("git commit")
    assert 'variants = ["7"]' in shell(repository, "git show HEAD:flopsan.toml") and not skill.left


@pytest.mark.slow
def test_the_diagnose_skill(repository):
    shell(repository, f"python {REPOSITORY / 'examples/traces/synthetic.py'} traces")
    trace = next((repository.folder / "traces").glob("*.json"))
    skill = Skill("diagnose", repository, SCRIPT="train.py", ARGS="2", TRACE=str(trace))
    assert skill.run("flopsan analyze")["findings"][0]["rule"] == "collector-in-loop"
    skill.left.insert(0, skill.left.pop(1))  # the trace first, so that the job's run is the latest
    assert skill.run("flopsan analyze /")["devices"]
    skill.words["ID"] = skill.run("flopsan analyze train.py")["findings"][0]["id"]
    assert skill.run("flopsan check", status=1)["findings"]
    assert skill.run("flopsan graph")["nodes"]
    for start, shown in (("brief", "gc.collect"), ("view", "train.py"), ("query", "aten::")):
        assert shown in skill.run(f"flopsan {start}")
    assert not skill.left


@pytest.mark.slow
def test_the_optimize_skill(repository):
    """A collection is hundreds of times the rest of the step, so no machine changes a verdict."""
    start = shell(repository, "git rev-parse HEAD").strip()
    skill = Skill("optimize", repository, BRANCH="faster", MESSAGE="'Collect no garbage'", START=start)
    assert skill.run("git status") == ""
    result = skill.run("flopsan optimize")
    assert [(each["rewrite"], each["kept"]) for each in result["candidates"]] == [("drop-collector", True)]
    skill.run("git switch")
    assert "gc.collect" not in (repository.folder / "train.py").read_text()

    shell(repository, f"git reset -q --hard {start}")  # so that there is a finding to fix by hand
    skill.words["ID"] = skill.run("flopsan analyze")["findings"][0]["id"]
    assert "drop-collector: faster" in skill.run("flopsan brief")
    repository.write("edit.patch", skill.run("flopsan fix")["diff"])
    shell(repository, "git apply edit.patch")
    assert skill.run("flopsan verify")["verdict"] == "faster"
    skill.run("git commit")
    repository.write("train.py", "a wrong edit")
    skill.run("git restore")
    assert skill.run("flopsan verify --base")["verdict"] == "faster" and not skill.left
