"""The kernel's constants.

A tensor's *pixels* are numbered straight through its rows and images, so no tile overhangs but the
last. The *source* is the tensor that the taps read: x, or y in backward data. The other is *tiled*.

| Direction | A tile's rows               | Its columns       | A step sums                  |
|-----------|-----------------------------|-------------------|------------------------------|
| Data      | Pixels of the result        | Result's channels | `block_c` channels, in a tap |
| Weights   | Taps, by `block_c` channels | Channels of y     | 64 pixels of y               |

A *stage* holds what some steps need of the source. Under a pointwise filter that is wgmma's left
operand as it stands. Otherwise it is a *window*: a run of pixels, transposed so that each is a row
of channels, from which consumers gather that operand for each tap.
"""

from dataclasses import dataclass

SLAB_ROWS = 64
"""The height of a wgmma, and the pixels in a row of any tile that is not transposed."""
ITEM_BYTES = 2
VECTOR_BYTES = 16
ZERO_BYTES = 256
"""The zeros that padding reads: a pixel's worth, from any bank on."""


@dataclass(frozen=True)
class Planes:
    """A channels-first tensor. Strides count elements."""

    plane: int
    pixels: int
    channels: int
    """In a group."""
    image_stride: int
    group_stride: int
    channel_stride: int
    vector: int
    """So many neighbouring pixels are aligned, and in one plane."""


@dataclass(frozen=True)
class SourceAxis:
    """Pixel `o` of the tiled tensor reads `o * stride + t * dilation - pad` under tap `t`."""

    size: int
    out: int
    filter: int
    stride: int
    dilation: int
    pad: int
    pitch: int
    """The source's pixels from one coordinate to the next."""
    is_padded: bool


@dataclass(frozen=True)
class Window:
    lead: int
    """How far it starts before what its first pixel reads under its first tap."""
    pixels: int
    pixel_bytes: int
    """An odd number of vectors, so that any eight neighbours lie in different banks."""
    nbytes: int


@dataclass(frozen=True)
class Registers:
    at_launch: int
    consumer: int
    producer: int
    filter_loader: int


@dataclass(frozen=True)
class Plan:
    is_weights: bool
    is_backward: bool
    source: Planes
    tiled: Planes
    result: Planes
    """In backward weights, a filter's taps and channels stand for a plane."""
    result_elements: int
    axes: tuple[SourceAxis, ...]
    """Fastest first."""
    taps: int
    groups: int

    warpgroups: int
    teams: int
    """With two, each warpgroup takes whole jobs in turn."""
    team_size: int
    slabs: int
    rows: int
    block_n: int
    block_c: int
    steps: int
    stage_pixels: int
    stage_taps: int
    tap_runs: int
    """The stages that cover all taps."""
    window: Window | None

    stages: int
    b_tiles: int
    b_shape: tuple[int, int]
    b_tile_bytes: int
    spare_b_tiles: int
    """The windows lie in so many more, after the zeros."""
    resident: bool
    has_filter_warp: bool
    """Whether B tiles come at a pace of their own: those of a filter, under windows."""
    store_columns: int
    shared_bytes: int
    registers: Registers
    running_slabs: int
    """The products that may still read their registers while the next slab is gathered."""
    loading_registers: int
    """Those that a window's loads may fill at once."""

    row_tiles: int
    column_blocks: int
    parts: int
    """The stages of a whole sum."""
    splits: int
    jobs: int
    programs: int
    cut_jobs: int
    """Those of a short last round, if each of a tile's warpgroups has a program to itself there."""
    shares: int
    """Of each channel's moments, if the launch takes them for `stats`. Otherwise 0."""
