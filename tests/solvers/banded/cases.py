"""Small random layers of each kind of matrix, each with a valid config."""

import random

from convtune.core.dtypes import DType
from convtune.core.errors import InputError
from convtune.core.problem import Axis, Direction, Problem
from convtune.solvers.base import why_declined, why_rejected
from convtune.solvers.depthwise.banded.solver import BandedSolver
from tests.solvers.hopper.cases import TARGET

SOLVER = BandedSolver()
# Groups, and the channels that each reads and writes.
CHANNELS = {
    "toeplitz": [(8, 1, 1), (24, 1, 1), (40, 1, 1), (64, 1, 1)],
    "block-diagonal": [(12, 2, 2), (6, 4, 8), (5, 8, 8), (3, 16, 8), (3, 24, 24), (1, 16, 32)],
    "few targets": [(1, 8, 1), (1, 40, 3), (1, 64, 8), (1, 136, 4), (1, 48, 13)],
}
KINDS = [
    (kind, direction)
    for kind in CHANNELS
    for direction in Direction
    if (kind, direction) != ("few targets", Direction.WRW)
]


def random_problem(choose, kind, direction, epilogue):
    axes = tuple(
        Axis(
            size=choose([1, 4, 7, 12, 19]),
            filter=choose([1, 3, 4, 5, 5, 7] if kind == "toeplitz" else [1, 2, 3, 3, 4]),
            stride=choose([1, 1, 1, 2, 2, 3]),
            dilation=choose([1, 1, 1, 2]),
            pad_before=choose([0, 1, 1, 3, 5]),
            pad_after=choose([0, 1, 3]),
        )
        for _ in range(2)
    )
    groups, *widths = choose(CHANNELS[kind])
    layouts = ["NHWGC", "NHWGC", "HNWGC"]
    source = choose(layouts)
    target = choose([*layouts, "NGCHW"] if kind == "few targets" else layouts)
    order = -1 if direction is Direction.BWD else 1
    x_layout, y_layout = (source, target)[::order]
    return Problem(
        direction,
        choose([1, 2, 5]),
        *(groups * width for width in widths[::order]),
        axes,
        groups,
        *[choose([DType.FP16, DType.BF16])] * 3,
        x_layout=x_layout,
        w_layout=choose(["GNHWC", "GNCHW", "HWCGN"]),
        y_layout=y_layout,
        epilogue=epilogue,
    )


def random_case(seed, kind, direction, epilogue=()):
    choose = random.Random(f"{seed} {kind} {direction}").choice
    while True:
        try:
            problem = random_problem(choose, kind, direction, epilogue)
        except InputError:
            continue
        if why_declined(SOLVER, problem, TARGET):
            continue
        while True:
            config = {name: choose(values) for name, values in SOLVER.space.items()}
            config["rows"] = choose([1, 2, 5, 11, 40])
            if not why_rejected(SOLVER, problem, config, TARGET):
                return problem, config
