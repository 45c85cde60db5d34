"""The kernels compile for sm_90 with no card, into the instructions that their speed rests on."""

import pytest

from tests.solvers.banded.cases import SOLVER
from tests.solvers.hopper.cases import H200
from tests.support.interpreting import layer

pytest.importorskip("triton")

from convtune.drivers.compilers.triton_compiler import compile_launch
from convtune.solvers.depthwise.banded.resources import shared_memory

FUSED = ("scale", "bias", "add", "gelu")


@pytest.mark.parametrize(
    "problem",
    [
        layer("fwd", 64, (96, 96), 56, 7, groups=96),
        layer("wrw", 64, (240, 240), 28, 5, groups=240),
        layer("wrw", 128, (256, 256), 28, 3, groups=32),
        layer("bwd", 64, (240, 240), 28, 3, 2, groups=10, epilogue=FUSED),
        layer("fwd", 1, (128, 3), 512, 3, dtype="bf16"),
    ],
    ids=str,
)
def test_the_default_copies_vectors_and_keeps_within_its_plan(problem):
    config = SOLVER.default_config(problem, H200)
    launches = SOLVER.kernel(problem, config, H200).launches
    stages = []
    main = next(launch for launch in launches if launch.name == "kernel")
    metadata = compile_launch(main, H200, keep=stages.append).metadata
    ptx = next(stage.content for stage in stages if stage.name == "ptx")
    assert b"cp.async.cg" in ptx
    assert b"mma.sync.aligned.m16n8k16" in ptx
    assert metadata["shared"] <= shared_memory(SOLVER.typed(problem, config))
    assert metadata["spills"] == 0
