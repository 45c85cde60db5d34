import pytest

from tests.support.stored_results import Store

PLUGIN = """
import os, pathlib, time
import convtune
from tests.support.faulty_kernels import terms as products

@convtune.kernel(space={"tile": [1, 2, 3], "stages": [2, 3]})
def staged(problem, config, x, w, y):
    if os.environ.get("STALL") == "{tile},{stages}".format(**config):
        pathlib.Path(__file__).with_name("stalled").touch()
        time.sleep(600)
    is_wrong = config["stages"] == 3 and "WRONG" in os.environ
    y[...] = products(problem, x, w).sum(axis=0) + is_wrong
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "results.db")


@pytest.fixture
def staged(tmp_path):
    """The flags for a solver of six configs. With WRONG set, those with stages=3 are wrong."""
    (tmp_path / "staged.py").write_text(PLUGIN)
    return ["--plugin", str(tmp_path / "staged.py"), "--solver", "staged"]
