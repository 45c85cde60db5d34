"""A problem in a form that TMA can address, with strides of whole 16 bytes.

Channels are fastest. Pixels may be instead, if no tap moves along their rows: a box must start on
a whole 16 bytes too.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import gcd, prod

from convtune.core.dtypes import DType
from convtune.core.problem import Axis, Direction, Problem, Role, Tensor
from convtune.solvers.hopper.pipeline import A_TILE_ROWS
from convtune.solvers.shared.arithmetic import ceil_div, round_up
from convtune.solvers.shared.packing import PackedAxis, Packing

_ALIGNMENT = 16
"""In bytes."""
_LEAST_FILL = 2 / 3
"""Of the boxes along a row of pixels, for channels-first tensors to be read in place."""
_MOST_AXES_IN_PLACE = 3
"""A fourth would leave TMA none for groups, where repacking may merge two."""

FOLDS = ("none", "width", "rows")
"""With few channels, a filter row is read as one run of them: `width`. `rows` also interleaves
the image rows that a stride passes over, which makes the runs longer and the taps fewer. Its
last tap may reach past the filter, where the weights are zero."""


@dataclass(frozen=True)
class PixelAxis:
    """A spatial axis, the batch, or several of those that can be walked as one."""

    axis: Axis
    x_stride: int
    y_stride: int


@dataclass(frozen=True)
class Operands:
    packings: Mapping[Role, Packing]
    channels: Mapping[Role, int]
    """Of each tensor, as TMA sees them."""
    axes: tuple[PixelAxis, ...]
    channels_first: bool = False
    """Whether the last of `axes` is fastest in x and y."""

    @property
    def taps(self) -> int:
        return prod(pixel_axis.axis.filter for pixel_axis in self.axes)

    def with_images_inside_rows(self) -> "Operands":
        """So that a patch of several images has all its groups the same distance apart."""
        if len(self.axes) != 3 or not self.axes[0].axis.is_pointwise:
            return self
        images, rows, columns = self.axes
        return replace(self, axes=(rows, images, columns))


def multiplied_type(problem: Problem) -> DType:
    """wgmma takes 8-bit operands only with the summed axis fastest, as no pixels are stored."""
    is_widened = problem.direction is Direction.WRW and problem.factor_type.is_float8
    return DType.FP16 if is_widened else problem.factor_type


def has_filter_transposed(problem: Problem) -> bool:
    """For that reason backward data packs an 8-bit filter with its output channels fastest."""
    return problem.direction is Direction.BWD and problem.factor_type.itemsize == 1


def why_cannot_fold(problem: Problem, fold: str) -> str | None:
    height, width = problem.axes[-2:]
    if fold == "none":
        return None
    if problem.direction is Direction.BWD or problem.groups > 1:
        return "folding needs one group, and x as an input"
    if width.dilation > 1:
        return "a dilated filter's row is not one run of memory"
    if fold == "rows" and (height.stride == 1 or height.dilation > 1):
        return "fold=rows needs a stride, and no dilation, along the height"
    return None


@functools.lru_cache(maxsize=64)
def lay_out(problem: Problem, fold: str) -> Operands:
    y = _padded(problem, "y", "NDHWGC")
    if fold == "none":
        x = _padded(problem, "x", "NDHWGC")
        w = _padded(problem, "w", "GCDHWN" if has_filter_transposed(problem) else "GNDHWC")
        if in_place := _channels_first(problem, w):
            return in_place
        axes, x_channels, w_channels = problem.axes_3d, x.stride("G"), w.stride("W")
        width_stride = x.stride("W")
    else:
        x, w, axes = _folded(problem, interleave_rows=fold == "rows")
        x_channels, w_channels = problem.axes[-1].filter * x.stride("W"), w.stride("H")
        width_stride = problem.axes[-1].stride * x.stride("W")
    x_strides = (*map(x.stride, "NDH"), width_stride)
    return Operands(
        packings={"x": x, "w": w, "y": y},
        channels={"x": x_channels, "w": w_channels, "y": y.stride("G")},
        axes=_pixel_axes(problem, axes, x_strides, map(y.stride, "NDHW")),
    )


def _channels_first(problem: Problem, w: Packing) -> Operands | None:
    """With x and y as they are stored, if TMA and wgmma can take them so."""
    x, y = problem.x, problem.y
    axes = _pixel_axes(problem, problem.axes_3d, map(x.stride, "NDHW"), map(y.stride, "NDHW"))
    *slower, row = axes
    if problem.factor_type.itemsize != 2 or not row.axis.is_pointwise:
        return None
    if (row.x_stride, row.y_stride) != (1, 1) or len(axes) > _MOST_AXES_IN_PLACE:
        return None
    alignment = max(_aligned_elements(problem, "x"), _aligned_elements(problem, "y"))
    strides = [row.axis.size, x.stride("C"), y.stride("C")]
    strides += [stride for each in slower for stride in (each.x_stride, each.y_stride)]
    strides += [x.stride("G"), y.stride("G")] if problem.groups > 1 else []
    is_full = row.axis.size >= _LEAST_FILL * round_up(row.axis.size, A_TILE_ROWS)
    if gcd(*strides) % alignment or not is_full:
        return None
    return Operands(
        packings={"x": Packing.like(x, x), "w": w, "y": Packing.like(y, y)},
        channels={"x": x.size("C"), "w": w.stride("W"), "y": y.size("C")},
        axes=axes,
        channels_first=True,
    )


def _pixel_axes(
    problem: Problem, spatial: Iterable[Axis], x_strides: Iterable[int], y_strides: Iterable[int]
) -> tuple[PixelAxis, ...]:
    axes = list(map(PixelAxis, (Axis(problem.batch, 1), *spatial), x_strides, y_strides))
    if problem.direction is not Direction.BWD:
        axes = [_without_unread_pixels(pixel_axis) for pixel_axis in axes]
    return _merge(axes)


def _whole(tensor: Tensor, letters: str) -> tuple[PackedAxis, ...]:
    return tuple(PackedAxis(letter, tensor.size(letter)) for letter in letters)


def _aligned_elements(problem: Problem, role: Role) -> int:
    dtype = problem.result.dtype if role == problem.result_role else multiplied_type(problem)
    return _ALIGNMENT // dtype.itemsize


def _padded(problem: Problem, role: Role, layout: str) -> Packing:
    tensor, fastest = problem.tensor(role), layout[-1]
    length = round_up(tensor.size(fastest), _aligned_elements(problem, role))
    return Packing(tensor, (*_whole(tensor, layout[:-1]), PackedAxis(fastest, length)))


def _folded(problem: Problem, interleave_rows: bool) -> tuple[Packing, Packing, tuple[Axis, ...]]:
    """x with its padding written out, so that the windows along a row are overlapping runs."""
    depth, height, width = problem.axes_3d
    rows = height.stride if interleave_rows else 1
    alignment = max(_aligned_elements(problem, "x"), _aligned_elements(problem, "w"))
    channels = round_up(problem.in_channels, _fewest_aligned(rows * width.stride, alignment))
    if interleave_rows and channels > 2:
        # x must be copied anyway, and an odd pixel would be written an element at a time.
        channels = round_up(channels, 4)
    pixel = (PackedAxis("H", rows), PackedAxis("C", channels))
    aligned_pixels = _fewest_aligned(rows * channels, alignment)
    starts = {"W": -width.pad_before}
    if interleave_rows:
        starts["H"] = -height.pad_before
        taps = ceil_div(height.filter, rows)
        height = Axis(height.out + taps - 1, taps)

    def packing(tensor: Tensor, slower: str, tall: int, wide: int) -> tuple[PackedAxis, ...]:
        image = (PackedAxis("H", tall, rows), PackedAxis("W", round_up(wide, aligned_pixels)))
        return (*_whole(tensor, slower), *image, *pixel)

    padded_width = (width.out - 1) * width.stride + width.filter
    x = Packing(problem.x, packing(problem.x, "GND", height.size, padded_width), starts)
    w = Packing(problem.w, packing(problem.w, "GND", height.filter, width.filter))
    return x, w, (depth, height, Axis(width.out, 1))


def _fewest_aligned(elements: int, alignment: int) -> int:
    """How many pieces of this many elements make a multiple of the alignment."""
    return alignment // gcd(alignment, elements)


def _without_unread_pixels(pixel_axis: PixelAxis) -> PixelAxis:
    """A stride under a filter of one tap is only a wider step through memory."""
    axis = pixel_axis.axis
    if axis.filter > 1 or axis.pad_before or axis.pad_after:
        return pixel_axis
    return PixelAxis(Axis(axis.out, 1), pixel_axis.x_stride * axis.stride, pixel_axis.y_stride)


def _merge(pixel_axes: list[PixelAxis]) -> tuple[PixelAxis, ...]:
    """The fewer the axes, the fewer the boxes that overhang an edge."""
    merged: list[PixelAxis] = []
    for inner in pixel_axes:
        size = inner.axis.size
        if inner.axis.is_pointwise and size == 1:
            continue
        if (
            merged
            and inner.axis.is_pointwise
            and merged[-1].axis.is_pointwise
            and merged[-1].x_stride == size * inner.x_stride
            and merged[-1].y_stride == size * inner.y_stride
        ):
            outer = merged.pop()
            inner = PixelAxis(Axis(outer.axis.size * size, 1), inner.x_stride, inner.y_stride)
        merged.append(inner)
    return tuple(merged) or (pixel_axes[0],)
