"""Launches a GPU binary through the CUDA or HIP driver library.

It needs only the standard library, so a captured folder carries a copy of it. Triton's own
launcher would need a C compiler for each signature, and cannot make a strided TMA box.
"""

import ctypes
import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import (
    byref,
    c_bool,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_uint,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

# Enumerators of cuda.h.
_MAX_THREADS_PER_BLOCK = 0
_MAX_DYNAMIC_SHARED_SIZE = 8
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6
_L2_PROMOTION_128B = 2
_RELAXED_CAPTURE = 2
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6
_INVALID_VALUE = 1
_WRONG_CONTEXT = (201, 400)
_BAD_IMAGE = (200, 209, 218, 222, 300)
_TENSOR_MAP_TYPES = {"i8": 0, "fp8": 0, "bf8": 0, "i32": 3, "fp16": 6, "fp32": 7, "bf16": 9}
_VALUE_TYPES = {"i1": c_bool, "i32": c_int32, "i64": c_int64, "fp32": c_float}
_TENSOR_MAP_BYTES, _SCALAR_BYTES = 128, 8
_LOG_BYTES = 4096
_MAPPINGS = Path("/proc/self/maps")

_keeping = functools.lru_cache(maxsize=64)
"""A model comes back to the same few addresses and streams at every step."""

Enqueue = Callable[[], None]
"""Enqueues a launch on the stream that is current then. Its addresses were fixed beforehand."""


class DeviceError(RuntimeError):
    """The driver library reported an error."""


class RejectedError(DeviceError):
    """The binary is malformed, or is not for this card or driver."""


class DescriptorError(DeviceError):
    """The driver will not describe this view, as it need not where rows overlap."""


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint32 * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class _Library:
    """libcuda or libamdhip64, which name their module calls alike but for the prefix."""

    def __init__(self, backend: str) -> None:
        self.is_cuda = backend == "cuda"
        self._handle = ctypes.CDLL("libcuda.so.1" if self.is_cuda else _hip_library())
        self._prefix = "cu" if self.is_cuda else "hip"

    def __call__(self, name: str, *arguments: Any) -> None:
        if status := self.function(name)(*arguments):
            raise self.error(name, status)

    def function(self, name: str) -> Callable[..., int]:
        """It returns a status, which is 0 for success."""
        function: Callable[..., int] = getattr(self._handle, self._prefix + name)
        return function

    def error(self, name: str, status: int) -> DeviceError:
        text = ctypes.c_char_p()
        describe = self.function("GetErrorString" if self.is_cuda else "DrvGetErrorString")
        describe(status, byref(text))
        return DeviceError(f"{self._prefix}{name}: {(text.value or b'').decode() or status}")


_library = functools.cache(_Library)


def _hip_library() -> str:
    """The copy that torch has loaded: two HIP runtimes in a process cannot share memory."""
    mapped = re.search(r"/.*/libamdhip64[^/\n]*\.so[.\d]*$", _MAPPINGS.read_text(), re.MULTILINE)
    return mapped[0] if mapped else "libamdhip64.so"


class _Context:
    """A device's primary context, which is the one that torch uses."""

    def __init__(self, backend: str, device: int) -> None:
        self.call = _library(backend)
        self._handle, self._current = c_void_p(), c_void_p()
        self._lock = threading.Lock()
        self._read_current = functools.partial(
            self.call.function("CtxGetCurrent"), byref(self._current)
        )
        self.call("Init", 0)
        self.call("DevicePrimaryCtxRetain", byref(self._handle), device)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it within this context, one thread at a time."""
        with self._lock:
            # The calling thread may have another context current, or none, as autograd's can.
            if not self._read_current() and self._current.value == self._handle.value:
                return function(*arguments)
            with self.entered():
                return function(*arguments)

    @contextmanager
    def entered(self) -> Iterator[None]:
        suffix = "_v2" if self.call.is_cuda else ""
        self.call(f"CtxPushCurrent{suffix}", self._handle)
        try:
            yield
        finally:
            self.call.function(f"CtxPopCurrent{suffix}")(byref(c_void_p()))

    @contextmanager
    def beside_a_capture(self) -> Iterator[None]:
        """A graph that is being captured forbids this thread to allocate, unless it relaxes."""
        mode = c_int(_RELAXED_CAPTURE)
        self.call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))


class Parameters:
    """A kernel's parameters. They lie together, so that one copy fixes them for a launch."""

    def __init__(self, parameters: Sequence[Mapping[str, Any]]) -> None:
        self.values: list[Any] = []
        self._pointers: list[tuple[c_void_p, str, int]] = []
        self._descriptors: list[tuple[Any, str, Callable[[int], bytes]]] = []
        kinds = [each["kind"] for each in parameters]
        descriptor_bytes = _TENSOR_MAP_BYTES * kinds.count("tensor_map")
        self._memory = _aligned(descriptor_bytes + _SCALAR_BYTES * len(parameters))
        for nth, each in enumerate(parameters):
            place = self._memory, descriptor_bytes + _SCALAR_BYTES * nth
            if each["kind"] == "value":
                self.values.append(_VALUE_TYPES[each["type"]].from_buffer(*place))
                self.values[-1].value = each["value"]
            elif each["kind"] == "pointer":
                self.values.append(pointer := c_void_p.from_buffer(*place))
                self._pointers.append((pointer, each["buffer"], each["offset"]))
            else:
                self._add_descriptor(each)
        start = ctypes.addressof(self._memory)
        offsets = [ctypes.addressof(each) - start for each in self.values]
        self._block_of = _keeping(functools.partial(_parameter_block, offsets))

    def encode(self, addresses: Mapping[str, int]) -> Any:
        """The parameter block for a launch on the buffers at these addresses."""
        for pointer, buffer, byte_offset in self._pointers:
            pointer.value = addresses[buffer] + byte_offset
        for descriptor, buffer, encode in self._descriptors:
            descriptor.raw = encode(addresses[buffer])
        return self._block_of(self._memory.raw)

    def _add_descriptor(self, view: Mapping[str, Any]) -> None:
        start = _TENSOR_MAP_BYTES * len(self._descriptors)
        descriptor = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(self._memory, start)
        self.values.append(descriptor)

        data_type, itemsize = _TENSOR_MAP_TYPES[view["dtype"]], view["itemsize"]
        rank = len(view["shape"])
        steps = view["steps"] or [1] * rank
        if view["corners"]:
            encoder, (pixels, channels) = "TensorMapEncodeIm2col", view["box"]
            lower, upper = zip(*view["corners"], strict=True)
            box = [_fastest_first(c_int, lower), _fastest_first(c_int, upper), channels, pixels]
        else:
            # The hardware counts a box in elements passed over.
            spans = [size * step for size, step in zip(view["box"], steps, strict=True)]
            encoder, box = "TensorMapEncodeTiled", [_fastest_first(c_uint32, spans)]
        geometry = (
            _fastest_first(c_uint64, view["shape"]),
            _fastest_first(c_uint64, [stride * itemsize for stride in view["strides"][:-1]]),
            *box,
            _fastest_first(c_uint32, steps),
        )
        no_interleave = zero_fill = 0
        modes = (no_interleave, view["swizzle"], _L2_PROMOTION_128B, zero_fill)

        @_keeping
        def encode(address: int) -> bytes:
            base = c_void_p(address + view["offset"] * itemsize)
            call = _library("cuda")
            arguments = (descriptor, data_type, rank, base, *geometry, *modes)
            if status := call.function(encoder)(*arguments):
                error = call.error(encoder, status)
                if status != _INVALID_VALUE:
                    raise error
                raise DescriptorError(
                    f"the driver refuses a tensor map of {view['buffer']}: {error}"
                )
            return descriptor.raw

        self._descriptors.append((descriptor, view["buffer"], encode))


def _fastest_first(element: Any, values: Sequence[int]) -> Any:
    """As the driver lists axes. A map of one axis has no strides, but still needs their array."""
    return (element * max(len(values), 1))(*reversed(values))


class Launcher:
    """One kernel, loaded on one device. It is unloaded when this object is dropped."""

    def __init__(
        self,
        image: bytes,
        metadata: Mapping[str, Any],
        parameters: Sequence[Mapping[str, Any]],
        grid: Sequence[int],
        device: int = 0,
    ) -> None:
        self._context = _Context(metadata["backend"], device)
        self._call = self._context.call
        self._parameters = Parameters(parameters)
        self._config_on = _keeping(functools.partial(_launch_config, metadata, grid))
        self._function = c_void_p()
        # Looked up once, since a model launches hundreds of kernels in each step.
        self._launch_name = "LaunchKernelEx" if self._call.is_cuda else "ModuleLaunchKernel"
        self._launch = self._call.function(self._launch_name)
        with self._context.entered(), self._context.beside_a_capture():
            module = self._load_module(image)
            unload = weakref.finalize(self, self._call.function("ModuleUnload"), module)
            unload.atexit = False
            symbol = metadata["symbol"].encode()
            self._call("ModuleGetFunction", byref(self._function), module, symbol)
            if self._call.is_cuda:
                shared = metadata["shared"]
                self._call("FuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_SIZE, shared)

    @property
    def max_threads(self) -> int:
        """The largest block that the kernel's registers allow."""
        threads = c_int()
        with self._context.entered():
            self._call("FuncGetAttribute", byref(threads), _MAX_THREADS_PER_BLOCK, self._function)
        return threads.value

    def __call__(self, addresses: Mapping[str, int], stream: int = 0) -> None:
        """Enqueues the kernel, given the device address of each buffer that it names."""
        self.bind(addresses, lambda: stream)()

    def bind(self, addresses: Mapping[str, int], current_stream: Callable[[], int]) -> Enqueue:
        block = self._context.run(self._parameters.encode, addresses)
        if not self._call.is_cuda:
            return lambda: self._context.run(self._enqueue, block, current_stream())
        launch, function, config_on = self._launch, self._function, self._config_on

        def enqueue() -> None:
            # CUDA refuses a launch from another context, which spares each call the question.
            if status := launch(config_on(current_stream()), function, block, None):
                if status not in _WRONG_CONTEXT:
                    raise self._call.error(self._launch_name, status)
                self._context.run(self._enqueue, block, current_stream())

        return enqueue

    def _enqueue(self, block: Any, stream: int) -> None:
        if self._call.is_cuda:
            self._call(self._launch_name, self._config_on(stream), self._function, block, None)
        else:
            config = self._config_on(stream)._obj
            sizes = (*config.grid, *config.block, config.shared_bytes)
            self._call(self._launch_name, self._function, *sizes, c_void_p(stream), block, None)

    def _load_module(self, image: bytes) -> c_void_p:
        module = c_void_p()
        if not (status := self._call.function("ModuleLoadData")(byref(module), image)):
            return module
        error = self._call.error("ModuleLoadData", status)
        if status not in _BAD_IMAGE:
            raise error
        log = ctypes.create_string_buffer(_LOG_BYTES)
        if self._call.is_cuda:
            # Once more, to hear what the PTX assembler has to say.
            options = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_SIZE)
            values = (c_void_p * 2)(ctypes.addressof(log), _LOG_BYTES - 1)
            self._call.function("ModuleLoadDataEx")(byref(module), image, 2, options, values)
        raise RejectedError(f"{error}\n{log.value.decode(errors='replace')}".strip())


class Filler:
    """Sets every element of a buffer, in its turn on the stream."""

    def __init__(
        self, metadata: Mapping[str, Any], parameters: Sequence[Mapping[str, Any]], device: int = 0
    ) -> None:
        fill = metadata["fill"]
        self._context = _Context(metadata["backend"], device)
        self._name = f"MemsetD{8 * fill['width']}Async"
        self._buffer, self._offset = parameters[0]["buffer"], parameters[0]["offset"]
        self._pattern = c_uint32(fill["bits"]), ctypes.c_size_t(fill["count"])

    def __call__(self, addresses: Mapping[str, int], stream: int = 0) -> None:
        self.bind(addresses, lambda: stream)()

    def bind(self, addresses: Mapping[str, int], current_stream: Callable[[], int]) -> Enqueue:
        start = c_void_p(addresses[self._buffer] + self._offset)
        return lambda: self._context.run(self._enqueue, start, current_stream())

    def _enqueue(self, start: c_void_p, stream: int) -> None:
        self._context.call(self._name, start, *self._pattern, c_void_p(stream))


def _aligned(nbytes: int) -> "ctypes.Array[ctypes.c_char]":
    storage = ctypes.create_string_buffer(nbytes + _TENSOR_MAP_BYTES)
    padding = -ctypes.addressof(storage) % _TENSOR_MAP_BYTES
    return (ctypes.c_char * nbytes).from_buffer(storage, padding)


def _parameter_block(offsets: Sequence[int], values: bytes) -> Any:
    """A reference to a pointer for each parameter, with a copy of their values behind those."""
    block = (c_uint64 * (len(offsets) + len(values) // _SCALAR_BYTES))()
    start = ctypes.addressof(block) + len(offsets) * _SCALAR_BYTES
    ctypes.memmove(start, values, len(values))
    block[: len(offsets)] = [start + each for each in offsets]
    return byref(block)


def _launch_config(metadata: Mapping[str, Any], grid: Sequence[int], stream: int) -> Any:
    """A reference to it."""
    cluster = metadata["cluster"]
    wanted = {
        _PROGRAMMATIC_STREAM_SERIALIZATION: (1,) if metadata["dependent_launch"] else (),
        _COOPERATIVE: (1,) if metadata["cooperative"] else (),
        _CLUSTER_DIMENSION: (cluster, 1, 1) if cluster > 1 else (),
    }
    attributes = [_LaunchAttribute(key, value) for key, value in wanted.items() if value]
    blocks = (grid[0] * cluster, *grid[1:], 1, 1)[:3]
    config = _LaunchConfig(
        grid=blocks,
        block=tuple(metadata.get("block") or (metadata["threads"], 1, 1)),
        shared_bytes=metadata["shared"],
        stream=stream,
        attributes=(_LaunchAttribute * len(attributes))(*attributes),
        attribute_count=len(attributes),
    )
    return byref(config)
