"""PTX for what Gluon cannot say: clusters of blocks that it takes to be alone, and timing.

Inline assembly can have neither a kernel's directives nor an address in shared memory. For those
two, and for joined products, the kernel leaves a mark, and `rewrite` edits its PTX.
"""

import re
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from convtune.solvers.hopper.kernels.joining import join_products

_MARKED_ARRIVAL = re.compile(
    r"// address wanted(?P<between>(?:(?!\bbra\b).)*?)"
    r"(?:@\S+ )?mbarrier\.arrive\.shared\S+ _, \[(?P<address>\S+)\];",
    re.DOTALL,
)


def rewrite(ptx: str) -> str:
    ptx = _MARKED_ARRIVAL.sub(r"\g<between>mov.u32 address, \g<address>;", ptx)
    if "// address wanted" in ptx:
        raise ValueError("this version of Triton arrives at a barrier in a form that is unknown")
    if size := re.search(r"// cluster of (\d+)", ptx):
        ptx = ptx.replace(".reqntid", f".explicitcluster\n.reqnctapercluster {size[1]}\n.reqntid")
    return join_products(ptx)


@gluon.jit
def address_of(barrier: gl.shared_memory_descriptor) -> Any:
    """The arrival only makes Triton work it out, and `rewrite` removes that."""
    _emit("{ .reg .b32 address; // address wanted")
    mbarrier.arrive(barrier)
    return _emit("mov.u32 $0, address; }")


@gluon.jit
def declare_cluster(size: gl.constexpr) -> None:
    _emit(_formatted("// cluster of {}", size))


@gluon.jit
def declare_joins(count: gl.constexpr, part_bytes: gl.constexpr, columns: gl.constexpr) -> None:
    """Each run of so many products has one left operand, and right ones that lie end to end."""
    _emit(
        _formatted(
            "// join {} products, {} bytes apart, into {} columns", count, part_bytes, columns
        )
    )


@gluon.jit
def join_cluster() -> None:
    """Once every warp has come here or ended, all the blocks run and their barriers are set up."""
    _emit(
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
    )


@gluon.jit
def send_fragments(
    values: gl.tensor, addresses: gl.tensor, barrier: gl.tensor, block: gl.tensor
) -> None:
    """Stores into another block's shared memory, and counts the bytes on its barrier.

    A thread's values go four at a time, so each four need neighbouring addresses.
    """
    gl.inline_asm_elementwise(
        "{ .reg .b32 place, barrier;"
        " mapa.shared::cluster.u32 place, $8, $16; mapa.shared::cluster.u32 barrier, $12, $16;"
        " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [place], {$4, $5, $6, $7}, [barrier]; }",
        "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r",
        [values.to(gl.int32, bitcast=True), addresses, barrier, block],
        gl.int32,
        is_pure=False,
        pack=4,
    )


@gluon.jit
def load_fragments(addresses: gl.tensor, dtype: gl.constexpr) -> Any:
    """From this block's shared memory, likewise."""
    return gl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,r,r,r,r",
        [addresses],
        gl.int32,
        is_pure=False,
        pack=4,
    ).to(dtype, bitcast=True)


@gluon.jit
def prefetch(memory: gl.tensor, start: gl.tensor, nbytes: gl.tensor) -> None:
    """Into L2. Both numbers are multiples of 16 bytes. The first thread may be busy."""
    gl.inline_asm_elementwise(
        "{ .reg .pred chosen; .reg .b32 thread; mov.u32 thread, %tid.x;"
        " setp.eq.u32 chosen, thread, 32; @chosen cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [memory.to(gl.int64, bitcast=True) + start, nbytes],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def pause(cycles: gl.constexpr) -> None:
    _emit(
        _formatted(
            "{{ .reg .pred early; .reg .b32 start, passed; mov.u32 start, %clock;"
            " again: mov.u32 passed, %clock; sub.u32 passed, passed, start;"
            " setp.lt.u32 early, passed, {}; @early bra.uni again; }}",
            cycles,
        )
    )


@gluon.jit
def end_warp() -> None:
    _emit("exit;")


@gluon.jit
def _emit(text: gl.constexpr) -> Any:
    return gl.inline_asm_elementwise(text, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _formatted(template: str, *numbers: int) -> str:
    return template.format(*numbers)
