"""Addresses tiles of a channels-first tensor. They are pixels by channels, in whole vectors."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.planar.plan import SLAB_ROWS
from convtune.solvers.shared.gluon import across, async_load, down, prefetch_lines

ROWS = gl.constexpr(SLAB_ROWS)
_LINE_PIXELS = gl.constexpr(64)


@gluon.constexpr_function
def slab_layout(vector: int) -> Any:
    """Neighbouring threads take neighbouring pixels."""
    lanes = min(SLAB_ROWS // vector, 32)
    return gl.BlockedLayout([vector, 1], [lanes, 32 // lanes], [1, 4], [0, 1])


@gluon.jit
def vector_starts(count: gl.constexpr, planes: gl.constexpr, layout: gl.constexpr) -> Any:
    """Each row's number, rounded down to a vector. Triton then sees that they share a mask."""
    return down(count, layout) // planes.vector * planes.vector


@gluon.jit
def locate_tile(
    tensor: gl.tensor,
    planes: gl.constexpr,
    group: gl.tensor,
    pixels: gl.tensor,
    first_channel: gl.tensor,
    channels: gl.constexpr,
    block: gl.constexpr,
    layout: gl.constexpr,
) -> Any:
    """Its pointers, and which of them exist. `pixels` is made from `vector_starts`.

    Its channels are some of an aligned `block` of them, whose first exists.
    """
    exists = (pixels >= 0) & (pixels < planes.pixels)
    if planes.channels % block != 0:
        exists &= across(channels, layout) < planes.channels - first_channel
    image = (pixels.to(gl.uint32) // planes.plane).to(gl.int32)
    start = group * planes.group_stride + first_channel * planes.channel_stride
    start += pixels + image * (planes.image_stride - planes.plane)
    start = (start & -planes.vector) // planes.vector * planes.vector
    pointers = tensor + (start + down(pixels.shape[0], layout) % planes.vector)
    return pointers + across(channels, layout) * planes.channel_stride, exists


@gluon.jit
def copy_tile(
    buffer: gl.shared_memory_descriptor,
    tensor: gl.tensor,
    planes: gl.constexpr,
    group: gl.tensor,
    first_pixel: gl.tensor,
    first_channel: gl.tensor,
    block: gl.constexpr,
) -> None:
    """Starts to fill a buffer of channels by pixels. What lies outside the tensor is zero."""
    layout: gl.constexpr = slab_layout(planes.vector)
    pixels = first_pixel + vector_starts(ROWS, planes, layout)
    pointers, exists = locate_tile(
        tensor, planes, group, pixels, first_channel, buffer.shape[0], block, layout
    )
    if planes.vector > 1:
        async_load(buffer, pointers.permute(1, 0), exists.permute(1, 0))
    else:
        # No asynchronous copy is as narrow as one element.
        buffer.store(gl.load(pointers, exists, other=0.0).permute(1, 0))


@gluon.jit
def prefetch_tile(
    tensor: gl.tensor,
    planes: gl.constexpr,
    group: gl.tensor,
    first_pixel: gl.tensor,
    first_channel: gl.tensor,
    pixels: gl.constexpr,
    channels: gl.constexpr,
    is_wanted: gl.tensor,
) -> None:
    """Touches each channel's run once in every cache line, and at its end."""
    lines: gl.constexpr = _count_lines(pixels)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [lines, 32 // lines], [1, 4], [0, 1])
    starts = down(lines, layout) * _LINE_PIXELS
    places = first_pixel + gl.minimum(starts, pixels - 1)
    pointers, exists = locate_tile(
        tensor, planes, group, places, first_channel, channels, channels, layout
    )
    prefetch_lines(pointers, exists & is_wanted & (starts < pixels + _LINE_PIXELS - 1))


@gluon.constexpr_function
def _count_lines(pixels: int) -> int:
    return int(triton.next_power_of_2(triton.cdiv(pixels - 1, _LINE_PIXELS.value) + 1))
