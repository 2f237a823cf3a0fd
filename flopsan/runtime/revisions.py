"""The two sides of an edit, by plumbing that leaves the checkout, index and stash as they are."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from flopsan.errors import FlopsanError
from flopsan.runtime import git

MOST_BYTES = 64 << 20  # of a changed file; a larger one is data, and both sides get it as it is
Files = dict[str, bytes]  # by path in the project; a file that is not there is empty


def _names(output: bytes) -> list[str]:
    return [os.fsdecode(each) for each in output.split(b"\0") if each]


def commit_of(root: Path, revision: str | None) -> str | None:
    """None where no revision was asked for, and git has none."""
    done = git.run(
        root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision or 'HEAD'}^{{commit}}"
    )
    if done.returncode and revision:
        raise FlopsanError(f"--base {revision} is no commit of a git repository at {root}.")
    return done.stdout.decode().strip() or None


def on_disk(root: Path, file: str) -> bytes:
    return (root / file).read_bytes() if (root / file).is_file() else b""


def changed_since(root: Path, commit: str) -> Files:
    """The tracked files that differ from a commit's, as the commit has them."""
    files = {}
    for file in _names(
        git.run(
            root, "diff-index", "--name-only", "--relative", "--ignore-submodules", "-z", commit, "--"
        ).stdout
    ):
        path = root / file
        if not path.is_symlink() and not (path.is_file() and path.stat().st_size > MOST_BYTES):
            before = git.run(root, "cat-file", "--filters", f"{commit}:./{file}").stdout
            if before != on_disk(root, file):
                files[file] = before
    return files


def untracked(root: Path) -> list[str]:
    return _names(git.run(root, "ls-files", "--others", "--exclude-standard", "-z", "--", "*.py").stdout)


def patched(root: Path, base: Files, path: Path) -> Files:
    """The files that a patch changes, once it is applied to the project with `base` over it."""
    try:
        patch = path.read_bytes()
    except OSError as error:
        raise FlopsanError(f"Cannot read {path}: {error.strerror}.") from None
    if patch.startswith((b"\xff\xfe", b"\xfe\xff")):  # as PowerShell's `>` writes it
        patch = patch.decode("utf-16", errors="replace").encode()
    patch, cause = patch.removeprefix(b"\xef\xbb\xbf"), b""
    # git names files from the top of the repository, and plain diff from where it ran.
    above = len(Path(os.fsdecode(git.run(root, "rev-parse", "--show-prefix").stdout.strip())).parts)
    for text in dict.fromkeys((patch, patch.replace(b"\r\n", b"\n").rstrip(b"\n") + b"\n")):
        for strip in dict.fromkeys((1, 1 + above, 0)):
            done, files = _applied(root, base, text, f"-p{strip}")
            if not done.returncode:
                return files
            cause = cause or done.stderr
    reason = " ".join(cause.decode(errors="replace").replace("error: ", "").split()[:40])
    raise FlopsanError(f"{path} does not apply to the original: {reason}.")


def _applied(root: Path, base: Files, patch: bytes, strip: str) -> tuple[git.Done, Files]:
    with tempfile.TemporaryDirectory(prefix="flopsan-") as name:
        folder, before = Path(name).resolve(), {}
        listed = (_apply(folder, patch, strip, "--numstat", "-z", *way).stdout for way in ((), ("-R",)))
        for file in {each.split("\t")[-1] for output in listed for each in _names(output)}:
            if (folder / file).resolve().is_relative_to(folder):
                before[file] = base[file] if file in base else on_disk(root, file)
                if before[file]:
                    (folder / file).parent.mkdir(parents=True, exist_ok=True)
                    (folder / file).write_bytes(before[file])
        done = _apply(folder, patch, strip, "--whitespace=nowarn")
        after = {file: b"" if (folder / file).is_symlink() else on_disk(folder, file) for file in before}
        return done, {file: text for file, text in after.items() if text != before[file]}


def _apply(folder: Path, patch: bytes, *options: str) -> git.Done:
    """Outside any repository."""
    environment = git.without_its_variables()
    environment["GIT_CEILING_DIRECTORIES"] = str(folder.parent)
    return git.run(folder, "apply", *options, given=patch, environment=environment)
