"""A tensor as a few random projections: small whatever its size, and sensitive to order, as a norm is not.

flopsan's probe runs a copy of this file on its own, so it imports nothing from its package.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

PROJECTIONS = 16
COLUMNS = 1024
ROWS_AT_A_TIME = 4096  # bounds the float64 copy at 32 MB


class PendingSketch(NamedTuple):
    """A sketch whose sums are still on the tensor's device."""

    shape: list[int]
    dtype: str
    sums: Any  # float64: the squares, the irregular values, the count of NaNs, then the projections

    def read(self) -> dict[str, Any]:
        """What `sketch` returns, and the count of NaNs. Waits for the device."""
        squares, irregular, nans, *projections = self.sums.tolist()
        return {
            "shape": self.shape,
            "dtype": self.dtype,
            "norm": squares**0.5,
            "projections": projections,
            "irregular": irregular,
            "nans": int(nans),
        }


def sketch(tensor: Any) -> dict[str, Any] | None:
    """None for a tensor that has no values to read."""
    if not has_values(tensor):
        return None
    found = _measure(tensor, may_wait=True).read()
    del found["nans"]
    return found


def sketch_later(tensor: Any) -> PendingSketch:
    """Queue the work for a tensor that has values, without waiting for a CUDA device."""
    return _measure(tensor, may_wait=False)


def has_values(tensor: Any) -> bool:
    return not (tensor.is_meta or tensor.is_nested or sys.modules["torch"].nn.parameter.is_lazy(tensor))


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dense(tensor: Any) -> Any:
    """This rank's values as an ordinary tensor, which may share memory with the original."""
    values = tensor.detach()
    values = values.to_local() if hasattr(values, "to_local") else values
    return values.dequantize() if values.is_quantized else values.to_dense()


def _measure(tensor: Any, may_wait: bool) -> PendingSketch:
    torch = sys.modules["torch"]
    values = dense(tensor)
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
    values = values if values.is_cuda else values.cpu()  # other devices may lack float64
    sums = torch.zeros(3 + PROJECTIONS, dtype=torch.float64, device=values.device)
    squares, irregular, nans, projections = sums[0], sums[1], sums[2], sums[3:]
    for number, chunk in enumerate(values.split(COLUMNS * ROWS_AT_A_TIME)):
        wide = chunk.to(torch.float64)
        energy = wide @ wide
        # Asking whether the chunk is finite saves a second projection, but waits for the device.
        if (not energy.isfinite()) if may_wait else values.is_floating_point():
            # NaN and infinities are compared by kind and position, and the finite values on their own.
            kinds = wide.nan_to_num(nan=1.0, posinf=2.0, neginf=3.0).masked_fill_(wide.isfinite(), 0.0)
            irregular += _project(kinds, number, may_wait).abs().sum()
            nans += wide.isnan().sum()
            wide = wide.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
            energy = wide @ wide
        squares += energy
        projections += _project(wide, number, may_wait)
    return PendingSketch(list(tensor.shape), dtype_name(tensor), sums)


def _project(chunk: Any, number: int, may_wait: bool) -> Any:
    """Each projection weighs an element by a random number for its row times one for its column."""
    matrix = sys.modules["torch"].nn.functional.pad(chunk, (0, -len(chunk) % COLUMNS)).view(-1, COLUMNS)
    columns = _weights(COLUMNS, -1, chunk.device, may_wait)
    rows = _weights(ROWS_AT_A_TIME, number, chunk.device, may_wait)
    return ((matrix @ columns) * rows[: len(matrix)]).sum(0)


@functools.lru_cache(maxsize=32)
def _weights(count: int, seed: int, device: Any, may_wait: bool) -> Any:
    torch = sys.modules["torch"]
    generator = torch.Generator().manual_seed(seed + 2)
    weights = torch.randn(count, PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu")
    if may_wait or device.type != "cuda":
        return weights.to(device)
    return weights.pin_memory().to(device, non_blocking=True)  # a copy from pageable memory would wait
