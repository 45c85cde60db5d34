"""Shared memory by address, since Gluon can neither gather from it nor scatter to it.

An address counts bytes from the start of the kernel's largest allocation, which Triton puts first.
Triton does not see these accesses, so it adds no barriers for them.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _load_text(is_transposed: bool) -> str:
    return (
        "{ .reg .b32 at; mov.u32 at, global_smem; add.u32 at, at, $4;"
        f" ldmatrix.sync.aligned.m8n8.x4{'.trans' if is_transposed else ''}.shared.b16"
        " {$0, $1, $2, $3}, [at]; }"
    )


@gluon.jit
def load_matrices(
    addresses: gl.tensor, is_transposed: gl.constexpr, dtype: gl.constexpr, layout: gl.constexpr
) -> Any:
    """wgmma's left operand, by `ldmatrix`. `addresses` has a row for each thread.

    Each of its columns gives 16 of the operand's. A warp makes 16 rows, as four 8x8 matrices: two
    down, then two across. A lane addresses 8 elements: a matrix's row, or transposed its column.
    """
    count: gl.constexpr = addresses.shape[1]
    # The axes are those of the operand's layout, on which a thread holds 2 x count x 2 x 2 values.
    spread = addresses.reshape(4, 1, 8, 4, count, 1, 1).permute(0, 1, 2, 4, 5, 3, 6)
    spread = spread.broadcast_to(4, 2, 8, count, 2, 4, 2).reshape(64, 16 * count)
    return gl.inline_asm_elementwise(
        _load_text(is_transposed),
        "=r,=r,=r,=r,r,r,r,r,r,r,r,r",
        [gl.convert_layout(spread, layout, assert_trivial=True)],
        gl.uint16,
        is_pure=False,
        pack=8,
    ).to(dtype, bitcast=True)


@gluon.jit
def store_vectors(addresses: gl.tensor, values: gl.tensor, is_wanted: gl.tensor) -> None:
    """Stores each 8 neighbours in a row at their address.

    The 8 must be a thread's neighbouring registers, and be given the same address.
    """
    gl.inline_asm_elementwise(
        "{ .reg .b32 at; .reg .pred is_wanted; setp.ne.b32 is_wanted, $16, 0;"
        " mov.u32 at, global_smem; add.u32 at, at, $8;"
        " @is_wanted st.shared.v4.b32 [at], {$4, $5, $6, $7}; }",
        "=r,=r,=r,=r" + ",r" * 20,
        [values, addresses, is_wanted.to(gl.int32)],
        values.dtype,
        is_pure=False,
        pack=8,
    )


@gluon.jit
def swap_pairs(values: gl.tensor, is_swapped: gl.tensor) -> Any:
    """Where asked, exchanges two neighbours in a column, which must share a register."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, 0, $2;",
        "=r,r,r,r",
        [values, gl.where(is_swapped != 0, 0x1032, 0x3210)],
        values.dtype,
        is_pure=True,
        pack=2,
    )


@gluon.jit
def opaque(values: gl.tensor) -> Any:
    """Else LLVM gives each address that follows from them a register for a whole loop."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], gl.int32, True, 1)
