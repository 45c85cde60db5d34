"""Copies between a tensor as its user stores it and its packed form, a block for each program.

A block has the packed tensor's fastest axis first and the splits last. After the contiguous axis,
that is the order in which Triton lays threads over it.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

from convtune.solvers.shared.epilogue_kernels import apply_steps, load_operand
from convtune.solvers.shared.overlap import follow_previous_launch


@triton.jit
def pack(stored: tl.tensor, packed: tl.tensor, copy: tl.constexpr, cut: tl.constexpr) -> None:
    """What lies outside the stored tensor becomes zero. `cut` turns a value into its pieces."""
    packed_offsets, in_packed, stored_offsets, in_both = _locate_block(copy)
    if copy.joins:
        # The pack before this one has waited for both. That wait cleared nothing from this L1.
        cuda.gdc_launch_dependents()
    elif copy.overlaps:
        follow_previous_launch()
    cache: tl.constexpr = ".cg" if copy.joins else ""
    values = tl.load(stored + stored_offsets, in_both, other=0.0, cache_modifier=cache)
    pieces = (values,) if cut is None else cut(values)
    for piece in tl.static_range(len(pieces)):
        tl.store(packed + piece * copy.packed_count + packed_offsets, pieces[piece], in_packed)
    if copy.joins:
        # So that whatever waits for this launch has waited for that one too.
        cuda.gdc_wait()


@triton.jit
def unpack(
    stored: tl.tensor,
    packed: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    copy: tl.constexpr,
    epilogue: tl.constexpr,
) -> None:
    """`packed` holds a copy of the result for each split. They are added in a fixed order."""
    packed_offsets, in_packed, stored_offsets, in_both = _locate_block(copy)
    if copy.overlaps:
        follow_previous_launch()
    if copy.splits == 1:
        values = tl.load(packed + packed_offsets, in_packed)
    else:
        values = _sum_splits(packed, packed_offsets, in_packed, copy)
    if len(epilogue.steps) > 0:
        channels = _channels_at(stored_offsets, copy, epilogue)
        values = apply_steps(
            values,
            load_operand(scale, channels, in_both),
            load_operand(bias, channels, in_both),
            load_operand(add, stored_offsets, in_both),
            epilogue,
        )
    tl.store(stored + stored_offsets, values.to(stored.dtype.element_ty), in_both)


@triton.jit
def _channels_at(offsets: tl.tensor, copy: tl.constexpr, epilogue: tl.constexpr) -> tl.tensor:
    channels = offsets // copy.channel_stride % epilogue.group_channels
    if epilogue.channels > epilogue.group_channels:
        groups: tl.constexpr = epilogue.channels // epilogue.group_channels
        channels += offsets // copy.group_stride % groups * epilogue.group_channels
    return channels


@triton.jit
def _sum_splits(
    packed: tl.tensor, offsets: tl.tensor, exists: tl.tensor, copy: tl.constexpr
) -> tl.tensor:
    splits = tl.arange(0, copy.split_block).to(tl.int64 if copy.wide else tl.int32)
    pointers, exists = packed + tl.expand_dims(offsets, -1), tl.expand_dims(exists, -1)
    sums = tl.load(pointers + splits * copy.packed_count, exists & (splits < copy.splits), other=0)
    for first in tl.range(copy.split_block, copy.splits, copy.split_block, loop_unroll_factor=2):
        present = exists & (first + splits < copy.splits)
        sums += tl.load(pointers + (first + splits) * copy.packed_count, present, other=0)
    return tl.sum(sums, axis=-1)


@triton.jit
def _locate_block(copy: tl.constexpr) -> tl.tuple:
    """Its elements' offsets in the packed tensor and whether they exist, then in the stored one."""
    program = tl.program_id(0).to(tl.int64 if copy.wide else tl.int32)
    indices: tl.tuple = ()
    for axis in tl.static_range(len(copy.axes)):
        index = program % copy.blocks[axis] * copy.block[axis] + tl.arange(0, copy.block[axis])
        program //= copy.blocks[axis]
        for other in tl.static_range(len(copy.axes)):
            if other != axis:
                index = tl.expand_dims(index, other)
        indices += (index,)
    packed, in_packed, stored = 0, True, copy.stored_start
    for axis in tl.static_range(len(indices)):
        packed += indices[axis] * copy.axes[axis].packed_stride
        stored += indices[axis] * copy.axes[axis].stored_stride
        in_packed = (indices[axis] < copy.axes[axis].size) & in_packed
    in_both = in_packed
    for edge in tl.static_range(len(copy.edges)):
        coordinate = copy.edges[edge].start
        for axis in tl.static_range(len(indices)):
            if copy.edges[edge].steps[axis] != 0:
                coordinate += indices[axis] * copy.edges[edge].steps[axis]
        in_both &= (coordinate >= 0) & (coordinate < copy.edges[edge].size)
    return packed, in_packed, stored, in_both
