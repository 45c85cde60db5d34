"""Keeps from ptxas an instruction that it miscompiles."""

import re

_PAIRED_SUM = re.compile(r"^\s*add\.[su]16x2\s+(\S+), (\S+), (\S+);", re.MULTILINE)
_TWO_SUMS = (
    r"\t{ .reg .b32 right; .reg .b16 half<4>; mov.b32 right, \3;"
    r" mov.b32 {half0, half1}, \2; mov.b32 {half2, half3}, right;"
    r" add.s16 half0, half0, half2; add.s16 half1, half1, half3; mov.b32 \1, {half0, half1}; }"
)


def unpair_sums(ptx: str) -> str:
    """From sm_90 on, LLVM adds small indices in pairs of 16 bits.

    If only the upper sum is used and one term is a constant, ptxas 12.8 to 13.0 adds 0 instead.
    """
    return _PAIRED_SUM.sub(_TWO_SUMS, ptx)
