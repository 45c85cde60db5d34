"""The dense form that a tensor is copied into or out of, and how that copy is cut into blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

from convtune.problem import Tensor
from convtune.solvers.hopper.plan import OPERAND_BYTES, PARTIAL_BYTES, ceil_div

_BLOCK_BYTES = 16 << 10
"""What a program reads, if the tensor is large."""
_VECTOR_BYTES = 16 * 128
"""What a program's threads read with one instruction each."""
_WANTED_PROGRAMS = 128
_SHORTEST_RUN = 32
"""Neighbours that a block takes along the packed tensor's fastest axis before any other."""


@dataclass(frozen=True)
class PackedAxis:
    letter: str
    """The stored axis that it moves along. Two packed axes may share one."""
    size: int
    step: int = 1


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
class Copy:
    """The compile-time constants of `pack` and `unpack`."""

    axes: tuple[CopyAxis, ...]
    edges: tuple[Edge, ...]
    stored_start: int
    packed_count: int
    splits: int
    split_block: int
    is_wide: bool

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def axes_after_split(self) -> tuple[int, ...]:
        return tuple(range(1, self.rank + 1))

    @property
    def programs(self) -> int:
        return prod(axis.blocks for axis in self.axes)


@dataclass(frozen=True)
class Packing:
    tensor: Tensor
    axes: tuple[PackedAxis, ...]
    """Slowest first."""
    starts: Mapping[str, int] = field(default_factory=dict)
    """The stored coordinates of the first packed element, which are negative in padding."""

    @property
    def count(self) -> int:
        return prod(axis.size for axis in self.axes)

    def stride(self, letter: str) -> int:
        """Of the slowest packed axis with this letter."""
        index = [axis.letter for axis in self.axes].index(letter)
        return prod(axis.size for axis in self.axes[index + 1 :])

    @property
    def is_identity(self) -> bool:
        """Whether the tensor is already stored this way."""
        axes, edges = self._merged()
        return not edges and all(axis.stored_stride == axis.packed_stride for axis in axes)

    def copy(self, splits: int = 1) -> Copy:
        axes, edges = self._merged()
        itemsize = PARTIAL_BYTES if splits > 1 else OPERAND_BYTES
        block_bytes = self.count * splits * itemsize // _WANTED_PROGRAMS
        block_bytes = min(max(block_bytes, _VECTOR_BYTES), _BLOCK_BYTES)
        blocks = _choose_blocks(axes, max(block_bytes // (splits * itemsize), _SHORTEST_RUN))
        # Threads that a short block leaves idle each take a share of the splits.
        split_block = max(_VECTOR_BYTES // (prod(blocks) * itemsize), 1) if splits > 1 else 1
        counts = [ceil_div(axis.size, block) for axis, block in zip(axes, blocks, strict=True)]
        return Copy(
            tuple(
                replace(
                    axis,
                    block=blocks[index],
                    block_period=prod(counts[index + 1 :]),
                    other_axes=tuple(other for other in range(len(axes)) if other != index),
                )
                for index, axis in enumerate(axes)
            ),
            edges,
            stored_start=sum(self.tensor.stride(name) * at for name, at in self.starts.items()),
            packed_count=self.count,
            splits=splits,
            split_block=split_block,
            is_wide=max(self.count * (splits + split_block), self.tensor.numel) >= 2**30,
        )

    def _overhangs(self, letter: str) -> bool:
        start = self.starts.get(letter, 0)
        span = sum((axis.size - 1) * axis.step for axis in self.axes if axis.letter == letter)
        return start < 0 or start + span >= self.tensor.size(letter)

    def _merged(self) -> tuple[list[CopyAxis], tuple[Edge, ...]]:
        """The fewest axes that describe the copy, so that runs of neighbours show."""
        overhung = [letter for letter in self.tensor.layout if self._overhangs(letter)]
        axes: list[CopyAxis] = []
        steps: list[tuple[int, ...]] = []
        for index, packed in enumerate(self.axes):
            stored_stride = self.tensor.stride(packed.letter) * packed.step
            packed_stride = prod(faster.size for faster in self.axes[index + 1 :])
            moves = tuple(packed.step * (packed.letter == letter) for letter in overhung)
            continues = (
                bool(axes)
                and axes[-1].stored_stride == stored_stride * packed.size
                and not any(moves + steps[-1])
            )
            if continues:
                axes[-1] = CopyAxis(axes[-1].size * packed.size, stored_stride, packed_stride)
            elif packed.size > 1:
                axes.append(CopyAxis(packed.size, stored_stride, packed_stride))
                steps.append(moves)
        edges = tuple(
            Edge(self.tensor.size(letter), self.starts.get(letter, 0), tuple(s[at] for s in steps))
            for at, letter in enumerate(overhung)
        )
        return axes, edges


def _choose_blocks(axes: list[CopyAxis], elements: int) -> list[int]:
    """A block runs along the fastest axis of both tensors, so that neither side is scattered."""
    blocks = [1] * len(axes)

    def grow(index: int, limit: int) -> None:
        while blocks[index] < min(axes[index].size, limit) and 2 * prod(blocks) <= elements:
            blocks[index] *= 2

    grow(len(axes) - 1, _SHORTEST_RUN)
    grow(min(range(len(axes)), key=lambda index: axes[index].stored_stride), elements)
    for index in reversed(range(len(axes))):
        grow(index, elements)
    return blocks
