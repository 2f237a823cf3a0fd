"""Makes commits on a new branch, by plumbing that leaves the checkout, index and HEAD as they are."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from flopsan.errors import FlopsanError
from flopsan.runtime import git

Commit = tuple[str, Mapping[str, bytes]]  # a message, and whole files by their path in the project


def _git(root: Path, *arguments: str, given: bytes = b"", **variables: str) -> str:
    done = git.run(
        root, *arguments, given=given, environment={**os.environ, "GIT_LITERAL_PATHSPECS": "1", **variables}
    )
    if done.returncode:
        raise FlopsanError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")


def _succeeds(root: Path, *arguments: str) -> bool:
    return not git.run(root, *arguments).returncode


def check_branch(root: Path, name: str) -> None:
    """Before any work, so that minutes of it do not end in a bad name."""
    if not _succeeds(root, "rev-parse", "--verify", "HEAD^{commit}"):
        raise FlopsanError(f"--branch needs a git repository with a commit, and {root} is not in one.")
    if (
        name.startswith("-")
        or name == "HEAD"
        or not _succeeds(root, "check-ref-format", f"refs/heads/{name}")
    ):
        raise FlopsanError(f"git does not allow {name!r} as the name of a branch.")
    for other in _git(root, "for-each-ref", "--format=%(refname:strip=2)", "refs/heads").splitlines():
        if f"{other}/".startswith(f"{name}/") or name.startswith(f"{other}/"):
            raise FlopsanError(f"There is already a branch {other}. Give --branch another name.")


def write_branch(root: Path, name: str, commits: Sequence[Commit]) -> list[str | None]:
    """On top of HEAD. Returns each commit's hash, or None for one that changed nothing."""
    identity = {}
    if not (_succeeds(root, "var", "GIT_AUTHOR_IDENT") and _succeeds(root, "var", "GIT_COMMITTER_IDENT")):
        for role in ("AUTHOR", "COMMITTER"):
            identity.update({f"GIT_{role}_NAME": "flopsan", f"GIT_{role}_EMAIL": ""})
    prefix, parent = _git(root, "rev-parse", "--show-prefix"), _git(root, "rev-parse", "HEAD")
    hashes: list[str | None] = []
    with tempfile.TemporaryDirectory(prefix="flopsan-") as folder:
        index = str(Path(folder) / "index")
        _git(root, "read-tree", parent, GIT_INDEX_FILE=index)
        for message, files in commits:
            for file, data in files.items():
                mode = _git(root, "ls-tree", parent, "--", file).partition(" ")[0] or "100644"
                blob = _git(root, "hash-object", "-w", "--stdin", f"--path={file}", given=data)
                entry = os.fsencode(f"{mode} {blob}\t{prefix}{file}\0")
                _git(root, "update-index", "-z", "--index-info", given=entry, GIT_INDEX_FILE=index)
            tree = _git(root, "write-tree", GIT_INDEX_FILE=index)
            if tree == _git(root, "rev-parse", f"{parent}^{{tree}}"):
                hashes.append(None)
                continue
            parent = _git(
                root, "commit-tree", tree, "-p", parent, given=message.encode(errors="replace"), **identity
            )
            hashes.append(parent)
    _git(root, "update-ref", f"refs/heads/{name}", parent, "", given=b"", **identity)
    return hashes
