"""Integer helpers for code that may not import Triton."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
