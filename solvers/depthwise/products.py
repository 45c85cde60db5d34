"""Multiplies patches, element by element or on the tensor cores.

An operand is a tile as its product wants it. With several dots in a block, they are its first axis.
"""

import triton
import triton.language as tl


@triton.jit
def as_operands(
    patch: tl.tuple, products: tl.constexpr, channel_axis: tl.constexpr = 1
) -> tl.tuple:
    """Tensor cores widen their operands themselves. Other arithmetic needs it done first."""
    operands: tl.tuple = ()
    for pixel in tl.static_range(len(patch)):
        tile = patch[pixel]
        if not products.uses_dot:
            tile = tile.to(tl.int32 if tile.dtype.is_int() else tl.float32)
        elif products.dots > 1:
            tile = _split_dots(tile, products.dots, channel_axis)
        operands += (tile,)
    return operands


@triton.jit
def as_first_operands(
    patch: tl.tuple, walk: tl.constexpr, products: tl.constexpr, channel_axis: tl.constexpr = 1
) -> tl.tuple:
    """For a loop that ends each step by making the next one's operands.

    Were the first made alike, LLVM would carry the narrow values instead, and pack them in pairs.
    """
    operands = as_operands(patch, products, channel_axis)
    if walk.steps > 1 and not products.uses_dot:
        for _ in tl.static_range(len(operands)):
            operands = operands[1:] + (operands[0] + 0,)  # noqa: RUF005
    return operands


@triton.jit
def _split_dots(tile: tl.tensor, dots: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """They lie side by side along that axis."""
    if axis == 0:
        tile = tile.reshape(dots, tile.shape[0] // dots, tile.shape[1])
    else:
        tile = tile.reshape(tile.shape[0], dots, tile.shape[1] // dots).permute(1, 0, 2)
    return tile


@triton.jit
def join_dots(total: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The inverse of `_split_dots`."""
    if len(total.shape) == 3 and axis == 0:
        total = total.reshape(total.shape[0] * total.shape[1], total.shape[2])
    elif len(total.shape) == 3:
        total = total.permute(1, 0, 2).reshape(total.shape[1], total.shape[0] * total.shape[2])
    return total


@triton.jit
def add_step(
    totals: tl.tuple,
    lefts: tl.tuple,
    rights: tl.tuple,
    step: tl.tensor,
    walk: tl.constexpr,
    products: tl.constexpr,
) -> tl.tuple:
    """The products of one step down a band."""
    if len(products.runs) == 0:
        sums = add_products(totals, lefts, rights, products)
    else:
        # A bit for each age. From comparisons, LLVM would thread the branches into a maze.
        too_young = tl.minimum(tl.maximum(step + 1 - walk.band_steps, 0), 30)
        in_band = (2 << tl.minimum(step, 29)) - (1 << too_young)
        in_band = tl.where((step >= products.first_step) & (step < products.end_step), in_band, 0)
        totals = add_products(totals, lefts, rights, products, 0, 0, products.unskipped)
        sums = ()
        for run in tl.static_range(len(products.runs)):
            sums += _add_run(totals, lefts, rights, in_band, products, run)
    return sums


@triton.jit
def _add_run(
    totals: tl.tuple,
    lefts: tl.tuple,
    rights: tl.tuple,
    in_band: tl.tensor,
    products: tl.constexpr,
    index: tl.constexpr,
) -> tl.tuple:
    run: tl.constexpr = products.runs[index]
    sums = totals[run.first : run.end]
    if in_band & (1 << run.age) != 0:
        sums = add_products(sums, lefts, rights, products, run.first, products.unskipped)
    return sums


@triton.jit
def add_products(
    totals: tl.tuple,
    lefts: tl.tuple,
    rights: tl.tuple,
    products: tl.constexpr,
    first_total: tl.constexpr = 0,
    first_pair: tl.constexpr = 0,
    end_pair: tl.constexpr = None,
) -> tl.tuple:
    if not products.uses_dot:
        rights = [right.broadcast_to(lefts[0].shape) for right in rights]
    sums: tl.tuple = ()
    for place in tl.static_range(len(totals)):
        total = totals[place]
        for pair in tl.static_range(first_pair, len(products.pairs[first_total + place])):
            if end_pair is None or pair < end_pair:
                left = lefts[products.pairs[first_total + place][pair][0]]
                right = rights[products.pairs[first_total + place][pair][1]]
                if products.uses_dot:
                    total = tl.dot(left, right, total, input_precision=products.precision)
                elif total.dtype == tl.int32:
                    total += left * right
                else:
                    total = tl.fma(left, right, total)
        sums += (total,)
    return sums
