"""The compile-time descriptions that the kernels take. Strides count elements."""

from typing import NamedTuple

from convtune.core.problem import Axis

Pairs = tuple[tuple[tuple[int, int], ...], ...]
"""For each running total, the pairs of operands that one step adds to it."""


class Channels(NamedTuple):
    """Which channels of an image the lanes of a block hold."""

    lanes: int
    dots: int
    """The matrix products that share the lanes equally. Without tensor cores, 1."""
    per_dot: int
    """The lanes of each that carry a channel."""
    total: int
    fold: int
    """The strips whose channels are laid end to end before they are cut into blocks."""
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
    overlaps: bool
    """Whether it is a dependent launch."""


class PassAxis(NamedTuple):
    """An axis whose taps take a pass each."""

    taps: int
    stride: int
    dilation: int
    pad: int
    tap_stride: int

    @classmethod
    def of(cls, axis: Axis, tap_stride: int) -> "PassAxis":
        return cls(axis.filter, axis.stride, axis.dilation, axis.pad_before, tap_stride)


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
    vector: int
    """Above 1, a thread loads the filters of so many channels as one run of memory."""
    tap_block: int
    """Above 1, neighbouring threads move so many neighbouring taps, which are then transposed."""
    dot_axis: int
    """The axis of a tap's tile along which its dots lie side by side."""


class Run(NamedTuple):
    """Neighbouring totals whose products all belong to one row of the target."""

    first: int
    end: int
    age: int
    """The steps since that row's first."""


class Products(NamedTuple):
    pairs: Pairs
    runs: tuple[Run, ...]
    """If there are any, a step skips those whose row lies outside the band."""
    unskipped: int
    """The first pairs of each total, which are added even so. They move it to its next register."""
    first_step: int
    end_step: int
    """Outside these steps the source is padding, and every run is skipped."""
    uses_dot: bool
    dots: int
    precision: str
