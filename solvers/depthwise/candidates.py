"""The plans worth trying for a problem, best first."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from convtune.core.problem import Direction, Problem
from convtune.core.target import Target
from convtune.solvers.depthwise import estimates
from convtune.solvers.depthwise.plan import SMALLEST_DOT, Plan
from convtune.solvers.igemm.indexing import VECTOR_BYTES
from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2
from convtune.solvers.shared.shortlist import shortlist

MAX_ROWS = 256

_MAX_REGISTERS = 235
_MAX_PRODUCTS = 420
"""In one step, unrolled. Compile time grows with them."""
_MAX_DOTS = 64
_MAX_DOT_CHANNELS = 64
_MAX_UNROLLED_LOADS = 64
_UNROLLS, _CHANNELS_FIRST_UNROLLS = (1, 2, 4, 7), (4, 7, 10, 14)
_STRIPS = (1, 2, 3, 4, 7, 8)
_BAND_COUNTS = (1, 2, 3, 4, 8, 16, 32, 64)
# block_p and warps
_DOT_TILES = ((16, 1), (32, 1), (16, 2), (32, 2), (64, 2), (64, 4))


def why_cannot_roll(problem: Problem, uses_dot: bool) -> str | None:
    depth = problem.axes_3d[0]
    if (depth.window, depth.stride, depth.pad_before, depth.pad_after) != (1, 1, 0, 0):
        return "rolling needs a filter of depth 1, with no stride or padding in depth"
    if problem.direction is Direction.BWD and problem.group_out_channels > 1 and not uses_dot:
        return "rolling backward data cannot sum over a channel multiplier"
    return None


def lightest_plan(problem: Problem, card: Target, uses_dot: bool) -> Plan:
    """The plan that asks least of a thread. If it does not fit, none does."""
    if not uses_dot:
        return Plan(problem, card.warp_size, 1, 1, 1, False, 1, 1, uses_dot)
    widest = max(problem.group_in_channels, problem.group_out_channels, SMALLEST_DOT)
    block_c = next_power_of_2(widest)
    rolling = problem.direction is not Direction.WRW
    return Plan(problem, SMALLEST_DOT, block_c, 1, 1, rolling, block_c // 16, 1, uses_dot)


def fits(plan: Plan, card: Target) -> bool:
    return (
        plan.products_per_step <= (_MAX_DOTS if plan.uses_dot else _MAX_PRODUCTS)
        and estimates.registers(plan, card) <= _MAX_REGISTERS
        and estimates.shared_memory(plan, card) <= card.shared_memory
    )


def _dot_tiles(lightest: Plan) -> Iterator[tuple[int, int, int]]:
    width = lightest.dot_width
    for block_p, warps in _DOT_TILES:
        # Any more warps would repeat each other's products.
        if 16 * warps <= (width if lightest.is_weights else max(block_p, width)):
            yield block_p, width, warps
    if estimates.has_adjacent_channels(lightest, lightest.source) and not lightest.is_weights:
        # Each warp takes a dot, and together they read more of a cache line.
        for dots in (2, 4):
            if dots <= lightest.channel_blocks and dots * width <= _MAX_DOT_CHANNELS:
                yield SMALLEST_DOT, dots * width, dots


def _scalar_tiles(lightest: Plan, card: Target) -> Iterator[tuple[int, int, int]]:
    """Tiles in which a thread's elements make one vector."""
    problem = lightest.problem
    is_channels_last = estimates.has_adjacent_channels(lightest, lightest.source)
    for vector, warps in itertools.product((1, 2, 4, 8), (1, 4)):
        if not is_channels_last:
            if vector <= 2:
                yield vector * warps * card.warp_size, 1, warps
        elif problem.groups % vector == 0 and vector * problem.x_type.itemsize <= VECTOR_BYTES:
            yield warps, vector * card.warp_size, warps


def _band_heights(plan: Plan) -> Iterable[int]:
    """In steps."""
    if not plan.rolling and not plan.is_weights:
        return (1,)
    return sorted({min(ceil_div(plan.full_steps, bands), MAX_ROWS) for bands in _BAND_COUNTS})


def _stage_counts(plan: Plan, card: Target) -> Iterable[int]:
    if plan.is_weights and plan.rolling:
        always_prefetches = not plan.uses_dot and estimates.has_adjacent_channels(plan, plan.source)
        return (2,) if always_prefetches else (1, 2)
    if not plan.rolling and not plan.uses_dot:
        return (2,) if plan.is_weights else (1,)
    if card.is_amd or not estimates.can_pipeline(plan, card):
        return (2,)
    return (4, 3) if plan.uses_dot else (2, 4)


def _unrolls(shape: Plan, card: Target) -> Iterable[int]:
    if not estimates.has_adjacent_channels(shape, shape.source):
        # There every element needs masks of its own.
        is_light = estimates.elements_per_thread(shape, card) == 1 and not shape.is_weights
        return _CHANNELS_FIRST_UNROLLS if is_light else ()
    if shape.is_weights:
        # Unrolling spares it the window of y, which a stride leaves short anyway.
        return _UNROLLS[1:] if shape.step.advance == 1 else ()
    return _UNROLLS


def _unrolled(shape: Plan, card: Target) -> Iterator[Plan]:
    for unroll in _unrolls(shape, card):
        plan = replace(shape, rows=unroll, unroll=unroll)
        is_small = unroll <= shape.full_steps and plan.loads_per_step <= _MAX_UNROLLED_LOADS
        if is_small and fits(plan, card):
            # Backward weights takes many steps in a band, so as to leave few partial filters.
            counts = _band_heights(plan) if plan.is_weights else (1,)
            yield from (replace(plan, rows=n * unroll) for n in counts if n * unroll <= MAX_ROWS)


def _candidates(problem: Problem, card: Target, uses_dot: bool) -> Iterator[Plan]:
    lightest = lightest_plan(problem, card, uses_dot)
    yield lightest
    modes = [] if uses_dot and not lightest.is_weights else [False]
    modes += [] if why_cannot_roll(problem, uses_dot) else [True]
    tiles = _dot_tiles(lightest) if uses_dot else _scalar_tiles(lightest, card)
    strips = [strip for strip in _STRIPS if strip <= lightest.strips]
    for (block_p, block_c, warps), strip, rolling in itertools.product(tiles, strips, modes):
        shape = Plan(problem, block_p, block_c, strip, 1, rolling, warps, 1, uses_dot)
        if warps > 1 and block_p >= 2 * max(shape.positions, SMALLEST_DOT):
            continue
        if rolling and not uses_dot:
            yield from _unrolled(shape, card)
        for stages in _stage_counts(shape, card):
            plan = replace(shape, stages=stages)
            if fits(plan, card):
                yield from (replace(plan, rows=rows) for rows in _band_heights(plan))


@lru_cache(maxsize=32)
def ranked_plans(problem: Problem, card: Target, uses_dot: bool) -> tuple[Plan, ...]:
    times = {plan: estimates.cycles(plan, card) for plan in _candidates(problem, card, uses_dot)}

    def family(plan: Plan) -> tuple[int, ...]:
        return plan.block_p * plan.block_c // plan.warps, plan.strip, plan.rolling, plan.unroll > 0

    return shortlist(times, family)
