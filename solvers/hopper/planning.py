"""From a config to the constants of a kernel, or to the reason why there is none."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from convtune.core.dtypes import MAX_NARROW_TERMS
from convtune.core.problem import Direction, Problem, Role
from convtune.core.target import Target
from convtune.solvers.hopper.balance import with_helpers, with_kept_stages
from convtune.solvers.hopper.boxes import (
    axes_with_taps,
    cut_into_boxes,
    cut_into_runs,
    find_halo,
    overhang_reads_source,
)
from convtune.solvers.hopper.operands import (
    Operands,
    has_filter_transposed,
    lay_out,
    multiplied_type,
    why_cannot_fold,
)
from convtune.solvers.hopper.patches import find_patch
from convtune.solvers.hopper.pipeline import (
    A_TILE_ROWS,
    MAX_JOINED_COLUMNS,
    MAX_ROW_BYTES,
    MIN_ROW_BYTES,
    PARTIAL_BYTES,
    Halo,
    Pipeline,
)
from convtune.solvers.hopper.plan import TILES_AHEAD, Plan, Schedule, TiledAxis
from convtune.solvers.shared.arithmetic import ceil_div
from convtune.solvers.shared.epilogue import Epilogue
from convtune.solvers.shared.typed import InvalidConfigError

_MAX_TMA_AXES = 5
_MAX_B_STAGES = 32
_MAX_PHASES = 32
MAX_CLUSTER_SIZE = 8
_MAX_PREFETCHED_BYTES = 4 << 20
"""More would hold up the first loads."""
_MAX_PREFETCHED_ROWS = 4


class Registers(NamedTuple):
    """For each thread. The producer's warpgroup gives up its share to the consumers."""

    at_launch: int
    consumer: int
    producer: int


REGISTERS = {1: Registers(136, 232, 40), 2: Registers(168, 232, 40), 3: Registers(128, 160, 32)}
"""By the number of consumer warpgroups. One leaves half the registers to the next launch."""
_HALF_THE_REGISTERS = Registers(128, 216, 40)


def registers_of(pipeline: Pipeline) -> Registers:
    """If they can, two blocks share a multiprocessor: one runs while the next launch's waits."""
    if pipeline.warpgroups == 1 and pipeline.consumer_registers <= _HALF_THE_REGISTERS.consumer:
        return _HALF_THE_REGISTERS
    return REGISTERS[pipeline.warpgroups]


@dataclass(frozen=True)
class HopperConfig:
    """A config, typed."""

    warpgroups: int
    """Those that multiply. One more warp loads."""
    ping_pong: bool
    """Two warpgroups take turns on whole tiles, so that one stores while the other multiplies."""
    slabs: int
    """The A tiles of each warpgroup."""
    block_n: int
    block_k: int
    stages: int
    store_buffers: int
    splits: int
    """Of the sum. Without `cluster`, they cost fp32 partial results and a launch to add them."""
    resident: bool
    """The filter is loaded once, and stays in shared memory."""
    halo: bool
    """Taps along one axis share the rows that they load."""
    fold: str
    """One of `operands.FOLDS`."""
    cluster: bool = False
    """The splits of a tile are a cluster of blocks, which adds them with no further launch."""
    dynamic: bool = False
    """Each tile goes to whichever program is free."""
    im2col: bool = False
    """A tiles are runs of pixels in place of boxes, so that only the last can overhang."""
    patch: bool = False
    """The halo, if there is one, is on both axes of the image."""
    stream_k: bool = False
    """Programs that the last round of tiles would leave idle take over some of its sums."""

    @property
    def reduced_splits(self) -> int:
        return self.splits if self.cluster else 1

    @property
    def has_partials(self) -> bool:
        return self.splits > self.reduced_splits


def a_role(problem: Problem) -> Role:
    return "y" if problem.direction is Direction.BWD else "x"


def b_role(problem: Problem) -> Role:
    return "y" if problem.direction is Direction.WRW else "w"


def operands_of(problem: Problem, config: HopperConfig) -> Operands:
    operands = lay_out(problem, config.fold)
    return operands.with_images_inside_rows() if config.halo and config.patch else operands


def make_plan(problem: Problem, config: HopperConfig, target: Target) -> Plan:
    """Raises `InvalidConfigError`."""
    _check_config(problem, config)
    operands = operands_of(problem, config)
    is_weights = problem.direction is Direction.WRW
    axes = axes_with_taps(operands.axes, backward=problem.direction is Direction.BWD)
    channel_blocks = ceil_div(operands.channels[a_role(problem)], config.block_k)
    pipeline = _pipeline(problem, config, axes, channel_blocks, operands.channels_first, target)

    halo = pipeline.halo
    run = halo.b_tiles if is_weights else pipeline.team_a_tiles
    if config.im2col:
        axes, boxes = cut_into_runs(axes)
    else:
        skips_padding = _can_skip_padding(pipeline, channel_blocks)
        axes, boxes = cut_into_boxes(axes, run, halo, skips_padding, operands.channels_first)
    a_tiles = operands.taps * channel_blocks if is_weights else boxes
    summed_parts = boxes // run if is_weights else channel_blocks
    if config.splits > summed_parts:
        raise InvalidConfigError(f"the sum has only {summed_parts} parts to split")
    _check_rank(problem, config, operands)
    schedule = _schedule(problem, config, ceil_div(a_tiles, pipeline.team_a_tiles), axes, target)
    if is_weights:
        makes_false_nans = not config.im2col and overhang_reads_source(axes, run, halo.axis)
    else:
        makes_false_nans = _folds_in_false_nans(problem, config)
    plan = Plan(
        pipeline,
        schedule,
        axes,
        config.im2col,
        channel_blocks,
        summed_parts,
        makes_false_nans,
        _cluster_size(config, schedule, target),
        _prefetched_bytes(problem, operands, schedule),
    )
    return with_kept_stages(plan) if config.stream_k else plan


def _can_skip_padding(pipeline: Pipeline, channel_blocks: int) -> bool:
    if not pipeline.is_weights:
        return not pipeline.resident
    # Only if most tiles lie under one tap, or one row of them.
    return pipeline.halo.axis >= 0 or channel_blocks >= pipeline.team_a_tiles


def _folds_in_false_nans(problem: Problem, config: HopperConfig) -> bool:
    height = problem.axes[-2]
    has_spare_rows = config.fold == "rows" and height.filter % height.stride > 0
    return has_spare_rows and not problem.factor_type.is_integer


def _check_config(problem: Problem, config: HopperConfig) -> None:
    if reason := why_cannot_fold(problem, config.fold):
        raise InvalidConfigError(reason)
    row_bytes = config.block_k * multiplied_type(problem).itemsize
    if not MIN_ROW_BYTES <= row_bytes <= MAX_ROW_BYTES:
        raise InvalidConfigError(f"block_k must span {MIN_ROW_BYTES} to {MAX_ROW_BYTES} bytes")
    if config.block_n % 16:
        raise InvalidConfigError("block_n must be a multiple of 16")
    if config.block_n.bit_count() > 1 and config.block_n > MAX_JOINED_COLUMNS:
        raise InvalidConfigError(f"a block_n over {MAX_JOINED_COLUMNS} must be a power of two")
    if config.ping_pong and config.warpgroups != 2:
        raise InvalidConfigError("ping_pong takes two warpgroups")
    if problem.direction is Direction.WRW and (config.resident or config.block_k != A_TILE_ROWS):
        raise InvalidConfigError(f"backward weights needs resident=0 and block_k={A_TILE_ROWS}")
    widest_stride = max(axis.stride for axis in problem.axes)
    if problem.direction is Direction.BWD and widest_stride > _MAX_PHASES:
        raise InvalidConfigError(f"backward data takes strides of at most {_MAX_PHASES}")
    if config.resident and (config.splits > 1 or problem.groups > 1):
        raise InvalidConfigError("a resident filter needs one split and one group")
    if config.im2col and (config.halo or config.fold != "none" or problem.groups > 1):
        raise InvalidConfigError("im2col takes no halo, fold or groups")
    needs_channels_last = config.im2col or (config.halo and config.patch)
    if needs_channels_last and lay_out(problem, config.fold).channels_first:
        raise InvalidConfigError(
            "channels-first tensors that are read in place take no im2col or patch"
        )
    if config.dynamic and "stats" in problem.epilogue:
        raise InvalidConfigError("dynamic would merge the statistics in another order on each run")
    has_phases = problem.direction is Direction.BWD and widest_stride > 1
    if config.stream_k and (config.splits > 1 or config.resident or config.dynamic or has_phases):
        raise InvalidConfigError("stream_k takes no splits, resident filter, dynamic or phases")
    if config.reduced_splits > 1:
        if config.splits > MAX_CLUSTER_SIZE:
            raise InvalidConfigError(f"a cluster takes at most {MAX_CLUSTER_SIZE} splits")
        if config.block_n.bit_count() > 1:
            raise InvalidConfigError("a cluster needs a block_n that is a power of two")
        if config.ping_pong or has_phases:
            raise InvalidConfigError("a cluster's blocks take one job each: no ping_pong or phases")


def _check_rank(problem: Problem, config: HopperConfig, operands: Operands) -> None:
    is_split = config.has_partials and problem.direction is not Direction.WRW
    rank = is_split + (problem.groups > 1) + (1 if config.im2col else len(operands.axes)) + 1
    if rank > _MAX_TMA_AXES:
        raise InvalidConfigError(
            f"splits, groups, pixels and channels make {rank} axes, and TMA has {_MAX_TMA_AXES}"
        )


def _pipeline(
    problem: Problem,
    config: HopperConfig,
    axes: tuple[TiledAxis, ...],
    channel_blocks: int,
    channels_first: bool,
    target: Target,
) -> Pipeline:
    dtype = multiplied_type(problem)
    stores_final_values = not (config.has_partials or _folds_in_false_nans(problem, config))
    shape = Pipeline(
        warpgroups=config.warpgroups,
        teams=2 if config.ping_pong else 1,
        a_tiles=config.slabs,
        block_n=config.block_n,
        block_k=config.block_k,
        a_stages=0,
        b_stages=_resident_taps(axes) * channel_blocks if config.resident else 0,
        resident=config.resident,
        store_buffers=config.store_buffers,
        operand_bytes=dtype.itemsize,
        result_bytes=PARTIAL_BYTES if config.has_partials else problem.result.dtype.itemsize,
        is_integer=dtype.is_integer,
        promotes=dtype.is_float8 and problem.reduction_length > MAX_NARROW_TERMS,
        halo=_halo(problem, config, axes),
        is_weights=problem.direction is Direction.WRW,
        channels_first=channels_first,
        transposed_b={
            Direction.FWD: True,
            Direction.BWD: has_filter_transposed(problem),
            Direction.WRW: channels_first,
        }[problem.direction],
        operands=() if config.has_partials else Epilogue.of(problem).operands,
        takes_moments="stats" in problem.epilogue and stores_final_values,
        reduced_splits=config.reduced_splits,
    )
    if shape.promotes and shape.halo.b_tiles * shape.block_k > MAX_NARROW_TERMS:
        raise InvalidConfigError(f"a stage may sum at most {MAX_NARROW_TERMS} products of {dtype}")
    registers = REGISTERS[config.warpgroups].consumer
    if shape.consumer_registers > registers:
        raise InvalidConfigError(f"the sums would not fit in {registers} registers")
    if shape.b_stages > _MAX_B_STAGES:
        raise InvalidConfigError(f"the filter takes more than {_MAX_B_STAGES} B tiles")
    pipeline = with_stages(shape, config.stages, target)
    if pipeline.shared_bytes > target.shared_memory:
        raise InvalidConfigError(
            f"needs {pipeline.shared_bytes:,} bytes of shared memory,"
            f" and the card has {target.shared_memory:,}"
        )
    return pipeline


def with_stages(pipeline: Pipeline, stages: int, target: Target) -> Pipeline:
    """With a halo a stage meets several B tiles, and their ring takes what room there is."""
    if pipeline.resident:
        return replace(pipeline, a_stages=stages)
    bare = replace(pipeline, a_stages=stages, b_stages=0)
    room = (target.shared_memory - bare.shared_bytes) // pipeline.b_tile_bytes
    wanted = min(stages * pipeline.halo.b_tiles, _MAX_B_STAGES)
    return replace(bare, b_stages=max(stages, min(wanted, room)))


def _halo(problem: Problem, config: HopperConfig, axes: tuple[TiledAxis, ...]) -> Halo:
    if not config.halo:
        return Halo()
    is_weights = problem.direction is Direction.WRW
    team_a_tiles = config.slabs * (1 if config.ping_pong else config.warpgroups)
    if config.patch:
        if is_weights:
            raise InvalidConfigError("backward weights takes no patch")
        if halo := find_patch(axes, team_a_tiles):
            return halo
        raise InvalidConfigError("a patch needs a stride of 1, and 2 to 32 taps that fit in a box")
    halo = find_halo(axes, is_weights)
    if halo is None:
        raise InvalidConfigError("no windows overlap, so there is no halo to share")
    taps = axes[halo.axis].phases[0].taps
    if is_weights and taps != team_a_tiles:
        raise InvalidConfigError(f"a halo needs {taps} slabs in all, one for each tap")
    return halo


def _resident_taps(axes: tuple[TiledAxis, ...]) -> int:
    """B tiles stay in the order in which they were first needed, so all jobs must need the same."""
    reached = [[phase.taps for phase in along.phases if phase.taps] for along in axes]
    if any(len(taps) != 1 for taps in reached):
        raise InvalidConfigError("a resident filter needs the same taps for every pixel")
    return prod(taps[0] for taps in reached)


def _schedule(
    problem: Problem,
    config: HopperConfig,
    row_tiles: int,
    axes: tuple[TiledAxis, ...],
    target: Target,
) -> Schedule:
    is_backward = problem.direction is Direction.BWD
    columns = problem.group_in_channels if is_backward else problem.group_out_channels
    schedule = Schedule(
        column_blocks=ceil_div(columns, config.block_n),
        row_tiles=row_tiles,
        groups=problem.groups,
        splits=config.splits,
        phases=prod(along.phase_count for along in axes),
        programs=target.compute_units,
    )
    # A cluster's blocks take one job each.
    programs = (
        schedule.tiles if config.reduced_splits > 1 else min(schedule.tiles, schedule.programs)
    )
    if config.resident:
        # Each program then stays in one block of columns.
        programs -= programs % schedule.column_blocks
        if not programs:
            raise InvalidConfigError("a resident filter needs a program for each block of columns")
    counters = (schedule.column_blocks if config.resident else 1) if config.dynamic else 0
    if counters and schedule.tiles < (TILES_AHEAD + 1) * programs:
        raise InvalidConfigError(f"dynamic needs {TILES_AHEAD + 1} tiles for each program")
    # Neighbouring programs that read the same lines are served together, so the short side of
    # the grid of tiles goes first.
    rows_first = row_tiles < schedule.column_blocks and not config.resident
    schedule = replace(schedule, programs=programs, rows_first=rows_first, counters=counters)
    return with_helpers(schedule, target.compute_units) if config.stream_k else schedule


def _cluster_size(config: HopperConfig, schedule: Schedule, target: Target) -> int:
    """Neighbours that share tiles run as a pair, which puts them on one TPC.

    Behind the launch that adds partial results, they get there anyway.
    """
    if config.splits > 1 or config.dynamic:
        return config.reduced_splits
    fills_card = schedule.programs > target.compute_units // 2
    return 2 if fills_card and schedule.column_blocks > 1 and schedule.programs % 2 == 0 else 1


def _prefetched_bytes(problem: Problem, operands: Operands, schedule: Schedule) -> tuple[int, ...]:
    """Where many programs read the same B tiles, it is their misses that keep them in step."""
    roles: tuple[Role, ...] = a_role(problem), b_role(problem)
    sizes = [operands.packings[role].count * multiplied_type(problem).itemsize for role in roles]
    is_small = sum(sizes) <= _MAX_PREFETCHED_BYTES and schedule.row_tiles <= _MAX_PREFETCHED_ROWS
    return tuple(sizes) if is_small else ()
