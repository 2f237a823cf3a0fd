"""The ops that make the host wait for a CUDA device, each with the file of torch's source that shows it.

An op that calls one of these, as `torch.where(mask)` calls `nonzero`, needs no entry. Paths are under
aten/src/ATen/native. Blocking copies are in `copies`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from . import HOST
from .placement import place_of
from .tally import Copy

MASKS = (torch.bool, torch.uint8)


class Sync(NamedTuple):
    source: str
    copies: Callable[..., Sequence[Copy]]  # given the op's arguments


def _read(size_bytes: int) -> Copy:
    return Copy("download", size_bytes, pinned=True)


BOOL, INT, LONG = _read(1), _read(4), _read(8)


def _always(*copies: Copy) -> Callable[..., Sequence[Copy]]:
    return lambda *args, **kwargs: copies


def _value(tensor: Any) -> list[Copy]:
    """`item()`, if it is a tensor on the GPU."""
    on_gpu = isinstance(tensor, torch.Tensor) and place_of(tensor) != HOST
    return [_read(tensor.element_size())] if on_gpu else []


def _whole(direction: str, tensor: Any) -> list[Copy]:
    return [Copy(direction, tensor.numel() * tensor.element_size())] if tensor.numel() else []


def _index(self: Any, indices: Sequence[Any], **kwargs: Any) -> list[Copy]:
    copies = []
    for index in (each for each in indices if each is not None and place_of(self) != HOST):
        if place_of(index) != HOST:
            copies += [INT] * (index.dtype in MASKS)
        elif index.dtype not in MASKS:
            copies += _whole("upload", index)
        elif count := int(index.count_nonzero()):
            copies.append(Copy("upload", 8 * count * index.dim(), pinned=True, blocking=False))
    return copies


def _index_put(
    self: Any, indices: Any, value: Any, accumulate: bool = False, *args: Any, **kwargs: Any
) -> Any:
    given = [each for each in indices if each is not None]
    is_one_mask = len(given) == 1 and given[0].dtype in MASKS and place_of(given[0]) == place_of(self)
    if is_one_mask and not accumulate and value.numel() == 1 and place_of(value) == HOST:
        return []  # `canDispatchToMaskedFill`
    direction = "download" if place_of(self) == HOST else "upload"
    return _whole(direction, value) * (place_of(value) != place_of(self)) + _index(self, indices)


def _equal(self: Any, other: Any) -> list[Copy]:
    return [BOOL] if self.shape == other.shape and self.numel() else []


def _repeats(repeats: Any, output_size: int | None = None, **kwargs: Any) -> list[Copy]:
    return [LONG, BOOL] if output_size is None and repeats.numel() else []


def _unique(self: Any, *args: Any, **kwargs: Any) -> list[Copy]:
    return [INT if self.dtype == torch.bool else LONG] if self.numel() else []


def _bincount(self: Any, *args: Any, **kwargs: Any) -> list[Copy]:
    return _value(self) * (1 if self.dtype == torch.uint8 else 2) if self.numel() else []


def _histc(self: Any, bins: int = 100, min: float = 0, max: float = 0, **kwargs: Any) -> list[Copy]:
    return _value(self) * 2 * (min == max)


def _normal(mean: Any, std: Any = 1, *args: Any, **kwargs: Any) -> list[Copy]:
    return [BOOL] * isinstance(std, torch.Tensor)


def _fill(self: Any, value: Any) -> list[Copy]:
    return _value(value) * (place_of(self) == HOST)


def _one_hot(tensor: Any, num_classes: int = -1) -> list[Copy]:
    return [LONG] * (num_classes == -1)


def _ctc_loss(
    log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, *args: Any, **kwargs: Any
) -> Any:
    lengths = [each for each in (input_lengths, target_lengths) if isinstance(each, torch.Tensor)]
    return [Copy("download", 8 * each.numel()) for each in lengths if place_of(each) != HOST]


# By the op's name. Its in-place and `out=` forms are the same.
OPS = {
    "_local_scalar_dense": Sync("cuda/CUDAScalar.cu", _value),
    "nonzero": Sync("cuda/Nonzero.cu", _always(INT)),
    "masked_select": Sync("cuda/IndexKernel.cpp", _always(INT)),
    "index": Sync("IndexingUtils.h", _index),
    "index_put": Sync("TensorAdvancedIndexing.cpp", _index_put),
    "_index_put_impl": Sync("TensorAdvancedIndexing.cpp", _index_put),
    "index_fill": Sync("TensorAdvancedIndexing.cpp", lambda *args, **kwargs: _value(args[3])),
    "masked_fill": Sync("cuda/Indexing.cu", lambda *args, **kwargs: _value(args[2])),
    "fill": Sync("Fill.cpp", _fill),
    "equal": Sync("cuda/Equal.cpp", _equal),
    "allclose": Sync("TensorCompare.cpp", _always(BOOL)),
    "repeat_interleave": Sync("Repeat.h", _repeats),
    "_unique": Sync("cuda/UniqueCub.cu", _unique),
    "_unique2": Sync("cuda/UniqueCub.cu", _unique),
    "unique_consecutive": Sync("cuda/UniqueCub.cu", _unique),
    "unique_dim": Sync("cuda/Unique.cu", _unique),  # thrust may wait more than once
    "bincount": Sync("cuda/SummaryOps.cu", _bincount),
    "histc": Sync("cuda/SummaryOps.cu", _histc),
    "normal": Sync("DistributionTemplates.h", _normal),
    "_linalg_check_errors": Sync("BatchLinearAlgebra.cpp", _always(BOOL)),
    "_linalg_eigh": Sync("BatchLinearAlgebra.cpp", _always(BOOL)),
    "_linalg_svd": Sync("BatchLinearAlgebra.cpp", _always(BOOL)),
}
# These take another path on a CPU, so the ops that they call say nothing of a GPU's.
CALLS = {
    "one_hot": Sync("Onehot.cpp", _one_hot),
    "ctc_loss": Sync("LossCTC.cpp", _ctc_loss),
}
