"""From a config to the constants of a kernel, or to the reason why there is none."""

from dataclasses import dataclass
from math import gcd

from convtune.core.problem import Direction, Problem, Tensor
from convtune.core.target import Target
from convtune.solvers.shared.arithmetic import round_up
from convtune.solvers.shared.epilogue import Epilogue
from convtune.solvers.shared.occupancy import register_allowance, resident_blocks
from convtune.solvers.stem.plan import (
    CHUNK_WIDTHS,
    LOAD_WIDTH,
    WARPS,
    WEIGHTS_BLOCK_N,
    Patch,
    Plan,
    Strides,
)

FORWARD_STAGES = 2
_MAX_REGISTERS = 248


@dataclass(frozen=True)
class StemConfig:
    """A config, typed."""

    block_n: int
    """The filters that one program takes."""
    occupancy: int
    """The programs that share a multiprocessor. They hide each other's waits."""
    waves: int
    """How many times the grid fills the card."""
    stages: int
    """The rows of y that backward weights holds in shared memory."""

    @property
    def registers(self) -> int:
        """What a thread may have."""
        return min(register_allowance(WARPS * self.occupancy), _MAX_REGISTERS)


def why_cannot_build(problem: Problem, config: StemConfig, target: Target) -> str | None:
    plan = make_plan(problem, config, target)
    if not plan.is_weights and config.stages != FORWARD_STAGES:
        return f"forward needs stages={FORWARD_STAGES}"
    if plan.is_weights and config.block_n != WEIGHTS_BLOCK_N:
        return f"backward weights needs block_n={WEIGHTS_BLOCK_N}"
    if plan.is_weights and plan.y_vector < 2:
        return "backward weights copies y in pairs, along its channels or its rows"
    if plan.registers > config.registers:
        return f"a thread would need about {plan.registers} registers, and has {config.registers}"
    if resident_blocks(WARPS, config.registers, plan.shared_bytes, target)[0] < config.occupancy:
        return f"{config.occupancy} programs of {plan.shared_bytes:,} bytes overfill shared memory"
    return None


def make_plan(problem: Problem, config: StemConfig, target: Target) -> Plan:
    patch = lay_out_patch(problem)
    assert patch, "the solver declines such a problem"
    height, width = problem.axes
    return Plan(
        is_weights=problem.direction is Direction.WRW,
        batch=problem.batch,
        filters=problem.out_channels,
        height=height,
        width=width,
        x=_strides(problem.x),
        w=_strides(problem.w),
        y=_strides(problem.y),
        w_numel=problem.w.numel,
        patch=patch,
        block_n=config.block_n,
        stages=config.stages,
        max_programs=config.waves * config.occupancy * target.compute_units,
        operands=Epilogue.of(problem).operands,
        takes_moments="stats" in problem.epilogue,
    )


def lay_out_patch(problem: Problem) -> Patch | None:
    """None if no row of x is a stretch of memory."""
    x, channels, (height, width) = problem.x, problem.in_channels, problem.axes
    if x.stride("W") == 1:
        planes, pixel_elements = channels, 1
    elif (x.stride("C"), x.stride("W")) == (1, channels):
        planes, pixel_elements = 1, channels
    else:
        return None
    vector = gcd(2, width.stride * pixel_elements, width.size * pixel_elements)
    lead = width.pad_before * pixel_elements % vector
    read = round_up(lead + width.filter * pixel_elements, vector)
    rows = min(height.stride, height.filter)
    # If no load straddles two runs, a thread's addresses differ by constants and need no registers.
    run = round_up(read, LOAD_WIDTH)
    if rows * planes * run > round_up(rows * planes * read, min(CHUNK_WIDTHS)):
        run = read
    return Patch(rows, planes, pixel_elements, lead, read, run)


def _strides(tensor: Tensor) -> Strides:
    """An axis of one element gets 0: its own stride could hide an alignment from the compiler."""
    return Strides(*(tensor.stride(letter) if tensor.size(letter) > 1 else 0 for letter in "NCHW"))
