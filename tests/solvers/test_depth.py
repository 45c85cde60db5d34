"""Factored filters of video networks, on the solvers that take only images."""

import pytest

from convtune.formats import read_case
from convtune.solvers.base import why_declined
from convtune.solvers.depthwise.banded.solver import BandedSolver
from convtune.solvers.shared.depth import without_depth
from convtune.solvers.stem.solver import StemSolver
from tests.solvers.hopper.cases import TARGET

pytest.importorskip("triton")

from tests.support.gluon_results import check_exact, in_simulator, on_card

LAST = "-I NDHWC -f NDHWC -O NDHWC"
FRAME, PIXEL = "--fil_d 1 -y 3 -x 3 -p 1 -q 1", "--fil_d 3 -y 1 -x 1 --pad_d 1"


def video(flags):
    return read_case(f"convfp16 --spatial_dim 3 -n 2 --in_d 3 -H 5 -W 6 {flags}").problem


@pytest.mark.parametrize(
    ("solver", "flags"),
    [
        *((BandedSolver(), f"-c 8 -k 16 {FRAME} {LAST} -F {code}") for code in (1, 2, 4)),
        *((BandedSolver(), f"-c 16 -k 8 {PIXEL} {LAST} -F {code}") for code in (1, 2, 4)),
        *((StemSolver(), f"-c 3 -k 24 {FRAME} -u 2 -v 2 {LAST} -F {code}") for code in (1, 4)),
        (StemSolver(), f"-c 3 -k 24 {PIXEL} -F 1"),
    ],
)
@pytest.mark.parametrize("run", [in_simulator, pytest.param(on_card, marks=pytest.mark.hopper)])
def test_a_factored_filter_is_exact(solver, flags, run):
    problem = video(flags)
    assert why_declined(solver, problem, TARGET) is None
    check_exact(solver, problem, solver.default_config(problem, TARGET), run=run)


@pytest.mark.parametrize(
    "flags",
    [
        FRAME,
        f"{FRAME} --conv_stride_d 2 {LAST}",
        f"{FRAME} --pad_d 1 {LAST}",
        f"{PIXEL} -v 2 {LAST}",
        f"--fil_d 3 -y 3 -x 3 {LAST}",
    ],
    ids=["channels between images and frames", "frames left out", "padded", "strided", "whole"],
)
def test_other_videos_keep_their_depth(flags):
    problem = video(f"-c 8 -k 8 {flags} -F 1")
    assert without_depth(problem) is problem


@pytest.mark.parametrize(("frames", "height", "leads"), [(16, 2, True), (2, 16, False)])
def test_stem_walks_down_the_frames_of_a_filter_of_one_pixel(frames, height, leads):
    sizes = f"-n 2 -c 3 -k 24 --in_d {frames} -H {height} -W 8"
    problem = read_case(f"convfp16 --spatial_dim 3 {sizes} {PIXEL} -F 1").problem
    assert (StemSolver().priority(problem, TARGET) > 8) == leads
