"""The launches round a GPU solver's main one: packing, unpacking and the sum of split-K."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from convtune.core.dtypes import DType
from convtune.core.launches import Kernel, Launch, Pointer, Workspace
from convtune.core.problem import Problem, Role
from convtune.core.target import Target
from convtune.solvers.shared import copy_kernels
from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2
from convtune.solvers.shared.card import can_overlap_launches
from convtune.solvers.shared.epilogue import Epilogue, pointers_of, with_epilogue
from convtune.solvers.shared.packing import CopyAxis, Edge, Packing

Pointers = Mapping[str, Pointer]

_WARPS = 4
_MIN_BLOCK_BYTES = 2 << 10
"""A vector for each thread."""
_MAX_BLOCK_BYTES = 16 << 10
_WANTED_PROGRAMS = 128
_SHORTEST_RUN = 32
"""Neighbours that a block takes along the packed tensor's fastest axis before any other."""


class Pieces(NamedTuple):
    """Packing may store a factor as pieces of another type, each in a tensor of its own."""

    per_value: int
    dtype: DType
    cut: Any = None
    """Needed for more than one."""


class _Copy(NamedTuple):
    axes: tuple[CopyAxis, ...]
    edges: tuple[Edge, ...]
    block: tuple[int, ...]
    blocks: tuple[int, ...]
    stored_start: int
    group_stride: int
    channel_stride: int
    """Like the group's, in the stored tensor."""
    packed_count: int
    splits: int
    split_block: int
    wide: bool
    """Whether offsets need 64 bits."""
    overlaps: bool
    """Whether it is a dependent launch."""
    joins: bool = False
    """Whether it runs beside the pack before it, of which it needs nothing."""


def with_copies(
    problem: Problem,
    target: Target,
    make_main: Callable[[Pointers], Launch],
    packings: Mapping[Role, Packing],
    splits: int,
    pieces: Pieces | None = None,
) -> Kernel:
    """A kernel whose main launch finds the operands packed, and the others as they are stored.

    With splits, it must write a whole copy of the result for each, in the accumulator's type, and
    their sum gets the epilogue. Otherwise it applies that itself, and finds `add` packed like the
    result.
    """
    result = problem.result_role
    packed: dict[str, Packing] = {
        role: each
        for role, each in packings.items()
        if (pieces and role != result) or not each.is_identity
    }
    if splits > 1:
        packed.setdefault(result, Packing.like(problem.result, problem.result))
    elif result in packed and "add" in problem.operands:
        packed["add"] = packed[result]
    stored, pointers, workspaces = pointers_of(problem), pointers_of(problem), {}
    for role, packing in packed.items():
        name, dtype, copies = f"packed_{role}", packing.tensor.dtype, 1
        if role == result and splits > 1:
            name, dtype, copies = "partials", dtype.accumulator, splits
        elif pieces and role in problem.factor_roles:
            dtype, copies = pieces.dtype, pieces.per_value
        pointers[role] = Pointer(name, dtype)
        workspaces[name] = Workspace(dtype, copies * packing.count)

    # The first pack lets the next start only with its last programs, so the small ones go first.
    inputs = sorted((role for role in packed if role != result), key=lambda r: packed[r].count)
    launches = [
        pack_launch(stored[role], pointers[role], packed[role], target, pieces, nth > 0)
        for nth, role in enumerate(inputs)
    ]
    launches.append(make_main(pointers))
    if result in packed:
        launches.append(_unpack_launch(problem, pointers[result], packed[result], target, splits))
    return Kernel(launches, workspaces)


def pack_launch(
    stored: Pointer,
    packed: Pointer,
    packing: Packing,
    target: Target,
    pieces: Pieces | None = None,
    follows_pack: bool = False,
) -> Launch:
    copy = _plan_copy(packing, 1, can_overlap_launches(target))
    copy = copy._replace(joins=follows_pack and copy.overlaps)
    launch = _copy_launch(copy_kernels.pack, stored, packed, copy, f"pack_{stored.buffer}")
    return replace(launch, constants={"copy": copy, "cut": pieces.cut if pieces else None})


def _unpack_launch(
    problem: Problem, packed: Pointer, packing: Packing, target: Target, splits: int
) -> Launch:
    stored, result = pointers_of(problem), problem.result_role
    copy = _plan_copy(packing, splits, can_overlap_launches(target))
    name = "sum_partials" if splits > 1 else f"unpack_{result}"
    launch = _copy_launch(copy_kernels.unpack, stored[result], packed, copy, name)
    return with_epilogue(launch, Epilogue.of(problem) if splits > 1 else Epilogue(), stored)


def _copy_launch(source: Any, stored: Pointer, packed: Pointer, copy: _Copy, name: str) -> Launch:
    options = {"num_warps": _WARPS, "num_stages": 1, "launch_pdl": copy.overlaps}
    arguments = {"stored": stored, "packed": packed}
    return Launch(source, arguments, (prod(copy.blocks),), {"copy": copy}, options, name)


def _plan_copy(packing: Packing, splits: int, overlaps: bool) -> _Copy:
    tensor, (axes, edges) = packing.tensor, packing.copy_axes()
    itemsize = (tensor.dtype.accumulator if splits > 1 else tensor.dtype).itemsize
    block_bytes = packing.count * splits * itemsize // _WANTED_PROGRAMS
    block_bytes = min(max(block_bytes, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
    block = _choose_block(axes, max(block_bytes // (splits * itemsize), _SHORTEST_RUN))
    split_block = min(next_power_of_2(splits), _MAX_BLOCK_BYTES // (prod(block) * itemsize))
    stored_span = sum(axis.size * axis.stored_stride for axis in axes)
    return _Copy(
        axes,
        edges,
        block,
        blocks=tuple(ceil_div(axis.size, side) for axis, side in zip(axes, block, strict=True)),
        stored_start=sum(tensor.stride(letter) * at for letter, at in packing.starts.items()),
        group_stride=tensor.stride("G"),
        channel_stride=tensor.stride("C"),
        packed_count=packing.count,
        splits=splits,
        split_block=split_block,
        # Blocks may overhang, so this leaves room.
        wide=max(packing.count * (splits + split_block), stored_span) >= 2**30,
        overlaps=overlaps,
    )


def _choose_block(axes: Sequence[CopyAxis], elements: int) -> tuple[int, ...]:
    """A block runs along the fastest axis of both tensors, so that neither side is scattered."""
    block = [1] * len(axes)

    def grow(index: int, limit: int) -> None:
        while block[index] < min(axes[index].size, limit) and 2 * prod(block) <= elements:
            block[index] *= 2

    packed_order = range(len(axes))
    grow(0, _SHORTEST_RUN)
    grow(min(packed_order, key=lambda index: axes[index].stored_stride), elements)
    for index in packed_order:
        grow(index, elements)
    return tuple(block)
