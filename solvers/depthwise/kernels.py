"""The kernels. `patches.py` explains tiles and patches, and `stencil.py` sources and targets."""

import triton
import triton.language as tl
from triton.language.extra import cuda

from convtune.solvers.depthwise.patches import (
    Lanes,
    band_row,
    find_lanes,
    find_position,
    load_patch,
    open_cursor,
    program_index,
    store_patch,
    zero_patch,
)
from convtune.solvers.depthwise.products import (
    add_products,
    add_step,
    as_first_operands,
    as_operands,
    join_dots,
)
from convtune.solvers.depthwise.taps import filter_lanes, load_taps, store_taps
from convtune.solvers.igemm.kernels import set_alarm
from convtune.solvers.shared.epilogue_kernels import apply_steps, load_operand


@triton.jit
def rolling_rows(
    sources: tl.tensor,
    weights: tl.tensor,
    targets: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    alarms: tl.tensor,
    source: tl.constexpr,
    target: tl.constexpr,
    filter: tl.constexpr,
    walk: tl.constexpr,
    products: tl.constexpr,
    epilogue: tl.constexpr,
) -> None:
    """Forward or backward data. A source row is loaded once, for every row that it reaches."""
    program = program_index(walk)
    channel_block, position_block = program % walk.channel_blocks, program // walk.channel_blocks
    source_lanes = find_lanes(source, channel_block, 0, 1)
    target_lanes = find_lanes(target, channel_block, 0, 1)
    position = find_position(target, walk, position_block, target_lanes, 0)
    source_row = band_row(source, walk, position)
    target_row = band_row(target, walk, position)
    reader = open_cursor(sources, source, position, source_lanes, position.depth, source_row)
    writer = open_cursor(targets, target, position, target_lanes, position.depth, target_row)
    if add is not None:
        adder = open_cursor(add, target, position, target_lanes, position.depth, target_row)

    _await_previous_launch(walk)
    if walk.prefetch:
        upcoming = load_patch(reader, source, walk.first_step)
    scales, biases = load_per_channel(scale, bias, target_lanes, epilogue)
    if products.uses_dot:
        source_lanes, target_lanes = filter_lanes(source, target, channel_block, filter.dot_axis)
    taps = load_taps(weights, filter, source_lanes, target_lanes, walk, products)
    if walk.prefetch:
        pixels = as_first_operands(upcoming, walk, products)
    total_type: tl.constexpr = tl.int32 if sources.dtype.element_ty == tl.int8 else tl.float32
    patch_size: tl.constexpr = len(target.patch_rows) * len(target.patch_columns)
    totals = zero_patch(len(products.pairs), walk.block, target.channels.lanes, total_type)
    totals = as_operands(totals, products)
    fresh = totals[:patch_size]
    checksum = fresh[0]
    runs_ahead: tl.constexpr = walk.prefetch and walk.steps > 1
    for step in tl.range(walk.first_step, walk.steps, num_stages=walk.pipeline_stages):
        if runs_ahead:
            upcoming = load_patch(reader, source, step + 1)
        elif not walk.prefetch:
            pixels = as_operands(load_patch(reader, source, step), products)
        totals = add_step(totals, pixels, taps, step, walk, products)
        target_step = step - (walk.steps - walk.band_steps)
        added = fresh if add is None else load_patch(adder, target, target_step)
        if len(products.runs) == 0 or target_step >= 0:
            finished = _finish(totals, scales, biases, added, epilogue)
            store_patch(writer, target, target_step, finished)
        if alarms is not None:
            for pixel in tl.static_range(patch_size):
                checksum += totals[pixel]
        totals = totals[patch_size:] + fresh
        if runs_ahead:
            pixels = as_operands(upcoming, products)
    _release_next_launch(walk)
    if alarms is not None:
        set_alarm(alarms + program, join_dots(checksum, 1))


@triton.jit
def row_by_row(
    sources: tl.tensor,
    weights: tl.tensor,
    targets: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    source: tl.constexpr,
    target: tl.constexpr,
    filter: tl.constexpr,
    walk: tl.constexpr,
    products: tl.constexpr,
    epilogue: tl.constexpr,
) -> None:
    """Forward or backward data, with only one row of the filter in registers at a time."""
    program = program_index(walk)
    channel_block = program % walk.channel_blocks
    target_lanes = find_lanes(target, channel_block, 0, 1)
    position = find_position(target, walk, program // walk.channel_blocks, target_lanes, 0)

    _await_previous_launch(walk)
    total_type: tl.constexpr = tl.int32 if sources.dtype.element_ty == tl.int8 else tl.float32
    totals = zero_patch(len(products.pairs), walk.block, target.channels.lanes, total_type)
    for this_pass in tl.range(filter.passes, num_stages=walk.pipeline_stages):
        row_tap = this_pass % filter.height.taps
        depth_tap = this_pass // filter.height.taps % filter.depth.taps
        member = this_pass // (filter.height.taps * filter.depth.taps)
        depth = _reach(position.depth, depth_tap, tl.constexpr(filter.depth), filter.is_backward)
        row = _reach(position.band, row_tap, tl.constexpr(filter.height), filter.is_backward)
        source_lanes = find_lanes(source, channel_block, member, 1)
        reader = open_cursor(sources, source, position, source_lanes, depth, row)
        pixels = as_operands(load_patch(reader, source, 0), products)
        row_start = depth_tap * filter.depth.tap_stride + row_tap * filter.height.tap_stride
        taps = load_taps(weights + row_start, filter, source_lanes, target_lanes, walk, products)
        if filter.is_backward and filter.depth.stride * filter.height.stride > 1:
            taps = _only_where((depth >= 0) & (row >= 0), taps)
        totals = add_products(totals, pixels, taps, products)
    _release_next_launch(walk)
    writer = open_cursor(targets, target, position, target_lanes, position.depth, position.band)
    scales, biases = load_per_channel(scale, bias, target_lanes, epilogue)
    added = totals
    if add is not None:
        adder = open_cursor(add, target, position, target_lanes, position.depth, position.band)
        added = load_patch(adder, target, 0)
    store_patch(writer, target, 0, _finish(totals, scales, biases, added, epilogue))


@triton.jit
def filter_gradient(
    sources: tl.tensor,
    weights: tl.tensor,
    targets: tl.tensor,
    source: tl.constexpr,
    target: tl.constexpr,
    filter: tl.constexpr,
    walk: tl.constexpr,
    products: tl.constexpr,
) -> None:
    """Backward weights. Each block of strips writes a partial filter of its own."""
    program = program_index(walk)
    channel_block = program % walk.channel_blocks
    row_tap = program // walk.channel_blocks % filter.height.taps
    depth_tap = program // (walk.channel_blocks * filter.height.taps) % filter.depth.taps
    position_block = program // (walk.channel_blocks * filter.passes)
    # A dot sums over strips, so it wants x's tiles transposed. `tl.trans` would stop pipelining.
    x_channel_axis: tl.constexpr = 0 if products.uses_dot else 1
    x_lanes = find_lanes(source, channel_block, 0, x_channel_axis)
    y_lanes = find_lanes(target, channel_block, 0, 1)
    x_position = find_position(source, walk, position_block, x_lanes, 1 - x_channel_axis)
    y_position = find_position(target, walk, position_block, y_lanes, 0)
    depth = _reach(x_position.depth, depth_tap, tl.constexpr(filter.depth), False)
    row_shift = row_tap * filter.height.dilation - filter.height.pad
    x_row = band_row(source, walk, x_position) + row_shift
    y_row = band_row(target, walk, y_position)
    x_reader = open_cursor(sources, source, x_position, x_lanes, depth, x_row)
    y_reader = open_cursor(targets, target, y_position, y_lanes, y_position.depth, y_row)

    _await_previous_launch(walk)
    if walk.prefetch:
        upcoming_x, upcoming_y = load_patch(x_reader, source, 0), load_patch(y_reader, target, 0)
        x_pixels = as_first_operands(upcoming_x, walk, products, x_channel_axis)
        y_pixels = as_first_operands(upcoming_y, walk, products)
    lanes: tl.constexpr = target.channels.lanes
    height: tl.constexpr = (
        source.channels.lanes // products.dots if products.uses_dot else walk.block
    )
    totals = as_operands(zero_patch(len(products.pairs), height, lanes, tl.float32), products)
    patch_size: tl.constexpr = len(target.patch_rows) * len(target.patch_columns)
    kept_rows: tl.constexpr = walk.steps - walk.band_steps
    y_above = zero_patch(kept_rows * patch_size, walk.block, lanes, targets.dtype.element_ty)
    y_above = as_operands(y_above, products)
    runs_ahead: tl.constexpr = walk.prefetch and walk.steps > 1
    for step in tl.range(walk.steps, num_stages=walk.pipeline_stages):
        if runs_ahead:
            upcoming_y = load_patch(y_reader, target, step + 1)
            upcoming_x = load_patch(x_reader, source, step + 1)
        elif not walk.prefetch:
            x_pixels = as_operands(load_patch(x_reader, source, step), products, x_channel_axis)
            y_pixels = as_operands(load_patch(y_reader, target, step), products)
        y_window = y_above + y_pixels
        totals = add_step(totals, x_pixels, y_window, step, walk, products)
        y_above = y_window[patch_size:]
        if runs_ahead:
            y_pixels = as_operands(upcoming_y, products)
            x_pixels = as_operands(upcoming_x, products, x_channel_axis)
    _release_next_launch(walk)

    split = position_block.to(tl.int64) * target.channels.fold
    if target.channels.fold > 1:
        split += y_lanes.strip
    weights += depth_tap * filter.depth.tap_stride + row_tap * filter.height.tap_stride
    if products.uses_dot:
        x_lanes, y_lanes = filter_lanes(source, target, channel_block, filter.dot_axis)
    store_taps(weights + split * filter.numel, totals, filter, x_lanes, y_lanes, products)


@triton.jit
def _await_previous_launch(walk: tl.constexpr) -> None:
    if walk.overlaps:
        cuda.gdc_wait()


@triton.jit
def _release_next_launch(walk: tl.constexpr) -> None:
    """Only after the walk. Released earlier, its programs fill the multiprocessors unevenly."""
    if walk.overlaps:
        cuda.gdc_launch_dependents()


@triton.jit
def load_per_channel(
    scale: tl.tensor, bias: tl.tensor, lanes: Lanes, epilogue: tl.constexpr
) -> tl.tuple:
    channels = lanes.group * epilogue.group_channels + lanes.within_group
    return load_operand(scale, channels, lanes.exists), load_operand(bias, channels, lanes.exists)


@triton.jit
def _finish(
    totals: tl.tuple, scales: tl.tensor, biases: tl.tensor, added: tl.tuple, epilogue: tl.constexpr
) -> tl.tuple:
    """As many of the first totals as `added` has pixels. Only an `add` step reads those."""
    finished: tl.tuple = ()
    for pixel in tl.static_range(len(added)):
        sums = join_dots(totals[pixel], 1)
        finished += (apply_steps(sums, scales, biases, added[pixel], epilogue),)
    return finished


@triton.jit
def _reach(
    target: tl.tensor, tap: tl.tensor, axis: tl.constexpr, is_backward: tl.constexpr
) -> tl.tensor:
    """The source pixel that a tap joins to a target pixel. It is negative if there is none."""
    shift = tap * axis.dilation - axis.pad
    if is_backward:
        source = tl.where((target - shift) % axis.stride == 0, (target - shift) // axis.stride, -1)
    else:
        source = target * axis.stride + shift
    return source


@triton.jit
def _only_where(lands: tl.tensor, taps: tl.tuple) -> tl.tuple:
    """A strip in another phase reads zeros, which an infinite weight would turn into NaN."""
    kept: tl.tuple = ()
    for tap in tl.static_range(len(taps)):
        kept += (tl.where(lands, taps[tap], 0.0),)
    return kept
