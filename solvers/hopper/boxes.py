"""Cuts the pixels into boxes of 64, and works out what each tap reads."""

import functools
import itertools
from dataclasses import replace
from math import prod

from convtune.core.problem import Axis
from convtune.solvers.hopper.operands import PixelAxis
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, Halo
from convtune.solvers.hopper.plan import Phase, TiledAxis
from convtune.solvers.shared.arithmetic import ceil_div, round_up
from convtune.solvers.shared.phases import outputs_by_tap, phase_steps

_LARGEST_TMA_STEP = 8
_LARGEST_TMA_SPAN = 256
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
    axes: tuple[TiledAxis, ...], run: int, halo_axis: int, skip_padding: bool
) -> tuple[tuple[TiledAxis, ...], int] | None:
    """The axes with their boxes, and the number of boxes. None if TMA allows no shape.

    Boxes are taken `run` at a time. With a halo, a run lies along its axis.
    """

    def counts(shape: tuple[int, ...]) -> list[int]:
        return [
            round_up(ceil_div(along.positions, box), run if axis == halo_axis else 1)
            for axis, (along, box) in enumerate(zip(axes, shape, strict=True))
        ]

    def preference(shape: tuple[int, ...]) -> tuple[int, ...]:
        """Least waste, then the longest runs of memory."""
        return (-prod(counts(shape)), *reversed(shape))

    shape = max(_box_shapes(axes, halo_axis), key=preference, default=None)
    if shape is None:
        return None
    boxes = counts(shape)
    total = prod(boxes)
    # Boxes of nothing but images stay on one pixel, so that a tile's boxes skip the same taps.
    stays_on_pixel = shape[0] == A_TILE_ROWS
    fastest_first = sorted(
        range(len(axes)),
        key=lambda axis: (axis != halo_axis, axis > 0 or not stays_on_pixel, -axis),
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
            skips_padding=skip_padding and _some_box_misses(axes[axis], shape[axis]),
        )
        period *= boxes[axis]
    return tuple(cut), total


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
        return [extent for extent in powers if extent * step <= _LARGEST_TMA_SPAN]

    shapes = itertools.product(*map(extents, range(len(axes))))
    return [shape for shape in shapes if prod(shape) == A_TILE_ROWS]


def _some_box_misses(along: TiledAxis, box: int) -> bool:
    """Whether a tap of the first or the last box reads nothing but padding."""
    last_box = (along.positions - 1) // box * box
    return any(
        (box - 1) * along.stride + phase.offset < 0
        or last_box * along.stride + phase.offset + (phase.taps - 1) * along.spacing
        >= along.source_size
        for phase in along.phases
        if phase.taps
    )
