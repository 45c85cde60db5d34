"""Runs random problems with random valid configs on every solver of a device, validating each.

    scripts/convtune --version && .venv/bin/python scripts/sweep.py --count 2000 --seed 1

Each case gets every check of `convtune run`, with a short soak. The checks keep a core busier than
the card, so several processes share it. A failure prints its repro line, and the exit code is 1.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from convtune.config.settings import Settings
from convtune.core.case import Case, Config
from convtune.core.dtypes import DType
from convtune.core.epilogue import ACTIVATIONS, INTEGER_STEPS
from convtune.core.errors import InputError
from convtune.core.problem import Axis, Direction, Math, Problem
from convtune.core.target import Target
from convtune.core.trial import Status, Trial
from convtune.formats import write_config
from convtune.solvers.base import Solver, why_declined, why_rejected
from convtune.solvers.registry import Registry
from convtune.tuning.context import Observer
from convtune.tuning.session import Session

_CHANNELS = (1, 2, 3, 4, 5, 8, 13, 16, 24, 32, 40, 58, 64, 72, 96, 128, 136, 200, 256)
_MAX_FLOPS = 2e9
_DRAWS = 2000
_POINTWISE_SHARE, _ALIGNED_ROWS_SHARE = 0.15, 0.15
"""Solvers have paths of their own for those, and chance would hardly draw one."""
_CORES = len(os.sched_getaffinity(0))
_SPAWN = multiprocessing.get_context("spawn")
_MAX_TAPS = 64
"""The reference takes a few launches for each."""
_TYPES = ("fp16", "fp16", "bf16", "fp32", "i8", "fp8", "bf8")
_FLOAT8_RESULTS = (DType.FP8, DType.FP8, DType.BF8, DType.FP16, DType.BF16, DType.FP32)


def random_types(rng: random.Random, dtype: DType, direction: Direction) -> list[DType]:
    """Those of x, w and y. With an 8-bit float, one factor may be the other kind."""
    if not dtype.is_float8:
        return [dtype, dtype, DType.I32 if dtype is DType.I8 else dtype]
    types = rng.sample([dtype, rng.choice([dtype, DType.FP8, DType.BF8])], 2)
    place = [Direction.BWD, Direction.WRW, Direction.FWD].index(direction)
    types.insert(place, rng.choice(_FLOAT8_RESULTS))
    return types


def random_problem(rng: random.Random, types: Sequence[str] = _TYPES) -> Problem:
    """Raises InputError where the draw is impossible."""
    spatial = rng.choice(["HW", "HW", "HW", "DHW"])
    axes = []
    for letter in spatial:
        padding = rng.choice([0, 0, 1, 1, 2, 3, 5])
        axes.append(
            Axis(
                size=rng.randint(1, 6 if letter == "D" else rng.choice([4, 20, 70])),
                filter=rng.choice([1, 1, 2, 3, 3, 3, 4, 5, 7]),
                stride=rng.choice([1, 1, 1, 2, 2, 3, 4]),
                dilation=rng.choice([1, 1, 1, 2, 3]),
                pad_before=padding,
                pad_after=rng.choice([padding, padding, rng.randint(0, 3)]),
            )
        )
    if rng.random() < _POINTWISE_SHARE:
        axes = [Axis(axis.size, 1) for axis in axes]
    if rng.random() < _ALIGNED_ROWS_SHARE:
        axes[-1] = Axis(8 * rng.randint(6, 25), 1)
    groups = rng.choice([1, 1, 1, 1, 2, 3, 8, 32, 50])
    channels = _CHANNELS[: 8 if groups > 3 else None]
    inputs = rng.choice([1, rng.choice(channels)]) if groups > 3 else rng.choice(channels)
    outputs = rng.choice([inputs, rng.choice(channels)])
    dtype = DType(rng.choice(types))
    direction = Direction.FWD if dtype is DType.I8 else rng.choice(list(Direction))
    last = (f"N{spatial}GC", f"GN{spatial}C", f"N{spatial}GC")
    first = (f"NGC{spatial}", f"GNC{spatial}", f"NGC{spatial}")
    shuffled = tuple("".join(rng.sample(layout, len(layout))) for layout in first)
    return Problem(
        direction,
        rng.choice([1, 2, 3, 7, 16, 33, 130]),
        groups * inputs,
        groups * outputs,
        tuple(axes),
        groups,
        *random_types(rng, dtype, direction),
        *rng.choice([last, last, first, shuffled]),
        rng.choice(list(Math)),
    )


def with_random_epilogue(rng: random.Random, problem: Problem) -> Problem:
    if problem.x_type.is_integer:
        return replace(problem, epilogue=tuple(rng.sample(INTEGER_STEPS, rng.randint(1, 3))))
    steps = [step for step in ("scale", "bias", "add") if rng.random() < 0.6]
    steps.append(rng.choice(("relu", *ACTIVATIONS)).replace("leaky_relu", "leaky_relu:0.1"))
    if rng.random() < 0.25:
        rng.shuffle(steps)
    if rng.random() < 0.25:
        steps[-1] = "stats"
    return replace(problem, epilogue=tuple(steps), bias_type=rng.choice([None, DType.FP32]))


def random_config(rng: random.Random, solver: Solver, problem: Problem, target: Target) -> Config:
    """One that a search could try, in half the draws with parameters changed as a user might."""
    config = dict(rng.choice(list(itertools.islice(solver.configs(problem, target), _DRAWS))))
    for name in rng.sample(list(solver.space), rng.choice([0, min(3, len(solver.space))])):
        values = solver.space[name]
        if not isinstance(values, range):
            # Tiles many times larger spill their registers, and take a minute to compile.
            place = values.index(config[name])
            values = values[max(place - 1, 0) : place + 2]
        changed = {**config, name: rng.choice(values)}
        config = config if why_rejected(solver, problem, changed, target) else changed
    return config


def random_cases(
    solver_name: str,
    seed: str,
    count: int,
    fused_share: float,
    types: Sequence[str],
    target: Target,
) -> list[Case]:
    """Configs of one problem, which share its data and its reference."""
    rng, solver = random.Random(seed), Registry().named(solver_name)
    is_fused = rng.random() < fused_share
    for _ in range(_DRAWS):
        try:
            problem = random_problem(rng, types)
        except InputError:
            continue
        if is_fused:
            problem = with_random_epilogue(rng, problem)
        is_small = max(problem.useful_flops, 200 * problem.nbytes) < _MAX_FLOPS
        if is_small and problem.taps <= _MAX_TAPS and not why_declined(solver, problem, target):
            data_seed = rng.randrange(100)
            configs = (random_config(rng, solver, problem, target) for _ in range(10 * count))
            distinct = list(dict.fromkeys(map(write_config, configs)))[:count]
            return [Case(problem, solver.name, config, data_seed) for config in distinct]
    return []


class Counting(Observer):
    """Counts trials as they end, so that a sweep that is cut short still reports."""

    def __init__(self, deadline: float) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self._deadline = deadline

    def trial_ended(self, trial: Trial) -> None:
        self.counts[trial.solver, trial.status] += 1
        if time.time() > self._deadline:
            raise KeyboardInterrupt


def draw(session: Session, options: argparse.Namespace, process: int) -> list[Case]:
    """The solvers take turns. Ranking a problem's configs is slow, so every core draws."""
    registry = session.resolver.registry
    target = session.client(Case(Problem(Direction.FWD, 1, 1, 1, (Axis(1, 1),) * 2))).target
    names = options.solver or [each.name for each in registry if each.runs_on(target.kind)]
    count = len(range(process, options.count, options.processes))
    # Some problems have fewer configs than are asked for.
    seeds = [
        f"{options.seed}/{process}/{n}" for n in range(math.ceil(1.2 * count / options.configs))
    ]
    with ProcessPoolExecutor(session.settings.jobs, _SPAWN) as pool:
        of_problem = partial(
            random_cases,
            count=options.configs,
            fused_share=options.fused,
            types=options.type or _TYPES,
            target=target,
        )
        drawn = pool.map(of_problem, itertools.cycle(names), seeds)
        return list(itertools.chain.from_iterable(drawn))[:count]


def sweep(options: argparse.Namespace, deadline: float, process: int) -> Counter[tuple[str, str]]:
    """One process's share. Counts the trials of each solver and status."""
    jobs = math.ceil(_CORES / options.processes)
    settings = Settings.resolve(device=options.device, soak=options.soak, jobs=jobs)
    counting = Counting(deadline)
    with suppress(KeyboardInterrupt), Session(settings, counting) as session:
        for result in session.run(draw(session, options, process)).problems:
            if not result.trials:
                print(f"{result.problem}: {result.reason}")
                counting.counts["any solver", "not run"] += 1
    return counting.counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--configs", type=int, default=4, help="for each problem")
    parser.add_argument("--fused", type=float, default=0.4, help="the share with an epilogue")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--solver", action="append", help="repeat a name to give it more turns")
    parser.add_argument(
        "--type",
        action="append",
        choices=sorted(set(_TYPES)),
        help="of the factors; repeat it for several",
    )
    parser.add_argument("--soak", default="8", help="as for `convtune run`")
    parser.add_argument("--seconds", type=float, default=math.inf, help="then stop, and report")
    parser.add_argument("--processes", type=int, default=math.ceil(_CORES / 4))
    options = parser.parse_args()
    start = time.time()
    with ProcessPoolExecutor(options.processes, _SPAWN) as pool:
        share = partial(sweep, options, start + options.seconds)
        counts = sum(pool.map(share, range(options.processes)), Counter())
    for (solver, status), count in sorted(counts.items()):
        print(f"{solver} {status} {count}")
    print(f"{counts.total()} cases in {time.time() - start:.0f} s")
    return 0 if {status for _, status in counts} - {Status.INVALID} == {Status.PASS} else 1


if __name__ == "__main__":
    sys.exit(main())
