"""Cuts the pixels into boxes of 64, and works out what each tap reads."""

import functools
import itertools
from dataclasses import replace
from math import prod, sqrt

from convtune.core.problem import Axis
from convtune.solvers.hopper.operands import PixelAxis
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, Halo
from convtune.solvers.hopper.plan import POINTWISE, Phase, TiledAxis
from convtune.solvers.shared.arithmetic import ceil_div, round_up
from convtune.solvers.shared.phases import outputs_by_tap, phase_steps
from convtune.solvers.shared.typed import InvalidConfigError

_LARGEST_TMA_STEP = 8
LARGEST_TMA_SPAN = 256
_IM2COL_BITS = (16, 8, 5)
"""Of a corner or a shift, with one, two and three spatial axes."""
_WORTH_SKIPPING = 0.96
"""If more of an axis's boxes than this reach the source, its padding is not planned for."""
_ROWS_PER_STAGE = (4, 7, 5, 3, 2)
"""For the halo of backward weights, best first."""


@functools.lru_cache(maxsize=64)
def axes_with_taps(pixel_axes: tuple[PixelAxis, ...], backward: bool) -> tuple[TiledAxis, ...]:
    """Each axis's taps and phases. Its boxes are still to be chosen."""
    axes: list[TiledAxis] = []
    tap_stride = phase_period = 1
    for pixel_axis in reversed(pixel_axes):
        along = (_backward if backward else _forward)(pixel_axis.axis, tap_stride)
        axes.insert(0, replace(along, phase_period=phase_period))
        tap_stride *= pixel_axis.axis.filter
        phase_period *= along.phase_count
    return tuple(axes)


def _forward(axis: Axis, tap_stride: int) -> TiledAxis:
    phase = Phase(axis.filter, 0, -axis.pad_before)
    return TiledAxis(
        axis.out, axis.size, axis.out, axis.stride, axis.dilation, tap_stride, (phase,)
    )


def _backward(axis: Axis, tap_stride: int) -> TiledAxis:
    """Each phase is a convolution of stride 1 with some of the taps, last first."""
    phases = []
    for remainder in range(axis.stride):
        outputs = outputs_by_tap(axis, remainder)
        last = max(outputs, default=0)
        phases.append(Phase(len(outputs), last * tap_stride, outputs.get(last, 0)))
    steps = phase_steps(axis)
    return TiledAxis(
        positions=ceil_div(axis.size, axis.stride),
        source_size=axis.out,
        result_size=axis.size,
        stride=1,
        spacing=steps.outputs,
        tap_step=-steps.taps * tap_stride,
        phases=tuple(phases),
    )


def find_halo(axes: tuple[TiledAxis, ...], is_weights: bool) -> Halo | None:
    """Along the axis where neighbouring windows overlap most, if they do along any."""
    overlaps = [
        along.phases[0].taps / along.stride if along.phase_count == 1 else 0 for along in axes
    ]
    if max(overlaps) <= 1:
        return None
    axis = overlaps.index(max(overlaps))
    along = axes[axis]
    if not is_weights:
        return Halo(axis, along.phases[0].taps, along.stride, along.spacing, along.tap_step)
    rows = min(_ROWS_PER_STAGE, key=lambda rows: round_up(along.positions, rows))
    return Halo(axis, rows, along.spacing, along.stride, along.tap_step)


@functools.lru_cache(maxsize=1024)
def cut_into_boxes(
    axes: tuple[TiledAxis, ...], run: int, halo: Halo, skip_padding: bool, in_one_row: bool
) -> tuple[tuple[TiledAxis, ...], int]:
    """The axes with their boxes, and the number of boxes. Raises `InvalidConfigError`.

    Boxes are taken `run` at a time. With a halo, a run lies along its axis.
    """
    halo_axis = halo.axis

    def counts(shape: tuple[int, ...]) -> list[int]:
        return [
            round_up(ceil_div(along.positions, box), run if axis == halo_axis else 1)
            for axis, (along, box) in enumerate(zip(axes, shape, strict=True))
        ]

    def shares(shape: tuple[int, ...]) -> list[float]:
        return [
            _planned_share(along, box) if skip_padding and not halo.serves(axis) else 1
            for axis, (along, box) in enumerate(zip(axes, shape, strict=True))
        ]

    def preference(shape: tuple[int, ...]) -> tuple[float, ...]:
        """Least work, then the longest runs of memory. Not every program skips its share."""
        return (-prod(counts(shape)) * sqrt(prod(shares(shape))), *reversed(shape))

    shapes = [halo.patch.box] if halo.patch else _box_shapes(axes, halo_axis)
    allowed = (shape for shape in shapes if shape[-1] == A_TILE_ROWS or not in_one_row)
    shape = max(allowed, key=preference, default=None)
    if shape is None:
        raise InvalidConfigError("no box of 64 pixels is within TMA's limits on strides")
    boxes, inside = counts(shape), shares(shape)
    total = prod(boxes)
    # A tile skips only what all its boxes can, so it should not move along the padded axes.
    fastest_first = sorted(
        range(len(axes)), key=lambda axis: (axis != halo_axis, -inside[axis], -axis)
    )
    # The last run's spare boxes must fall off the end, where TMA drops them, and not wrap round.
    boxes[fastest_first[-1]] += run
    cut = list(axes)
    period = 1
    for axis in fastest_first:
        cut[axis] = replace(
            axes[axis],
            box=shape[axis],
            boxes=boxes[axis],
            box_period=period,
            skips_padding=inside[axis] < 1,
        )
        period *= boxes[axis]
    return tuple(cut), total


@functools.lru_cache(maxsize=64)
def cut_into_runs(axes: tuple[TiledAxis, ...]) -> tuple[tuple[TiledAxis, ...], int]:
    """Likewise for im2col, which needs a batch, if only of one image."""
    batch, *spatial = axes
    if (batch.phases, batch.stride, batch.corners) != (POINTWISE, 1, (0, 0)):
        image = TiledAxis(1, 1, 1, 1, 1, 1, POINTWISE)
        batch, spatial = image, list(axes)
    if not spatial or not all(_fits_im2col(along, len(spatial)) for along in spatial):
        raise InvalidConfigError("im2col needs windows within TMA's reach, and no phases")
    cut: list[TiledAxis] = []
    period = 1
    for along in reversed(spatial):
        cut.insert(0, replace(along, boxes=along.positions, box_period=period))
        period *= along.positions
    endless = replace(batch, boxes=0, box_period=period)
    return (endless, *cut), ceil_div(batch.positions * period, A_TILE_ROWS)


def boxes_reached(along: TiledAxis, box: int) -> list[range]:
    """For each tap of each phase, the boxes in which it reads more than padding."""
    step, boxes = box * along.stride, ceil_div(along.positions, box)
    return [
        range(
            max(ceil_div(-offset - (box - 1) * along.stride, step), 0),
            min(ceil_div(along.source_size - offset, step), boxes),
        )
        for phase in along.phases
        for offset in range(phase.offset, phase.offset + phase.taps * along.spacing, along.spacing)
    ]


@functools.lru_cache(maxsize=1024)
def share_inside(along: TiledAxis, box: int) -> float:
    reached = boxes_reached(along, box)
    return sum(map(len, reached)) / (len(reached) * ceil_div(along.positions, box))


def overhang_reads_source(axes: tuple[TiledAxis, ...], run: int, halo_axis: int) -> bool:
    """Whether a box takes in positions past the last, under whose first tap there is no padding."""
    return any(
        along.positions % (run if axis == halo_axis else along.box) > 0
        and along.positions * along.stride + along.phases[0].offset < along.source_size
        for axis, along in enumerate(axes)
    )


def _box_shapes(axes: tuple[TiledAxis, ...], halo_axis: int) -> list[tuple[int, ...]]:
    def extents(axis: int) -> list[int]:
        step = max(axes[axis].stride, axes[axis].phase_count)
        if axis == halo_axis or step > _LARGEST_TMA_STEP:
            return [1]
        powers = (1 << power for power in range(A_TILE_ROWS.bit_length()))
        return [extent for extent in powers if extent * step <= LARGEST_TMA_SPAN]

    shapes = itertools.product(*map(extents, range(len(axes))))
    return [shape for shape in shapes if prod(shape) == A_TILE_ROWS]


def _planned_share(along: TiledAxis, box: int) -> float:
    share = share_inside(along, box)
    return share if share < _WORTH_SKIPPING else 1


def _fits_im2col(along: TiledAxis, spatial_axes: int) -> bool:
    limit = 2 ** _IM2COL_BITS[spatial_axes - 1]
    return (
        along.phase_count == 1
        and along.stride <= _LARGEST_TMA_STEP
        and (along.phases[0].taps - 1) * along.spacing < limit
        and all(-limit // 2 <= corner < limit // 2 for corner in along.corners)
    )
