"""What the launcher asks of the driver library, with a stand-in for that."""

import ctypes
from collections import defaultdict

import pytest

from convtune import Binary, Fill, Launch, Workspace
from convtune.build.fills import fill_code
from convtune.core.dtypes import DType
from convtune.core.program import pointer_parameter, value_parameter
from convtune.core.target import OFFLINE_TARGETS
from convtune.drivers.compilers import binary_compiler
from convtune.drivers.cuda import gpu_launcher

HOPPER = OFFLINE_TARGETS["sm_90"]
PTX = ".version 7.8\n.target sm_90\n.entry f() {}"
CODE = binary_compiler.compile_launch(Launch(Binary(PTX, "f", (32, 2), 48)), HOPPER)
TENSOR_MAP = {"kind": "tensor_map", "buffer": "x", "dtype": "fp16", "itemsize": 2, "offset": 0}
TENSOR_MAP |= {"shape": [9, 24], "strides": [8, 1], "box": [8, 8], "steps": None, "swizzle": 0}
TENSOR_MAP |= {"corners": None}


class Library:
    def __init__(self):
        self.calls, self.statuses = {}, defaultdict(int)

    def __getattr__(self, name):
        def function(*arguments):
            self.calls[name] = arguments
            return self.statuses[name]

        return function


@pytest.fixture
def cuda(monkeypatch):
    library = Library()
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(gpu_launcher, "_library", gpu_launcher._Library)
    return library


def test_a_launch_has_its_sizes_stream_and_arguments(cuda):
    parameters = [pointer_parameter("y"), value_parameter("i32", 7)]
    launcher = gpu_launcher.Launcher(CODE.image, CODE.metadata, parameters, (5, 6))
    launcher({"y": 2**40}, 9)
    config, _, block, _ = cuda.calls["cuLaunchKernelEx"]
    config, block = config._obj, block._obj
    assert (list(config.grid), list(config.block)) == ([5, 6, 1], [32, 2, 1])
    assert (config.shared_bytes, config.stream) == (48, 9)
    assert ctypes.c_uint64.from_address(block[0]).value == 2**40
    assert ctypes.c_int32.from_address(block[1]).value == 7


def test_each_binding_keeps_its_own_pointers_and_tensor_maps(cuda):
    def encode(descriptor, data_type, rank, base, *rest):
        assert ctypes.addressof(descriptor) % 128 == 0
        descriptor.raw = bytes(base) * 16

    cuda.cuTensorMapEncodeTiled = encode
    maps = [TENSOR_MAP, TENSOR_MAP | {"buffer": "w", "offset": 8}]
    parameters = [pointer_parameter("y", 4), maps[0], value_parameter("i64", 7), maps[1]]
    launcher = gpu_launcher.Launcher(CODE.image, CODE.metadata, parameters, (1,))
    places, streams = (2**40, 2**41), iter(range(1, 5))
    bound = {
        at: launcher.bind({"x": at, "w": 2 * at, "y": 3 * at}, streams.__next__) for at in places
    }
    for stream, at in enumerate(places * 2, 1):
        bound[at]()
        config, _, block, _ = cuda.calls["cuLaunchKernelEx"]
        assert config._obj.stream == stream
        block = block._obj
        found = [ctypes.c_uint64.from_address(each).value for each in block[:4]]
        assert found == [3 * at + 4, at, 7, 2 * at + 16]


def test_an_im2col_map_reaches_the_driver_fastest_axis_first(cuda):
    view = TENSOR_MAP | {"shape": [2, 5, 7, 16], "strides": [560, 112, 16, 1], "box": [64, 32]}
    view |= {"steps": [1, 2, 1, 1], "corners": [[-1, -2], [-3, 0]]}
    gpu_launcher.Launcher(CODE.image, CODE.metadata, [view], (1,))({"x": 2**40})
    geometry = cuda.calls["cuTensorMapEncodeIm2col"][4:11]
    shape, strides, lower, upper, channels, pixels, steps = geometry
    assert (list(shape), list(strides)) == ([16, 7, 5, 2], [32, 224, 1120])
    assert (list(lower), list(upper), list(steps)) == ([-3, -1], [0, -2], [1, 1, 2, 1])
    assert (channels, pixels) == (32, 64)


@pytest.mark.parametrize("refusal", [201, 400])
def test_a_launch_that_is_refused_in_the_threads_context_is_made_in_ours(cuda, refusal):
    def setting(handle):
        return lambda context, *rest: setattr(context._obj, "value", handle)

    def launch(*arguments):
        seen.append(list(cuda.calls))
        return statuses.pop(0)

    cuda.cuDevicePrimaryCtxRetain, cuda.cuCtxGetCurrent = setting(5), setting(6)
    cuda.cuLaunchKernelEx = launch
    enqueue = gpu_launcher.Launcher(CODE.image, CODE.metadata, [], (1,)).bind({}, int)
    seen, statuses = [], [0, refusal, 0, refusal, refusal, 700]
    cuda.calls.clear()
    enqueue()
    enqueue()
    assert seen == [[], [], ["cuCtxPushCurrent_v2"]]
    assert "cuCtxPopCurrent_v2" in cuda.calls
    for _ in range(2):
        with pytest.raises(gpu_launcher.DeviceError, match="cuLaunchKernelEx"):
            enqueue()
    assert not statuses


def test_a_fill_is_a_memset_on_the_stream(cuda):
    code = fill_code(Fill("y", 1), Workspace(DType.FP16, 2**33), HOPPER)
    gpu_launcher.Filler(code.metadata, [pointer_parameter("y")])({"y": 2**40}, 9)
    assert [each.value for each in cuda.calls["cuMemsetD16Async"]] == [2**40, 0x3C00, 2**33, 9]


def test_bad_ptx_is_told_from_a_failing_card(cuda):
    for status, kind in (218, gpu_launcher.RejectedError), (700, gpu_launcher.DeviceError):
        cuda.statuses["cuModuleLoadData"] = status
        with pytest.raises(gpu_launcher.DeviceError) as raised:
            gpu_launcher.Launcher(CODE.image, CODE.metadata, [], (1,))
        assert type(raised.value) is kind


def test_a_tensor_map_that_the_driver_refuses_is_told_from_a_failing_card(cuda):
    launcher = gpu_launcher.Launcher(CODE.image, CODE.metadata, [TENSOR_MAP], (1,))
    for status, kind in (1, gpu_launcher.DescriptorError), (700, gpu_launcher.DeviceError):
        cuda.statuses["cuTensorMapEncodeTiled"] = status
        with pytest.raises(gpu_launcher.DeviceError) as raised:
            launcher({"x": 2**40})
        assert type(raised.value) is kind
    assert "cuLaunchKernelEx" not in cuda.calls


def test_the_hip_library_is_the_one_that_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_launcher, "_MAPPINGS", tmp_path / "maps")
    line = "7f00-7f01 r-xp 00000000 08:01 12    {}\n".format
    loaded = "/opt/my venv/_rocm_sdk/lib/libamdhip64.so.7"
    (tmp_path / "maps").write_text(line("/usr/lib/libc.so.6") + line(loaded))
    assert gpu_launcher._hip_library() == loaded
