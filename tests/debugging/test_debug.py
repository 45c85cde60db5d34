import re
import shutil
import subprocess
import sys

import pytest

from tests.support.command import FAULTS, ROOT, SMALL, convtune, environment

PLUGIN = ("--plugin", ROOT / "tests" / "support" / "steppable_kernels.py")
POINTWISE = "-n 1 -c 4 -H 4 -W 4 -k 4 -y 1 -x 1 -F 1"
LAYER = "convfp16 -n 2 -c 64 -H 8 -W 8 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1 -I NHWC -f NHWC -O NHWC"
SHOW_PROGRAM = "p 'id', int(tl.program_id(0)), int(tl.program_id(1))"


def debug(*flags, typed=()):
    return convtune("debug", *flags, stdin="".join(f"{line}\n" for line in typed))


def debug_planted(config, typed, *flags, solver="pointwise", base="conv"):
    pytest.importorskip("triton")
    kernel = ["--solver", solver, "--perf-config", config]
    return debug("--conv-config", f"{base} {POINTWISE}", *PLUGIN, *kernel, *flags, typed=typed)


def test_it_stops_where_the_first_wrong_element_is_written_and_steps_into_nested_functions():
    typed = [SHOW_PROGRAM, *["next"] * 6, "p np.asarray(pixels).shape, abs(pixels[:]).max() <= 3"]
    typed += ["step", "where", "next", "next", "p product", "continue"]

    session = debug_planted("fault=wrong", typed, base="convbfp16")

    assert "(n=0, k=2, h=0, w=0)" in session.stderr
    assert session.stdout.splitlines()[1] == "-> output_channel = tl.program_id(0)"
    assert "('id', 2, 0)" in session.stdout
    assert "((16,), np.True_)" in session.stdout
    assert re.search(r"pointwise\(\)\n-> total \+= scaled.*\n> .*scaled\(\)", session.stdout)
    assert re.search(r"array\(\[ ?-?\d\., ", session.stdout)
    assert "has finished: 16 of 64 outputs wrong" in session.stderr
    assert session.code == 1


@pytest.mark.parametrize(
    ("config", "program", "reason"),
    [
        ("fault=poison,splits=2", (2, 1), "one of 2 splits (programs 2,0,0 2,1,0)"),
        ("fault=unwritten", (2, 0), "where none writes"),
        ("fault=far", (2, 0), "writes far outside every buffer"),
        ("fault=input", (2, 0), "writes to its input x"),
    ],
)
def test_it_finds_the_program_behind_each_kind_of_fault(config, program, reason):
    session = debug_planted(config, [SHOW_PROGRAM, "quit"])

    assert str(("id", *program)) in session.stdout
    assert reason in session.stderr


def test_a_python_functions_triton_launch_is_interpreted():
    pytest.importorskip("torch")
    session = debug_planted("fault=wrong", [SHOW_PROGRAM, "quit"], solver="launching")

    assert "('id', 2, 0)" in session.stdout


def test_a_built_in_kernel_stops_at_the_chosen_program():
    pytest.importorskip("triton")
    flags = ["--conv-config", SMALL, "--perf-config", "block_m=16,split_k=1", "--program-id", 3]

    session = debug(*flags, typed=[SHOW_PROGRAM, "continue"])

    assert "implicit_gemm()" in session.stdout
    assert "('id', 3, 0)" in session.stdout
    assert "its result is right" in session.stderr
    assert session.code == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--program-id", "4"], "its last is 3,0,0"),
        (["--program-id", "one"], "up to three numbers"),
        (["--launch", "kernal"], "did you mean kernel?"),
    ],
)
def test_a_place_that_does_not_exist_is_bad_input(flags, message):
    session = debug_planted("fault=none", [], *flags)

    assert session.code == 2
    assert message in session.stderr


def test_a_python_function_stops_at_its_first_line_and_where_it_raises():
    flags = ["--plugin", FAULTS, "--solver", "planted", "--perf-config", "fault=exception"]

    session = debug("--conv-config", SMALL, *flags, typed=["p x.shape", "c", "p result.shape", "q"])

    assert '-> fault = config["fault"]\n(Pdb) (2, 6, 7, 7)' in session.stdout
    assert '-> raise RuntimeError("planted")\n(Pdb) (2, 4, 7, 7)' in session.stdout
    assert (session.code, "Traceback" in session.stderr) == (1, False)


def test_gluon_gets_the_command_that_sanitizes_it():
    pytest.importorskip("triton")
    session = debug("--conv-config", LAYER, "--solver", "hopper")

    assert "Gluon, which cannot be interpreted" in session.stderr
    assert 'convtune debug --sanitize --conv-config "--operation' in session.stderr
    assert session.code == 3


def test_the_gdb_command_stops_in_a_cpu_kernel():
    pytest.importorskip("iree.compiler")
    session = debug("--conv-config", f"conv {POINTWISE} -I NHWC -f NHWC -O NHWC", "--device", "cpu")
    assert "cannot be interpreted" in session.stderr
    assert session.stdout.startswith("gdb ")
    if not shutil.which("gdb") or sys.platform != "linux":
        pytest.skip("needs gdb on Linux")

    pasted = subprocess.run(
        session.stdout, shell=True, input="", capture_output=True, text=True, env=environment()
    )

    if "ptrace" in pasted.stderr:
        pytest.skip("this system does not let gdb trace a process")
    stop = r"Breakpoint 1, \w+ \(\) at kernel.mlir:\d+\n\d+\s+%"
    assert re.search(stop, pasted.stdout), pasted.stdout + pasted.stderr
