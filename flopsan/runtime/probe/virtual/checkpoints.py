"""`torch.save` downloads a storage and notes its device, and `torch.load` uploads it again."""

from __future__ import annotations

from typing import Any

import torch

from . import HOST, aside, thread
from .placement import device_at, place_named
from .stand_ins import Patches
from .tally import Copy, Tally

PRIORITY = 1  # before the CPU's own


def stand_in_for_checkpoints(patches: Patches, tally: Tally) -> None:
    saved: set[int] = set()  # tensors that share a storage download it once

    def tag(storage: Any) -> str | None:
        facts = vars(storage)
        if facts.get("place", HOST) == HOST or thread.aside:
            return None
        if id(storage) not in saved and storage.nbytes():
            saved.add(id(storage))
            tally.copy("aten::copy_", (), Copy("download", storage.nbytes(), weight="weight" in facts))
        return str(device_at(facts["place"]))

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        if not thread.aside and storage.device.type != "meta":
            tally.use()
            vars(storage)["place"] = place_named(location)
            tally.copy("aten::copy_", (), Copy("upload", storage.nbytes()))
        return storage

    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        saved.clear()
        return original(*args, **kwargs)

    def storage_to_gpu(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        with aside():
            copy = storage.clone()
        return restore(copy, "cuda" if device is None else str(device_at(place_named(device))))

    registry = torch.serialization._package_registry
    registry.insert(0, entry := (PRIORITY, tag, restore))
    patches.callback(registry.remove, entry)
    patches.wrap(torch, "save", save)
    patches.set(torch.UntypedStorage, cuda=storage_to_gpu)
