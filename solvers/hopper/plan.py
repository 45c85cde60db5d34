"""The compile-time constants of the Hopper kernels.

Each direction is a GEMM whose left operand comes in *slabs* of 64 rows, and whose right operand is
one *panel* of `block_n` columns:

| Direction        | A slab's rows            | A panel's columns | Summed over        |
|------------------|--------------------------|-------------------|--------------------|
| forward          | 64 pixels of y           | channels of y     | taps, x's channels |
| backward data    | 64 pixels of x           | channels of x     | taps, y's channels |
| backward weights | 64 channels under a tap  | channels of y     | boxes of 64 pixels |

A tile is any number of slabs, so its height can be whatever fills the card evenly.
"""

import inspect
import sys
from dataclasses import dataclass
from math import prod

SLAB_ROWS = 64
OPERAND_BYTES = 2
PARTIAL_BYTES = 4
STORE_ROW_BYTES = 128
"""The widest row that one swizzled TMA store can move."""
_BARRIER_BYTES = 1024
_REGISTERS_BESIDE_SUMS = 32
"""For addresses, counters and the chunk on its way out."""


class Constants:
    """A record that a kernel takes as a compile-time argument."""

    @property
    def cache_key(self) -> str:
        """Kernels read its properties too, so their code counts as well as its fields."""
        return repr(self) + inspect.getsource(sys.modules[type(self).__module__])


@dataclass(frozen=True)
class Phase:
    """The taps that reach a set of result pixels along one axis.

    Strided backward data has a phase for each remainder of the stride. Otherwise there is one.
    """

    taps: int
    first_tap: int
    """An index into the filter's flattened taps."""
    offset: int
    """The source pixel that the first tap reads for position 0."""


@dataclass(frozen=True)
class Sweep:
    """How boxes move along one axis, the batch included.

    Under its i-th tap, position `p` reads the source at `p * stride + offset + i * spacing`. It
    stands for the result's pixel `p * phase_count + phase`.
    """

    positions: int
    source_size: int
    stride: int
    spacing: int
    tap_step: int
    """From one tap of a phase to the next, among the filter's flattened taps."""
    phases: tuple[Phase, ...]
    box: int = 1
    boxes: int = 1
    box_period: int = 1
    """Boxes are numbered across all axes. This many pass for each move along this one."""
    phase_period: int = 1
    """Likewise for phases."""
    skips_padding: bool = False
    """Whether a tile leaves out the taps that fall wholly in the padding."""

    @property
    def phase_count(self) -> int:
        return len(self.phases)


@dataclass(frozen=True)
class Halo:
    """Lets several panels share one stage of slabs, where windows overlap along an axis.

    A stage holds consecutive rows of the source. With its j-th panel, a tile's i-th slab is row
    `i * slab_step + j * panel_step`. Slabs are positions and panels are taps, or the other way
    round for backward weights. The defaults describe no sharing.
    """

    axis: int = -1
    panels: int = 1
    slab_step: int = 1
    panel_step: int = 0
    tap_step: int = 1
    """As in the axis's `Sweep`."""


@dataclass(frozen=True)
class Pipeline:
    """Who multiplies what, and the shared memory that feeds them."""

    warpgroups: int
    teams: int
    """1 if all warpgroups share a tile; 2 if two take turns, each with tiles of its own."""
    slabs: int
    """For each warpgroup."""
    block_n: int
    block_k: int
    slab_stages: int
    panel_stages: int
    resident: bool
    """The panel ring holds every panel that a program needs, and is filled only once."""
    store_buffers: int
    result_bytes: int
    halo: Halo
    transposed_slabs: bool
    """Slabs arrive with the summed axis slowest, and results leave with the rows fastest."""
    transposed_panel: bool
    """Panels arrive with the summed axis fastest."""

    @property
    def team_size(self) -> int:
        return self.warpgroups // self.teams

    @property
    def tile_slabs(self) -> int:
        return self.team_size * self.slabs

    @property
    def loaded_slabs(self) -> int:
        """The slabs of one stage."""
        halo = self.halo
        return (self.tile_slabs - 1) * halo.slab_step + (halo.panels - 1) * halo.panel_step + 1

    @property
    def slab_stage_bytes(self) -> int:
        return self.loaded_slabs * SLAB_ROWS * self.block_k * OPERAND_BYTES

    @property
    def panel_bytes(self) -> int:
        return self.block_n * self.block_k * OPERAND_BYTES

    @property
    def in_step(self) -> bool:
        """Whether each stage has one panel of its own. Then one pair of barriers guards both."""
        return not self.resident and self.halo.panels == 1

    @property
    def stage_bytes(self) -> int:
        """What the barrier of a stage of slabs awaits."""
        return self.slab_stage_bytes + self.in_step * self.panel_bytes

    @property
    def stage_products(self) -> int:
        return self.halo.panels * self.tile_slabs * SLAB_ROWS * self.block_k * self.block_n

    @property
    def lookahead(self) -> float:
        """How many stages can be on their way while one is multiplied."""
        if self.resident:
            return self.slab_stages - 1
        return min(self.slab_stages - 1, (self.panel_stages - 1) / self.halo.panels)

    @property
    def store_columns(self) -> int:
        """A slab's result leaves in chunks of this many columns."""
        return min(self.block_n, STORE_ROW_BYTES // self.result_bytes)

    @property
    def slab_chunks(self) -> int:
        return self.block_n // self.store_columns

    @property
    def instruction_shape(self) -> list[int]:
        """For one warp. ptxas wants each wgmma to fit in the registers granted at launch."""
        widest = 256 if self.warpgroups == 2 else 128
        return [16, min(self.block_n, widest), 16]

    @property
    def consumer_registers(self) -> int:
        """What each thread needs at least."""
        return self.slabs * self.block_n // 2 + _REGISTERS_BESIDE_SUMS

    @property
    def shared_bytes(self) -> int:
        chunk_bytes = SLAB_ROWS * self.store_columns * self.result_bytes
        return (
            self.slab_stages * self.slab_stage_bytes
            + self.panel_stages * self.panel_bytes
            + self.warpgroups * self.store_buffers * chunk_bytes
            + _BARRIER_BYTES
        )


@dataclass(frozen=True)
class Schedule:
    """The jobs, which are dealt in turn to `programs` persistent thread blocks."""

    column_blocks: int
    row_tiles: int
    groups: int
    splits: int
    phases: int
    programs: int
    rows_first: bool = False
    """Whether tiles are numbered down the rows, and not across the columns."""

    @property
    def tiles(self) -> int:
        """Each is a job for every phase."""
        return prod((self.column_blocks, self.row_tiles, self.groups, self.splits))

    @property
    def jobs(self) -> int:
        return self.tiles * self.phases


@dataclass(frozen=True)
class Plan(Constants):
    pipeline: Pipeline
    schedule: Schedule
    sweeps: tuple[Sweep, ...]
    channel_blocks: int
    """The source's channels, in blocks of `block_k`."""
    summed_parts: int
    """What splits share out: channel blocks, or the stages of backward weights."""

    @property
    def rank(self) -> int:
        return len(self.sweeps)
