"""The kernels' results on integer data: in a simulator, and on a card if there is one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from convtune.core.dtypes import DType
from convtune.core.problem import Axis, Direction
from convtune.solvers.hopper.plan import COUNTER_BYTES, FLAG_BYTES
from convtune.solvers.hopper.planning import HopperConfig, make_plan
from tests.solvers.hopper.cases import FEATURES, PLAIN, SOLVER, TARGET, random_case
from tests.support.validating import small_problem

pytest.importorskip("triton")

from tests.support.gluon_results import check_exact, in_simulator, on_card
from tests.support.gluon_simulator_block import ThreadBlock
from tests.support.gluon_simulator_memory import SimulationError

check = partial(check_exact, SOLVER)

CHANNELS_LAST = {"x_layout": "NHWGC", "w_layout": "GNHWC", "y_layout": "NHWGC"}


@pytest.mark.parametrize(("direction", "wanted"), FEATURES, ids=str)
def test_random_configs_are_exact_in_the_simulator(direction, wanted):
    for seed in range(4):
        check(*random_case(seed, direction, wanted), seed)


@pytest.mark.hopper
@pytest.mark.parametrize(("direction", "wanted"), FEATURES, ids=str)
def test_random_configs_are_exact_on_the_card(direction, wanted):
    for seed in range(4):
        check(*random_case(seed, direction, wanted), seed, on_card)


def test_a_dynamic_schedule_starts_from_whatever_its_counter_held():
    counters = np.zeros(COUNTER_BYTES, np.int8)

    def sharing_counters(kernel, buffers, seed):
        in_simulator(kernel, buffers | {"counters": counters}, seed)

    def run(batch):
        problem = small_problem(DType.FP16, **CHANNELS_LAST, batch=batch, axes=(Axis(8, 1),) * 2)
        config = SOLVER.default_config(problem, TARGET) | {"slabs": 1, "warpgroups": 1}
        check(problem, config | {"ping_pong": False, "dynamic": True}, run=sharing_counters)
        return counters.view(np.int64)[0]

    end = run(12)
    assert run(20) == run(13) == end
    for garbage in (-1, end - 1, end + 100):
        counters.view(np.int64)[0] = garbage
        assert run(14) == end


@pytest.mark.parametrize("run", [in_simulator, pytest.param(on_card, marks=pytest.mark.hopper)])
@pytest.mark.parametrize("tiles", [3, 7, 9, 11, 18, 29])
def test_stream_k_shares_out_any_last_round_and_lowers_its_flags(tiles, run):
    sizes = {"batch": tiles, "in_channels": 512, "out_channels": 16, "axes": (Axis(8, 1),) * 2}
    problem = small_problem(DType.FP16, **CHANNELS_LAST | sizes)
    config = PLAIN | {"block_k": 32, "stream_k": True}
    target = replace(TARGET, compute_units=10)
    plan = make_plan(problem, HopperConfig(**config), target)
    handover = np.full((tiles % 10, plan.handover_bytes), -1, np.int8)

    def keeping_handover(kernel, buffers, seed):
        run(kernel, buffers | {"handover": handover.reshape(-1)}, seed)

    check(problem, config, run=keeping_handover, target=target)
    assert not handover[:, :8].any()
    sums = handover[:, FLAG_BYTES:].view(np.float32)
    assert np.isfinite(sums).all()
    assert sums.any() == (plan.kept_stages < 16)


SHAPES = {
    "stem": {"in_channels": 3, "axes": (Axis(19, 7, 2, 1, 3, 3),) * 2},
    "patches": {"in_channels": 3, "axes": (Axis(32, 16, 16),) * 2},
    "one pixel": {"batch": 1, "axes": (Axis(1, 1),) * 2},
    "taps that never land": {"axes": (Axis(1, 3, 2, 1, 2, 2), Axis(1, 2, 1, 1, 1, 1))},
    "skipped pixels": {"batch": 70, "in_channels": 16, "axes": (Axis(4, 1, 2),) * 2},
    "skipped padding": {"batch": 128, "in_channels": 16, "axes": (Axis(3, 3, 1, 2, 2, 2),) * 2},
}


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("shape", SHAPES)
def test_default_configs_are_exact_in_the_simulator(shape, direction):
    problem = small_problem(DType.FP16, direction, **CHANNELS_LAST | SHAPES[shape])
    check(problem, SOLVER.default_config(problem, TARGET))


SAME, DILATED = Axis(5, 3, 1, 1, 1, 1), Axis(5, 3, 1, 3, 3, 3)
CHOSEN = {
    "weights skip their padding": ("wrw", (DILATED, DILATED), {"slabs": 2, "splits": 3}),
    "weights skip beside a halo": ("wrw", (SAME, DILATED), {"slabs": 3, "halo": True}),
    "splits outnumber a tap's boxes": ("wrw", (DILATED, Axis(1, 3, 1, 1, 1, 1)), {"splits": 3}),
    "a patch of several images": ("fwd", (SAME, SAME), {"slabs": 2, "halo": True, "patch": True}),
    "a dilated patch": ("bwd", (DILATED, DILATED), {"halo": True, "patch": True}),
    "runs cross rows and images": ("fwd", (Axis(6, 3, 2, 1, 1, 0), DILATED), {"im2col": True}),
    "teams share out empty phases": (
        "bwd",
        (Axis(5, 1, 2), Axis(6, 1, 2, 1, 1, 0)),
        {"warpgroups": 2, "ping_pong": True},
    ),
}


@pytest.mark.parametrize("run", [in_simulator, pytest.param(on_card, marks=pytest.mark.hopper)])
@pytest.mark.parametrize("name", CHOSEN)
def test_chosen_configs_are_exact(name, run):
    direction, axes, fields = CHOSEN[name]
    sizes = {"batch": 34, "in_channels": 128, "out_channels": 16, "axes": axes}
    problem = small_problem(DType.FP16, Direction(direction), **CHANNELS_LAST | sizes)
    for seed in range(3):
        check(problem, PLAIN | {"block_n": 32} | fields, seed, run)


def _lenient(name, extra):
    original = getattr(ThreadBlock, name)
    return lambda block, count, **named: original(block, count + extra(count), **named)


@pytest.mark.parametrize(
    ("name", "fault", "symptom"),
    [
        ("warpgroup_mma_wait", _lenient("warpgroup_mma_wait", bool), "not equal"),
        ("store_wait", _lenient("store_wait", bool), "not equal"),
        ("arrive", lambda *arguments, **named: None, "deadlock"),
        ("gdc_wait", lambda block: None, "previous launch"),
    ],
    ids=["early release", "early reuse of a store buffer", "no release", "no dependency wait"],
)
def test_the_simulator_notices_a_missing_wait(monkeypatch, name, fault, symptom):
    problem = replace(small_problem(**CHANNELS_LAST), batch=32, in_channels=64, out_channels=64)
    config = dict(SOLVER.default_config(problem, TARGET))
    config |= {"slabs": 2, "stages": 2, "store_buffers": 2, "halo": False, "resident": False}
    monkeypatch.setattr(ThreadBlock, name, fault)
    with pytest.raises((SimulationError, AssertionError), match=symptom):
        check(problem, config)
