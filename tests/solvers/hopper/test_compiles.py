"""The kernels compile for sm_90 with no card, and the compiler finds nothing to slow them."""

import re
from dataclasses import replace

import pytest

from convtune.core.launches import MAIN_LAUNCH
from convtune.formats import read_case
from convtune.solvers.hopper.pipeline import Pipeline
from convtune.solvers.hopper.planning import HopperConfig, make_plan
from tests.solvers.hopper.cases import H200, SOLVER
from tests.support.barriers import abandoned_barriers
from tests.support.machine_code import doubled_halves, unwritten_reads

pytest.importorskip("triton")

from convtune.drivers.compilers.triton_compiler import compile_launch, identity
from convtune.solvers.hopper.kernels.ptx import rewrite

NHWC = "-I NHWC -f NHWC -O NHWC"
PLAIN = {
    "warpgroups": 2,
    "ping_pong": False,
    "slabs": 1,
    "block_n": 64,
    "block_k": 64,
    "stages": 2,
    "store_buffers": 2,
    "splits": 1,
    "resident": False,
    "halo": False,
    "fold": "none",
    "cluster": False,
    "dynamic": False,
    "im2col": False,
    "patch": False,
    "stream_k": False,
}
CASES = {
    "widest tile": (
        f"convfp16 -n 96 -c 256 -H 12 -W 12 -k 256 -y 3 -x 3 -p 1 -q 1 -F 1 {NHWC}",
        {"warpgroups": 3, "block_n": 256, "stages": 3},
    ),
    **{
        f"widest instruction, in {driver}": (
            f"{driver} -n 8 -c 256 -H 12 -W 12 -k 256 -y 1 -x 1 -F 1 {NHWC}",
            {"block_n": 256, "block_k": 64},
        )
        for driver in ("convfp16", "convbfp16", "convint8", "convfp8", "convbfp8")
    },
    "most sums, by phases": (
        f"convbfp16 -n 8 -c 128 -H 30 -W 30 -k 128 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -F 2 {NHWC}",
        {"ping_pong": True, "slabs": 3, "block_n": 128, "stages": 4},
    ),
    "folded, with a halo": (
        f"convfp16 -n 8 -c 3 -H 96 -W 96 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2 -F 1 {NHWC}",
        {"ping_pong": True, "slabs": 4, "resident": True, "halo": True, "fold": "rows"},
    ),
    "split weights, channels first": (
        "convbfp16 -n 8 -c 60 -H 20 -W 20 -k 64 -y 3 -x 3 -p 1 -q 1 -F 4",
        {"warpgroups": 3, "halo": True, "splits": 15},
    ),
    "most sums, with alarms": (
        f"convfp16 -n 1 -c 256 -H 13 -W 13 -k 256 -y 3 -x 3 -p 1 -q 1 -F 4 {NHWC}",
        {"warpgroups": 3, "block_n": 256, "stages": 3},
    ),
    "narrow groups": (
        f"convfp16 -n 2 -c 48 -H 9 -W 9 -k 48 -y 3 -x 3 -g 3 -F 1 {NHWC}",
        {"warpgroups": 1, "block_n": 16, "block_k": 16},
    ),
    "most sums, with every operand of an epilogue": (
        f"convfp16 -n 8 -c 64 -H 14 -W 14 -k 128 -y 1 -x 1 -F 1 {NHWC}"
        " --epilogue scale,bias,add,silu,stats",
        {"ping_pong": True, "slabs": 3, "block_n": 128, "store_buffers": 1},
    ),
    "a cluster, with every operand of an epilogue": (
        f"convfp16 -n 1 -c 512 -H 7 -W 7 -k 512 -y 3 -x 3 -p 1 -q 1 -F 1 {NHWC}"
        " --epilogue scale,bias,add,relu,stats",
        {"block_n": 128, "stages": 3, "splits": 7, "cluster": True},
    ),
    "a cluster, in all the shared memory": (
        f"convbfp16 -n 128 -c 112 -H 14 -W 14 -k 672 -y 1 -x 1 -F 4 {NHWC}",
        {"warpgroups": 1, "slabs": 2, "stages": 6, "splits": 8, "cluster": True},
    ),
    "B tiles in parts, in pairs": (
        f"convfp16 -n 2 -c 320 -H 64 -W 64 -k 320 -y 3 -x 3 -p 1 -q 1 -F 2 {NHWC}",
        {"block_n": 160, "stages": 4},
    ),
    "B tiles in five parts": (
        f"convbfp16 -n 2 -c 2560 -H 16 -W 16 -k 1280 -y 1 -x 1 -F 1 {NHWC} --epilogue bias,stats",
        {"warpgroups": 1, "block_n": 80},
    ),
    "swapped, with every operand of an epilogue": (
        f"convfp16 -n 8 -c 64 -H 14 -W 14 -k 64 -y 3 -x 3 -p 1 -q 1 -F 2 {NHWC}"
        " --epilogue scale,bias,add,silu,stats",
        {"warpgroups": 1, "slabs": 3, "halo": True},
    ),
    "swapped weights, in two joins": (
        f"convfp16 -n 8 -c 64 -H 14 -W 14 -k 64 -y 3 -x 3 -p 1 -q 1 -F 4 {NHWC}",
        {"warpgroups": 1, "slabs": 4, "splits": 2},
    ),
    "swapped 8-bit floats": (
        f"convfp8 -n 8 -c 128 -H 14 -W 14 -k 64 -y 3 -x 3 -F 1 {NHWC} --epilogue scale",
        {"slabs": 2, "block_k": 128},
    ),
    "the widest join, in the fewest registers": (
        f"convint8 -n 8 -c 256 -H 12 -W 12 -k 192 -y 1 -x 1 -F 1 {NHWC}",
        {"warpgroups": 3, "block_n": 192},
    ),
    "overhanging parts, with every operand of an epilogue": (
        f"convfp16 -n 8 -c 160 -H 14 -W 14 -k 64 -y 1 -x 1 -F 2 {NHWC}"
        " --epilogue scale,bias,add,silu,stats",
        {"warpgroups": 3, "block_n": 160},
    ),
    "dynamic, by phases": (
        f"convfp16 -n 128 -c 256 -H 56 -W 56 -k 128 -y 1 -x 1 -u 2 -v 2 -F 2 {NHWC} --epilogue add",
        {"ping_pong": True, "block_n": 128, "resident": True, "dynamic": True},
    ),
    "dynamic weights": (
        f"convfp16 -n 64 -c 64 -H 16 -W 16 -k 64 -y 3 -x 3 -p 1 -q 1 -F 4 {NHWC}",
        {"warpgroups": 1, "splits": 64, "dynamic": True},
    ),
    "three roles with one B tile": (
        f"convfp16 -n 1 -c 64 -H 56 -W 56 -k 64 -y 1 -x 1 -F 1 {NHWC}"
        " --epilogue scale,bias,relu --bias_type fp32",
        {"warpgroups": 3, "stages": 7, "resident": True},
    ),
    "im2col, with every operand of an epilogue": (
        f"convfp16 -n 2 -c 64 -H 25 -W 42 -k 128 -y 3 -x 3 -p 1 -q 1 -F 2 {NHWC}"
        " --epilogue scale,bias,add,silu,stats",
        {"slabs": 2, "block_n": 128, "im2col": True},
    ),
    "im2col weights of one video": (
        "convbfp16 -n 1 -c 8 --in_d 5 -H 7 -W 7 -k 8 --fil_d 3 -y 3 -x 3 -u 2 --spatial_dim 3 -F 4",
        {"warpgroups": 3, "im2col": True},
    ),
    "weights that skip their padding": (
        f"convfp16 -n 32 -c 256 -H 19 -W 19 -k 128 -y 3 -x 3 -p 6 -q 6 -l 6 -j 6 -F 4 {NHWC}",
        {"warpgroups": 3, "block_n": 128, "splits": 5},
    ),
    "a patch, swapped": (
        f"convfp16 -n 8 -c 128 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1 {NHWC}",
        {"ping_pong": True, "slabs": 4, "halo": True, "patch": True},
    ),
    "a patch of one row, with B tiles in parts": (
        f"convbfp16 -n 1 -c 160 -H 1 -W 999 -k 64 -y 1 -x 7 -j 3 -F 2 {NHWC}",
        {"block_n": 160, "halo": True, "patch": True},
    ),
    **{
        f"three roles with one wide B tile, and {count} store buffers": (
            f"convfp16 -n 128 -c 64 -H 56 -W 56 -k 256 -y 1 -x 1 -F 1 {NHWC}",
            {"warpgroups": 3, "block_n": 256, "stages": 6, "store_buffers": count}
            | {"resident": True, "dynamic": True},
        )
        for count in (1, 2)
    },
    "channels first, with every operand of an epilogue": (
        "convfp16 -n 2 -c 192 -H 10 -W 20 -k 160 -y 1 -x 1 -F 1"
        " --epilogue scale,bias,add,silu,stats",
        {"block_n": 160},
    ),
    "channels first, swapped, with a halo": (
        "convbfp16 -n 2 -c 64 -H 8 -W 64 -k 96 -y 3 -x 1 -p 1 -F 2 --epilogue bias,stats",
        {"slabs": 3, "block_k": 32, "halo": True},
    ),
    "channels-first weights, in a cluster": (
        "convfp16 -n 8 -c 256 -H 28 -W 28 -k 128 -y 1 -x 1 -F 4",
        {"block_n": 128, "splits": 4, "cluster": True},
    ),
    "stream-K, with indices that LLVM pairs": (
        f"convfp16 -n 128 -c 512 -H 14 -W 14 -k 512 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -F 4 {NHWC}",
        {"warpgroups": 3, "block_n": 128, "stages": 5, "store_buffers": 1, "stream_k": True},
    ),
    "stream-K, with the most sums and alarms": (
        f"convfp16 -n 32 -c 512 -H 19 -W 19 -k 1024 -y 3 -x 3 -p 6 -q 6 -l 6 -j 6 -F 4 {NHWC}",
        {"ping_pong": True, "slabs": 3, "block_n": 128, "stream_k": True},
    ),
    "stream-K, with every operand of an epilogue": (
        f"convfp16 -n 32 -c 256 -H 28 -W 28 -k 320 -y 3 -x 3 -p 1 -q 1 -F 2 {NHWC}"
        " --epilogue scale,bias,add,silu,stats",
        {"ping_pong": True, "block_n": 128, "stream_k": True},
    ),
    "over 2^31 elements": ("convfp16 -n 1 -c 514 -H 2048 -W 2048 -k 1 -y 3 -x 3 -F 1", {}),
}


@pytest.mark.parametrize("name", CASES)
def test_compiles_without_spills_within_the_planned_shared_memory(name):
    line, changes = CASES[name]
    problem, config = read_case(line).problem, PLAIN | changes
    plan = make_plan(problem, HopperConfig(**config), H200)
    for launch in SOLVER.kernel(problem, config, H200).launches:
        stages = []
        code = compile_launch(launch, H200, keep=stages.append)
        metadata = code.metadata
        ptx = next(stage.content for stage in stages if stage.name == "ptx")
        assert (metadata["spills"], metadata["warnings"]) == (0, [])
        assert metadata["dependent_launch"]
        assert b"griddepcontrol.wait" in ptx
        if launch.name == MAIN_LAUNCH:
            assert metadata["shared"] <= plan.pipeline.shared_bytes
            declared = re.findall(rb"\.reqnctapercluster (\d+)", ptx)
            assert list(map(int, declared or [1])) == [plan.cluster_size]
            widths = set(map(int, re.findall(rb"wgmma\.mma_async\S*m64n(\d+)", ptx)))
            assert widths == {plan.pipeline.issued_columns}
            assert (b".im2col" in ptx) == config["im2col"]
            assert not re.search(rb"add\.[su]16x2", ptx)
            assert (b"%moved" in ptx) == config["patch"]
            assert not abandoned_barriers(next(s.content for s in stages if s.name == "ttgir"))
            assert not unwritten_reads(code.image) + doubled_halves(code.image)


def test_an_address_that_cannot_be_found_in_the_ptx_is_an_error():
    wanted = "{ .reg .b32 address; // address wanted\n"
    found = rewrite(f"{wanted} @%p1 mbarrier.arrive.shared::cta.b64 _, [%r7];")
    assert found.split()[-3:] == ["mov.u32", "address,", "%r7;"]
    assert "mbarrier" not in found
    with pytest.raises(ValueError, match="unknown"):
        rewrite(f"{wanted} bra $L1; @%p1 mbarrier.arrive.shared::cta.b64 _, [%r7];")


def test_a_marked_load_keeps_its_channel_and_takes_the_windows_of_its_mark():
    mark = "// windows of 4d from %r3, %r2, %r1 shifted by %rs2, %rs1\n"
    load = (
        "@%p1 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%r7], [%rd1, {%r8, 0}], [%r9];"
    )
    assert rewrite(mark + load).strip() == (
        "@%p1 cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%r7], [%rd1, {%r8, %r3, %r2, %r1}], [%r9], {%rs2, %rs1};"
    )
    with pytest.raises(ValueError, match="unknown"):
        rewrite(f"{mark} bra $L1; {load}")


def test_the_cache_key_covers_code_that_arrives_as_constants(monkeypatch):
    problem = read_case(CASES["narrow groups"][0]).problem
    (launch,) = SOLVER.kernel(problem, PLAIN, H200).launches
    original = identity(launch, H200)
    direction = launch.constants["direction"]
    other_code = launch.constants | {
        "direction": replace(direction, produce=direction.count_stages)
    }
    assert identity(replace(launch, constants=other_code), H200) != original
    assert identity(launch, H200) == original
    assert identity(replace(launch, source=replace(launch.source, edit_ptx=None)), H200) != original
    monkeypatch.setattr(Pipeline, "instruction_columns", 8)
    assert identity(launch, H200) != original


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ("-n 32 -H 56 -W 56 -y 3 -x 3 -p 1 -q 1", "-n 40 -H 56 -W 56 -y 3 -x 3 -p 1 -q 1", True),
        ("-n 32 -H 56 -W 56 -y 1 -x 1", "-n 99 -H 28 -W 28 -y 1 -x 1", True),
        ("-n 32 -H 56 -W 56 -y 3 -x 3 -p 1 -q 1", "-n 32 -H 64 -W 64 -y 3 -x 3 -p 1 -q 1", False),
    ],
)
@pytest.mark.parametrize("direction", [1, 2])
def test_problems_that_differ_in_their_batch_share_a_binary(first, second, is_shared, direction):
    def key(sizes):
        problem = read_case(f"convfp16 -c 64 -k 128 {sizes} -F {direction} {NHWC}").problem
        return identity(SOLVER.kernel(problem, PLAIN, H200).launches[0], H200)

    assert (key(first) == key(second)) == is_shared
