"""The calls that a job makes. What only recording needs is imported on first use, so that off is free."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ._process import Process
from ._tolerance import Tolerance


class _State:
    def __init__(self) -> None:
        self.enabled: bool | None = None
        self.tolerance = Tolerance()
        self.process = Process()
        # Jobs change directory, and a relative PARITY_OUT means the one that they started in.
        self.first_out = os.environ.get("PARITY_OUT", "")
        self.first_folder = os.getcwd() if self.first_out and not os.path.isabs(self.first_out) else ""
        self.begin()

    def begin(self) -> None:
        self.lock = threading.RLock()
        self.records: list[dict[str, Any]] = []
        self.flushed = 0
        self.exit_hooked = False
        self.exited = False

    def forked(self) -> None:
        self.begin()
        self.process.note_fork()


_state = _State()


def enabled() -> bool:
    """True with PARITY=1, unless `set_enabled` says otherwise."""
    return os.environ.get("PARITY", "").strip() == "1" if _state.enabled is None else _state.enabled


def set_enabled(on: bool | None = True) -> None:
    """Turn recording on or off whatever PARITY says. None follows PARITY again."""
    _state.enabled = None if on is None else bool(on)


def set_default_tolerance(
    rtol: Any = None, atol: float | None = None, note: str | None = None, *, tolerance: Any = None
) -> None:
    """Set the tolerance of later records. Parts left out return to rtol 0 and atol 1e-12."""
    if isinstance(rtol, dict) or hasattr(rtol, "rtol") or hasattr(rtol, "atol"):
        rtol, tolerance = None, rtol
    _state.tolerance = Tolerance().updated_from(tolerance).updated(rtol, atol, note)


def record(
    tag: str,
    value: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    note: str | None = None,
    tolerance: Any = None,
) -> None:
    """Keep a snapshot of `value` under `tag`, which must be unique in the run."""
    if not enabled():
        return
    from ._snapshot import snapshot

    limits = _state.tolerance.updated_from(tolerance).updated(rtol, atol, note)
    entry = {"tag": str(tag), "value": snapshot(value), "error_tolerance": limits._asdict()}
    with _state.lock:
        _state.records.append(entry)
        _state.process.note_rank()
        _hook_child_exit()


def record_lazy(
    tag: str,
    fn: Callable[[], Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    note: str | None = None,
    tolerance: Any = None,
) -> None:
    """Record `fn()`, which is called at once if recording is on, and never if it is off."""
    if enabled():
        record(tag, fn(), rtol=rtol, atol=atol, note=note, tolerance=tolerance)


def flush(path: str | os.PathLike[str] | None = None) -> str | None:
    """Write every record so far to `path` or PARITY_OUT. Returns the file, or None if none was written."""
    if not (_state.records or enabled()) or (path is None and _state.process.is_worker()):
        return None
    from ._snapshot import resolve
    from ._writing import destination, write

    with _state.lock:
        file = destination(_out() if path is None else os.fspath(path), _state.process.rank())
        for entry in _state.records[_state.flushed :]:
            entry["value"] = resolve(entry["value"])
        write(file, _state.records)
        _state.flushed = len(_state.records)
    return str(file)


def reset() -> None:
    """Forget the records. The switch and the default tolerance stay as they are."""
    with _state.lock:
        _state.records, _state.flushed = [], 0


def _out() -> str:
    out = os.path.expanduser(os.environ.get("PARITY_OUT", ""))
    return os.path.join(_state.first_folder, out) if out and out == _state.first_out else out or os.curdir


def _hook_child_exit() -> None:
    """multiprocessing's forked children skip atexit, but run its finalizers."""
    if not _state.exit_hooked and "multiprocessing" in sys.modules and _state.process.is_child():
        from multiprocessing.util import Finalize

        _state.exit_hooked = True
        Finalize(None, _at_exit, exitpriority=0)


def _at_exit() -> None:
    # A launcher or a comparison may inherit PARITY=1, and must not replace a record with an empty one.
    if _state.exited or not _state.records:
        return
    _state.exited = True
    unsaved = len(_state.records) - _state.flushed
    if not _state.process.owns_file():
        if unsaved:
            _say("records made in a child process are dropped; call parity.flush(path) there to keep them")
    elif unsaved or os.environ.get("PARITY_OUT"):
        try:
            flush()
        except (OSError, RuntimeError, ValueError) as error:
            _say(f"the records were not written to {_out()}: {error}")


def _say(sentence: str) -> None:
    print(f"parity: {sentence}.", file=sys.stderr)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_state.process.note_rank, after_in_child=_state.forked)
