"""How far from the reference a correct kernel's result can lie."""

from collections.abc import Callable, Mapping
from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from convtune.core.arrays import Array, Arrays
from convtune.core.dtypes import MAX_NARROW_TERMS, DType
from convtune.core.problem import Math, Problem
from convtune.validation.blocks import flat_blocks
from convtune.validation.reference import Form, reference_blocks, result_view, unchanged

_FP32_ROUNDING = 2.0**-24
_SMALLEST_NORMAL_FP32 = 2.0**-126
_TF32_ERROR = 2.0**-7
"""Covers operands cut to 10 bits, as a share of the size of their sum."""
_NARROW_CUT = 2.0**-12
"""The most that a narrow sum of 8-bit floats cuts off an addend, as a share of the largest."""
_FP8_OVERFLOW = 464.0
"""Anything larger rounds to more than 448."""

_INEXACT_ERROR = {DType.FP32: 2.0**-10, DType.FP16: 2.0**-4, DType.BF16: 2.0**-1}
"""Covers Winograd's F(4x4, 3x3) with tiles held in the type, as a share of `typical_size`."""


class Bounds(NamedTuple):
    """Flat arrays in the result's type and stored order.

    Right means low <= got <= high, or NaN where `expected` is NaN. Where only NaN is right, the
    limits are NaN too.
    """

    expected: Array
    low: Array
    high: Array

    @classmethod
    def exactly(cls, expected: Array) -> "Bounds":
        return cls(expected, expected, expected)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high is self.expected

    def each(self, change: Callable[[Array], Array]) -> "Bounds":
        """An array that serves in several places is changed once, and stays one array."""
        distinct = {id(array): array for array in self}
        changed = {key: change(array) for key, array in distinct.items()}
        return Bounds(*(changed[id(array)] for array in self))

    def wrong(self, got: Array, block: slice, arrays: Arrays) -> Array:
        """Which elements of a block are wrong."""
        values, expected, low, high = (arrays.widened(flat[block]) for flat in (got, *self))
        with np.errstate(invalid="ignore"):
            is_right_nan = arrays.xp.isnan(values) & arrays.xp.isnan(expected)
        return arrays.outside(values, low, high) & ~is_right_nan

    def any_wrong(self, got: Array, arrays: Arrays) -> bool:
        if self.is_exact:
            return arrays.any_value_differs(got, self.expected)

        def is_any_outside(block: slice) -> bool:
            parts = (arrays.widened(flat[block]) for flat in (got, self.low, self.high))
            return bool(arrays.outside(*parts).any())

        suspects = filter(is_any_outside, flat_blocks(len(got), arrays))
        return any(self.wrong(got, block, arrays).any() for block in suspects)


def expected_bounds(
    problem: Problem, buffers: Mapping[str, Array], arrays: Arrays, exact: bool = True
) -> Bounds:
    """Bounds for any operands, given flat and in stored order. `exact` is the solver's.

    Where a NaN in an operand reaches the result, all three arrays hold NaN.
    """

    def allowance(sums: Array, spread: Array, terms: Array) -> Array:
        # Terms of one sign give partial sums, and so rounding errors, far larger than the spread.
        size = spread + abs(sums)
        error = _summation_error(size, terms) + terms * _SMALLEST_NORMAL_FP32
        if problem.math is Math.TF32:
            error += size * _TF32_ERROR
        if problem.factor_type.is_float8:
            # Nor need the cuts cancel: every one may lean the same way.
            leaning = arrays.xp.clip(terms, 0, MAX_NARROW_TERMS) * size * _NARROW_CUT
            error += _narrow_error(spread, terms, arrays) + leaning
        return _finite(error, arrays)

    bounds = _bounds_within(problem, buffers, allowance, arrays)
    if exact:
        return bounds
    size = typical_size(problem, buffers, bounds.expected, arrays)
    margin = inexact_margin(problem, size, problem.reduction_length)
    return loosened(problem, bounds, margin, arrays)


def zero_mean_bounds(problem: Problem, operands: Mapping[str, Array], arrays: Arrays) -> Bounds:
    """The tighter bounds for operands with random signs, which TF32 holds exactly if in use."""

    def allowance(_: Array, spread: Array, terms: Array) -> Array:
        error = _summation_error(spread, terms)
        is_narrow = problem.factor_type.is_float8
        return error + _narrow_error(spread, terms, arrays) if is_narrow else error

    return _bounds_within(problem, operands, allowance, arrays)


@np.errstate(over="ignore")
def exact_bounds(problem: Problem, operands: Mapping[str, Array], arrays: Arrays) -> Bounds:
    """For integers whose sum is the same in any order: the reference, rounded once."""
    result = problem.result
    expected = arrays.empty(result.numel, result.dtype)
    view = result_view(problem, expected, arrays)
    for part, (sums,) in reference_blocks(problem, operands, arrays, [unchanged]):
        view[part] = sums
    return Bounds.exactly(expected)


def tile_type(dtype: DType) -> DType:
    """What an inexact algorithm is taken to hold transformed values in. 8 bits would not do."""
    return DType.FP16 if dtype.is_float8 else dtype


def allowing_saturation(values: Bounds, dtype: DType, arrays: Arrays) -> Bounds:
    """What to round to an 8-bit float, where the largest finite value may stand for overflow."""
    xp, largest = arrays.xp, dtype.largest
    expected, low, high = values.each(lambda each: arrays.cast(each, DType.FP32))
    if dtype.has_infinity:
        return Bounds(expected, xp.clip(low, None, largest), xp.clip(high, -largest, None))
    may_overflow = (low < -_FP8_OVERFLOW) | (high > _FP8_OVERFLOW)
    values = Bounds(xp.where(may_overflow, nan, expected), low, high)
    return Bounds(*(xp.clip(each, -largest, largest) for each in values))


def inexact_margin(problem: Problem, size: float, terms: int) -> float:
    """What an algorithm that transforms its operands may lose of results of this typical size.

    Transforms smear rounding errors over a tile or an image, so every element gets one margin.
    """
    dtype = tile_type(problem.factor_type)
    return 0.0 if dtype.is_integer else size * (_INEXACT_ERROR[dtype] + _FP32_ROUNDING * terms)


@np.errstate(over="ignore", invalid="ignore")
def loosened(problem: Problem, bounds: Bounds, margin: float, arrays: Arrays) -> Bounds:
    result = problem.result
    if not margin:
        return bounds
    low, high = (arrays.empty(result.numel, result.dtype) for _ in range(2))
    for block in flat_blocks(result.numel, arrays):
        low[block] = arrays.cast(bounds.low[block], DType.FP32) - margin
        high[block] = arrays.cast(bounds.high[block], DType.FP32) + margin
    return Bounds(bounds.expected, low, high)


def allowing_flushes(problem: Problem, bounds: Bounds, arrays: Arrays) -> Bounds:
    """Where a right result may be subnormal, zero is right too."""
    result = problem.result
    if bounds.low is bounds.high:
        return bounds
    smallest = 2.0 ** (1 - result.dtype.info.max_exponent)
    low, high = (arrays.empty(result.numel, result.dtype) for _ in range(2))
    for block in flat_blocks(result.numel, arrays):
        least, most = (arrays.cast(each[block], DType.FP32) for each in (bounds.low, bounds.high))
        low[block] = arrays.xp.where((least > 0) & (least < smallest), 0.0, least)
        high[block] = arrays.xp.where((most < 0) & (most > -smallest), 0.0, most)
    return Bounds(bounds.expected, low, high)


def typical_size(
    problem: Problem, operands: Mapping[str, Array], expected: Array, arrays: Arrays
) -> float:
    """About one standard deviation of the result, even if it is one element that sums to 0."""
    terms = max(1.0, problem.useful_flops / 2 / len(expected))
    first, second = (_mean_and_peak_square(operands[r], arrays)[0] for r in problem.factor_roles)
    return max(sqrt(terms * first * second), sqrt(_mean_and_peak_square(expected, arrays)[1]) / 4)


def _mean_and_peak_square(flat: Array, arrays: Arrays) -> tuple[float, float]:
    total = peak = 0.0
    for block in flat_blocks(len(flat), arrays):
        squares = _finite(arrays.cast(flat[block], DType.FP64), arrays) ** 2
        total, peak = total + float(squares.sum()), max(peak, float(squares.max()))
    return total / len(flat), peak


def _finite(values: Array, arrays: Arrays) -> Array:
    return arrays.xp.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)


def _summation_error(size: Array, terms: Array) -> Array:
    """What summing in fp32 may lose, in any order, even if each addition truncates."""
    return (terms + 1) * size * (4 * _FP32_ROUNDING)


def _narrow_error(spread: Array, terms: Array, arrays: Arrays) -> Array:
    """What narrow sums may lose of terms with random signs. docs/validation.md derives it."""
    return 16 * _NARROW_CUT * arrays.xp.sqrt(arrays.xp.clip(terms, 0, MAX_NARROW_TERMS)) * spread


@np.errstate(over="ignore", invalid="ignore")
def _bounds_within(
    problem: Problem,
    operands: Mapping[str, Array],
    allowance: Callable[[Array, Array, Array], Array],
    arrays: Arrays,
) -> Bounds:
    """`allowance` takes the sums, the roots of the sums of squares, and the counts of terms."""
    result = problem.result
    if result.dtype.is_integer:
        return exact_bounds(problem, operands, arrays)
    bounds = Bounds(*(arrays.empty(result.numel, result.dtype) for _ in Bounds._fields))
    views = [result_view(problem, flat, arrays) for flat in bounds]
    forms: list[Form] = [
        unchanged,
        arrays.xp.square,
        lambda values: arrays.cast(values != 0, DType.FP64),
    ]
    for part, (sums, squares, terms) in reference_blocks(problem, operands, arrays, forms):
        error = allowance(sums, arrays.xp.sqrt(squares), terms)
        # Rounding keeps order, so a sum within the error rounds to between the rounded ends.
        # They go through fp32 as an accumulator does, and so come out the same on every device.
        for view, values in zip(views, (sums, sums - error, sums + error), strict=True):
            view[part] = arrays.cast(values, DType.FP32)
    return bounds
