"""The kernel compiles for sm_90 with no card, into the instructions that its speed rests on."""

import re

import pytest

from convtune.formats import read_case
from tests.solvers.hopper.cases import H200
from tests.solvers.planar.cases import LAYER, POINTWISE, SOLVER
from tests.support.barriers import abandoned_barriers
from tests.support.machine_code import doubled_halves, unwritten_reads

pytest.importorskip("triton")

from convtune.drivers.compilers.triton_compiler import compile_launch


def compile_main(line):
    problem = read_case(line).problem
    kernel = SOLVER.kernel(problem, SOLVER.default_config(problem, H200), H200)
    launch = next(each for each in kernel.launches if each.name == "kernel")
    stages = []
    metadata = compile_launch(launch, H200, keep=stages.append).metadata
    assert metadata["shared"] <= H200.shared_memory
    assert metadata["warnings"] == []
    contents = {stage.name: stage.content for stage in stages}
    assert not abandoned_barriers(contents["ttgir"])
    assert not unwritten_reads(contents["binary"]) + doubled_halves(contents["binary"])
    return launch.constants["plan"], contents


@pytest.mark.parametrize("flags", ["-F 1 --epilogue bias,add,relu,stats", "-F 4"])
def test_nothing_else_lies_where_the_windows_are_addressed(flags):
    plan, stages = compile_main(f"{LAYER} {flags}")
    offsets = {int(each) for each in re.findall(rb"@global_smem, i\d+ (\d+)", stages["llvm"])}
    start = plan.b_tiles * plan.b_tile_bytes
    end = start + plan.spare_b_tiles * plan.b_tile_bytes
    assert end <= min(offset for offset in offsets if offset >= start) < end + 128


def test_a_pointwise_layer_moves_whole_vectors():
    _, stages = compile_main(f"{POINTWISE} -F 2")
    assert b"cp.async.cg" in stages["ptx"]
    assert b"st.global.v4" in stages["ptx"]
