"""The compile-time constants of a repacking copy: its blocks, and how threads lie over them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from convtune.solvers.hopper.plan import OPERAND_BYTES, PARTIAL_BYTES, Constants
from convtune.solvers.shared.arithmetic import ceil_div

WARPS = 4
_LANES = 32
_VECTOR_BYTES = 16
_PASS_BYTES = WARPS * _LANES * _VECTOR_BYTES
"""What a program reads with one instruction for each thread."""
_BLOCK_BYTES = 16 << 10
"""What a program reads in all, if the tensor is large."""
_WANTED_PROGRAMS = 128
_SHORTEST_RUN = 32
"""Neighbours that a block takes along the packed tensor's fastest axis before any other."""


@dataclass(frozen=True)
class CopyAxis:
    size: int
    stored_stride: int
    packed_stride: int
    block: int = 1
    block_period: int = 1
    other_axes: tuple[int, ...] = ()

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, self.block)


@dataclass(frozen=True)
class Edge:
    """A stored axis that the packed form overhangs. Its coordinate is `start + steps . indices`."""

    size: int
    start: int
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Threads:
    """The arguments of a `BlockedLayout`. Triton's own choice scatters short axes."""

    elements: tuple[int, ...]
    lanes: tuple[int, ...]
    warps: tuple[int, ...]
    order: tuple[int, ...]


@dataclass(frozen=True)
class Copy(Constants):
    axes: tuple[CopyAxis, ...]
    edges: tuple[Edge, ...]
    stored_start: int
    splits: int
    split_block: int
    readers: Threads
    """Over the splits, then the axes."""
    writers: Threads

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def axes_after_split(self) -> tuple[int, ...]:
        return tuple(range(1, self.rank + 1))

    @property
    def packed_count(self) -> int:
        return prod(axis.size for axis in self.axes)

    @property
    def is_wide(self) -> bool:
        """Whether offsets need 64 bits. Blocks may overhang, so this leaves room."""
        stored_span = sum(axis.size * axis.stored_stride for axis in self.axes)
        return max(self.packed_count * (self.splits + self.split_block), stored_span) >= 2**30

    @property
    def programs(self) -> int:
        return prod(axis.blocks for axis in self.axes)


def plan_copy(
    axes: Sequence[CopyAxis], edges: tuple[Edge, ...], stored_start: int, splits: int, packs: bool
) -> Copy:
    """`packs` is True for a copy into the packed tensor, and False for one out of it."""
    itemsize = PARTIAL_BYTES if splits > 1 else OPERAND_BYTES
    block_bytes = prod(axis.size for axis in axes) * splits * itemsize // _WANTED_PROGRAMS
    block_bytes = min(max(block_bytes, _PASS_BYTES), _BLOCK_BYTES)
    packed_order = list(reversed(range(len(axes))))
    stored_order = sorted(packed_order, key=lambda index: axes[index].stored_stride)
    elements = max(block_bytes // (splits * itemsize), _SHORTEST_RUN)
    blocks = _choose_blocks(axes, elements, stored_order[0])
    # Threads that a short block leaves idle each take a share of the splits.
    split_block = max(_PASS_BYTES // (prod(blocks) * itemsize), 1) if splits > 1 else 1

    packed_side = packed_order, gcd(_VECTOR_BYTES // itemsize, axes[-1].size)
    slower_strides = (axes[index].stored_stride for index in stored_order[1:])
    stored_side = stored_order, gcd(_VECTOR_BYTES // OPERAND_BYTES, stored_start, *slower_strides)
    read, written = (stored_side, packed_side) if packs else (packed_side, stored_side)
    if stored_order[0] == packed_order[0] and splits == 1:
        # Nothing is transposed, so each thread writes what it read. The cache gathers the reads.
        read = written
    read_order = [*(index + 1 for index in read[0]), 0]
    return Copy(
        _with_blocks(axes, blocks),
        edges,
        stored_start,
        splits,
        split_block,
        readers=_spread([split_block, *blocks], read_order, read[1]),
        writers=_spread(blocks, *written),
    )


def _choose_blocks(axes: Sequence[CopyAxis], elements: int, stored_fastest: int) -> list[int]:
    """A block runs along the fastest axis of both tensors, so that neither side is scattered."""
    blocks = [1] * len(axes)

    def grow(index: int, limit: int) -> None:
        while blocks[index] < min(axes[index].size, limit) and 2 * prod(blocks) <= elements:
            blocks[index] *= 2

    grow(len(axes) - 1, _SHORTEST_RUN)
    grow(stored_fastest, elements)
    for index in reversed(range(len(axes))):
        grow(index, elements)
    return blocks


def _with_blocks(axes: Sequence[CopyAxis], blocks: list[int]) -> tuple[CopyAxis, ...]:
    counts = [ceil_div(axis.size, block) for axis, block in zip(axes, blocks, strict=True)]
    return tuple(
        replace(
            axis,
            block=blocks[index],
            block_period=prod(counts[index + 1 :]),
            other_axes=tuple(other for other in range(len(axes)) if other != index),
        )
        for index, axis in enumerate(axes)
    )


def _spread(shape: list[int], order: list[int], vector: int) -> Threads:
    """Lays a thread's elements, then the lanes, then the warps along the axes, fastest first."""
    left = list(shape)

    def deal(count: int, over: list[int]) -> list[int]:
        shares = [1] * len(shape)
        for axis in over:
            shares[axis] = min(left[axis], count // prod(shares))
            left[axis] //= shares[axis]
        return shares

    elements, lanes, warps = deal(vector, order[:1]), deal(_LANES, order), deal(WARPS, order)
    # Threads beyond the end of a small block repeat the others' work.
    lanes[order[-1]] *= _LANES // prod(lanes)
    warps[order[-1]] *= WARPS // prod(warps)
    return Threads(tuple(elements), tuple(lanes), tuple(warps), tuple(order))
