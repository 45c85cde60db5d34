"""The compile-time constants of the stem kernels.

A *strip* is 64 neighbouring columns of y, counted on from one image into the next. A program walks
down a strip, a row of y at each *step*. A step reads only the rows of x that the stride brings into
view. For each column, what it reads is laid side by side as a *patch*, as in im2col. That makes
the step's *tile*. A row of y depends on the tiles of a few consecutive steps, one for each *tap*.
"""

from dataclasses import dataclass
from math import gcd

from convtune.core.problem import Axis
from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2, round_up
from convtune.solvers.shared.epilogue import per_channel_bytes

OPERAND_BYTES = 2
STRIP_COLUMNS = 64
WARPS = 4
WEIGHTS_BLOCK_N = 64
"""Backward weights has the filters as wgmma's rows."""
CHUNK_WIDTHS = (64, 32, 16)
LOAD_WIDTH = 8
"""A warp's load instruction covers so many neighbouring elements."""
Y_VECTOR = 8
QUAD_FILTERS = 4 * Y_VECTOR
"""A vector for each of the four threads that hold a row of wgmma's sums."""


@dataclass(frozen=True)
class Strides:
    """Of a tensor, in elements. `outer` steps over images, or over filters."""

    outer: int
    channel: int
    row: int
    column: int


@dataclass(frozen=True)
class Chunk:
    """Some of a tile's elements. Triton's tensors come only in powers of two."""

    start: int
    width: int


@dataclass(frozen=True)
class Product:
    """One wgmma: a chunk of the tile under a tap."""

    tap: int
    chunk: int


@dataclass(frozen=True)
class Patch:
    """A patch counts rows of x slowest, then planes, then the elements of a run.

    A run is a stretch of memory under one row of the filter. With channels last it holds them all.
    Otherwise each channel is a plane.
    """

    rows: int
    planes: int
    pixel_elements: int
    lead: int
    """Elements before the window, read only so that the run can be loaded in aligned pairs."""
    read: int
    """The elements of a run that are loaded."""
    run: int
    """Its length in the patch, where the last few elements may be spare."""

    @property
    def group(self) -> int:
        """So many neighbouring elements always lie in one run."""
        return gcd(self.run, LOAD_WIDTH)

    @property
    def per_row(self) -> int:
        return self.planes * self.run

    @property
    def count(self) -> int:
        return self.rows * self.per_row

    @property
    def run_block(self) -> int:
        """Holds a tile's runs."""
        return next_power_of_2(self.rows * self.planes)


@dataclass(frozen=True)
class Plan:
    is_weights: bool
    batch: int
    filters: int
    height: Axis
    width: Axis
    x: Strides
    w: Strides
    y: Strides
    w_numel: int
    patch: Patch
    block_n: int
    stages: int
    max_programs: int
    operands: tuple[str, ...]
    """Of the epilogue."""
    takes_moments: bool
    """For its `stats` step."""

    @property
    def taps(self) -> int:
        return ceil_div(self.height.filter, self.height.stride)

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        chunks, first, end = [], 0, self.tile_width
        while first < end:
            chunks.append(Chunk(first, next(each for each in CHUNK_WIDTHS if each <= end - first)))
            first += chunks[-1].width
        return tuple(chunks)

    @property
    def products(self) -> tuple[Product, ...]:
        """Every chunk under every tap, but for those that lie past the filter's last row."""
        return tuple(
            Product(tap, index)
            for tap in range(self.taps)
            for index, chunk in enumerate(self.chunks)
            if tap * self.height.stride + chunk.start // self.patch.per_row < self.height.filter
        )

    @property
    def reads_beside_window(self) -> bool:
        return self.patch.read > self.width.filter * self.patch.pixel_elements

    @property
    def reads_below_window(self) -> bool:
        """Under the last tap."""
        return (self.taps - 1) * self.height.stride + self.patch.rows > self.height.filter

    @property
    def tile_width(self) -> int:
        return round_up(self.patch.count, min(CHUNK_WIDTHS))

    @property
    def multiplied_width(self) -> int:
        chunks = self.chunks
        return sum(chunks[product.chunk].width for product in self.products)

    @property
    def columns(self) -> int:
        return self.batch * self.width.out

    @property
    def strips(self) -> int:
        return ceil_div(self.columns, STRIP_COLUMNS)

    @property
    def steps(self) -> int:
        """Of all strips together."""
        return self.strips * self.height.out

    @property
    def filter_blocks(self) -> int:
        return ceil_div(self.filters, self.block_n)

    @property
    def shares(self) -> int:
        """The steps are cut into this many runs. Each block of filters has a program for each."""
        shares = min(max(self.max_programs // self.filter_blocks, 1), self.steps)
        # If all strips are cut alike, neighbours reach the cache lines that they share together.
        # Backward weights has too few programs to give any up, unless y's lines are shared.
        if shares > self.strips and not (self.is_weights and self.y_is_channels_last):
            shares -= shares % self.strips
        return shares

    @property
    def y_is_channels_last(self) -> bool:
        return self.y.channel == 1

    @property
    def y_vector(self) -> int:
        """How many elements of y a thread can move at once."""
        if self.y_is_channels_last:
            return gcd(self.filters, Y_VECTOR)
        return gcd(self.width.out, Y_VECTOR) if self.y.column == 1 else 1

    @property
    def stores_from_registers(self) -> bool:
        """Forward then orders the filters so that each thread's sums are whole vectors of y.

        Moments are taken in shared memory, so with them a row may as well leave from there.
        """
        has_vectors = self.y_is_channels_last and self.y_vector == Y_VECTOR
        has_quads = has_vectors and self.block_n >= QUAD_FILTERS
        return has_quads and not (self.is_weights or self.takes_moments)

    @property
    def registers(self) -> int:
        """About what a thread needs. An element costs a quarter, and a column of sums a half.

        The constants are fitted to where ptxas starts to spill.
        """
        tile, y_row = self.tile_width // 4, self.block_n // 4
        addresses = tile if self.patch.group < LOAD_WIDTH else 0
        if self.is_weights:
            return self.multiplied_width // 2 + tile + y_row + addresses + 48
        added = y_row if "add" in self.operands else 0
        moments = self.block_n // 16 + 12 if self.takes_moments else 0
        return self.block_n // 2 + (self.taps + 1) * tile + y_row + addresses + added + moments + 20

    @property
    def shared_bytes(self) -> int:
        y_tile = STRIP_COLUMNS * self.block_n
        if self.is_weights:
            elements = self.taps * STRIP_COLUMNS * self.tile_width + self.stages * y_tile
        else:
            elements = self.multiplied_width * self.block_n + y_tile
        return elements * OPERAND_BYTES + per_channel_bytes(self.operands, self.block_n)
