"""How one config cuts a problem into tiles and matrices.

The batch is walked as one tall stack of images, so bands of any height can fill the card evenly.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from convtune.core.problem import Direction, Problem, Role
from convtune.solvers.depthwise.plan import SMALLEST_DOT, Plan
from convtune.solvers.depthwise.stencil import Link, Strip, strip_of
from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2

MMA_ROWS, MMA_COLUMNS = 16, 8
"""Of one instruction's result."""
VECTOR = 8
"""The elements in 16 bytes."""
WIDEST_GROUP = 32
MAX_FEW_TARGETS = 16


@dataclass(frozen=True)
class Tile:
    """Strips by columns by channels, of one row of the stack."""

    strips: int
    columns: int
    channels: int
    first_column: int
    """Counted from its pixel of the patch."""
    used_columns: int
    period: int
    """The rows from the top of one image to the top of the next."""
    stack_height: int
    vector: int
    """The neighbouring channels that a thread moves."""
    matrices: int
    width: int
    """Of each matrix, whose other side is the strips."""
    warps: tuple[int, int, int]
    """Over a product's matrices, rows and columns."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.strips, self.columns, self.channels

    @property
    def is_toeplitz(self) -> bool:
        return self.columns > 1

    @property
    def sums_matrices(self) -> bool:
        return self.matrices * self.width > self.columns * self.channels


@dataclass(frozen=True)
class BandedPlan(Plan):
    """Narrow groups. Each dot of the block is a block-diagonal matrix."""

    @cached_property
    def step(self) -> Strip:
        """However many rows it takes, it loads each only once."""
        return strip_of(self.problem.axes[-2], self.unroll, self.is_backward)

    @cached_property
    def image_steps(self) -> int:
        return ceil_div(self.problem.tensor(self.target).size("H"), self.step.targets)

    @cached_property
    def period(self) -> int:
        """The steps from one image to the next. The rows between serve as the padding of both."""
        advance, sources = self.step.advance, self.step.sources
        clear_above = ceil_div(self.problem.tensor(self.source).size("H") - sources[0], advance)
        return max(clear_above, self.image_steps + max(sources[-1] // advance, 0))

    @cached_property
    def full_steps(self) -> int:
        return (self.problem.batch - 1) * self.period + self.image_steps

    @property
    def positions(self) -> int:
        return self.bands * self.strips

    @property
    def pipeline_stages(self) -> int:
        return self.stages

    @property
    def makes_false_nans(self) -> bool:
        """In backward weights x also meets y's zeros between images."""
        return self.is_weights or (self.problem.groups > 1 and super().makes_false_nans)

    @property
    def matrices(self) -> int:
        return self.dots

    def width(self, role: Role) -> int:
        return self.lanes(role) // self.matrices

    def used_columns(self, role: Role) -> int:
        return 1

    @cached_property
    def product_shape(self) -> tuple[int, int, int, int]:
        """Matrices, rows, columns, and the terms of each sum."""
        source, target = self.width(self.source), self.width(self.target)
        rows, terms = (source, self.block_p) if self.is_weights else (self.block_p, source)
        return self.matrices, rows, target, terms

    @cached_property
    def warp_grid(self) -> tuple[int, int, int]:
        matrices, rows, _, _ = self.product_shape
        over_matrices = min(self.warps, matrices)
        over_rows = min(self.warps // over_matrices, rows // MMA_ROWS)
        return over_matrices, over_rows, self.warps // (over_matrices * over_rows)

    def tile(self, role: Role) -> Tile:
        period = self.period * (self.step.advance if role == self.source else self.step.targets)
        return Tile(
            strips=self.block_p,
            columns=1,
            channels=self.lanes(role),
            first_column=0,
            used_columns=self.used_columns(role),
            period=period,
            stack_height=period * self.problem.batch,
            vector=VECTOR,
            matrices=self.matrices,
            width=self.width(role),
            warps=self.warp_grid,
        )


@dataclass(frozen=True)
class ToeplitzPlan(BandedPlan):
    """Depthwise. A tile holds a whole strip, and each channel has a matrix."""

    @property
    def tile_columns(self) -> Strip:
        return Strip(1, 1, (Link(0, 0, 0),))

    @property
    def held_columns(self) -> int:
        return 1

    @property
    def makes_false_nans(self) -> bool:
        return True

    @property
    def matrices(self) -> int:
        return self.block_c

    def width(self, role: Role) -> int:
        least = SMALLEST_DOT if role == self.source else MMA_COLUMNS
        return max(next_power_of_2(self.used_columns(role)), least)

    def used_columns(self, role: Role) -> int:
        return self.columns.span if role == self.source else self.columns.targets

    def tile(self, role: Role) -> Tile:
        first_column = self.columns.sources[0] if role == self.source else 0
        return replace(super().tile(role), columns=self.width(role), first_column=first_column)


@dataclass(frozen=True)
class FewTargetsPlan(BandedPlan):
    """One group with few target channels. Each warp's matrix takes a share of the source's."""

    @property
    def dots(self) -> int:
        return 1

    @property
    def matrices(self) -> int:
        return self.warps

    def block_channels(self, role: Role) -> int:
        if role == self.source:
            return self.block_c
        return max(next_power_of_2(self.total_channels(role)), MMA_COLUMNS)

    def lanes(self, role: Role) -> int:
        return self.block_channels(role)

    def width(self, role: Role) -> int:
        return super().width(role) if role == self.source else self.lanes(role)

    def tile(self, role: Role) -> Tile:
        tile = super().tile(role)
        return tile if role == self.source else replace(tile, vector=1)


def make_plan(
    problem: Problem,
    block_c: int = WIDEST_GROUP,
    strip: int = 1,
    rows: int = 1,
    warps: int = 1,
    stages: int = 2,
    unroll: int = 1,
) -> BandedPlan:
    kind = _kind(problem)
    uses_dot = kind is not ToeplitzPlan
    return kind(problem, MMA_ROWS, block_c, strip, rows, True, warps, stages, uses_dot, unroll)


def _kind(problem: Problem) -> type[BandedPlan]:
    widths = problem.group_in_channels, problem.group_out_channels
    if max(widths) == 1:
        return ToeplitzPlan
    if problem.groups > 1 or problem.direction is Direction.WRW:
        return BandedPlan
    targets = problem.result.size("C")
    fills_no_dot = max(widths) > WIDEST_GROUP or targets % VECTOR > 0
    return FewTargetsPlan if targets <= MAX_FEW_TARGETS and fills_no_dot else BandedPlan
