"""Reads the process tree. Standard library only, since the supervisor loads it too."""

from __future__ import annotations

import os


def _status(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat after the command's name: state, parent, and so on."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def descendants(pid: int) -> list[int]:
    """The live processes under `pid`. Empty on a system with no /proc."""
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if name.isdigit() and (status := _status(name)) and (status[0] != "Z" or status[17] != "1"):
            children.setdefault(int(status[1]), []).append(int(name))
    found = list(children.get(pid, ()))
    for each in found:
        found += children.get(each, ())
    return found


def cpu_seconds(pids: list[int]) -> float:
    """The processor time used by these processes and their finished children."""
    ticks = sum(int(field) for pid in pids for field in _status(pid)[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")
