"""The results of `depthwise` and `small_groups`, in the interpreter, and where they apply."""

from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from convtune.core.dtypes import DType
from convtune.core.problem import Axis, Direction
from convtune.core.target import OFFLINE_TARGETS
from convtune.solvers.base import why_declined, why_rejected
from convtune.solvers.depthwise.solver import Depthwise, SmallGroups
from tests.support.interpreting import assert_passes, far_corners_sum, layer
from tests.support.problems import problems

pytest.importorskip("triton")

DEPTHWISE, SMALL_GROUPS = Depthwise(), SmallGroups()
HOPPER = OFFLINE_TARGETS["sm_90"]

walks = st.fixed_dictionaries(
    {
        "block_p": st.just(128),
        "block_c": st.just(16),
        "strip": st.integers(1, 2),
        "rows": st.integers(1, 3),
        "rolling": st.integers(0, 1),
        "warps": st.just(2),
        "stages": st.integers(1, 3),
        "unroll": st.sampled_from((0, 0, 2)),
    }
)


def depthwise_problems(largest):
    def one_input_channel(problem):
        multiplier = 1 + problem.group_out_channels % 3
        return replace(
            problem, in_channels=problem.groups, out_channels=problem.groups * multiplier
        )

    return problems(largest).map(one_input_channel)


def small_group_problems(largest):
    def several_narrow_groups(problem):
        groups = problem.groups + 1
        return replace(
            problem,
            groups=groups,
            in_channels=groups * (2 + problem.group_in_channels % 31),
            out_channels=groups * (1 + problem.group_out_channels % 32),
        )

    return problems(largest, dtypes=(DType.FP16, DType.BF16), ranks=(2,)).map(several_narrow_groups)


@settings(max_examples=12)
@given(depthwise_problems(largest=3), walks)
def test_random_depthwise_problems_pass_with_random_configs(problem, walk):
    assume(DEPTHWISE.why_invalid(problem, walk, HOPPER) is None)
    assert_passes(DEPTHWISE, problem, **walk)


@settings(max_examples=8)
@given(small_group_problems(largest=3), walks)
def test_random_small_group_problems_pass_with_random_configs(problem, walk):
    assume(SMALL_GROUPS.why_invalid(problem, walk, HOPPER) is None)
    assert_passes(SMALL_GROUPS, problem, **walk)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize(
    ("solver", "groups", "rolling"), [(DEPTHWISE, 18, 1), (DEPTHWISE, 18, 0), (SMALL_GROUPS, 6, 1)]
)
def test_ragged_bands_strips_and_channel_blocks_pass(solver, groups, rolling, direction):
    axes = (Axis(5, 3, 2, 1, 1, 1), Axis(3, 2, 1, 1, 0, 1))
    problem = layer(direction, 2, (18, 18), 5, 3, groups=groups, axes=axes)
    fields = {"block_p": 32, "block_c": 16, "strip": 2, "rows": 2, "stages": 2, "unroll": 0}
    assert_passes(solver, problem, rolling=rolling, **fields)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize(("solver", "groups"), [(DEPTHWISE, 18), (SMALL_GROUPS, 6)])
@pytest.mark.parametrize(("unroll", "rows"), [(2, 2), (1, 2), (3, 3)])
def test_steps_that_finish_their_rows_alone_pass(solver, groups, unroll, rows, direction):
    axes = (Axis(5, 3, 2, 1, 1, 1), Axis(3, 2, 1, 1, 0, 1))
    problem = layer(direction, 2, (18, 18), 5, 3, groups=groups, axes=axes)
    fields = {"block_p": 32, "block_c": 16, "strip": 2, "warps": 4, "stages": 2}
    assert_passes(solver, problem, rolling=1, unroll=unroll, rows=rows, **fields)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("rows", [2, 5])
def test_a_tall_filter_skips_the_rows_outside_a_band(rows, direction):
    axes = (Axis(5, 6, 1, 1, 3, 2), Axis(2, 3, 1, 1, 1, 1))
    problem = layer(direction, 3, (12, 12), 5, 3, groups=12, axes=axes)
    fields = {"block_p": 2, "block_c": 32, "strip": 2, "warps": 1, "stages": 2, "unroll": 0}
    assert DEPTHWISE.typed(problem, {**fields, "rows": rows, "rolling": 1}).skips
    assert_passes(DEPTHWISE, problem, rolling=1, rows=rows, **fields)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("channels", [(40, 40), (30, 20)], ids=str)
def test_a_block_of_several_dots_passes(channels, direction):
    problem = layer(direction, 1, channels, 3, 2, groups=10)
    fields = {"block_p": 16, "block_c": 32, "strip": 2, "rows": 4, "warps": 2, "stages": 3}
    assert_passes(SMALL_GROUPS, problem, rolling=1, **fields)


def test_ragged_channels_leave_no_lane_idle():
    problem = layer("fwd", 8, (144, 144), 56, 3, groups=144)
    plan = DEPTHWISE.typed(problem, DEPTHWISE.default_config(problem, HOPPER))
    assert plan.channel_blocks * plan.block_c == plan.fold * 144


def test_backward_weights_sums_the_partial_filters_of_many_blocks():
    problem = layer("wrw", 5, (4, 8), 2, 2, groups=4, layout="NCHW", dtype="bf16")
    assert_passes(DEPTHWISE, problem, block_p=4, block_c=8, strip=2, rows=3, rolling=1, unroll=0)


def test_offsets_beyond_32_bits_reach_the_right_pixels(tmp_path):
    assert far_corners_sum(DEPTHWISE, tmp_path) == 1 + 2 * 5 + 3 * 25 + 4 * 125


@pytest.mark.parametrize("target", [HOPPER, OFFLINE_TARGETS["gfx942"]], ids=lambda t: t.arch)
@settings(max_examples=8)
@given(depthwise=depthwise_problems(largest=100), grouped=small_group_problems(largest=100))
def test_a_problem_that_is_taken_gets_a_short_list_of_valid_configs(depthwise, grouped, target):
    assume(why_declined(SMALL_GROUPS, grouped, target) is None)
    for solver, problem in (DEPTHWISE, depthwise), (SMALL_GROUPS, grouped):
        assert why_declined(solver, problem, target) is None
        configs = list(solver.configs(problem, target))
        assert 1 <= len(configs) <= 60
        assert not any(why_rejected(solver, problem, config, target) for config in configs)


@pytest.mark.parametrize("direction", Direction)
def test_depthwise_takes_a_filter_too_large_to_hold(direction):
    problem = layer(direction, 8, (128, 128), 56, 31, groups=128)
    assert why_declined(DEPTHWISE, problem, HOPPER) is None
    assert DEPTHWISE.default_config(problem, HOPPER)["rolling"] == 0


@pytest.mark.parametrize(
    ("solver", "changes", "reason"),
    [
        (DEPTHWISE, {"groups": 32}, "one input channel"),
        (SMALL_GROUPS, {"groups": 128}, "several input channels"),
        (SMALL_GROUPS, {"groups": 2}, "at most 32 channels"),
        (SMALL_GROUPS, {"groups": 32, "dtype": "fp32"}, "tf32"),
    ],
)
def test_other_problems_are_declined_with_the_reason(solver, changes, reason):
    assert reason in why_declined(solver, layer("fwd", 8, (128, 128), 28, 3, **changes), HOPPER)
