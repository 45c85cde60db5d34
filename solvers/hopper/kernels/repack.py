"""Copies between a tensor as its user stores it and the dense form that TMA can address."""

from typing import Any

import triton
import triton.language as tl

from convtune.solvers.hopper.kernels.overlap import follow_previous_launch


@triton.jit
def pack(stored: tl.tensor, packed: tl.tensor, copy: tl.constexpr) -> None:
    """Whatever lies outside the stored tensor becomes zero."""
    packed_offset, in_packed, stored_offset, in_stored = _locate_block(copy)
    follow_previous_launch()
    values = tl.load(stored + stored_offset, in_packed & in_stored, other=0.0)
    tl.store(packed + packed_offset, values, in_packed)


@triton.jit
def unpack(stored: tl.tensor, packed: tl.tensor, copy: tl.constexpr) -> None:
    """`packed` holds a copy of the result for each split. They are added in a fixed order."""
    packed_offset, in_packed, stored_offset, in_stored = _locate_block(copy)
    split = tl.expand_dims(tl.arange(0, copy.split_block), copy.axes_after_split)
    if copy.is_wide:
        split = split.to(tl.int64)
    follow_previous_launch()
    sums: tl.tensor = 0.0
    for first_split in tl.static_range(
        0, tl.constexpr(copy.splits), tl.constexpr(copy.split_block)
    ):
        offset = (first_split + split) * copy.packed_count + tl.expand_dims(packed_offset, 0)
        present = (first_split + split < copy.splits) & tl.expand_dims(in_packed, 0)
        sums += tl.load(packed + offset, present, other=0.0)
    total = tl.sum(sums, axis=0).to(stored.dtype.element_ty)
    tl.store(stored + stored_offset, total, in_packed & in_stored)


@triton.jit
def _locate_block(copy: tl.constexpr) -> Any:
    """This program's elements: their offsets in both tensors, and whether they exist there."""
    program = tl.program_id(0)
    if copy.is_wide:
        program = program.to(tl.int64)
    indices: tl.tuple = ()
    packed_offset, in_packed, stored_offset, in_stored = 0, True, copy.stored_start, True
    for axis in tl.static_range(tl.constexpr(copy.rank)):
        index = _index_along(program, copy, axis)
        indices += (index,)
        packed_offset += index * copy.axes[axis].packed_stride
        stored_offset += index * copy.axes[axis].stored_stride
        in_packed &= index < copy.axes[axis].size
    for edge in tl.static_range(len(copy.edges)):
        coordinate = copy.edges[edge].start
        for axis in tl.static_range(tl.constexpr(copy.rank)):
            if copy.edges[edge].steps[axis] != 0:
                coordinate += indices[axis] * copy.edges[edge].steps[axis]
        in_stored &= (coordinate >= 0) & (coordinate < copy.edges[edge].size)
    return packed_offset, in_packed, stored_offset, in_stored


@triton.jit
def _index_along(program: tl.tensor, copy: tl.constexpr, axis: tl.constexpr) -> Any:
    along: tl.constexpr = copy.axes[axis]
    index = program // along.block_period % along.blocks * along.block + tl.arange(0, along.block)
    return tl.expand_dims(index, along.other_axes)
