"""Evaluates the formulas of `indexing.py` in a kernel. All their loops unroll at compile time.

Triton 3.6 keeps a tuple's field names only while it is reached through an attribute, and passes it
on only when wrapped. Hence `tl.constexpr(access.bounds[position].formula)` and the like.
"""

import triton
import triton.language as tl


@triton.jit
def evaluate_terms(
    terms: tl.constexpr, first: tl.tensor, lanes: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """The sum of some terms at each index `first + lanes` of a block."""
    total = first * 0
    for position in tl.static_range(len(terms)):
        total += _evaluate_term(
            terms[position][0], terms[position][1], terms[position][2], first, lanes, block
        )
    return total


@triton.jit
def _evaluate_term(
    divisor: tl.constexpr,
    modulus: tl.constexpr,
    step: tl.constexpr,
    first: tl.tensor,
    lanes: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    # Where a block cannot straddle a carry, one scalar division serves all its lanes.
    if divisor % block == 0:
        digit = _wrap(first // divisor, modulus)
    elif divisor == 1 and modulus % block == 0:
        # Counted in blocks, since Triton 3.6 forgets the alignment of a scalar's remainder.
        digit = _wrap(first // block, modulus // block) * block + lanes
    else:
        digit = _wrap((first + lanes) // divisor, modulus)
    return digit * step


@triton.jit
def _wrap(value: tl.tensor, modulus: tl.constexpr) -> tl.tensor:
    if modulus != 0:
        value %= modulus
    return value


@triton.jit
def evaluate(
    formula: tl.constexpr,
    batch: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """A formula over a tile. The result has only the axes on which it varies."""
    index_type: tl.constexpr = tl.int64 if formula.wide else tl.int32
    batch_terms: tl.constexpr = formula.batch
    row_terms: tl.constexpr = formula.rows
    column_terms: tl.constexpr = formula.columns
    rows = tl.arange(0, height)[:, None]
    columns = tl.arange(0, width)[None, :]
    return (
        evaluate_terms(batch_terms, batch.to(index_type), 0, 1)
        + formula.constant
        + evaluate_terms(row_terms, first_row.to(index_type), rows, height)
        + evaluate_terms(column_terms, first_column.to(index_type), columns, width)
    )


@triton.jit
def locate(
    access: tl.constexpr,
    batch: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> tl.tuple:
    """The offset of each element of a tile, and whether that element exists."""
    offsets = evaluate(tl.constexpr(access.offset), batch, first_row, first_column, height, width)
    exists = tl.full((height, width), True, tl.int1)
    for position in tl.static_range(len(access.bounds)):
        value = evaluate(
            tl.constexpr(access.bounds[position].formula),
            batch,
            first_row,
            first_column,
            height,
            width,
        )
        exists &= (value >= 0) & (value < access.bounds[position].limit)
    return offsets + tl.zeros((height, width), offsets.dtype), exists
