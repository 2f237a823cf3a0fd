"""A tensor as a few random projections: small whatever its size, and sensitive to order, as a norm is not."""

from __future__ import annotations

import functools
from typing import Any

import torch

PROJECTIONS = 16
_COLUMNS = 1024
_ROWS_AT_A_TIME = 4096  # bounds the float64 copy at 32 MB


def sketch(tensor: torch.Tensor) -> dict[str, Any] | None:
    """None for a tensor that has no values to read."""
    if tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return None
    facts = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
    values = tensor.detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    values = values.dequantize() if values.is_quantized else values.to_dense()
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
    values = values if values.is_cuda else values.cpu()  # other devices may lack float64
    projections = torch.zeros(PROJECTIONS, dtype=torch.float64, device=values.device)
    squares, irregular = 0.0, 0.0
    for number, chunk in enumerate(values.split(_COLUMNS * _ROWS_AT_A_TIME)):
        wide = chunk.to(torch.float64)
        energy = float(wide @ wide)
        if energy - energy != 0:
            # NaN and infinities are compared by kind and position, and the finite values on their own.
            kinds = wide.nan_to_num(nan=1.0, posinf=2.0, neginf=3.0).masked_fill_(wide.isfinite(), 0.0)
            irregular += float(_project(kinds, number).abs().sum())
            wide = wide.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
            energy = float(wide @ wide)
        squares += energy
        projections += _project(wide, number)
    return {**facts, "norm": squares**0.5, "projections": projections.tolist(), "irregular": irregular}


def _project(chunk: torch.Tensor, number: int) -> torch.Tensor:
    """Each projection weighs an element by a random number for its row times one for its column."""
    matrix = torch.nn.functional.pad(chunk, (0, -len(chunk) % _COLUMNS)).view(-1, _COLUMNS)
    columns, rows = _weights(_COLUMNS, -1, chunk.device), _weights(_ROWS_AT_A_TIME, number, chunk.device)
    return ((matrix @ columns) * rows[: len(matrix)]).sum(0)


@functools.lru_cache(maxsize=32)
def _weights(count: int, seed: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed + 2)
    return torch.randn(count, PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu").to(device)
