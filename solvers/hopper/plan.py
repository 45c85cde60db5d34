"""The compile-time constants of the Hopper kernels. docs/hopper.md has the legend.

Each direction is a GEMM. Its left operand comes in *A tiles* of 64 rows, and its right operand in
*B tiles* of `block_n` columns. An output tile is any number of A tiles high, so its height can be
whatever fills the card evenly.
"""

from dataclasses import dataclass, replace
from math import prod

from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2
from convtune.solvers.shared.epilogue import per_channel_bytes

A_TILE_ROWS = 64
PARTIAL_BYTES = 4
MAX_ROW_BYTES = 128
"""The widest row that one swizzled TMA instruction can move."""
MIN_ROW_BYTES = 32
"""The depth of one wgmma."""
TILES_AHEAD = 3
"""How many a program may have drawn and not begun, under a dynamic schedule."""
COUNTER_BYTES = 128
_MIN_OWNED_COLUMNS = 16
_PRODUCT_BYTES_PER_CYCLE = 4096
_FIRST_LAP_PACE = 0.45
_MAX_STAGGERED_STAGES = 3
_SATURATING_COLUMNS = 128
"""The sums with which one warpgroup keeps the tensor cores busy."""
_MIN_EXACT_COLUMNS, _OVERHANGING_COLUMNS = 32, 64
_MAX_JOINED_COLUMNS = 192
"""The widest wgmma that fits in the 128 registers with which any block is launched."""
_BARRIER_BYTES = 1024
_REGISTERS_BESIDE_SUMS = 32
"""For addresses, counters and the chunk on its way out."""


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
class TiledAxis:
    """How boxes move along one axis, the batch included.

    Under its i-th tap, position `p` reads the source at `p * stride + offset + i * spacing`. It
    stands for the result's pixel `p * phase_count + phase`.
    """

    positions: int
    source_size: int
    result_size: int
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

    @property
    def cuts_boxes(self) -> bool:
        """Whether the result may end within a box, and not only between two."""
        return self.box > 1 and self.result_size % (self.box * self.phase_count) > 0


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


@dataclass(frozen=True)
class Pipeline:
    """Who multiplies what, and the shared memory that feeds them."""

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
    transposed_a: bool
    """A tiles arrive with the summed axis slowest, and results leave with the rows fastest."""
    transposed_b: bool
    """B tiles arrive with the summed axis fastest."""
    operands: tuple[str, ...]
    """Of the epilogue, if this launch applies it."""
    takes_moments: bool
    """Whether this launch also does the first half of the `stats` step."""
    reduced_splits: int
    """Those that a cluster of blocks adds up within this launch. Otherwise 1."""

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
    def stage_a_tiles(self) -> int:
        """The A tiles of one stage."""
        halo = self.halo
        return (self.team_a_tiles - 1) * halo.a_step + (halo.b_tiles - 1) * halo.b_step + 1

    @property
    def a_stage_bytes(self) -> int:
        return self.stage_a_tiles * A_TILE_ROWS * self.block_k * self.operand_bytes

    @property
    def part_columns(self) -> int:
        """Triton's shapes are powers of two, so a B tile of another width comes in equal parts.

        They overhang it, where exact ones would give TMA short rows or many instructions.
        """
        exact = _power_of_2_factor(self.block_n)
        if exact == self.block_n or (self.transposed_b and exact >= _MIN_EXACT_COLUMNS):
            return exact
        return _OVERHANGING_COLUMNS

    @property
    def b_parts(self) -> int:
        return ceil_div(self.block_n, self.part_columns)

    @property
    def part_bytes(self) -> int:
        return self.part_columns * self.block_k * self.operand_bytes

    @property
    def swaps_operands(self) -> bool:
        """Whether the B tile is wgmma's left operand, so that A tiles join into a wide right one.

        A wgmma of 64 columns would be held up by its reads of shared memory. The sums come out
        transposed, so those of a box of pixels cannot be cut into chunks.
        """
        can_join = self.block_n == A_TILE_ROWS and self.a_tiles > 1 and self.halo.a_step == 1
        can_store = self.transposed_a or self.block_n * self.result_bytes <= MAX_ROW_BYTES
        return can_join and can_store and self.reduced_splits == 1

    @property
    def joined_products(self) -> int:
        """Those of Triton's wgmmas that `kernels/joining.py` makes into one."""
        if not self.swaps_operands:
            return self.b_parts
        fits = self.a_tiles * A_TILE_ROWS <= max(self.instruction_columns, _MAX_JOINED_COLUMNS)
        return self.a_tiles if fits else self.a_tiles // 2

    @property
    def joined_columns(self) -> int:
        return self.joined_products * A_TILE_ROWS if self.swaps_operands else self.block_n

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
        can_cut = is_wide and (self.transposed_a or not self.swaps_operands)
        has_other_use = "add" in self.operands or self.takes_moments
        halves = 2 if self.store_buffers == 1 and can_cut and not has_other_use else 1
        return min(self.buffer_columns // halves, _power_of_2_factor(self.block_n))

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
            self.a_stages * self.a_stage_bytes
            + self.b_stages * self.b_tile_bytes
            + self.warpgroups * own
            + _BARRIER_BYTES * (2 if self.inbox_bytes else 1)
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
    counters: int = 0
    """Of a dynamic schedule. With several, each serves the programs of one block of columns."""

    @property
    def tiles(self) -> int:
        """Each is a job for every phase."""
        return prod((self.column_blocks, self.row_tiles, self.groups, self.splits))

    @property
    def jobs(self) -> int:
        return self.tiles * self.phases

    @property
    def keeps_columns(self) -> bool:
        """Whether all the jobs of a program have the same channels of the result."""
        is_one_plane = self.groups == self.splits == 1
        return is_one_plane and not self.rows_first and self.programs % self.column_blocks == 0


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    schedule: Schedule
    axes: tuple[TiledAxis, ...]
    channel_blocks: int
    """The source's channels, in blocks of `block_k`."""
    summed_parts: int
    """What splits share out: channel blocks, or the stages of backward weights."""
    makes_false_nans: bool
    """Whether x meets zeros that are no terms: y's beyond its edge, or a fold's spare rows."""
    cluster_size: int
    prefetched_bytes: tuple[int, ...]
    """Of the sources of A and B tiles, if they are small enough to bring into L2 at the start."""

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def partials(self) -> int:
        """The copies of the result that the launch writes. Another adds them, if several."""
        return self.schedule.splits // self.pipeline.reduced_splits

    @property
    def pause_cycles(self) -> int:
        """Between the B tiles of the rings' first lap: under half the time to multiply one."""
        pipeline = self.pipeline
        product_bytes = pipeline.stage_products // pipeline.halo.b_tiles * pipeline.operand_bytes
        cycles = int(_FIRST_LAP_PACE * product_bytes / _PRODUCT_BYTES_PER_CYCLE)
        return 0 if self.prefetched_bytes else cycles

    @property
    def box_strides(self) -> tuple[int, ...]:
        """The rows of an A tile from one pixel to the next, along each axis."""
        boxes = [along.box for along in self.axes]
        return tuple(prod(boxes[axis + 1 :]) for axis in range(self.rank))

    @property
    def shares(self) -> int:
        """Of a channel's moments. A warpgroup leaves one in all, or else one for each job."""
        pipeline, schedule = self.pipeline, self.schedule
        if schedule.keeps_columns:
            return schedule.programs // schedule.column_blocks * pipeline.warpgroups
        return schedule.row_tiles * schedule.phases * pipeline.team_size

    def open_ended(self) -> "Plan":
        """With 0 for the first axis's sizes, if only the number of tiles depends on them.

        Problems that differ only there, as in their batch, then share a binary.
        """
        schedule, first, pipeline = self.schedule, self.axes[0], self.pipeline
        is_one_plane = schedule.groups == schedule.splits == 1 and not schedule.rows_first
        is_slowest = all(
            along.box_period < first.box_period or along.boxes == 1 for along in self.axes[1:]
        )
        needs_sizes = first.skips_padding or pipeline.takes_moments or pipeline.transposed_a
        # The compiler gains from knowing that a loop is short.
        is_long = schedule.tiles > 2 * schedule.programs
        if needs_sizes or not (is_one_plane and is_slowest and is_long):
            return self
        endless = replace(first, positions=0, source_size=0, result_size=0, boxes=0)
        return replace(
            self, schedule=replace(schedule, row_tiles=0), axes=(endless, *self.axes[1:])
        )


def _power_of_2_factor(number: int) -> int:
    return number & -number
