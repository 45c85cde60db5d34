"""Arithmetic for code that may not import Triton."""

from collections.abc import Iterable


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def soft_maximum(limits: Iterable[float], sharpness: float) -> float:
    """Above the largest, since limits that are nearly equal get in each other's way."""
    return float(sum(limit**sharpness for limit in limits) ** (1 / sharpness))
