"""Quantities as a person reads them."""

from __future__ import annotations


def _scaled(value: float, units: tuple[str, ...]) -> str:
    position = 0
    while abs(value) >= 999.5 and position < len(units) - 1:
        value, position = value / 1000, position + 1
    return (
        f"{value:.1f} {units[position]}"
        if abs(value) < 9.95 and position
        else f"{value:,.0f} {units[position]}"
    )


def duration(nanoseconds: float) -> str:
    return _scaled(nanoseconds, ("ns", "us", "ms", "s"))


def size(size_bytes: float) -> str:
    return _scaled(size_bytes, ("B", "kB", "MB", "GB", "TB"))


def flops(per_second: float) -> str:
    return _scaled(per_second, tuple(f"{prefix}FLOP/s" for prefix in ("", "k", "M", "G", "T", "P")))


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.0095 else f"{share:.0%}"
