"""The compile-time descriptions that the kernels take. Strides count elements."""

from typing import NamedTuple


class Channels(NamedTuple):
    """Which channels of an image the lanes of a block hold."""

    lanes: int
    per_block: int
    total: int
    lanes_per_channel: int
    """Above 1 for x under a channel multiplier."""
    channels_per_lane: int
    """Above 1 for y in backward data under a channel multiplier: each pass takes the next."""
    group_size: int
    group_stride: int
    stride: int


class Image(NamedTuple):
    """x or y, and the patch of it that a strip touches in one step."""

    channels: Channels
    depth: int
    height: int
    width: int
    batch_stride: int
    depth_stride: int
    row_stride: int
    column_stride: int
    patch_rows: tuple[int, ...]
    patch_columns: tuple[int, ...]
    first_row: int
    """Of the first band's first step."""
    band_height: int
    """The rows that one band touches."""
    row_advance: int
    column_advance: int


class Walk(NamedTuple):
    """How strips are dealt to programs, and how far each walks."""

    block: int
    positions: int
    strips: int
    bands: int
    depth: int
    channel_blocks: int
    band_steps: int
    first_step: int
    steps: int
    prefetch: bool
    pipeline_stages: int
    wide: bool
    """Whether offsets need 64 bits."""


class PassAxis(NamedTuple):
    """An axis whose taps take a pass each."""

    taps: int
    stride: int
    dilation: int
    pad: int
    tap_stride: int


class Filter(NamedTuple):
    held_offsets: tuple[int, ...]
    """Of the taps that a pass holds in registers."""
    depth: PassAxis
    height: PassAxis
    passes: int
    is_backward: bool
    group_stride: int
    source_stride: int
    target_stride: int
    numel: int


class Products(NamedTuple):
    """For each running total, the pairs of operands that one step adds to it."""

    pairs: tuple[tuple[tuple[int, int], ...], ...]
    uses_dot: bool
    precision: str
