"""The calls for which cuDNN builds a plan, or tunes, at the first sight of each shape."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from .tally import Tally

ATTENTIONS = (torch._C._nn.scaled_dot_product_attention, functional.multi_head_attention_forward)
CONVOLUTIONS = tuple(
    getattr(torch, f"conv{kind}{axes}d") for kind in ("", "_transpose") for axes in (1, 2, 3)
)
PLANNED = (*ATTENTIONS, *CONVOLUTIONS)


@contextlib.contextmanager
def planning(tally: Tally, function: Any, tensors: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
    backends = torch.backends.cuda
    key = tuple((each.dtype, None if each.is_nested else each.shape) for each in tensors)
    if function in CONVOLUTIONS:
        if torch.backends.cudnn.benchmark and torch.backends.cudnn.enabled:
            tally.plan("aten::cudnn_convolution", tensors, key, "benchmark")
    elif backends.cudnn_sdp_enabled() and not kwargs.get("need_weights"):
        is_narrow = tensors[0].element_size() == 2 or torch.is_autocast_enabled("cuda")
        reason = "attention" if is_narrow else "float32"
        tally.plan("aten::scaled_dot_product_attention", tensors, (key, is_narrow), reason)
    # The job may allow only back ends that a CPU lacks.
    allowed = backends.math_sdp_enabled()
    backends.enable_math_sdp(True)
    try:
        yield
    finally:
        backends.enable_math_sdp(allowed)
