"""Data in which one lost term shows, however long the sum and however wide the margin."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from math import prod

import numpy as np

from convtune.core.arrays import Array
from convtune.core.problem import Axis, Direction, Problem
from convtune.core.trial import Fault
from convtune.validation.bounds import Bounds, inexact_margin
from convtune.validation.check import Check, Data
from convtune.validation.checks.ingredients import Ingredients, Operands
from convtune.validation.checks.tensors import (
    Block,
    Change,
    count_of,
    kept_axis,
    put,
    summed_axis,
    unravel,
)
from convtune.validation.data import thinned_role
from convtune.validation.data_sets import EXACT

TERM = 9 / 8
"""Winograd's filter transforms divide by 36, which leaves a multiple of 9 exact."""

_MIN_LAUNCHES, _MAX_LAUNCHES, _FLOPS_TO_SPEND = 32, 1024, 2**33


def term_checks(source: Ingredients, exact: bool) -> Iterator[Check]:
    problem = source.problem
    if exact or not source.is_float:
        if problem.reduction_length < 2**24:
            condition = "the terms nearly cancel, so one is lost or counted twice"
            make = partial(_balanced, source)
            yield Check("terms/balanced", make, Fault.LOST_TERM, condition, source.is_small)
        return
    most = _FLOPS_TO_SPEND // max(1, problem.useful_flops)
    most = min(max(most, _MIN_LAUNCHES), _MAX_LAUNCHES)
    condition = "each result is a single term, so a channel, tap or pixel is lost or misplaced"
    sparse = thinned_role(problem)
    channels = problem.tensor(sparse).size(kept_axis(problem, sparse))
    launches = min(most, -(-problem.reduction_length // channels))
    for launch in range(launches):
        make = partial(_selected, source, launch, launches)
        is_screened = launch == 0 and source.is_small
        yield Check(f"terms/selected/{launch}", make, Fault.LOST_TERM, condition, is_screened)
    for launch, (lattice, first) in zip(range(most), _impulse_plan(problem), strict=False):
        make = partial(_impulses, source, lattice, first)
        yield Check(f"terms/impulses/{launch}", make, Fault.LOST_TERM, condition)


def signs_times(magnitude: float) -> Change:
    return lambda values, block: block.arrays.xp.sign(values) * magnitude


def single_terms(source: Ingredients, operands: Operands, bounds: Bounds | None = None) -> Data:
    """For operands that give each result one term of size `TERM`, or none."""
    margin = inexact_margin(source.problem, 1.5 * TERM, terms=1)
    return Data(operands, bounds or source.reference(operands), margin)


def selecting(
    source: Ingredients, launch: int, launches: int, magnitudes: Mapping[str, float]
) -> dict[str, Array]:
    """Operands with which each channel of the result takes one term of its reduction.

    The channels and launches take the terms along diagonals, from the last one backwards, and so
    reach every index of every axis as early as they can.
    """
    problem, sparse = source.problem, thinned_role(source.problem)
    tensor, kept = problem.tensor(sparse), kept_axis(problem, sparse)
    where = unravel(tensor, "G" + kept, np.arange(count_of(tensor, "G" + kept)))
    turns = (where["G"] * launches + launch) * tensor.size(kept) + where[kept]
    summed = "".join(sorted(summed_axis(problem, sparse) + "DHW", key=tensor.size))
    digits = unravel(tensor, summed, turns % problem.reduction_length)
    for letter in summed:
        skew = 0 if letter == summed[-1] else digits[summed[-1]]
        where[letter] = (-1 - digits[letter] - skew) % tensor.size(letter)
    selector, dense = source.zeros(sparse), source.other(sparse)
    put(tensor, selector, where, np.where(turns % 2, -1, 1) * magnitudes[sparse], source.arrays)
    return source.changed(source.basic(EXACT), dense, signs_times(magnitudes[dense])) | {
        sparse: selector
    }


def _selected(source: Ingredients, launch: int, launches: int) -> Data:
    sparse = thinned_role(source.problem)
    magnitudes = {sparse: TERM, source.other(sparse): 1.0}
    return single_terms(source, selecting(source, launch, launches, magnitudes))


def _impulse_plan(problem: Problem) -> Iterator[tuple[tuple[range, ...], int]]:
    """The pixels of each launch, and the channel that the first of them takes."""
    if problem.direction is Direction.WRW:
        return
    is_forward = problem.direction is Direction.FWD
    channels = problem.group_in_channels if is_forward else problem.group_out_channels
    for lattice in product(*(_lattices(axis, is_forward) for axis in problem.axes_3d)):
        for first in range(0, channels, problem.batch * prod(map(len, lattice))):
            yield lattice, first


def _lattices(axis: Axis, is_forward: bool) -> list[range]:
    """Pixels that meet every tap, and lie too far apart for one result to meet two of them."""
    step = -(-axis.window // axis.stride)
    if not is_forward:
        inner = range(axis.outputs_reached(0).start, axis.outputs_reached(axis.filter - 1).stop)
        return [inner[::step] or range(axis.out // 2, axis.out // 2 + 1)]
    start = max(0, axis.window - 1 - axis.pad_before)
    inner = range(start, min(axis.size, axis.out * axis.stride - axis.pad_before))
    phases = [inner[phase :: step * axis.stride] for phase in range(axis.stride)]
    return [each for each in phases if each] or [range(axis.size // 2, axis.size // 2 + 1)]


def _impulses(source: Ingredients, lattice: tuple[range, ...], first: int) -> Data:
    """Each pixel of the lattice has one channel, which meets the weights of every filter."""
    role = source.other("w")
    tensor = source.problem.tensor(role)
    grid = np.meshgrid(range(tensor.size("N")), *lattice, indexing="ij")
    where = {letter: each.ravel() for letter, each in zip("NDHW", grid, strict=True)}
    where["C"] = (first + np.arange(grid[0].size)) % tensor.size("C")
    where["G"] = np.arange(tensor.size("G"))[:, None]
    image = source.zeros(role)
    put(tensor, image, where, 1.0, source.arrays)
    operands = source.changed(source.basic(EXACT), "w", signs_times(TERM))
    return single_terms(source, operands | {role: image})


def _balanced(source: Ingredients) -> Data:
    """Ones times a chessboard of signs: no term is zero, and no sum large enough to be rounded."""

    def chessboard(values: Array, block: Block) -> Array:
        for letter in "NCDHW":
            values = source.xp.where(block.index(letter) % 2 == 1, -values, values)
        return values

    ones = source.each(source.basic(EXACT), lambda _: lambda values, _: source.xp.ones_like(values))
    role = thinned_role(source.problem)
    return source.solved(ones | {role: source.mapped(role, ones[role], chessboard)})
