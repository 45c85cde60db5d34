"""A halo on both axes of an image: a stage is one patch of the source, which all their taps read.

wgmma reads a tile as groups of 8 rows, a fixed distance apart. So under any tap, a box that is 8
pixels wide can be read where it lies in the patch.
"""

import functools
from collections.abc import Iterator
from math import prod

from convtune.solvers.hopper.boxes import LARGEST_TMA_SPAN
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, GROUP_ROWS, Halo, Patch
from convtune.solvers.hopper.plan import TiledAxis
from convtune.solvers.shared.arithmetic import ceil_div, round_up

_MAX_TAPS = 32
"""Each is unrolled."""
_LOADING_COST = 0.1
"""Of loading an A tile, against multiplying it."""


@functools.lru_cache(maxsize=256)
def find_patch(axes: tuple[TiledAxis, ...], run: int) -> Halo | None:
    """For tiles of `run` boxes. The cheapest, if any is possible."""

    def cost(halo: Halo) -> float:
        assert halo.patch
        boxes = prod(
            round_up(ceil_div(along.positions, box), run if axis == halo.axis else 1)
            for axis, (along, box) in enumerate(zip(axes, halo.patch.box, strict=True))
        )
        loads = prod(halo.patch.shape) / (A_TILE_ROWS * run * halo.b_tiles)
        return boxes * (1 + _LOADING_COST * loads)

    halos = (_halo(axes, box, axis, run) for box, axis in _boxes(axes))
    return min(filter(None, halos), key=cost, default=None)


def _boxes(axes: tuple[TiledAxis, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each with the axis along which a tile's boxes lie."""
    rank, groups = len(axes), A_TILE_ROWS // GROUP_ROWS
    yield (*[1] * (rank - 1), A_TILE_ROWS), rank - 1
    if rank > 1:
        yield (*[1] * (rank - 2), groups, GROUP_ROWS), rank - 2
    if rank > 2 and axes[-2].phases[0].taps == 1:
        for images in (1, 2, 4, 8):
            yield (*[1] * (rank - 3), groups // images, images, GROUP_ROWS), rank - 3


def _halo(
    axes: tuple[TiledAxis, ...], box: tuple[int, ...], run_axis: int, run: int
) -> Halo | None:
    shape, starts, rows = list(box), [0], 1
    shape[run_axis] *= run
    for axis in reversed(range(run_axis, len(axes))):
        along = axes[axis]
        if along.stride > 1 or along.phase_count > 1:
            return None
        taps = range(along.phases[0].taps)
        starts = [tap * along.spacing * rows + start for tap in taps for start in starts]
        shape[axis] += taps[-1] * along.spacing
        rows *= shape[axis]
    if not 1 < len(starts) <= _MAX_TAPS or max(shape) > LARGEST_TMA_SPAN:
        return None
    pitch = GROUP_ROWS if run_axis == len(axes) - 1 else shape[-1]
    patch = Patch(box, tuple(shape), tuple(starts), pitch)
    return Halo(run_axis, len(starts), tap_step=axes[-1].tap_step, patch=patch)
