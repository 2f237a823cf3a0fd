"""Runs the commonest calls without the dispatch mode, which costs more than a small op does.

They never sync, and give one tensor where their inputs are. Any doubt sends a call the long way.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from . import HOST
from .placement import PLAIN, Tensor, marks
from .tally import Tally

LONG_WAY = object()
# A view is told from a launch by whether its result has new storage, so both kinds are here.
_NAMES = """
    view reshape transpose t permute unsqueeze squeeze expand flatten contiguous view_as expand_as clone float
    add sub mul div neg pow exp log sqrt rsqrt abs sin cos tanh sigmoid relu silu gelu softmax log_softmax
    sum mean cat matmul bmm linear layer_norm rms_norm add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_
"""
NAMES = {
    getattr(owner, name): f"aten::{name}"
    for name in _NAMES.split()
    for owner in (torch, Tensor, functional)
    if callable(getattr(owner, name, None))
}
NAMES[Tensor.__getitem__] = "aten::select"
_SIMPLE = {int, float, bool, str, type(None), type(...), torch.dtype, torch.Size, torch.memory_format}


def _gather(values: Any, tensors: list[Any]) -> bool:
    for each in values:
        kind = type(each)
        if kind in PLAIN:
            tensors.append(each)
        elif kind is tuple or kind is list:
            if not _gather(each, tensors):
                return False
        elif kind is slice:
            if not (
                type(each.start) in _SIMPLE and type(each.stop) in _SIMPLE and type(each.step) in _SIMPLE
            ):
                return False
        elif kind not in _SIMPLE:
            return False
    return True


def _is_basic(index: Any) -> bool:
    return type(index) not in (list, bool) and not (
        type(index) is tuple and {list, tuple, bool} & set(map(type, index))
    )


def run(tally: Tally, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors: list[Any] = []
    if not (_gather(args, tensors) and tensors) or (kwargs and not _gather(kwargs.values(), tensors)):
        return LONG_WAY
    if "out" in kwargs or (name == "aten::select" and (len(tensors) > 1 or not _is_basic(args[1]))):
        return LONG_WAY
    place = marks(tensors[0]).get("place", HOST)
    for each in tensors[1:]:
        # One with no dimensions may be standing for a number, which is then read.
        if marks(each).get("place", HOST) != place or not each.dim():
            return LONG_WAY
    if (tally.in_flight and place == HOST) or tally.in_bad_fork or torch._C._len_torch_dispatch_stack() > 1:
        return LONG_WAY
    try:
        with torch._C._DisableTorchDispatch():
            result = function(*args, **kwargs)
    except RuntimeError:
        return LONG_WAY
    if place != HOST and isinstance(result, Tensor):
        own = marks(result)
        if "place" not in own or name[-1] == "_" or kwargs.get("inplace"):
            own["place"] = place
            tally.launch(name, tensors)
    return result
