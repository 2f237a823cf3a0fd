"""`torch.cuda.FloatTensor` and its kin, which older scripts build tensors with."""

from __future__ import annotations

from typing import Any

import torch

DTYPES = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "LongTensor": torch.int64,
    "IntTensor": torch.int32,
    "ShortTensor": torch.int16,
    "CharTensor": torch.int8,
    "ByteTensor": torch.uint8,
    "BoolTensor": torch.bool,
}


class TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = "cuda") -> Any:
        return torch.empty(0, dtype=cls.dtype, device=device).new(*args)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype


TYPES = {
    name: TensorType(name, (), {"dtype": dtype, "is_cuda": True, "__module__": "torch.cuda"})
    for name, dtype in DTYPES.items()
}


def parse(kind: Any) -> tuple[str, torch.dtype] | None:
    """The device and dtype of a tensor type, or of its name."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    module, _, own = name.rpartition(".")
    if own not in DTYPES or module not in ("torch", "torch.cuda"):
        return None
    return "cuda" if module == "torch.cuda" else "cpu", DTYPES[own]
