"""Several GPUs: gloo takes NCCL's place, and DataParallel's native copies are made in Python."""

from __future__ import annotations

from typing import Any

import torch

from .placement import device_at
from .stand_ins import Patches


def stand_in_for_ranks(patches: Patches) -> None:
    patches.wrap(torch.nn.parallel.comm, "scatter", _scatter)
    patches.wrap(torch.nn.parallel.comm, "gather", _gather)
    if not torch.distributed.is_available():
        return
    for owner in (torch.distributed, torch.distributed.distributed_c10d):
        patches.wrap(owner, "init_process_group", _init_process_group)
        patches.wrap(owner, "new_group", _new_group)
        patches.wrap(owner, "barrier", _barrier)
    patches.set(torch.distributed, is_nccl_available=lambda: True)


def _init_process_group(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("device_id", None)
    kwargs.pop("pg_options", None)
    return original("gloo" if backend is None or "nccl" in str(backend).lower() else backend, *args, **kwargs)


def _new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    kept = {
        name: value for name, value in kwargs.items() if name not in ("backend", "device_id", "pg_options")
    }
    return original(*args[:2], **kept)


def _barrier(original: Any, *args: Any, device_ids: Any = None, **kwargs: Any) -> Any:
    return original(*args[:2], **kwargs)


def _scatter(
    original: Any, tensor: Any, devices: Any, chunk_sizes: Any = None, dim: int = 0, streams: Any = None
) -> Any:
    chunks = tensor.split(chunk_sizes, dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(chunk.to(device_at(devices[at]), non_blocking=True) for at, chunk in enumerate(chunks))


def _gather(original: Any, tensors: Any, dim: int = 0, destination: Any = None) -> Any:
    device = "cuda" if destination is None else "cpu" if destination == -1 else destination
    return torch.cat([each.to(device) for each in tensors], dim)
