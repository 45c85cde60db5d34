"""A ring of buffers in shared memory, full by TMA and empty by warpgroups.

Both sides count the stages that they have passed. That count gives the slot, and the lap gives
the parity to wait for.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from convtune.solvers.hopper.kernels.ptx import pause


class Ring(NamedTuple):
    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def allocate_boxes(tensor_map: tma.tensor_descriptor, count: gl.constexpr) -> Any:
    shape: gl.constexpr = [count] + tensor_map.block_type.shape  # noqa: RUF005
    return gl.allocate_shared_memory(tensor_map.dtype, shape, tensor_map.layout)


@gluon.jit
def as_matrix(
    box: gl.shared_memory_descriptor,
    rows: gl.constexpr,
    columns: gl.constexpr,
    is_transposed: gl.constexpr,
) -> Any:
    if is_transposed:
        matrix = box.reshape([columns, rows]).permute((1, 0))
    else:
        matrix = box.reshape([rows, columns])
    return matrix


@gluon.jit
def allocate_barriers(count: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())


@gluon.jit
def init_barrier(
    barriers: gl.shared_memory_descriptor, index: gl.constexpr, arrivals: gl.constexpr
) -> None:
    """Only one that is used: else Triton reuses its memory, and the card writes it back there."""
    if index < barriers.shape[0]:
        mbarrier.init(barriers.index(index), count=arrivals)


@gluon.jit
def make_ring(buffers: gl.shared_memory_descriptor, stages: gl.constexpr) -> Ring:
    return Ring(buffers, allocate_barriers(stages), allocate_barriers(stages))


@gluon.jit
def init_slot(ring: Ring, slot: gl.constexpr, readers: gl.constexpr) -> None:
    init_barrier(ring.full, slot, 1)
    init_barrier(ring.empty, slot, readers)


@gluon.jit
def wait_until_empty(ring: Ring, stage: gl.tensor) -> Any:
    """Returns the stage's slot."""
    stages: gl.constexpr = ring.full.shape[0]
    slot = stage % stages
    # A new barrier counts as having passed parity 1, so the first lap does not wait.
    mbarrier.wait(ring.empty.index(slot), (stage // stages & 1) ^ 1)
    return slot


@gluon.jit
def begin_filling(ring: Ring, stage: gl.tensor, nbytes: gl.constexpr) -> Any:
    """Waits until the stage's slot is free. Returns the slot, whose barrier awaits `nbytes`."""
    slot = wait_until_empty(ring, stage)
    mbarrier.expect(ring.full.index(slot), nbytes)
    return slot


@gluon.jit
def begin_filling_b(b_ring: Ring, count: gl.tensor, pipeline: gl.constexpr) -> Any:
    """Likewise. If B tiles go in step with A tiles, the stage's wait has served them too."""
    if pipeline.in_step:
        slot = count % pipeline.b_stages
    else:
        slot = begin_filling(b_ring, count, pipeline.b_tile_bytes)
    return slot


@gluon.jit
def pace_first_lap(count: gl.tensor, plan: gl.constexpr) -> None:
    """After each B tile. In a rush to fill the rings, first stages would queue behind others."""
    if plan.pause_cycles > 0 and count < plan.pipeline.b_tiles_ahead:
        pause(plan.pause_cycles)


@gluon.jit
def wait_until_full(ring: Ring, stage: gl.tensor) -> Any:
    """Returns the stage's slot."""
    stages: gl.constexpr = ring.full.shape[0]
    slot = stage % stages
    mbarrier.wait(ring.full.index(slot), stage // stages & 1)
    return slot


@gluon.jit
def release_previous(ring: Ring, stage: gl.tensor, condition: gl.tensor) -> None:
    """Frees the stage before this one. One thread speaks for its warpgroup, so sync it first."""
    stages: gl.constexpr = ring.full.shape[0]
    mbarrier.arrive(ring.empty.index((stage + stages - 1) % stages), pred=condition)
