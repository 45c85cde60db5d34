"""The inside of a thread block: who multiplies what, and the shared memory that feeds them.

Each direction is a GEMM. Its left operand comes in *A tiles* of 64 rows, and its right operand in
*B tiles* of `block_n` columns. An output tile is any number of A tiles high, so its height can be
whatever fills the card evenly.
"""

from dataclasses import dataclass
from math import gcd, prod

from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2
from convtune.solvers.shared.epilogue import per_channel_bytes

A_TILE_ROWS = 64
GROUP_ROWS = 8
"""Those of an operand that wgmma needs to be neighbours."""
PARTIAL_BYTES = 4
MAX_ROW_BYTES = 128
"""The widest row that one swizzled TMA instruction can move."""
MIN_ROW_BYTES = 32
"""The depth of one wgmma."""
_MIN_OWNED_COLUMNS = 16
_MAX_STAGGERED_STAGES = 3
_SATURATING_COLUMNS = 128
"""The sums with which one warpgroup keeps the tensor cores busy."""
_MAX_NARROW_PARTS = 3
_OVERHANGING_COLUMNS = 64
MAX_JOINED_COLUMNS = 192
"""The widest wgmma that fits in the 128 registers with which any block is launched."""
_BARRIER_BYTES = 1024
_REGISTERS_BESIDE_SUMS = 32
"""For addresses, counters and the chunk on its way out."""


@dataclass(frozen=True)
class Patch:
    """A stage that is one large box of the source. Its rows in shared memory are pixels."""

    box: tuple[int, ...]
    """Of an A tile."""
    shape: tuple[int, ...]
    tap_starts: tuple[int, ...]
    """The row at which the first A tile starts, under each tap."""
    pitch: int
    """The rows from one group to the next, within an A tile and between them."""


@dataclass(frozen=True)
class Halo:
    """Lets several B tiles share one stage of A tiles, where windows overlap along an axis.

    A stage holds consecutive rows of the source. With its j-th B tile, the i-th A tile is row
    `i * a_step + j * b_step`. A tiles are positions and B tiles are taps, or the other way
    round for backward weights. The defaults describe no sharing.
    """

    axis: int = -1
    b_tiles: int = 1
    a_step: int = 1
    b_step: int = 0
    tap_step: int = 1
    """As in the axis's `TiledAxis`."""
    patch: Patch | None = None
    """In place of those rows. It serves the taps of every later axis too."""

    def serves(self, axis: int) -> bool:
        """Whether one stage holds what all the taps along this axis read."""
        return axis >= self.axis if self.patch else axis == self.axis


@dataclass(frozen=True)
class Pipeline:
    warpgroups: int
    teams: int
    """1 if all warpgroups share a tile; 2 if two take turns, each with tiles of its own."""
    a_tiles: int
    """For each warpgroup."""
    block_n: int
    block_k: int
    a_stages: int
    b_stages: int
    resident: bool
    """The B ring holds every B tile that a program needs, and is filled only once."""
    store_buffers: int
    operand_bytes: int
    result_bytes: int
    is_integer: bool
    promotes: bool
    """Each stage's sum is carried into fp32, since those of 8-bit floats are narrower."""
    halo: Halo
    is_weights: bool
    channels_first: bool
    """A box of x or y is a run of pixels for each channel."""
    transposed_b: bool
    """B tiles arrive with the summed axis fastest."""
    operands: tuple[str, ...]
    """Of the epilogue, if this launch applies it."""
    takes_moments: bool
    """Whether this launch also does the first half of the `stats` step."""
    reduced_splits: int
    """Those that a cluster of blocks adds up within this launch. Otherwise 1."""

    @property
    def transposed_a(self) -> bool:
        """Whether A tiles arrive with the summed axis slowest."""
        return self.is_weights != self.channels_first

    @property
    def transposed_result(self) -> bool:
        """Whether results leave with their rows fastest."""
        return self.is_weights or self.channels_first

    @property
    def owners(self) -> int:
        """The blocks of such a cluster among which a tile's columns are divided."""
        most = max(self.block_n // _MIN_OWNED_COLUMNS, 1)
        return min(1 << self.reduced_splits.bit_length() - 1, most)

    @property
    def owned_columns(self) -> int:
        return self.block_n // self.owners

    @property
    def inbox_bytes(self) -> int:
        """The partial sums that a warpgroup receives."""
        piece = self.a_tiles * A_TILE_ROWS * self.owned_columns
        return (self.reduced_splits - 1) * piece * PARTIAL_BYTES

    @property
    def team_size(self) -> int:
        return self.warpgroups // self.teams

    @property
    def team_a_tiles(self) -> int:
        return self.team_size * self.a_tiles

    @property
    def stage_boxes(self) -> int:
        """The loads that fill a stage of the A ring."""
        halo = self.halo
        rows = (self.team_a_tiles - 1) * halo.a_step + (halo.b_tiles - 1) * halo.b_step + 1
        return 1 if halo.patch else rows

    @property
    def stage_rows(self) -> int:
        return prod(self.halo.patch.shape) if self.halo.patch else self.stage_boxes * A_TILE_ROWS

    @property
    def stage_a_tiles(self) -> int:
        """The room that a stage takes."""
        return ceil_div(self.stage_rows, A_TILE_ROWS)

    @property
    def row_bytes(self) -> int:
        return self.block_k * self.operand_bytes

    @property
    def a_stage_bytes(self) -> int:
        return self.stage_rows * self.row_bytes

    @property
    def part_columns(self) -> int:
        """Triton's shapes are powers of two, so a B tile of another width comes in equal parts.

        Where exact ones would give TMA many short rows, wider ones overhang the tile.
        """
        exact = gcd(self.block_n, next_power_of_2(self.block_n))
        is_few = self.block_n <= _MAX_NARROW_PARTS * exact
        return exact if self.transposed_b or is_few else _OVERHANGING_COLUMNS

    @property
    def b_parts(self) -> int:
        return ceil_div(self.block_n, self.part_columns)

    @property
    def b_loads(self) -> int:
        """Where K is fastest, the parts lie end to end just as one large box would."""
        return 1 if self.transposed_b else self.b_parts

    @property
    def part_bytes(self) -> int:
        return self.part_columns * self.row_bytes

    @property
    def swaps_operands(self) -> bool:
        """Whether the B tile is wgmma's left operand, so that A tiles join into a wide right one.

        A wgmma of 64 columns would be held up by its reads of shared memory. The sums come out
        transposed, so those of a box of pixels cannot be cut into chunks.
        """
        can_join = self.block_n == A_TILE_ROWS and self.a_tiles > 1 and self.halo.a_step == 1
        can_store = self.is_weights or self.block_n * self.result_bytes <= MAX_ROW_BYTES
        return can_join and can_store and self.reduced_splits == 1

    @property
    def joined_products(self) -> int:
        """Those of Triton's wgmmas that `kernels/wgmma_edits.py` makes into one."""
        if not self.swaps_operands:
            return self.b_parts
        fits = self.a_tiles * A_TILE_ROWS <= max(self.instruction_columns, MAX_JOINED_COLUMNS)
        return self.a_tiles if fits else self.a_tiles // 2

    @property
    def joined_columns(self) -> int:
        return self.joined_products * A_TILE_ROWS if self.swaps_operands else self.block_n

    @property
    def joins_products(self) -> bool:
        return self.joined_columns != self.part_columns

    @property
    def issued_columns(self) -> int:
        """Of each wgmma. Triton cuts a product that is too wide for one."""
        if self.joins_products:
            return self.joined_columns
        return min(self.block_n, self.instruction_columns)

    @property
    def b_tile_bytes(self) -> int:
        return self.b_parts * self.part_bytes

    @property
    def in_step(self) -> bool:
        """Whether each stage has one B tile of its own. Then one pair of barriers guards both."""
        return not self.resident and self.halo.b_tiles == 1

    @property
    def stage_bytes(self) -> int:
        """What the barrier of a stage of A tiles awaits."""
        return self.a_stage_bytes + (self.b_tile_bytes if self.in_step else 0)

    @property
    def stage_products(self) -> int:
        return self.halo.b_tiles * self.team_a_tiles * A_TILE_ROWS * self.block_k * self.block_n

    @property
    def b_tiles_ahead(self) -> int:
        """Of the first, before the producer has to wait."""
        return min(self.b_stages, self.a_stages * self.halo.b_tiles) - 1

    @property
    def staggered_stages(self) -> int:
        """A team's warpgroups take their very last stages in turn, to spread their stores."""
        is_wide = self.a_tiles * self.block_n >= _SATURATING_COLUMNS
        if self.team_size > 1 and self.in_step and is_wide:
            return min(self.a_stages - 1, _MAX_STAGGERED_STAGES)
        return 0

    @property
    def lookahead(self) -> float:
        """How many stages can be on their way while one is multiplied."""
        if self.resident:
            return self.a_stages - 1
        return min(self.a_stages - 1, (self.b_stages - 1) / self.halo.b_tiles)

    @property
    def buffer_columns(self) -> int:
        return min(self.owned_columns, self.part_columns, MAX_ROW_BYTES // self.result_bytes)

    @property
    def store_columns(self) -> int:
        """An A tile's result leaves in chunks of this many columns.

        A lone store buffer is used as two halves, so that one fills while the other drains.
        """
        is_wide = self.buffer_columns * self.result_bytes == MAX_ROW_BYTES
        can_cut = is_wide and (self.is_weights or not self.swaps_operands)
        has_other_use = "add" in self.operands or self.takes_moments
        halves = 2 if self.store_buffers == 1 and can_cut and not has_other_use else 1
        return gcd(self.buffer_columns // halves, self.block_n)

    @property
    def buffer_parts(self) -> int:
        return self.buffer_columns // self.store_columns

    @property
    def store_chunks(self) -> int:
        return self.owned_columns // self.store_columns

    @property
    def job_chunks(self) -> int:
        """For each warpgroup."""
        return self.a_tiles * self.store_chunks

    @property
    def staged_chunks(self) -> int:
        """A warpgroup's staging buffers. With `add`, a whole job's worth lands in them first."""
        return self.store_buffers * (
            self.job_chunks if "add" in self.operands else self.buffer_parts
        )

    @property
    def chunk_bytes(self) -> int:
        return A_TILE_ROWS * self.store_columns * self.result_bytes

    @property
    def instruction_columns(self) -> int:
        """At most. ptxas wants each wgmma to fit in the registers granted at launch.

        Triton has no integer one of 256.
        """
        return 256 if self.warpgroups == 2 and not self.is_integer else 128

    @property
    def instruction_depth(self) -> int:
        return MIN_ROW_BYTES // self.operand_bytes

    @property
    def staged_channels(self) -> int:
        """Of the scale and the bias."""
        return next_power_of_2(self.owned_columns)

    @property
    def consumer_registers(self) -> int:
        """What each thread needs at least."""
        sums = self.a_tiles * self.block_n // 2
        moments = self.block_n // 16 if self.takes_moments else 0
        return sums * (2 if self.promotes else 1) + moments + _REGISTERS_BESIDE_SUMS

    @property
    def shared_bytes(self) -> int:
        per_channel = per_channel_bytes(self.operands, self.staged_channels)
        own = self.staged_chunks * self.chunk_bytes + per_channel + self.inbox_bytes
        return (
            self.a_stages * self.stage_a_tiles * A_TILE_ROWS * self.row_bytes
            + self.b_stages * self.b_tile_bytes
            + self.warpgroups * own
            + _BARRIER_BYTES * (2 if self.inbox_bytes else 1)
        )
