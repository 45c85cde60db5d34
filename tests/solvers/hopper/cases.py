"""Small random problems, each with a config that exercises a chosen feature."""

import random
from dataclasses import replace

from convtune.core.dtypes import DType
from convtune.core.errors import InputError
from convtune.core.problem import Axis, Direction, Problem
from convtune.core.target import OFFLINE_TARGETS
from convtune.solvers.base import why_rejected
from convtune.solvers.hopper.solver import HopperSolver

SOLVER = HopperSolver()
H200 = OFFLINE_TARGETS["sm_90"]
# Few units, so that each program goes round its rings and takes several jobs.
TARGET = replace(H200, compute_units=3)
PLAIN = {name: values[0] for name, values in SOLVER.space.items()} | {"block_k": 64}


def random_problem(choose, direction):
    rank = choose([2, 2, 2, 3])
    axes = tuple(
        Axis(
            size=choose([1, 4, 7, 10] if rank == 2 else [1, 3, 4]),
            filter=choose([1, 1, 2, 3, 3]),
            stride=choose([1, 1, 1, 2, 2, 3, 9] if rank == 2 else [1, 1, 2]),
            dilation=choose([1, 1, 1, 2, 3]),
            pad_before=choose([0, 0, 1, 3]),
            pad_after=choose([0, 0, 1, 2]),
        )
        for _ in range(rank)
    )
    spatial = "DHW"[-rank:]
    activations = [f"N{spatial}GC", f"N{spatial}GC", f"NGC{spatial}", f"GC{spatial}N"]
    groups = choose([1, 1, 1, 2])
    dtype = choose([DType.FP16, DType.BF16])
    return Problem(
        direction,
        choose([1, 2, 5, 33]),
        groups * choose([1, 3, 8, 20, 64, 72, 112]),
        groups * choose([3, 16, 20, 72, 112]),
        axes,
        groups,
        *[dtype] * 3,
        x_layout=choose(activations),
        w_layout=choose([f"GN{spatial}C", f"GNC{spatial}", f"{spatial}CGN"]),
        y_layout=choose(activations),
    )


def channels_first_problem(choose, direction):
    """No tap moves along its rows, which fill most of their boxes."""
    problem = random_problem(choose, direction)
    layouts = [f"NGC{problem.spatial}", f"GCN{problem.spatial}"]
    slower = choose([problem.axes[:-1], (Axis(2, 1),) * len(problem.axes[:-1])])
    return replace(
        problem,
        batch=min(problem.batch, 3),
        axes=(*slower, Axis(choose([48, 64, 104]), 1)),
        x_layout=choose(layouts),
        y_layout=choose(layouts),
    )


def random_case(seed, direction, wanted, **changes):
    """A problem and a valid config that has the wanted values, whether or not it is fast."""
    choose = random.Random(f"{seed} {direction} {wanted}").choice
    wanted = dict(wanted)
    draw = channels_first_problem if wanted.pop("channels_first", False) else random_problem
    while True:
        try:
            problem = replace(draw(choose, direction), **changes)
        except InputError:
            continue
        for _ in range(20):
            config = {name: choose(values) for name, values in SOLVER.space.items()}
            config |= {"splits": 1, "stages": choose([2, 3]), "block_k": choose([32, 64])}
            config |= {"cluster": False, "dynamic": False, "im2col": False, "patch": False}
            config |= {"stream_k": False}
            config |= wanted
            if not why_rejected(SOLVER, problem, config, TARGET):
                if SOLVER.why_not_applicable(problem, TARGET):
                    break
                return problem, config


EVERY_DIRECTION = [{}, {"ping_pong": True}, {"warpgroups": 3}, {"splits": 2}, {"splits": 3}]
EVERY_DIRECTION += [{"cluster": True, "splits": 2}, {"block_n": 160}, {"dynamic": True}]
EVERY_DIRECTION += [{"block_n": 48}, {"block_n": 64, "slabs": 3}, {"block_n": 64, "slabs": 4}]
EVERY_DIRECTION += [{"im2col": True}, {"im2col": True, "splits": 2}]
STREAM_K = [{}, {"ping_pong": True}, {"halo": True}, {"block_n": 64, "slabs": 2}, {"block_n": 160}]
EVERY_DIRECTION += [wanted | {"stream_k": True} for wanted in STREAM_K]
DATA = [{"halo": True}, {"resident": True}, {"halo": True, "resident": True}, {"block_k": 16}]
DATA += [{"block_n": 64, "slabs": 2, "halo": True}]
DATA += [{"cluster": True, "splits": 5, "block_k": 16}]
DATA += [{"dynamic": True, "resident": True, "ping_pong": True, "block_n": 32}]
PATCH = {"halo": True, "patch": True}
DATA += [PATCH, PATCH | {"block_n": 64, "slabs": 4}, PATCH | {"resident": True, "block_k": 16}]
WEIGHTS = [{"halo": True}, {"halo": True, "splits": 2}, {"splits": 20}]
WEIGHTS += [{"cluster": True, "splits": 7}, {"block_n": 64, "halo": True}]
IN_PLACE = [{}, {"halo": True}, {"block_n": 64, "slabs": 3}, {"block_n": 160, "ping_pong": True}]
IN_PLACE += [{"splits": 2}, {"splits": 2, "cluster": True}]
EVERY_DIRECTION += [wanted | {"channels_first": True, "fold": "none"} for wanted in IN_PLACE]
FOLDED = [{"fold": "width"}, {"fold": "rows"}]
FEATURES = [
    *((Direction.FWD, wanted) for wanted in EVERY_DIRECTION + DATA + FOLDED),
    *((Direction.BWD, wanted) for wanted in EVERY_DIRECTION + DATA),
    *((Direction.WRW, wanted) for wanted in EVERY_DIRECTION + WEIGHTS + FOLDED),
]
