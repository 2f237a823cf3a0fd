"""Each way to install gives a flopsan that works outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
BUILD = "import sys; from setuptools import build_meta; print(getattr(build_meta, sys.argv[1])('dist'))"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def built(kind, source):
    if kind == "git":
        for words in (
            "init -q",
            "add .",
            "-c user.name=flopsan -c user.email= -c commit.gpgsign=false commit -qm all",
        ):
            run("git", *words.split(), cwd=source)
        return f"git+{source.as_uri()}"
    return source / "dist" / run(sys.executable, "-c", BUILD, f"build_{kind}", cwd=source).split()[-1]


@pytest.mark.parametrize(
    "kind", ["wheel", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sdist", "git"))]
)
def test_it_analyzes_the_example_and_writes_its_page(project, tmp_path_factory, kind):
    source, environment = (tmp_path_factory.mktemp(name) for name in ("source", "environment"))
    for name in ("flopsan", "parity"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # The dependencies are this environment's. Its .pth files, and so its own flopsan, are not.
    next(environment.glob("lib/*/site-packages")).joinpath("ours.pth").write_text(
        sysconfig.get_path("purelib")
    )
    python, variables = environment / "bin" / "python", {**os.environ, "PYTHONPATH": ""}
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--ignore-installed")
    run(python, "-m", "pip", "install", *flags, built(kind, source), env=variables, cwd=project.folder)
    assert str(environment) in run(
        python, "-c", "import flopsan; print(flopsan.__file__)", env=variables, cwd=project.folder
    )
    project.copy_example("gpt")
    page = run(
        environment / "bin" / "flopsan",
        "analyze",
        "train.py",
        "--steps",
        "4",
        "--format",
        "html",
        env=variables,
        cwd=project.folder,
    )
    assert "collector-in-loop" in page and "<canvas" in page
