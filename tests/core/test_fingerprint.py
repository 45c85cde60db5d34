import ctypes
import functools
import pickle
import shutil
import sys
import types

import cloudpickle
import numpy as np
import pytest

from convtune.core.fingerprint import fingerprint

SOURCE = """
import functools, threading
import numpy as np

SCALE, NAMES, TABLE, LOCK = 2, {"a", "b", "c"}, np.arange(4.0), threading.Lock

class Tile:
    size = 8

    @property
    def half(self):
        return self.size // 2

@functools.cache
def cached():
    return 5

def outer(offset):
    def kernel(x, step=1):
        '''Words.'''
        return [SCALE * x + offset + each for each in TABLE], NAMES, Tile().half, cached(), kernel
    return kernel

unused = 7
kernel = outer(3)
"""


def kernel_of(source, file="mine.py"):
    scope = {"__name__": "mine"}
    exec(compile(source, file, "exec"), scope)
    return scope["kernel"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE * x", "SCALE / x"),
        ("= 2, {", "= 3, {"),
        ('"c"}', '"d"}'),
        ("arange(4.0)", "arange(1.0, 5.0)"),
        ("size = 8", "size = 9"),
        ("// 2", "// 4"),
        ("return 5", "return 6"),
        ("outer(3)", "outer(4)"),
        ("step=1", "step=2"),
    ],
)
def test_whatever_a_function_can_reach_counts(old, new):
    assert fingerprint(kernel_of(SOURCE.replace(old, new))) != fingerprint(kernel_of(SOURCE))


@pytest.mark.parametrize(
    ("old", "new"),
    [("import numpy", "# Why.\n\nimport numpy"), ("Words", "Other words"), ("= 7", "= 8")],
)
def test_comments_and_what_it_cannot_reach_do_not(old, new):
    edited = kernel_of(SOURCE.replace(old, new), "moved.py")
    assert fingerprint(edited) == fingerprint(kernel_of(SOURCE))


def test_a_copy_for_a_worker_has_the_same_fingerprint():
    kernel = kernel_of(SOURCE.replace("@functools.cache", ""))
    before = fingerprint(kernel)
    assert fingerprint(pickle.loads(cloudpickle.dumps(kernel))) == before


def test_a_library_counts_by_its_version_short_of_the_patch(monkeypatch):
    def under(version):
        monkeypatch.setattr(np, "__version__", version)
        return fingerprint(functools.partial(np.einsum, "ij"))

    assert under("9.1.0") == under("9.1.1") != under("9.2.0")


def test_a_users_module_counts_whole(tmp_path, monkeypatch):
    helper = types.ModuleType("helper")
    helper.__file__, helper.gain = str(tmp_path / "helper.py"), 1
    monkeypatch.setitem(sys.modules, "helper", helper)
    before = fingerprint(lambda: helper.gain)
    helper.gain = 2
    assert fingerprint(lambda: helper.gain) != before


@pytest.mark.parametrize("reach", [lambda library: library, lambda library: library.PyInit__json])
def test_a_shared_library_counts_by_its_content(tmp_path, reach):
    import _json

    if not hasattr(_json, "__file__"):
        pytest.skip("needs a shared library to copy")
    path = shutil.copy(_json.__file__, tmp_path / "kernel.so")
    value = reach(ctypes.CDLL(str(path)))
    before = fingerprint(value)
    with path.open("ab") as file:
        file.write(b"rebuilt")
    assert fingerprint(value) != before


TRITON_SOURCE = """
import triton
import triton.language as tl

@triton.jit
def less(a, b):
    '''Words.'''
    return a - b

@triton.jit
def kernel(x):
    size: tl.constexpr = 4
    tl.store(x, less(a=size, b=1))
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("size: tl.constexpr", "size: tl.tensor", True),
        ("(a, b):\n    '''Words.'''\n    return a - b", "(b, a):\n    return b - a", True),
        ("Words", "Other words", False),
        ("    size:", "    # Why.\n\n    size:", False),
    ],
)
def test_a_triton_function_counts_by_its_syntax(tmp_path, old, new, counts):
    pytest.importorskip("triton")

    def digest(name, source):
        (tmp_path / name).write_text(source)
        return fingerprint(kernel_of(source, str(tmp_path / name)))

    edited = digest("edited.py", TRITON_SOURCE.replace(old, new))
    assert (edited != digest("first.py", TRITON_SOURCE)) == counts
