import os
import shutil
import subprocess

import pytest

from flopsan.errors import FlopsanError
from flopsan.rewriters.engine import Proposal
from flopsan.rewriters.patch import apply_proposals, finish_applying, unified_diff


@pytest.mark.parametrize("command", [["git", "apply"], ["patch", "-p1"]])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.py", b"a\nb\n", b"a\nc\n"),
        ("two words.py", b"a\r\nb\r\n", b"a\r\nc\r\n"),
        ("modèle.py", b"a\n\xe9", b"c\n\xe9"),
        ('say "a".py', b"a\rb\n\fc", b"a\rb\n\fd"),
    ],
)
def test_the_usual_tools_take_the_diff(tmp_path, command, name, before, after):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    (tmp_path / name).write_bytes(before)
    subprocess.run(command, input=unified_diff(name, before, after), cwd=tmp_path, check=True)
    assert (tmp_path / name).read_bytes() == after


def proposals(root, *names):
    for name in names:
        (root / name).write_bytes(b"old")
    return [Proposal(name, b"old", b"new", (), ()) for name in names]


def contents(root):
    return {path.name: path.read_bytes() for path in root.iterdir()}


def test_mode_and_links_are_kept(tmp_path):
    (tmp_path / "link.py").symlink_to("real.py")
    wanted = proposals(tmp_path, "link.py", "real.py")
    (tmp_path / "real.py").chmod(0o750)
    apply_proposals(tmp_path, wanted)
    assert contents(tmp_path) == {"link.py": b"new", "real.py": b"new"}
    assert (tmp_path / "link.py").is_symlink()
    assert (tmp_path / "real.py").stat().st_mode & 0o777 == 0o750


def test_nothing_is_written_if_one_file_has_changed(tmp_path):
    wanted = proposals(tmp_path, "a.py", "b.py")
    (tmp_path / "b.py").write_bytes(b"edited")
    with pytest.raises(FlopsanError, match=r"b\.py has changed"):
        apply_proposals(tmp_path, wanted)
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"edited"}


def test_a_failure_half_way_restores_the_files_already_written(tmp_path, monkeypatch):
    wanted = proposals(tmp_path, "a.py", "b.py")
    replace = os.replace

    def fail_on_b(source, target):
        if target.name == "b.py":
            raise OSError(5, "Input/output error")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_on_b)
    with pytest.raises(FlopsanError, match=r"Cannot write b\.py"):
        apply_proposals(tmp_path, wanted)
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"old"}


def test_after_a_kill_between_two_files_the_next_command_writes_the_rest(tmp_path, monkeypatch):
    wanted, replace, left = proposals(tmp_path, "a.py", "b.py"), os.replace, {}

    def look_before_b(source, target):
        if target.name == "b.py":
            left.update(contents(tmp_path))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", look_before_b)
        apply_proposals(tmp_path, wanted)
    for name, data in left.items():
        (tmp_path / name).write_bytes(data)
    assert (left["a.py"], left["b.py"]) == (b"new", b"old")
    finish_applying(tmp_path)
    assert contents(tmp_path) == {"a.py": b"new", "b.py": b"new"}
