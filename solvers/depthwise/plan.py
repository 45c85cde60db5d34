"""How one config cuts a problem into programs."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod

from convtune.core.problem import Axis, Direction, Problem, Role
from convtune.solvers.depthwise.stencil import Strip, lone_strip_of, strip_of
from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2

SMALLEST_DOT = 16
MANY_TAPS = 16
"""From so many, the filters of a warp's channels lie in too many cache lines to be gathered."""

_SKIPPED_LIFETIMES = range(4, 31)
"""A shorter life leaves too little to pay for the branches. A longer overflows their mask."""
_SKIPPED_BAND = 4
"""In lifetimes. In a taller band the branches cost more than they save."""


@dataclass(frozen=True)
class Plan:
    """A program's tile is `block_p` strips by the channels of one block."""

    problem: Problem
    block_p: int
    block_c: int
    strip: int
    rows: int
    """Rows of y in a band."""
    rolling: bool
    """Whether the whole filter stays in registers, so that a row is loaded once for all its taps.
    Otherwise there is a pass for each row of the filter."""
    warps: int
    stages: int
    uses_dot: bool
    """Whether the block's groups are multiplied as block-diagonal matrices."""
    unroll: int = 0
    """Above 0, a step finishes so many rows by itself, and loads again those that it shares with
    the last. All its loads are then in flight together."""

    @property
    def is_backward(self) -> bool:
        return self.problem.direction is Direction.BWD

    @property
    def is_weights(self) -> bool:
        return self.problem.direction is Direction.WRW

    @property
    def source(self) -> Role:
        return "y" if self.is_backward else "x"

    @property
    def target(self) -> Role:
        return "x" if self.is_backward else "y"

    @cached_property
    def columns(self) -> Strip:
        return lone_strip_of(self.problem.axes[-1], self.strip, self.is_backward)

    @property
    def tile_columns(self) -> Strip:
        """The strip, counted in tiles. Here each of its pixels is one."""
        return self.columns

    @cached_property
    def step(self) -> Strip:
        """What one step down a band does on the height axis."""
        height = self.problem.axes[-2]
        if self.unroll:
            return lone_strip_of(height, self.unroll, self.is_backward)
        if self.rolling:
            return strip_of(height, 1, self.is_backward)
        one_tap = replace(height, filter=1, pad_before=0) if self.is_weights else Axis(1, 1)
        return strip_of(one_tap, 1, is_backward=False)

    @property
    def fan_in(self) -> int:
        """The source channels that a target channel sums outside any dot."""
        return self.problem.group_out_channels if self.is_backward and not self.uses_dot else 1

    @property
    def passes(self) -> int:
        depth, height, _ = self.problem.axes_3d
        return 1 if self.rolling else depth.filter * height.filter * self.fan_in

    @property
    def held_columns(self) -> int:
        """The tiles that hold a row of the filter."""
        return self.problem.axes[-1].filter

    @property
    def held_taps(self) -> int:
        return self.held_columns * (self.problem.axes[-2].filter if self.rolling else 1)

    @property
    def live_targets(self) -> int:
        return self.step.lifetime * self.finished_per_step

    @property
    def finished_per_step(self) -> int:
        return self.step.targets * self.tile_columns.targets

    @property
    def loads_per_step(self) -> int:
        return len(self.step.step_sources) * len(self.tile_columns.sources)

    @property
    def products_per_step(self) -> int:
        return len(self.step.links) * len(self.tile_columns.links)

    @cached_property
    def full_steps(self) -> int:
        """The steps that it would take to finish every row of the target."""
        return ceil_div(self.problem.tensor(self.target).size("H"), self.step.targets)

    @cached_property
    def band_steps(self) -> int:
        """The steps in a band that finish a row."""
        if not self.rolling and not self.is_weights:
            return 1
        return min(ceil_div(self.rows, self.unroll or 1), self.full_steps)

    @property
    def steps(self) -> int:
        return self.band_steps + self.step.lifetime - 1

    @property
    def first_step(self) -> int:
        """A band that is the whole image need not walk through the padding above it."""
        if self.bands > 1 or self.is_weights:
            return 0
        return max(0, min(-self.step.sources[0] // self.step.advance, self.step.lifetime - 1))

    @property
    def prefetches(self) -> bool:
        """Whether loads run one step ahead in registers, in place of Triton's pipeline.

        That pipeline passes through shared memory, and cannot handle a rolling window of y.
        """
        if self.rolling and self.steps == 1:
            return True
        if self.is_weights and self.rolling and not self.unroll:
            return self.stages > 1
        return self.stages == 2 and not self.uses_dot and (self.rolling or self.is_weights)

    @property
    def pipeline_stages(self) -> int:
        return 1 if self.prefetches else self.stages

    @property
    def skips(self) -> bool:
        """Whether a step branches round the products of rows that lie outside its band."""
        pays = self.is_weights or self.band_steps <= _SKIPPED_BAND * self.step.lifetime
        return pays and not self.uses_dot and self.step.lifetime in _SKIPPED_LIFETIMES

    @property
    def bands(self) -> int:
        return ceil_div(self.full_steps, self.band_steps)

    @property
    def strips(self) -> int:
        return ceil_div(self.problem.tensor(self.target).size("W"), self.columns.targets)

    @property
    def positions(self) -> int:
        depth = self.problem.tensor(self.target).size("D")
        return prod((self.problem.batch, depth, self.bands, self.strips))

    @property
    def position_blocks(self) -> int:
        return ceil_div(self.positions, self.block_p * self.fold)

    @cached_property
    def fold(self) -> int:
        """The strips whose channels, laid end to end, fill a whole number of blocks.

        So no lane is idle, and a block may be as wide as a cache line whatever the channels.
        """
        if self.uses_dot:
            return 1
        whole = self.block_c // gcd(self.total_channels(self.target), self.block_c)
        return min(whole, ceil_div(self.positions, self.block_p))

    @property
    def splits(self) -> int:
        """The partial filters of backward weights."""
        return self.position_blocks * self.fold if self.is_weights else 1

    @property
    def widest_group(self) -> int:
        return max(self.problem.group_in_channels, self.problem.group_out_channels)

    @property
    def dot_width(self) -> int:
        """The narrowest product that holds a group multiplies the fewest zeros."""
        return max(next_power_of_2(self.widest_group), SMALLEST_DOT)

    @property
    def dots(self) -> int:
        return self.block_c // self.dot_width if self.uses_dot else 1

    def block_channels(self, role: Role) -> int:
        """The lanes of a block that carry a channel."""
        if not self.uses_dot:
            return self.block_c
        groups = self.dots * (self.dot_width // self.widest_group)
        return groups * self.problem.tensor(role).size("C")

    def lanes(self, role: Role) -> int:
        lanes = next_power_of_2(self.block_channels(role))
        return max(lanes, self.dots * SMALLEST_DOT) if self.uses_dot else lanes

    def total_channels(self, role: Role) -> int:
        """Without a dot, there is a lane for each of the target's channels in either image."""
        tensor = self.problem.tensor(role if self.uses_dot else self.target)
        return self.problem.groups * tensor.size("C")

    @property
    def makes_false_nans(self) -> bool:
        """Whether x or y meets zeros that are no terms: another group's, or y's beyond a strip."""
        if not self.is_weights:
            return self.uses_dot and self.dot_width >= 2 * self.widest_group
        height, width = self.problem.axes[-2:]
        band_rows = self.band_steps * self.step.targets
        overhangs = width.out % self.strip > 0 or height.out % band_rows > 0
        return overhangs or (self.step.lifetime > 1 and not self.skips)

    @property
    def channel_blocks(self) -> int:
        channels = self.fold * self.total_channels(self.target)
        return ceil_div(channels, self.block_channels(self.target))

    @property
    def programs(self) -> int:
        return self.position_blocks * self.channel_blocks * (self.passes if self.is_weights else 1)
