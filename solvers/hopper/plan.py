"""The compile-time constants of the Hopper kernels. docs/hopper.md has the legend."""

from dataclasses import dataclass, replace
from math import prod

from convtune.solvers.hopper.pipeline import A_TILE_ROWS, PARTIAL_BYTES, Pipeline

TILES_AHEAD = 3
"""How many a program may have drawn and not begun, under a dynamic schedule."""
COUNTER_BYTES = FLAG_BYTES = 128
_PRODUCT_BYTES_PER_CYCLE = 4096
_FIRST_LAP_PACE = 0.45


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


POINTWISE = (Phase(1, 0, 0),)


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
    """Whether a tile leaves out the boxes of the source that lie wholly in the padding."""

    @property
    def phase_count(self) -> int:
        return len(self.phases)

    @property
    def cuts_boxes(self) -> bool:
        """Whether the result may end within a box, and not only between two."""
        return self.box > 1 and self.result_size % (self.box * self.phase_count) > 0

    @property
    def corners(self) -> tuple[int, int]:
        """As a `TensorMap`'s."""
        first = self.phases[0].offset
        return first, first + (self.positions - 1) * self.stride - (self.source_size - 1)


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
    helpers: int = 0
    """Under stream-K, the programs that share the last round's tiles with their owners."""

    @property
    def tiles(self) -> int:
        """Each is a job for every phase."""
        return prod((self.column_blocks, self.row_tiles, self.groups, self.splits))

    @property
    def jobs(self) -> int:
        return self.tiles * self.phases

    @property
    def left_over(self) -> int:
        """The tiles of a last round that some programs have no tile in."""
        return self.tiles % self.programs

    @property
    def whole_tiles(self) -> int:
        return self.tiles - self.left_over

    @property
    def keeps_columns(self) -> bool:
        """Whether all the jobs of a program have the same channels of the result."""
        is_one_plane = self.groups == self.splits == 1
        is_regular = not self.rows_first and not self.helpers
        return is_one_plane and is_regular and self.programs % self.column_blocks == 0


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    schedule: Schedule
    axes: tuple[TiledAxis, ...]
    im2col: bool
    """Whether a box is 64 consecutive positions, across the ends of rows and images.

    `axes` then number the positions, as if each were a box.
    """
    channel_blocks: int
    """The source's channels, in blocks of `block_k`."""
    summed_parts: int
    """What splits share out: channel blocks, or the stages of backward weights."""
    makes_false_nans: bool
    """Whether x meets zeros that are no terms: y's beyond its edge, or a fold's spare rows."""
    cluster_size: int
    prefetched_bytes: tuple[int, ...]
    """Of the sources of A and B tiles, if they are small enough to bring into L2 at the start."""
    kept_stages: int = 0
    """Under stream-K, the most that a shared tile's owner sums. Its helper has the rest."""

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def box_axes(self) -> tuple[TiledAxis, ...]:
        """Those of the tensor whose pixels are the positions, as its tensor map has them."""
        if not self.im2col:
            return self.axes
        pixels = prod(along.positions for along in self.axes)
        return (TiledAxis(pixels, pixels, pixels, 1, 1, 1, POINTWISE, A_TILE_ROWS, 0),)

    @property
    def overhangs(self) -> bool:
        """Whether boxes reach past the end of a row or an image."""
        return self.rank > 1 and any(along.positions % along.box for along in self.axes)

    @property
    def slowest_first(self) -> tuple[int, ...]:
        """The order in which boxes are numbered, as indices into `box_axes`."""
        periods = [along.box_period for along in self.box_axes]
        return tuple(sorted(range(len(periods)), key=periods.__getitem__, reverse=True))

    @property
    def lone_phase(self) -> int | None:
        """With teams and several phases, the only one that has taps, if the others have none."""
        reached = [
            [nth * along.phase_period for nth, phase in enumerate(along.phases) if phase.taps]
            for along in self.axes
        ]
        is_lone = self.schedule.phases > 1 and all(len(each) == 1 for each in reached)
        return sum(each[0] for each in reached) if is_lone and self.pipeline.teams > 1 else None

    @property
    def jobs_in_a_row(self) -> int:
        """For each team. It stores a tile's empty phases while the other team multiplies."""
        return 1 if self.lone_phase is None else self.schedule.phases

    @property
    def partials(self) -> int:
        """The copies of the result that the launch writes. Another adds them, if several."""
        return self.schedule.splits // self.pipeline.reduced_splits

    @property
    def handover_bytes(self) -> int:
        """What one warpgroup of a helper leaves for one tile."""
        pipeline = self.pipeline
        sums = pipeline.a_tiles * A_TILE_ROWS * pipeline.b_parts * pipeline.part_columns
        return FLAG_BYTES + sums * PARTIAL_BYTES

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
        boxes = [along.box for along in self.box_axes]
        return tuple(prod(boxes[axis + 1 :]) for axis in range(len(boxes)))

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
        needs_sizes = first.skips_padding or pipeline.takes_moments or pipeline.is_weights
        # The compiler gains from knowing that a loop is short.
        is_long = schedule.tiles > 2 * schedule.programs
        if needs_sizes or schedule.helpers or not (is_one_plane and is_slowest and is_long):
            return self
        endless = replace(first, positions=0, source_size=0, result_size=0, boxes=0)
        return replace(
            self, schedule=replace(schedule, row_tiles=0), axes=(endless, *self.axes[1:])
        )
