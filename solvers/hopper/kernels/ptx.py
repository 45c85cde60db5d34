"""PTX for what Gluon cannot say: clusters of blocks that it takes to be alone, and timing.

Inline assembly can have neither a kernel's directives nor an address in shared memory. For those
two, and for forms of wgmma and TMA, the kernel leaves a mark, and `rewrite` edits its PTX.
"""

import re
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from convtune.solvers.hopper.kernels.wgmma_edits import join_products, move_operands
from convtune.solvers.hopper.pipeline import GROUP_ROWS
from convtune.solvers.shared.gluon import tma_load, unrolled

ROLE_MARK = gl.constexpr("// a role begins")
_MARKED_ARRIVAL = re.compile(
    r"// address wanted(?P<between>(?:(?!\bbra\b).)*?)"
    r"(?:@\S+ )?mbarrier\.arrive\.shared\S+ _, \[(?P<address>\S+)\];",
    re.DOTALL,
)
_MARKED_LOAD = re.compile(
    r"// windows of (?P<rank>\d)d from (?P<corner>[^\n]*) shifted by (?P<shifts>[^\n]*)"
    r"(?P<between>(?:(?!\bbra\b).)*?)cp\.async\.bulk\.tensor\.2d(?P<spaces>\.shared\S+\.global)"
    r"(?P<head>[^{;]*\{[^,;]*),[^};]*(?P<tail>[^;]*);",
    re.DOTALL,
)
_IM2COL_LOAD = (
    r"\g<between>cp.async.bulk.tensor.\g<rank>d\g<spaces>.im2col"
    r"\g<head>, \g<corner>\g<tail>, {\g<shifts>};"
)


def rewrite(ptx: str) -> str:
    ptx = _MARKED_ARRIVAL.sub(r"\g<between>mov.u32 address, \g<address>;", ptx)
    if "// address wanted" in ptx:
        raise ValueError("this version of Triton arrives at a barrier in a form that is unknown")
    ptx = _MARKED_LOAD.sub(_IM2COL_LOAD, ptx)
    if "// windows of" in ptx:
        raise ValueError("this version of Triton loads a box in a form that is unknown")
    if size := re.search(r"// cluster of (\d+)", ptx):
        ptx = ptx.replace(".reqntid", f".explicitcluster\n.reqnctapercluster {size[1]}\n.reqntid")
    return move_operands(join_products(ptx))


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
def view_patch(
    stage: gl.shared_memory_descriptor,
    start: gl.constexpr,
    pitch: gl.constexpr,
    row_bytes: gl.constexpr,
    is_right: gl.constexpr,
) -> Any:
    """For the next product: the tile whose groups of rows lie `pitch` apart, from row `start` on.

    The swizzle depends only on the address, so a tile may start on any row.
    """
    _emit(_patch_mark(start, pitch, row_bytes, is_right))
    return stage


@gluon.jit
def load_windows(
    source: tma.tensor_descriptor,
    corner: gl.tuple,
    shifts: gl.tuple,
    channel: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """TMA's im2col mode: one pixel of each of a run of windows. The batch has no shift."""
    short_shifts = [gl.to_tensor(shifts[axis]).to(gl.int16) for axis in unrolled(len(shifts))]
    gl.inline_asm_elementwise(
        _windows_mark(len(shifts)),
        _windows_constraints(len(shifts)),
        corner + short_shifts,
        gl.int32,
        is_pure=False,
        pack=1,
    )
    tma_load(source, [0, channel], barrier, buffer)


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
def begin_role() -> None:
    _emit(ROLE_MARK)


@gluon.jit
def end_warp() -> None:
    _emit("exit;")


@gluon.jit
def _emit(text: gl.constexpr) -> Any:
    return gl.inline_asm_elementwise(text, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _formatted(template: str, *numbers: int) -> str:
    return template.format(*numbers)


@gluon.constexpr_function
def _windows_mark(spatial_axes: int) -> str:
    """PTX lists axes fastest first."""
    operands = [f"${nth}" for nth in range(2 * spatial_axes + 1, 0, -1)]
    shifts, corner = ", ".join(operands[:spatial_axes]), ", ".join(operands[spatial_axes:])
    return f"// windows of {spatial_axes + 2}d from {corner} shifted by {shifts}"


@gluon.constexpr_function
def _windows_constraints(spatial_axes: int) -> str:
    return "=r,r" + ",r" * spatial_axes + ",h" * spatial_axes


@gluon.constexpr_function
def _patch_mark(start: int, pitch: int, row_bytes: int, is_right: bool) -> str:
    """A matrix descriptor has its address in its first word, and its pitch in its second."""
    change = (start + ((pitch - GROUP_ROWS) << 32)) * row_bytes // 16
    return f"// move the {'right' if is_right else 'left'} operand by {change}"
