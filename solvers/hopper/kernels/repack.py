"""Copies between a tensor as its user stores it and the dense form that TMA can address."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.hopper.copy_plan import Threads
from convtune.solvers.hopper.kernels.overlap import follow_previous_launch


class Places(NamedTuple):
    """A block's elements: their offsets in both tensors, and whether they exist there."""

    packed: gl.tensor
    in_packed: gl.tensor
    stored: gl.tensor
    in_both: gl.tensor


@gluon.jit
def pack(stored: gl.tensor, packed: gl.tensor, copy: gl.constexpr) -> None:
    """Whatever lies outside the stored tensor becomes zero."""
    read = _locate_block(copy, _without(_blocked(copy.readers), (0,)))
    written = _locate_block(copy, _blocked(copy.writers))
    follow_previous_launch()
    values = gl.load(stored + read.stored, read.in_both, other=0.0)
    values = gl.convert_layout(values, _blocked(copy.writers))
    gl.store(packed + written.packed, values, written.in_packed)


@gluon.jit
def unpack(stored: gl.tensor, packed: gl.tensor, copy: gl.constexpr) -> None:
    """`packed` holds a copy of the result for each split. They are added in a fixed order."""
    read = _locate_block(copy, _without(_blocked(copy.readers), (0,)))
    written = _locate_block(copy, _blocked(copy.writers))
    split_block: gl.constexpr = copy.split_block
    splits = gl.arange(0, split_block, _without(_blocked(copy.readers), copy.axes_after_split))
    splits = gl.expand_dims(splits, copy.axes_after_split)
    if copy.is_wide:
        splits = splits.to(gl.int64)
    follow_previous_launch()
    sums: gl.tensor = 0.0
    for first in gl.static_range(0, gl.constexpr(copy.splits), split_block):
        offsets = (first + splits) * copy.packed_count + gl.expand_dims(read.packed, 0)
        present = (first + splits < copy.splits) & gl.expand_dims(read.in_packed, 0)
        sums += gl.load(packed + offsets, present, other=0.0)
    values = gl.sum(sums, axis=0).to(stored.dtype.element_ty)
    values = gl.convert_layout(values, _blocked(copy.writers))
    gl.store(stored + written.stored, values, written.in_both)


@gluon.constexpr_function
def _blocked(threads: Threads) -> Any:
    return gl.BlockedLayout(*map(list, vars(threads).values()))


@gluon.constexpr_function
def _without(layout: Any, axes: tuple[int, ...]) -> Any:
    for axis in sorted(axes, reverse=True):
        layout = gl.SliceLayout(axis, layout)
    return layout


@gluon.jit
def _locate_block(copy: gl.constexpr, layout: gl.constexpr) -> Places:
    program = gl.program_id(0)
    if copy.is_wide:
        program = program.to(gl.int64)
    indices: gl.tuple = ()
    packed, in_packed, stored = 0, True, copy.stored_start
    for axis in gl.static_range(gl.constexpr(copy.rank)):
        index = _index_along(program, copy, axis, layout)
        indices += (index,)
        packed += index * copy.axes[axis].packed_stride
        stored += index * copy.axes[axis].stored_stride
        in_packed &= index < copy.axes[axis].size
    in_both = in_packed
    for edge in gl.static_range(len(copy.edges)):
        coordinate = copy.edges[edge].start
        for axis in gl.static_range(gl.constexpr(copy.rank)):
            if copy.edges[edge].steps[axis] != 0:
                coordinate += indices[axis] * copy.edges[edge].steps[axis]
        in_both &= (coordinate >= 0) & (coordinate < copy.edges[edge].size)
    return Places(packed, in_packed, stored, in_both)


@gluon.jit
def _index_along(
    program: gl.tensor, copy: gl.constexpr, axis: gl.constexpr, layout: gl.constexpr
) -> Any:
    along: gl.constexpr = copy.axes[axis]
    first = program // along.block_period % along.blocks * along.block
    index = first + gl.arange(0, along.block, _without(layout, along.other_axes))
    return gl.expand_dims(index, along.other_axes)
