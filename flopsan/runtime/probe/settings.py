"""Where the job made the choices that rules point at: its optimizers, loaders and debug modes."""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch

from .project import Project


class Settings:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._modes: dict[str, int] = {}
        self._optimizers: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._loaders: dict[int, dict[str, Any]] = {}  # by the id of the dataset, which its iterators hold
        self._stepped_at: dict[int, set[int]] = {}

    def made(self, name: str, subject: Any) -> None:
        stack = self._project.stack()
        if name == "optimizer":
            self._optimizers[id(subject)] = (weakref.ref(subject), stack)
        elif name == "loader":
            self._loaders[id(subject.dataset)] = {
                "name": name,
                "stack": stack,
                "workers": subject.num_workers,
                "persistent": subject.persistent_workers,
            }
        elif name != "anomaly" or torch.is_anomaly_enabled():
            self._modes[name] = stack

    def used(self, subject: Any) -> None:
        """An optimizer is stepped, or a loader read, here."""
        self._stepped_at.setdefault(id(subject), set()).add(self._project.stack())

    def describe(self) -> list[dict[str, Any]]:
        settings: list[dict[str, Any]] = [{"name": name, "stack": at} for name, at in self._modes.items()]
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            settings.append({"name": "launch-blocking", "stack": -1})
        for key, used_at in self._stepped_at.items():
            if key in self._loaders:
                settings.append({**self._loaders[key], "used_at": sorted(used_at)})
            elif key in self._optimizers and (optimizer := self._optimizers[key][0]()) is not None:
                facts = _optimizer_facts(optimizer)
                settings.append({**facts, "stack": self._optimizers[key][1], "used_at": sorted(used_at)})
        return settings


def _optimizer_facts(optimizer: Any) -> dict[str, Any]:
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    return {
        "name": "optimizer",
        "kind": type(optimizer).__name__,
        "fused": all(group.get("fused") for group in groups),
        "can_fuse": "fused" in optimizer.defaults and all(each.is_floating_point() for each in parameters),
        "groups": len(groups),
        "tensors": sum(each.requires_grad for each in parameters),
    }
