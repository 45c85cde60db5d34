"""What differs between versions of Gluon, and what the kernels need that it lacks."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
sync_threads = getattr(gl, "thread_barrier", None) or gl.barrier


@builtin
def unrolled(count: Any, _semantic: Any = None) -> Any:
    """`range` for comprehensions, which take only Triton's own tuples."""
    return gl.tuple([gl.constexpr(index) for index in range(count)])


@gluon.constexpr_function
def sums_layout(columns: int, depth: int = 16) -> Any:
    """A warpgroup's, for wgmma instructions of so many columns and terms."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.jit
def wait_for_products(sums: gl.tuple, left_running: gl.constexpr) -> Any:
    """Gluon's own wait does not return a tuple of one."""
    finished = hopper.warpgroup_mma_wait(left_running, deps=sums)
    if len(sums) == 1:
        finished = (finished,)
    return finished


@gluon.jit
def down(count: gl.constexpr, layout: gl.constexpr) -> Any:
    """A matrix's row numbers."""
    return gl.expand_dims(gl.arange(0, count, gl.SliceLayout(1, layout)), 1)


@gluon.jit
def across(count: gl.constexpr, layout: gl.constexpr) -> Any:
    """A matrix's column numbers."""
    return gl.expand_dims(gl.arange(0, count, gl.SliceLayout(0, layout)), 0)


@gluon.jit
def split_columns(block: gl.tensor, width: gl.constexpr) -> Any:
    """Of wgmma's sums. Each thread keeps the values that it has, so this moves no data."""
    if block.shape[1] == width:
        chunks = (block,)
    else:
        halves = block.reshape(block.shape[0], 2, block.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        chunks = split_columns(left, width) + split_columns(right, width)
    return chunks


@gluon.jit
def prefetch_lines(pointers: gl.tensor, exists: gl.tensor) -> None:
    """Brings their cache lines into L2."""
    gl.inline_asm_elementwise(
        "{ .reg .pred exists; setp.ne.b32 exists, $2, 0; @exists prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [pointers, exists.to(gl.int32)],
        gl.int32,
        is_pure=False,
        pack=1,
    )
