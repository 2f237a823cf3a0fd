"""What is known of a tensor. It is kept on the storage, which views and `tensor.data = ...` share."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from . import HOST, aside, thread

Tensor = torch.Tensor
PLAIN = (Tensor, torch.nn.Parameter)
CPU = torch.device("cpu")


def marks(tensor: Any) -> dict[str, Any]:
    """`place`, `pinned`, `weight`, `origins` (uploads that filled it) and `flights` (unfinished copies)."""
    try:
        if type(tensor) in PLAIN:
            own: dict[str, Any] = tensor.untyped_storage().__dict__
        else:
            with torch._C.DisableTorchFunction():
                own = tensor.untyped_storage().__dict__
    except RuntimeError:
        own = _marks_without_storage(tensor)
    return own


def _marks_without_storage(tensor: Any) -> dict[str, Any]:
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor):
        return marks(functorch.get_unwrapped(tensor))
    if (parts := sparse_parts(tensor)) is not None:
        return marks(parts[0])
    own: dict[str, Any] = vars(tensor).setdefault("_virtual_marks", {})
    return own


def sparse_parts(tensor: Any) -> list[Any] | None:
    """Its values, and then its indices."""
    with aside():
        if tensor.is_sparse:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return None


def place_of(tensor: Any) -> int:
    return marks(tensor).get("place", HOST)  # type: ignore[no-any-return]


def is_weight(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or "weight" in marks(tensor)


def place_named(device: Any) -> int:
    """Of anything that `device=` takes. An index alone is the accelerator's."""
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return HOST
    return thread.device if device.index is None else device.index


_DEVICES = {HOST: CPU}


def device_at(place: int) -> torch.device:
    if place not in _DEVICES:
        _DEVICES[place] = torch.device("cuda", place)
    return _DEVICES[place]


def tensors_among(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_among(value)
    return found


def extent(tensor: Any) -> tuple[int, int]:
    """The first byte of its storage that it covers, and the one after the last."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0, 0
    width, first = tensor.element_size(), tensor.storage_offset()
    last = first + sum((size - 1) * tensor.stride(axis) for axis, size in enumerate(tensor.shape))
    return first * width, (last + 1) * width


def digest(tensor: Any) -> tuple[int, int] | None:
    """Of the values, and not of the writes: BatchNorm changes its statistics without saying so."""
    if type(tensor) not in PLAIN or tensor.layout != torch.strided or tensor.is_nested:
        return None
    with aside():
        dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    size_bytes = dense.numel() * dense.element_size()
    return size_bytes, zlib.crc32((ctypes.c_char * size_bytes).from_address(dense.data_ptr()))
