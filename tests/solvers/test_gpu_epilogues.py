"""The GPU solvers' epilogues against torch's own steps, in the interpreter and the simulator."""

from dataclasses import replace

import numpy as np
import pytest

from convtune.core.dtypes import DType
from convtune.core.epilogue import ACTIVATIONS
from convtune.core.problem import Direction
from convtune.solvers.base import why_declined, why_rejected
from tests.solvers.banded import cases as banded_cases
from tests.solvers.hopper import cases as hopper_cases
from tests.solvers.stem import cases as stem_cases
from tests.support.fused_results import check, drawn
from tests.support.gpu_solvers import (
    BANDED,
    BF16X6,
    DEPTHWISE,
    HOPPER,
    IGEMM,
    PLAIN_HOPPER,
    SMALL_GROUPS,
    STEM,
    STRIPS,
    TILE,
    UNPACKED,
    strided_gradient,
)
from tests.support.interpreting import layer

EVERY_OPERAND = ("scale", "bias", "add", "leaky_relu:0.5", "stats")


ODD = {"x_layout": "CHGWN", "y_layout": "WCNHG"}
PORTABLE = {
    "igemm": (IGEMM, layer("fwd", 2, (6, 42), 5, 3, groups=2), UNPACKED),
    "igemm, split": (IGEMM, layer("fwd", 2, (6, 10), 4, 3, groups=2), UNPACKED | {"split_k": 2}),
    "igemm, split, any layout": (
        IGEMM,
        layer("bwd", 2, (6, 8), 4, 3, groups=2, **ODD),
        UNPACKED | {"split_k": 2},
    ),
    "igemm, phases in one tile": (IGEMM, strided_gradient((6, 4), groups=2), UNPACKED),
    "igemm, phases with no tap": (IGEMM, strided_gradient((9, 4), 1, layout="NCHW"), UNPACKED),
    "igemm, one channel": (IGEMM, layer("fwd", 1, (2, 1), 3, 1), UNPACKED),
    "igemm, one pixel": (IGEMM, layer("fwd", 1, (2, 3), 1, 1, dtype="bf16"), UNPACKED),
    "bf16x6": (BF16X6, layer("fwd", 1, (4, 5), 4, 3, dtype="fp32"), TILE),
    "bf16x6, split": (BF16X6, layer("bwd", 1, (5, 4), 4, 3, dtype="fp32"), TILE | {"split_k": 2}),
    "depthwise": (DEPTHWISE, layer("fwd", 1, (5, 10), 5, 3, groups=5), STRIPS | {"rolling": 1}),
    "depthwise, data": (DEPTHWISE, strided_gradient((5, 5), groups=5), STRIPS | {"rolling": 1}),
    "depthwise, row by row": (
        DEPTHWISE,
        strided_gradient((5, 10), groups=5, layout="NCHW"),
        STRIPS | {"rolling": 0},
    ),
    "small_groups": (SMALL_GROUPS, layer("fwd", 1, (6, 9), 4, 3, groups=3), STRIPS),
}


@pytest.mark.parametrize("name", PORTABLE)
def test_the_portable_solvers_apply_every_operand(name):
    solver, problem, fields = PORTABLE[name]
    check(solver, replace(problem, epilogue=EVERY_OPERAND, bias_type=DType.FP32), fields)


@pytest.mark.parametrize("kind", banded_cases.CHANNELS)
def test_banded_applies_every_operand(kind):
    check(BANDED, *banded_cases.random_case(0, kind, Direction.FWD, EVERY_OPERAND))


@pytest.mark.parametrize(
    ("direction", "wanted"),
    [each for each in hopper_cases.FEATURES if each[0] is not Direction.WRW],
    ids=str,
)
def test_hopper_applies_every_operand(direction, wanted):
    problem, config = hopper_cases.random_case(0, direction, wanted, epilogue=EVERY_OPERAND[:-1])
    check(HOPPER, problem, config)


@pytest.mark.parametrize("store_buffers", [1, 2])
@pytest.mark.parametrize("epilogue", [("relu", "stats"), ("bias",), ("add", "scale")], ids=str)
def test_hopper_takes_job_after_job(epilogue, store_buffers):
    problem = layer("fwd", 3, (16, 136), 12, 1, epilogue=epilogue)
    fields = PLAIN_HOPPER | {"slabs": 2, "block_n": 128, "store_buffers": store_buffers}
    check(HOPPER, problem, fields)


@pytest.mark.parametrize(
    ("direction", "wanted"),
    [
        (direction, wanted)
        for direction, wanted in hopper_cases.FEATURES
        if direction is not Direction.WRW and "dynamic" not in wanted
    ],
    ids=str,
)
def test_hopper_counts_each_pixel_once_in_the_statistics(direction, wanted):
    check(HOPPER, *hopper_cases.random_case(1, direction, wanted, epilogue=("bias", "stats")))


@pytest.mark.parametrize(
    ("fields", "launches"),
    [
        ({}, ["kernel", "combine_moments"]),
        ({"splits": 2}, ["kernel", "sum_partials", "sum_moments", "combine_moments"]),
    ],
)
def test_hopper_reads_the_result_again_only_if_it_stored_no_final_values(fields, launches):
    problem = layer("fwd", 2, (128, 64), 8, 1, epilogue=("stats",))
    kernel = HOPPER.kernel(
        problem,
        HOPPER.default_config(problem, hopper_cases.H200) | PLAIN_HOPPER | fields,
        hopper_cases.H200,
    )
    assert [launch.name for launch in kernel.launches] == launches


@pytest.mark.parametrize("seed", range(3))
def test_stem_applies_every_operand(seed):
    problem, _ = stem_cases.random_case(seed, Direction.FWD)
    check(STEM, replace(problem, epilogue=EVERY_OPERAND), {})


def test_integers_stay_exact_beyond_what_fp32_holds():
    problem = layer("fwd", 1, (4, 4), 3, 1, dtype="i8", epilogue=("bias", "add", "relu"))
    check(IGEMM, problem, {}, drawn(problem) | {"bias": np.full(4, 2.0**30 + 1)})


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_torchs_from_end_to_end_of_the_range(activation):
    x = np.concatenate(
        [np.linspace(-9, 9, 55), [np.nan, 0, 100, -100, 1e20, -1e20, 1e-40, 1e37, -1e37]]
    )
    step = "leaky_relu:0.3" if activation == "leaky_relu" else activation
    problem = layer("fwd", 1, (1, 1), 8, 1, dtype="fp32", epilogue=(step,))
    operands = {"x": x.astype(np.float32).astype(float), "w": np.ones(1)}
    check(IGEMM, problem, UNPACKED, operands, tolerance=5e-7)


@pytest.mark.parametrize(
    ("solver", "problem", "fields"),
    [
        (SMALL_GROUPS, layer("fwd", 1, (8, 8), 4, 3, groups=4), STRIPS),
        (HOPPER, layer("fwd", 1, (3, 16), 9, 3, 2), PLAIN_HOPPER | {"fold": "rows"}),
    ],
)
def test_a_repaired_output_gets_its_epilogue(solver, problem, fields):
    problem = replace(problem, epilogue=("bias", "add", "relu"))
    operands = {name: abs(values) for name, values in drawn(problem).items()}
    operands["x"][len(operands["x"]) // 2 + 1] = -np.inf
    check(solver, problem, fields, operands)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_the_variance_survives_a_mean_of_ten_thousand_deviations(layout):
    problem = layer(
        "fwd", 3, (1, 70), 9, 1, dtype="fp32", layout=layout, epilogue=("bias", "stats")
    )
    check(IGEMM, problem, {}, drawn(problem) | {"bias": np.full(70, 40_000.0)})


@pytest.mark.parametrize(("solver", "channels"), [(HOPPER, 16), (STEM, 3)])
def test_fused_statistics_survive_a_mean_of_hundreds_of_deviations(solver, channels):
    problem = layer("fwd", 5, (channels, 24), 13, 1, epilogue=("bias", "stats"))
    operands = drawn(problem) | {"bias": np.full(24, 1900.0)}
    operands["w"] = np.sign(operands["w"])
    check(solver, problem, {}, operands)


@pytest.mark.parametrize("solver", [IGEMM, HOPPER, STEM])
def test_a_fused_problem_has_a_valid_default(solver):
    problem = layer("fwd", 32, (3, 64), 224, 7, 2, epilogue=EVERY_OPERAND)
    assert why_declined(solver, problem, hopper_cases.H200) is None
    config = solver.default_config(problem, hopper_cases.H200)
    assert why_rejected(solver, problem, config, hopper_cases.H200) is None
