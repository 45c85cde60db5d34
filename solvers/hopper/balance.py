"""How many stages a program sums, and how stream-K evens out the last round of tiles."""

from dataclasses import replace
from math import ceil

from convtune.solvers.hopper.boxes import boxes_reached, share_inside
from convtune.solvers.hopper.plan import Plan, Schedule, TiledAxis
from convtune.solvers.shared.arithmetic import ceil_div, round_up
from convtune.solvers.shared.typed import InvalidConfigError

_HANDOVER_ROW_BYTES = 800
"""Measured: to hand a tile over takes as long as to multiply so many bytes of each of its rows."""


def with_helpers(schedule: Schedule, compute_units: int) -> Schedule:
    """As few as serve, in pairs if they can be, so that owners still pair up on a TPC."""
    left_over = schedule.tiles % compute_units
    if not left_over:
        raise InvalidConfigError("the tiles fill their last round, so stream_k has no helpers")
    idle = compute_units - left_over
    helpers = ceil_div(left_over, ceil_div(left_over, idle))
    helpers = min(round_up(helpers, 2), idle, left_over)
    programs = min(schedule.tiles + helpers, compute_units)
    return replace(schedule, programs=programs, helpers=helpers)


def with_kept_stages(plan: Plan) -> Plan:
    """So many that a helper has handed over its last tile when that tile's owner is ready."""
    pipeline = plan.pipeline
    helped = ceil_div(plan.schedule.left_over, plan.schedule.helpers)
    handovers = helped if pipeline.teams == 1 else 1
    lost = handovers * _HANDOVER_ROW_BYTES / (pipeline.row_bytes * pipeline.halo.b_tiles)
    return replace(plan, kept_stages=ceil((count_stages(plan, helped) + lost) / (helped + 1)))


def count_stages(plan: Plan, tiles: int) -> float:
    """Of so many whole tiles. One is taken to be the longest, and the others to be average."""
    pipeline = plan.pipeline
    stages = ceil_div(plan.summed_parts, plan.schedule.splits)
    average = longest = 1.0
    for axis, along in enumerate(plan.axes):
        if not pipeline.is_weights and not pipeline.halo.serves(axis):
            stages *= sum(phase.taps for phase in along.phases)
        if along.skips_padding:
            # A tile of data may cover several boxes of an axis.
            boxes = 1 if pipeline.is_weights else ceil_div(pipeline.team_a_tiles, along.box_period)
            average *= share_inside(along, boxes * along.box)
            longest *= _longest_share(along, boxes * along.box, pipeline.is_weights)
    return max(stages * (longest + (tiles - 1) * average), 1)


def _longest_share(along: TiledAxis, box: int, is_weights: bool) -> float:
    """Of the boxes under one tap, or of the taps of the middle box."""
    reached, boxes = boxes_reached(along, box), ceil_div(along.positions, box)
    if is_weights:
        return max(map(len, reached)) / boxes
    return sum(boxes // 2 in each for each in reached) / len(reached)
