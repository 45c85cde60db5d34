"""Infinities and NaN: they reach the results that IEEE arithmetic says, and no later launch."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf, nan

import numpy as np
from numpy.typing import ArrayLike

from convtune.core.arrays import Array, Arrays
from convtune.core.dtypes import DType
from convtune.core.problem import Problem
from convtune.core.trial import Fault
from convtune.validation.bounds import Bounds
from convtune.validation.check import Check, Data
from convtune.validation.checks.ingredients import Ingredients, Operands
from convtune.validation.checks.tensors import (
    LETTERS,
    Block,
    Change,
    Coordinates,
    kept_axis,
    kept_span,
    offsets_of,
    put,
    summed_axis,
    times,
    unravel,
    used_element,
)
from convtune.validation.checks.zeros import relu
from convtune.validation.data import thinned_role
from convtune.validation.data_sets import EXACT
from convtune.validation.reference import Form, reference_blocks, result_view

_MAX_SCATTERED = 4096
_MIDDLE, _ENDS = [0.5] * len(LETTERS), [np.arange(2)] * len(LETTERS)
_FULL_NAN = np.array(0x7FFF_FFFF, np.int32).view(np.float32)
"""Rounding it by adding to its bits, as a hand-written conversion may, makes it -0.0."""
_NON_FINITE = np.array([inf, -inf, _FULL_NAN], np.float32)

Spots = tuple[Coordinates, ArrayLike]
"""Elements of an operand, and the values that they take."""


def non_finite_checks(source: Ingredients, may_spread: bool) -> Iterator[Check]:
    for role in source.roles:
        for name, (make, condition) in _cases(source, role).items():
            check = Check(
                f"non-finite/{role}/{name}",
                partial(_unjudged, source, make) if may_spread else make,
                Fault.NON_FINITE,
                condition,
                is_screened=name == "all",
            )
            yield check
            yield Check(
                f"{check.name}/next",
                partial(source.basic, EXACT),
                Fault.NON_FINITE,
                f"the data is finite, but in the launch before {condition}",
                check.is_screened,
                after=check.name,
                keeps_workspaces=True,
            )


def _cases(source: Ingredients, role: str) -> dict[str, tuple[Callable[[], Data], str]]:
    def spoiled(spots: Callable[[], Spots], change: Change | None = None) -> Callable[[], Data]:
        return lambda: _spoiled(source, role, spots(), change)

    problem, tensor, other = source.problem, source.problem.tensor(role), source.other(role)
    scattered = partial(_scattered, source, role)
    specials = "infinities and NaN" if tensor.dtype.has_infinity else "NaNs"
    cases: dict[str, tuple[Callable[[], Data], str]] = {
        "all": (partial(all_nan, source, role), f"{role} is all NaN"),
        "first": (
            spoiled(lambda: (unravel(tensor, LETTERS, 0), inf)),
            f"the first element of {role} is infinity",
        ),
        "last": (
            spoiled(lambda: (unravel(tensor, LETTERS, tensor.numel - 1), -inf)),
            f"the last element of {role} is minus infinity",
        ),
        "middle": (
            spoiled(lambda: (used_element(problem, role, _MIDDLE), nan)),
            f"one element of {role} is NaN",
        ),
        "ends": (
            spoiled(lambda: (used_element(problem, role, _ENDS), nan)),
            f"{role} is NaN at both ends",
        ),
        "scattered": (spoiled(scattered), f"{role} holds {specials}"),
        "opposed": (
            spoiled(partial(_opposed, problem, role), lambda values, _: abs(values)),
            f"{role} holds infinities of both signs, whose sum is NaN",
        ),
        "times-zeros": (
            spoiled(scattered, relu),
            f"{specials} in {role} meet zeros in {other}, which gives NaN",
        ),
        "times-zero": (
            spoiled(scattered, times(0.0)),
            f"{specials} in {role} meet an all-zero {other}, which gives NaN",
        ),
    }
    left_out = () if tensor.dtype.has_infinity else ("first", "last", "opposed")
    return {name: case for name, case in cases.items() if name not in left_out}


def _scattered(source: Ingredients, role: str) -> Spots:
    """Few enough to leave most results finite, and one that is sure to reach some."""
    problem, tensor = source.problem, source.problem.tensor(role)
    count = min(max(1, tensor.numel // (4 * problem.reduction_length)), _MAX_SCATTERED)
    draws = source.draws(f"non-finite/{role}", count + len(LETTERS))
    anywhere = unravel(tensor, LETTERS, (draws[:count] * tensor.numel).astype(np.int64))
    used = used_element(problem, role, draws[count:])
    where = {letter: np.append(used[letter], anywhere[letter]) for letter in LETTERS}
    return where, np.resize(_NON_FINITE if tensor.dtype.has_infinity else _FULL_NAN, count + 1)


def _opposed(problem: Problem, role: str) -> Spots:
    """At the two ends of a sum over channels or images, and else side by side."""
    tensor, middle = problem.tensor(role), used_element(problem, role, _MIDDLE)
    if tensor.size(letter := summed_axis(problem, role)) > 1:
        return middle | {letter: [0, tensor.size(letter) - 1]}, [inf, -inf]
    letter = max("WHD", key=tensor.size)
    return middle | {letter: (middle[letter] + np.arange(2)) % tensor.size(letter)}, [inf, -inf]


def all_nan(source: Ingredients, role: str) -> Data:
    """A result that has no terms may be zero."""
    exact, sums = source.basic(EXACT), source.absolute_sums[0]
    expected = source.result(sums, times(nan)).expected
    limit = source.result(sums, lambda values, _: source.xp.where(values > 0, nan, values)).expected
    operands = source.changed(exact, role, times(nan))
    return Data(operands, Bounds(expected, limit, limit), exact.margin)


def _unjudged(source: Ingredients, make: Callable[[], Data]) -> Data:
    """Any result is right. The launch must still do no damage, and leave nothing behind."""
    operands, bounds = make()[:2]
    for flat, value in zip(bounds[:2], (nan, -inf), strict=True):
        flat[...] = value
    return Data(operands, Bounds(bounds.expected, bounds.low, -bounds.low))


def _spoiled(source: Ingredients, role: str, spots: Spots, change: Change | None) -> Data:
    """`change` is for the other operand."""
    problem, arrays, other = source.problem, source.arrays, source.other(role)
    finite = source.integers
    if change:
        finite = source.solved(source.changed(finite, other, change))
    operand = arrays.copy(finite.operands[role])
    put(problem.tensor(role), operand, *spots, arrays)
    classes = {
        role: source.mapped(role, operand, _non_finite_class),
        other: source.mapped(other, finite.operands[other], _finite_class),
        problem.result_role: finite.bounds.expected,
    }
    span = kept_span(problem, role, spots[0])
    compute = partial(_ieee_bounds, _counts(problem, role, spots[0], span))
    bounds = source.amended(finite.bounds.expected, classes, role, span, compute)
    return Data({**finite.operands, role: operand}, bounds, finite.margin)


def _non_finite_class(values: Array, block: Block) -> Array:
    """2 or -2 for an infinity, 1 for NaN, and else 0."""
    xp = block.arrays.xp
    return xp.nan_to_num(xp.where(xp.isfinite(values), 0.0, values), nan=1, posinf=2, neginf=-2)


def _finite_class(values: Array, block: Block) -> Array:
    """2 or -2 by the sign, and 1 for zero, which tells it from padding."""
    return block.arrays.xp.where(values == 0, 1.0, 2 * block.arrays.xp.sign(values))


def _counts(problem: Problem, role: str, where: Coordinates, span: slice) -> Array:
    """How many non-finite values could meet padding, for each group and channel of the result."""
    facing = thinned_role(problem)
    tensor, kept = problem.tensor(facing), kept_axis(problem, facing)
    counts = np.zeros((problem.groups, tensor.size(kept)))
    if role != facing:
        return counts
    stored = unravel(tensor, tensor.layout, np.unique(offsets_of(tensor, where)))
    np.add.at(counts, (stored["G"], stored[kept]), 1)
    return counts[:, span]


def _ieee_bounds(counts: Array, problem: Problem, classes: Operands, arrays: Arrays) -> Bounds:
    """Counts each result's non-finite terms, so it relies on no library's handling of them.

    `classes` also holds the result that the finite terms give.
    """
    xp, finite = arrays.xp, classes[problem.result_role]
    forms: list[Form] = [
        lambda codes: xp.trunc(codes / 2),
        lambda codes: arrays.cast(codes != 0, DType.FP64),
    ]
    expected, limit = arrays.copy(finite), arrays.copy(finite)
    expected_view, limit_view = (result_view(problem, each, arrays) for each in (expected, limit))
    in_channel = arrays.from_numpy(counts).reshape(*counts.shape, 1, 1, 1, 1)
    for part, (balance, terms) in reference_blocks(problem, classes, arrays, forms):
        values = arrays.cast(limit_view[part], DType.FP32)
        values = xp.where(terms > 0, arrays.cast(balance, DType.FP32) * inf, values)
        # NaN, unless every non-finite term is an infinity, and all have one sign.
        values = xp.where(terms > abs(balance), nan, values)
        limit_view[part] = values
        expected_view[part] = xp.where(in_channel[part[0]] > terms, nan, values)
    return Bounds(expected, limit, limit)
