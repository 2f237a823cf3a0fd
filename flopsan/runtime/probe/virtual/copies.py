"""Copies across the bus, as ATen/native/cuda/Copy.cu makes them, and the mistakes that they allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import HOST, aside, thread
from .placement import device_at, digest, extent, is_weight, marks, place_of, sparse_parts
from .tally import Copy, Tally


def count_copy(tally: Tally, name: str, source: Any, result: Any, non_blocking: bool) -> None:
    """`result` has been filled from `source`, which is somewhere else."""
    weight = is_weight(source) or is_weight(result)
    if weight:
        marks(result)["weight"] = True
    if not result.numel() or source.is_meta or result.is_meta:
        return
    if (parts := sparse_parts(source)) is not None:
        for part in parts:
            direction = "download" if place_of(result) == HOST else "upload"
            tally.copy(name, [source], Copy(direction, part.numel() * part.element_size(), weight=weight))
        return
    is_upload = place_of(source) == HOST
    if not is_upload and place_of(result) != HOST:
        tally.launch(name, [source])
        return
    host, device = (source, result) if is_upload else (result, source)
    # A blocking copy converts on the host, and the other kind on the GPU. A temporary is never pinned.
    size_bytes = result.numel() * (host if non_blocking else device).element_size()
    is_direct = (non_blocking or host.dtype == device.dtype) and (
        host.is_nested or host.is_contiguous() or host.stride() == device.stride()
    )
    pinned = is_direct and "pinned" in marks(host)
    if is_upload:
        content = digest(result)
        number, redundant = tally.upload_of(content)
        marks(result).setdefault("origins", {})[extent(result)] = (number, content)
    else:
        number, content = marks(source).get("origins", {}).get(extent(source), (-1, None))
        redundant = content is not None and content == digest(source)
    # The driver stages a pageable upload and returns, but a pageable download returns only when it is done.
    blocking = not non_blocking or not (pinned or is_upload)
    direction = "upload" if is_upload else "download"
    tally.copy(name, [source], Copy(direction, size_bytes, pinned, blocking, weight, redundant, number))
    if pinned and not blocking and thread.counts:
        marks(host).setdefault("flights", {})[direction, extent(host)] = tally.issue()


def check_flights(tally: Tally, read: Sequence[Any], written: Sequence[Any] = ()) -> None:
    """The host touches these tensors, which a copy that it has not waited for may be using."""
    for tensors, direction, fault in ((read, "download", "early-read"), (written, "upload", "early-write")):
        for tensor in tensors:
            flights = marks(tensor).get("flights", {})
            for key, ticket in list(flights.items()):
                if not tally.is_pending(ticket):
                    del flights[key]
                elif key[0] == direction and _overlap(key[1], extent(tensor)):
                    tally.fault(fault)


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def move(
    tally: Tally,
    tensor: Any,
    place: int,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> Any:
    """A copy of `tensor` in another place."""
    tally.use()

    def run() -> Any:
        with aside():
            layout = memory_format or torch.preserve_format
            result = tensor.to("cpu", dtype or tensor.dtype, copy=True, memory_format=layout)
        marks(result)["place"] = place
        if non_blocking and place == HOST:
            marks(result)["pinned"] = True  # `pin_out` in ATen/native/TensorConversions.cpp
        count_copy(tally, "aten::to", tensor, result, non_blocking)
        return result

    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, run)  # type: ignore[no-untyped-call]
    return run()


class _Move(torch.autograd.Function):
    """Autograd sees one device on both sides, and would not send the gradient back."""

    @staticmethod
    def forward(context: Any, tensor: Any, run: Any) -> Any:
        context.place, context.dtype = place_of(tensor), tensor.dtype
        return run()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0].to(device_at(context.place), context.dtype), None


def pinned_copy(tally: Tally, tensor: Any) -> Any:
    tally.use()
    if place_of(tensor) != HOST:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if "pinned" in marks(tensor):
        return tensor
    with aside():
        result = tensor.clone()
    marks(result).update({"pinned": True, **({"weight": True} if is_weight(tensor) else {})})
    return result
