"""A parity run's loaders: cut short, so that it reaches an evaluation and a second epoch, or replayed."""

from __future__ import annotations

import os
import random
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from .schedule import EVALUATED_BATCHES

SAMPLES = 8  # of a dataset, spread over its length


@dataclass
class _Pass:
    first_step: int
    batches: int = 0
    trains: bool = False
    evaluates: bool = False


class Batches:
    def __init__(self) -> None:
        self.epoch_steps: int | None = None  # None leaves the loaders as they are
        self.training_passes = 0
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._latest: _Pass | None = None
        self._given = 0

    def opened(self, iterator: Any, step: int) -> None:
        self._passes[iterator] = _Pass(step)

    def asked(self, iterator: Any, step: int) -> bool:
        """Whether to give another batch. An epoch ends just after a step, so no accumulation is broken."""
        own = self._latest = self._passes.setdefault(iterator, _Pass(step))
        own.batches += 1
        if self.epoch_steps is None:
            return True
        if own.trains:
            return step - own.first_step < self.epoch_steps
        return not (own.evaluates and own.batches > EVALUATED_BATCHES)

    def used(self, trains: bool) -> None:
        """The latest batch has gone through a backward pass, or through a model in eval mode."""
        if own := self._latest:
            self.training_passes += trains and not own.trains
            own.trains, own.evaluates = own.trains or trains, own.evaluates or not trains

    def replayed(self, batch: Any, folder: str, rank: int, records: bool) -> Any:
        """The original's batch in place of this one. Making either may have moved the random streams."""
        self._given += 1
        path = os.path.join(folder, f"{rank}-{self._given}.pt")
        if records:
            torch.save(batch, path)
        elif os.path.exists(path):
            batch = torch.load(path, weights_only=False)
        _seed(self._given)
        return batch


def describe(loader: Any) -> dict[str, Any]:
    """What decides which samples a loader gives, and how many."""
    facts = {
        "batch size": loader.batch_size,
        "drop_last": loader.drop_last,
        "sampler": type(loader.sampler).__name__,
    }
    try:
        return {**facts, "batches": len(loader), "samples": len(loader.dataset)}
    except (TypeError, NotImplementedError):
        return facts


def some_samples(loader: Any) -> dict[int, Any]:
    """Each drawn from the same seed, whatever the loader's workers would do."""
    length, samples = describe(loader).get("samples", 0), {}
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        for index in sorted({part * (length - 1) // (SAMPLES - 1) for part in range(SAMPLES * bool(length))}):
            _seed(index)
            try:
                samples[index] = loader.dataset[index]
            except Exception:  # it may be read only in workers, or only by batches
                break
    return samples


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
