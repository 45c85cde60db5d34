"""What differs between versions of Gluon, and the private names that the kernels need."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
sync_threads = getattr(gl, "thread_barrier", None) or gl.barrier


@builtin
def unrolled(count: Any, _semantic: Any = None) -> Any:
    """`range` for comprehensions, which take only Triton's own tuples."""
    return gl.tuple([gl.constexpr(index) for index in range(count)])
