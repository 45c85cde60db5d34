"""The configs worth pricing: tile shapes, ways to split a sum, and the depth of the rings."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from convtune.core.problem import Direction, Problem
from convtune.core.target import Target
from convtune.solvers.hopper.balance import count_stages
from convtune.solvers.hopper.operands import FOLDS, lay_out, multiplied_type, why_cannot_fold
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, MAX_ROW_BYTES, Pipeline
from convtune.solvers.hopper.plan import Plan
from convtune.solvers.hopper.planning import (
    MAX_CLUSTER_SIZE,
    HopperConfig,
    a_role,
    make_plan,
    registers_of,
    with_stages,
)
from convtune.solvers.shared.arithmetic import ceil_div, round_up
from convtune.solvers.shared.occupancy import WARPGROUP_WARPS, resident_blocks
from convtune.solvers.shared.typed import InvalidConfigError

_USUAL_BLOCK_NS, _LOW_BLOCK_N = (16, 32, 48, 64, 96, 128, 160, 192, 256), 80
BLOCK_NS = tuple(sorted((*_USUAL_BLOCK_NS, _LOW_BLOCK_N)))
BLOCK_KS = (16, 32, 64, 128)
MAX_STAGES = 12
MAX_SPLITS = 256
# Warpgroups, whether they take turns, and the A tiles of each.
WARPGROUP_LAYOUTS = (
    *((1, False, a_tiles) for a_tiles in (1, 2, 3, 4)),
    *((2, False, a_tiles) for a_tiles in (1, 2)),
    (3, False, 1),
    *((2, True, a_tiles) for a_tiles in (1, 2, 3, 4)),
)

_MAX_FOLDED_CHANNELS = 32
_AMPLE_LOOKAHEAD = 4
_USUAL_MAX_STAGES = 8
_LONG_SUM = 32
"""In stages."""
_PRODUCTS_IN_A_WAIT = 9 * 64 * 128 * 64
"""What a multiprocessor can multiply while a load comes from a busy memory."""
_MAX_ROUNDS = 3
_GPC_UNITS = 16
_UNEVEN = 0.93
"""The share of the card that tiles must fail to fill, for stream-K to be priced."""


def candidates(problem: Problem, target: Target) -> Iterator[tuple[HopperConfig, Plan]]:
    """Valid configs, each with as many stages as fit."""
    for shallow, unsplit in _unsplit_plans(problem, target):
        for split in _ways_to_split(shallow, unsplit, target):
            with contextlib.suppress(InvalidConfigError):
                plan = make_plan(problem, split, target) if split.cluster else unsplit
                is_one_long_job = _is_one_long_job(unsplit, split.splits, target)
                depth = _depth(plan.pipeline, is_one_long_job, target)
                if split.cluster:
                    depth = _in_half_the_memory(depth, target) or depth
                config = replace(split, stages=depth.a_stages, store_buffers=depth.store_buffers)
                plan = make_plan(problem, config, target)
                # With one job each, the second warpgroup would never get its turn.
                if not config.ping_pong or plan.schedule.jobs > plan.schedule.programs:
                    yield config, plan


def _unsplit_plans(problem: Problem, target: Target) -> Iterator[tuple[HopperConfig, Plan]]:
    """With im2col too, where boxes overhang."""
    for config in _shallow_configs(problem, target):
        with contextlib.suppress(InvalidConfigError):
            yield config, (boxed := make_plan(problem, config, target))
            if boxed.overhangs:
                twin = replace(config, im2col=True)
                yield twin, make_plan(problem, twin, target)


def _shallow_configs(problem: Problem, target: Target) -> Iterator[HopperConfig]:
    is_weights = problem.direction is Direction.WRW
    is_backward = problem.direction is Direction.BWD
    columns = problem.group_in_channels if is_backward else problem.group_out_channels
    widths = [width for width in _USUAL_BLOCK_NS if _suits(width, columns)]
    shapes = list(itertools.product(widths, WARPGROUP_LAYOUTS))
    if _suits_low_tiles(problem, target):
        shapes.append((_LOW_BLOCK_N, WARPGROUP_LAYOUTS[0]))
    halos = (False, True) if problem.taps > 1 else (False,)
    deepest = MAX_ROW_BYTES // multiplied_type(problem).itemsize
    for fold, (block_n, layout), resident in itertools.product(
        _folds(problem), shapes, (False, True)
    ):
        channels = lay_out(problem, fold).channels[a_role(problem)]
        is_crowded = block_n == max(BLOCK_NS) and not resident
        depths = [A_TILE_ROWS] if is_weights else _block_depths(channels, deepest, is_crowded)
        for block_k, halo in itertools.product(depths, halos):
            config = HopperConfig(*layout, block_n, block_k, 2, 1, 1, resident, halo, fold)
            yield config
            if halo and not is_weights:
                yield replace(config, patch=True)


def _suits(block_n: int, columns: int) -> bool:
    """Unless it is a power of two, it must be the narrowest that takes so few blocks."""
    if block_n.bit_count() > 1:
        blocks = ceil_div(columns, block_n)
        narrowest = min(width for width in _USUAL_BLOCK_NS if width * blocks >= columns)
        return block_n == narrowest and block_n >= min(columns, 64)
    return min(columns, 64) <= block_n < 2 * round_up(columns, 16)


def _suits_low_tiles(problem: Problem, target: Target) -> bool:
    """Whether tiles of 64 by 80 take one round. A block's loads are the limit there.

    Their results leave in narrow chunks, so they are not for larger layers. In the backward
    directions their B tiles' rows would straddle cache lines.
    """
    is_exact = problem.group_out_channels % _LOW_BLOCK_N == 0
    is_small = problem.y.numel <= target.compute_units * A_TILE_ROWS * _LOW_BLOCK_N
    return problem.direction is Direction.FWD and is_exact and is_small


def _folds(problem: Problem) -> list[str]:
    may_pay = problem.in_channels <= _MAX_FOLDED_CHANNELS and problem.axes[-1].filter > 1
    return [fold for fold in FOLDS if not why_cannot_fold(problem, fold)] if may_pay else ["none"]


def _block_depths(channels: int, deepest: int, is_crowded: bool) -> list[int]:
    """The deepest block, and each shallower one that multiplies fewer zeros."""
    # The widest B tiles leave room for few stages, unless they are halved.
    depths = [deepest, deepest // 2] if is_crowded else [deepest]
    for depth in (deepest // 2, deepest // 4):
        if round_up(channels, depth) < round_up(channels, depths[-1]):
            depths.append(depth)
    return depths


def _ways_to_split(config: HopperConfig, unsplit: Plan, target: Target) -> Iterator[HopperConfig]:
    for splits in _split_counts(unsplit, target):
        yield replace(config, splits=splits)
    if _may_gain_from_helpers(unsplit, target):
        yield replace(config, stream_k=True)
    parts, tiles = unsplit.summed_parts, unsplit.schedule.tiles
    for splits in range(2, min(parts, MAX_CLUSTER_SIZE) + 1):
        is_shorter = ceil_div(parts, splits) < ceil_div(parts, splits - 1)
        if is_shorter and tiles <= _clusters_at_once(splits, target):
            yield replace(config, splits=splits, cluster=True)


def _may_gain_from_helpers(unsplit: Plan, target: Target) -> bool:
    rounds = unsplit.schedule.tiles / target.compute_units
    is_uneven = 1 / 2 < rounds < _UNEVEN * ceil(rounds)
    return is_uneven and count_stages(unsplit, 1) * unsplit.pipeline.halo.b_tiles >= _LONG_SUM / 2


def _clusters_at_once(size: int, target: Target) -> int:
    """A cluster lies within a GPC. Cards differ in their GPCs, so this allows for a small one."""
    if size == 2:
        return target.compute_units // 2
    return (target.compute_units // _GPC_UNITS - 1) * (_GPC_UNITS // size) + _GPC_UNITS // 2 // size


def _split_counts(unsplit: Plan, target: Target) -> list[int]:
    """One, and those that just fill the card for a few rounds, or half of it."""
    parts, tiles, units = unsplit.summed_parts, unsplit.schedule.tiles, target.compute_units
    if unsplit.pipeline.resident:
        return [1]
    counts = {1}
    for jobs in (units // 2, *range(units, _MAX_ROUNDS * units + 1, units)):
        most = min(max(jobs // tiles, 1), parts, MAX_SPLITS)
        # More splits than make the longest one shorter only add partial results.
        counts.add(ceil_div(parts, ceil_div(parts, most)))
    return sorted(counts)


def _is_one_long_job(unsplit: Plan, splits: int, target: Target) -> bool:
    """Whether each program sums for a long time, and stores only once.

    Low tiles wait for L2 and not for memory, and lose 4 to 8% with a deeper ring.
    """
    is_one = unsplit.schedule.jobs * splits <= target.compute_units
    is_long = unsplit.summed_parts >= _LONG_SUM * splits
    return is_one and is_long and unsplit.pipeline.block_n != _LOW_BLOCK_N


def _in_half_the_memory(deep: Pipeline, target: Target) -> Pipeline | None:
    """With fewer stages, if two blocks then fit on a multiprocessor and look far enough ahead."""
    warps, registers = WARPGROUP_WARPS * (deep.warpgroups + 1), registers_of(deep).at_launch
    for stages in range(deep.a_stages, 1, -1):
        pipeline = with_stages(deep, stages, target)
        if resident_blocks(warps, registers, pipeline.shared_bytes, target)[0] > 1:
            return pipeline if pipeline.lookahead >= _AMPLE_LOOKAHEAD else None
    return None


@functools.lru_cache(maxsize=1024)
def _depth(shallow: Pipeline, is_one_long_job: bool, target: Target) -> Pipeline:
    """Spends shared memory on looking ahead, then on a second store buffer."""
    ample, most = _AMPLE_LOOKAHEAD, _USUAL_MAX_STAGES
    if is_one_long_job:
        ample, most = max(ample, _PRODUCTS_IN_A_WAIT // shallow.stage_products), MAX_STAGES
    fitting = []
    for store_buffers in (2, 1):
        for stages in range(2, most + 1):
            pipeline = with_stages(replace(shallow, store_buffers=store_buffers), stages, target)
            if pipeline.shared_bytes > target.shared_memory:
                break
            fitting.append(pipeline)
    return max(
        fitting, key=lambda each: (min(each.lookahead, ample), each.store_buffers, each.lookahead)
    )
