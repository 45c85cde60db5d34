"""Small random channels-first problems, each with a valid config that has some wanted values."""

import random
from dataclasses import replace

from convtune.core.dtypes import DType
from convtune.core.errors import InputError
from convtune.core.problem import Axis, Direction, Problem
from convtune.solvers.base import why_rejected
from convtune.solvers.planar.solver import PlanarSolver
from tests.solvers.hopper.cases import TARGET

SOLVER = PlanarSolver()
LAYER = "convfp16 -n 64 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1"
POINTWISE = "convbfp16 -n 32 -c 512 -H 28 -W 28 -k 128 -y 1 -x 1"


def random_axis(choose, sizes, is_pointwise):
    if is_pointwise:
        return Axis(choose(sizes), 1)
    return Axis(
        size=choose(sizes),
        filter=choose([1, 2, 3, 3]),
        stride=choose([1, 1, 1, 2, 3]),
        dilation=choose([1, 1, 2, 3]),
        pad_before=choose([0, 1, 1, 4]),
        pad_after=choose([0, 1, 1, 3]),
    )


def random_problem(choose, direction, is_pointwise):
    spatial = choose(["HW", "HW", "HW", "DHW"])
    sizes = [1, 4, 7, 10] if spatial == "HW" else [1, 3, 4]
    activations = [f"NGC{spatial}", f"NGC{spatial}", f"CGN{spatial}"]
    groups = choose([1, 1, 1, 2])
    return Problem(
        direction,
        choose([1, 2, 5, 11]),
        groups * choose([9, 20, 64, 72, 136]),
        groups * choose([9, 16, 20, 72]),
        tuple(random_axis(choose, sizes, is_pointwise) for _ in spatial),
        groups,
        *[choose([DType.FP16, DType.BF16])] * 3,
        x_layout=choose(activations),
        w_layout=choose([f"GN{spatial}C", f"GNC{spatial}"]),
        y_layout=choose(activations),
    )


def random_case(seed, direction, is_pointwise, wanted, **changes):
    choose = random.Random(f"{seed} {direction} {wanted}").choice
    while True:
        try:
            problem = replace(random_problem(choose, direction, is_pointwise), **changes)
        except InputError:
            continue
        for _ in range(20):
            config = {name: choose(values) for name, values in SOLVER.space.items()}
            steps = choose([1, 2, 3, problem.taps])
            config |= {"splits": 1, "stages": choose([2, 3]), "steps": steps} | wanted
            if not why_rejected(SOLVER, problem, config, TARGET):
                if SOLVER.why_not_applicable(problem, TARGET):
                    break
                return problem, config


_EVERY_DIRECTION = [{"warpgroups": 3}, {"ping_pong": True}, {"splits": 2}]
FEATURES = [
    (direction, is_pointwise, wanted)
    for direction in Direction
    for is_pointwise in (False, True)
    for wanted in [*_EVERY_DIRECTION, {"resident": direction is not Direction.WRW}]
]
