"""Keeps a rule's mistakes from the command that runs it."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from flopsan.rules.rule import Rule


@contextlib.contextmanager
def contained(rule: Rule, warn: Callable[[str], object], where: str = "") -> Iterator[None]:
    """What the rule raises becomes a warning, and what it prints does not join a command's JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}{_own_line(rule, error)}"
        warn(f"The rule {rule.name} failed{where and f' on {where}'}: {cause}.")


def _own_line(rule: Rule, error: BaseException) -> str:
    sides = (rule.check, rule.find, rule.modelled, rule.across and rule.across.note)
    files = {getattr(getattr(side, "__code__", None), "co_filename", "") for side in sides}
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename in files]
    return f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
