"""Proposals as a diff, and written to disk."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from flopsan.errors import FlopsanError
from flopsan.rewriters.engine import Proposal


def unified_diff(file: str, before: bytes, after: bytes) -> bytes:
    """A diff for `git apply` and `patch -p1`; empty if nothing differs."""
    # Only LF ends a line in a diff. `splitlines` would also break at a lone CR.
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, _label("a", file), _label("b", file))
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _label(side: str, file: str) -> bytes:
    name = os.fsencode(f"{side}/{Path(file).as_posix()}")
    escaped = b"".join(b"\\%03o" % byte if byte < 32 or byte in b'"\\' else bytes([byte]) for byte in name)
    if escaped != name:
        return b'"' + escaped + b'"'
    # `patch` ends a name at its first space unless a tab follows.
    return name + b"\t" if b" " in name else name


def apply_proposals(root: Path, proposals: Sequence[Proposal]) -> None:
    """Write every proposal or none. Each file is replaced in one step; a link to it stays a link."""
    targets: dict[Path, Proposal] = {}
    for proposal in proposals:
        if proposal.after != proposal.before:
            first = targets.setdefault((root / proposal.file).resolve(), proposal)
            if first.after != proposal.after:
                raise FlopsanError(
                    f"Two different rewrites of {proposal.file} were given. Apply one at a time."
                )

    staged: dict[Path, Path] = {}
    written: list[Path] = []
    try:
        for path, proposal in targets.items():
            if path.read_bytes() != proposal.before:
                raise FlopsanError(
                    f"{proposal.file} has changed since it was read, so nothing was written. "
                    "Run the command again."
                )
            if not os.access(path, os.W_OK):
                raise PermissionError(0, "the file is read-only")
            staged[path] = _stage(path, proposal.after)
        for path, proposal in targets.items():  # noqa: B007 (the handler names the proposal)
            os.replace(staged[path], path)
            written.append(path)
    except BaseException as error:
        for path in written:
            os.replace(_stage(path, targets[path].before), path)
        if isinstance(error, OSError):
            raise FlopsanError(
                f"Cannot write {proposal.file}: {error.strerror}. Nothing was changed."
            ) from error
        raise
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def _stage(path: Path, content: bytes) -> Path:
    """The content in a new file beside `path`, with its mode and, where allowed, its owner."""
    descriptor, name = tempfile.mkstemp(prefix=".flopsan-", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(descriptor)
        if hasattr(os, "chown"):
            with contextlib.suppress(PermissionError):
                os.chown(name, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, name)
    except BaseException:
        os.unlink(name)
        raise
    return Path(name)
