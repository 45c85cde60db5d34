"""Where the solver applies, and which configs it offers. None of this needs Triton."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from convtune.core.target import OFFLINE_TARGETS
from convtune.formats import read_case, read_cases
from convtune.solvers.base import why_declined, why_rejected
from convtune.solvers.hopper.operands import lay_out
from convtune.solvers.hopper.planning import HopperConfig, make_plan
from tests.solvers.hopper.cases import H200, PLAIN, SOLVER

WORKLOADS = Path(__file__).parents[3] / "workloads"
NHWC = "-I NHWC -f NHWC -O NHWC"
LAYER = f"convfp16 -n 8 -c 128 -H 28 -W 28 -k 128 -y 3 -x 3 -p 1 -q 1 {NHWC}"


def problem_of(line):
    return read_case(line).problem


@pytest.mark.parametrize("workload", ["resnet50.txt", "mixed.txt"])
def test_every_dense_problem_gets_distinct_valid_configs(workload):
    problems = [case.problem for case in read_cases([], [WORKLOADS / workload])]
    dense = [problem for problem in problems if problem.groups == 1]
    assert len(dense) > 30
    for problem in dense:
        configs = list(SOLVER.configs(problem, H200))
        assert why_declined(SOLVER, problem, H200) is None
        assert len({tuple(config.items()) for config in configs}) == len(configs) >= 4
        assert not any(why_rejected(SOLVER, problem, config, H200) for config in configs)
        assert all(config.keys() == SOLVER.space.keys() for config in configs)


@pytest.mark.parametrize(
    ("line", "arch", "reason"),
    [
        (f"{LAYER} -F 1", "sm_80", "Hopper"),
        (f"{LAYER} -F 1".replace("convfp16", "conv"), "sm_90", "16-bit and 8-bit"),
        (f"{LAYER} -F 1 -g 32", "sm_90", "groups"),
        (
            "convfp16 -n 2 -c 32 -k 32 -g 2 --spatial_dim 3 --in_d 8 -H 8 -W 8 --fil_d 3 -F 1",
            "sm_90",
            "TMA",
        ),
    ],
)
def test_declines_with_a_reason(line, arch, reason):
    assert reason in why_declined(SOLVER, problem_of(line), OFFLINE_TARGETS[arch])


@pytest.mark.parametrize(
    ("flags", "changes", "reason"),
    [
        ("-F 1", {"warpgroups": 3, "ping_pong": True}, "two warpgroups"),
        ("-F 1", {"block_n": 256, "stages": 8}, "shared memory"),
        ("-F 1", {"block_n": 256, "slabs": 2}, "registers"),
        ("-F 1", {"splits": 3}, "only 2 parts"),
        ("-F 1", {"splits": 2, "resident": True}, "one split"),
        ("-F 4", {"splits": 9, "cluster": True}, "at most 8 splits"),
        ("-F 1", {"splits": 2, "cluster": True, "block_n": 96}, "power of two"),
        ("-F 2 -u 2 -v 2", {"splits": 2, "cluster": True}, "one job each"),
        ("-F 1", {"fold": "rows"}, "needs a stride"),
        ("-F 1 -u 3 -v 3", {"halo": True}, "no windows overlap"),
        ("-F 2 -u 2 -v 2", {"resident": True}, "same taps"),
        ("-F 2", {"fold": "width"}, "x as an input"),
        ("-F 4", {"halo": True}, "3 slabs"),
        ("-F 1", {"halo": True, "im2col": True}, "no halo"),
        ("-F 1", {"stream_k": True, "splits": 2}, "stream_k takes no splits"),
        ("-F 2 -u 2 -v 2", {"stream_k": True}, "phases"),
        ("-F 2 -u 2 -v 2", {"im2col": True}, "im2col needs"),
        ("-F 1 -q 129", {"im2col": True}, "im2col needs"),
        ("-F 4", {"halo": True, "patch": True}, "backward weights"),
        ("-F 1 -u 2 -v 2", {"halo": True, "patch": True}, "stride of 1"),
        ("-F 4", {"resident": True}, "backward weights"),
    ],
)
def test_rejects_a_config_with_a_reason(flags, changes, reason):
    problem = problem_of(f"{LAYER} {flags}")
    assert why_rejected(SOLVER, problem, PLAIN, H200) is None
    assert reason in why_rejected(SOLVER, problem, PLAIN | changes, H200)


@pytest.mark.parametrize(
    ("line", "fold", "repacked"),
    [
        (f"{LAYER} -F 1", "none", ""),
        (f"{LAYER} -F 1".replace("-k 128", "-k 3"), "none", "y"),
        ("convfp16 -n 2 -c 64 -H 8 -W 8 -k 64 -y 1 -x 1 -F 1", "none", ""),
        ("convfp16 -n 2 -c 3 -H 8 -W 56 -k 5 -y 3 -x 1 -u 2 -F 2", "none", "w"),
        ("convfp16 -n 2 -c 64 -H 14 -W 14 -k 64 -y 1 -x 1 -F 1", "none", "xy"),
        ("convfp16 -n 2 -c 64 -H 4 -W 4 -k 64 -y 1 -x 1 -F 1", "none", "xy"),
        ("convfp16 -n 2 -c 64 -H 8 -W 128 -k 64 -y 1 -x 1 -v 2 -F 1", "none", "xy"),
        ("convfp16 -n 2 -c 64 -H 8 -W 64 -k 64 -y 1 -x 3 -q 1 -F 1", "none", "xwy"),
        ("convfp8 -n 2 -c 64 -H 8 -W 8 -k 64 -y 1 -x 1 -F 1", "none", "xy"),
        (f"convfp16 -c 3 -H 64 -W 64 -k 64 -y 16 -x 16 -u 16 -v 16 -F 1 {NHWC}", "width", ""),
    ],
)
def test_repacks_only_what_tma_cannot_address(line, fold, repacked):
    packings = lay_out(problem_of(line), fold).packings
    assert "".join(role for role in "xwy" if not packings[role].is_identity) == repacked


@pytest.mark.parametrize(("block_n", "reason"), [(24, "multiple of 16"), (224, "power of two")])
def test_a_probed_width_that_no_wgmma_can_join_is_invalid(block_n, reason):
    problem = problem_of(f"{LAYER} -F 1")
    config = SOLVER.default_config(problem, H200) | {"block_n": block_n}
    assert reason in SOLVER.why_invalid(problem, config, H200)


def test_a_pointwise_convolution_is_one_flat_product():
    problem = problem_of(f"convfp16 -n 3 -c 64 -H 7 -W 5 -k 64 -y 1 -x 1 -F 1 {NHWC}")
    assert [each.axis.size for each in lay_out(problem, "none").axes] == [3 * 7 * 5]


def test_a_smaller_card_gets_configs_that_fit():
    small = replace(H200, compute_units=16, shared_memory=100 << 10)
    problem = problem_of(f"{LAYER} -F 4")
    assert why_rejected(SOLVER, problem, SOLVER.default_config(problem, small), small) is None


def test_kernel_files_count_as_source():
    assert {"solver.py", "consumer.py"} <= {path.name for path in SOLVER.source_files()}


def test_ranking_imports_no_compiler():
    script = (
        "import sys; from convtune.formats import read_case;"
        "from tests.solvers.hopper.cases import H200, SOLVER;"
        f"SOLVER.default_config(read_case('{LAYER} -F 1').problem, H200);"
        "sys.exit('triton' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=WORKLOADS.parent)


def test_its_source_covers_the_kernels_and_the_shared_code():
    covered = {"/".join(path.parts[-2:]) for path in SOLVER.source_files()}
    assert {"hopper/plan.py", "kernels/gemm.py", "shared/arithmetic.py"} <= covered


def test_one_long_sum_of_short_steps_trades_a_store_buffer_for_stages():
    line = f"convfp16 -n 128 -c 512 -H 7 -W 7 -k 2048 -y 1 -x 1 -F 4 {NHWC}"
    config = next(each for each in SOLVER.configs(problem_of(line), H200) if each["splits"] == 1)
    assert (config["stages"], config["store_buffers"]) == (9, 1)


def test_a_small_layer_adds_its_splits_in_its_one_launch():
    problem = problem_of(f"convfp16 -n 1 -c 1024 -H 14 -W 14 -k 256 -y 1 -x 1 -F 1 {NHWC}")
    config = SOLVER.default_config(problem, H200)
    plan = make_plan(problem, HopperConfig(**config), H200)
    assert plan.cluster_size == config["splits"] > plan.partials == 1


def test_no_listed_cluster_has_to_wait_for_another():
    # How many of each size an H200 ran at once.
    at_once = {2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
    problems = [case.problem for case in read_cases([], [WORKLOADS / "mixed.txt"])]
    plans = [
        make_plan(problem, HopperConfig(**config), H200)
        for problem in problems
        if problem.groups == 1
        for config in SOLVER.configs(problem, H200)
    ]
    clustered = [plan for plan in plans if plan.cluster_size > 1]
    assert {plan.cluster_size for plan in clustered} >= {2, 3, 4, 8}
    for plan in clustered:
        clusters, spare = divmod(plan.schedule.programs, plan.cluster_size)
        assert (spare, clusters <= at_once[plan.cluster_size]) == (0, True)


@pytest.mark.parametrize("channels", [96, 160, 320, 256])
def test_the_default_tile_wastes_no_columns(channels):
    line = f"convfp16 -n 4 -c 320 -H 64 -W 64 -k {channels} -y 3 -x 3 -p 1 -q 1 -F 1 {NHWC}"
    assert channels % SOLVER.default_config(problem_of(line), H200)["block_n"] == 0


def test_a_few_columns_are_wasted_to_fill_the_card():
    line = f"convfp16 -n 64 -c 3072 -H 7 -W 7 -k 768 -y 1 -x 1 -F 1 {NHWC}"
    assert SOLVER.default_config(problem_of(line), H200)["block_n"] == 160


@pytest.mark.parametrize(
    ("sizes", "is_dynamic"),
    [
        ("-n 128 -c 256", True),
        ("-n 8 -c 256", False),
        ("-n 128 -c 256 --epilogue stats", False),
        ("-n 128 -c 64 -y 3 -x 3", False),
    ],
)
def test_only_a_large_layer_that_memory_limits_is_scheduled_dynamically(sizes, is_dynamic):
    filters = "" if "-y" in sizes else "-y 1 -x 1"
    line = f"convfp16 {sizes} -H 56 -W 56 -k 128 {filters} -F 1 {NHWC}"
    schedules = {each["dynamic"] for each in SOLVER.configs(problem_of(line), H200)}
    assert schedules == {False, is_dynamic}


def default_plan(line):
    problem = problem_of(f"{line} {NHWC}")
    return make_plan(problem, HopperConfig(**SOLVER.default_config(problem, H200)), H200)


def test_odd_images_are_loaded_as_runs_and_need_no_repair():
    plan = default_plan("convfp16 -n 8 -c 256 -H 13 -W 21 -k 256 -y 3 -x 3 -p 1 -q 1 -F 4")
    assert (plan.summed_parts, plan.makes_false_nans) == (35, False)


@pytest.mark.parametrize("direction", [1, 4])
def test_a_wide_padding_is_skipped(direction):
    sizes = "-n 32 -c 512 -H 19 -W 19 -k 1024 -y 3 -x 3 -p 6 -q 6 -l 6 -j 6"
    plan = default_plan(f"convfp16 {sizes} -F {direction}")
    assert [along.skips_padding for along in plan.axes] == [False, True, True]


def test_a_large_image_loads_each_pixel_little_more_than_once():
    plan = default_plan("convbfp16 -n 1 -c 128 -H 512 -W 512 -k 128 -y 3 -x 3 -p 1 -q 1 -F 1")
    pipeline = plan.pipeline
    assert pipeline.halo.b_tiles == 9
    assert pipeline.stage_rows < 1.5 * 64 * pipeline.team_a_tiles


@pytest.mark.parametrize(("channels", "is_shared_out"), [(512, True), (256, False)])
def test_stream_k_leads_where_no_split_fills_the_card(channels, is_shared_out):
    sizes = f"-n 128 -c {channels} -H 14 -W 14 -k {channels} -y 3 -x 3 -p 1 -q 1 -u 2 -v 2"
    schedule = default_plan(f"convfp16 {sizes} -F 4").schedule
    assert (schedule.helpers > 0) == is_shared_out
    assert schedule.programs > 0.8 * H200.compute_units


def test_a_wide_layer_of_few_pixels_fills_the_card_with_low_tiles():
    problem = problem_of(f"convbfp16 -n 2 -c 2560 -H 16 -W 16 -k 1280 -y 1 -x 1 -F 1 {NHWC}")
    (config,) = (each for each in list(SOLVER.configs(problem, H200))[:3] if each["block_n"] == 80)
    plan = make_plan(problem, HopperConfig(**config), H200)
    assert (plan.schedule.programs, plan.pipeline.a_stages, plan.pipeline.b_loads) == (128, 8, 1)


def test_groups_are_repacked_where_they_would_take_too_many_axes_in_place():
    sizes = "-n 2 -c 32 -k 32 -g 2 --spatial_dim 3 --in_d 4 -H 8 -W 64 --fil_d 1 -y 3 -x 1"
    assert why_declined(SOLVER, problem_of(f"convfp16 {sizes} -F 1"), H200) is None
