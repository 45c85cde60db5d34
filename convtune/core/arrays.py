"""NumPy and torch behind one small interface, so that all else is written once."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import erf, prod
from typing import Any

import numpy as np

from convtune.core.dtypes import DType
from convtune.core.problem import View
from convtune.core.tensors import is_dense

Array = Any
"""A NumPy array or a torch tensor."""
Pair = tuple[Array, Array | int]
"""Integers, and what they should equal."""

ALIGNMENT = 256
HOST_BLOCK = 2**20
DEVICE_BLOCK = 2**25

_NOT_IN_NUMPY = {dtype.info.array_name: dtype for dtype in (DType.BF16, DType.FP8, DType.BF8)}


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype.info.array_name in _NOT_IN_NUMPY:
        import ml_dtypes  # Takes a second, so only its types pay for it.

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.info.array_name))
        return extended
    return np.dtype(dtype.info.array_name)


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.info.array_name)


def _is_float8(array: Array) -> bool:
    return array.itemsize == 1 and "float8" in str(array.dtype)


class Arrays(ABC):
    """One kind of array in one place. Operators and slicing are the same for all kinds.

    torch can do little with 8-bit floats but slice, copy and convert them. For all else they go
    through `widened`, `negated`, `take` and `put`.
    """

    xp: Any
    """The library itself, for the functions that NumPy and torch spell alike."""
    torch_device: str | None = None
    block_size: int = HOST_BLOCK
    """How many elements to work on at a time."""
    kernel_alignment: int = 64
    """The bytes to which a kernel may count on its buffers being aligned."""

    @abstractmethod
    def dtype(self, dtype: DType) -> Any:
        """The library's own name for a type."""

    @abstractmethod
    def view(self, flat: Array, view: View) -> Array:
        """A strided array that shares the memory of `flat`."""

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array:
        """The values in another type, contiguous. It may share memory if nothing changes."""

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        """The values on the host. It may share memory."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray[Any, Any]) -> Array:
        """A contiguous copy, aligned for a kernel."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def why_foreign(self, array: Any, is_written: bool) -> str | None:
        """What a caller's object must be to count as one of these arrays, or None if it is."""

    @abstractmethod
    def is_laid_out(self, array: Array, view: View) -> bool:
        """Whether a kernel can work on its memory as it lies."""

    @abstractmethod
    def flat(self, array: Array) -> Array:
        """The memory of an array that is laid out."""

    @abstractmethod
    def erf(self, values: Array) -> Array:
        """Of float64 values, to within 1e-8."""

    def assign(self, target: Array, source: Array) -> None:
        target[...] = source

    def allocate(self, count: int, dtype: DType) -> Array:
        """A flat array for a kernel, made as quickly as can be."""
        return self.empty(count, dtype)

    def empty(self, count: int, dtype: DType) -> Array:
        """A flat array that starts on a multiple of `ALIGNMENT` bytes."""
        return self._aligned_bytes(count * dtype.itemsize).view(self.dtype(dtype))

    def _aligned_bytes(self, nbytes: int) -> Array:
        spare = self.xp.empty(nbytes + ALIGNMENT, dtype=self.xp.int8, device=self.torch_device)
        start = -self.address(spare) % ALIGNMENT
        return spare[start : start + nbytes]

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        if dtype.is_float8:
            return self.zeros(shape, DType.I8).view(self.dtype(dtype))
        return self.xp.zeros(tuple(shape), dtype=self.dtype(dtype), device=self.torch_device)

    def widened(self, array: Array) -> Array:
        """8-bit floats in fp32, and any other array as it is."""
        return self.cast(array, DType.FP32) if _is_float8(array) else array

    def negated(self, flat: Array) -> Array:
        return (self._movable(flat) ^ -128).view(flat.dtype) if _is_float8(flat) else -flat

    def take(self, flat: Array, offsets: Array) -> Array:
        return self._movable(flat)[offsets].view(flat.dtype)

    def put(self, flat: Array, offsets: Array, values: Array) -> None:
        """`values` have the type of `flat`."""
        self._movable(flat)[offsets] = self._movable(values)

    def _movable(self, flat: Array) -> Array:
        return flat.view(self.xp.int8) if _is_float8(flat) else flat

    def arange(self, indices: range) -> Array:
        return self.xp.arange(
            indices.start, indices.stop, dtype=self.xp.int64, device=self.torch_device
        )

    def copy(self, flat: Array) -> Array:
        copied = self._aligned_bytes(flat.nbytes).view(flat.dtype)
        copied[...] = flat
        return copied

    def adopt(self, array: Array, owner: "Arrays") -> Array:
        """One of `owner`'s arrays, moved here if it lives elsewhere."""
        if owner.torch_device == self.torch_device:
            return array
        return self.from_numpy(owner.to_numpy(array))

    def words(self, flat: Array) -> Array:
        """The same bytes as the widest integers that fit, which are quickest to fill or compare."""
        xp, nbytes = self.xp, flat.nbytes
        return flat.view(xp.int8 if nbytes % 4 else xp.int32 if nbytes % 8 else xp.int64)

    def any_pair_differs(self, pairs: Sequence[Pair]) -> bool:
        return any((first != second).any() for first, second in pairs)

    def any_bit_differs(self, first: Array, second: Array) -> bool:
        return self.any_pair_differs([(self.words(first), self.words(second))])

    def any_value_differs(self, first: Array, second: Array) -> bool:
        """-0.0 equals 0.0, and NaN in `first` equals nothing that is not NaN."""
        return bool((self.widened(first) != self.widened(second)).any())

    def outside(self, values: Array, low: Array, high: Array) -> Array:
        """Which values are NaN or lie outside their bounds."""
        with np.errstate(invalid="ignore"):
            return ~((values >= low) & (values <= high))


class _NumPyArrays(Arrays):
    xp = np

    def dtype(self, dtype: DType) -> Any:
        return numpy_dtype(dtype)

    def view(self, flat: Array, view: View) -> Array:
        strides = [stride * flat.itemsize for stride in view.strides]
        return np.ndarray(view.shape, flat.dtype, flat.view(np.int8), strides=strides)

    def cast(self, array: Array, dtype: DType) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return array.astype(numpy_dtype(dtype), order="C", copy=False)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Array:
        return self.copy(array.reshape(prod(array.shape))).reshape(array.shape)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def why_foreign(self, array: Any, is_written: bool) -> str | None:
        if not isinstance(array, np.ndarray):
            return f"must be a NumPy array, not a {type(array).__name__}"
        if is_written and not array.flags.writeable:
            return "is an output, so it must be writable"
        return None

    def is_laid_out(self, array: Array, view: View) -> bool:
        strides = tuple([stride / array.itemsize for stride in array.strides])
        # A kernel that wrote to read-only memory by mistake would end the process.
        return array.flags.writeable and view.has_strides(strides)

    def flat(self, array: Array) -> Array:
        return np.asarray(array).ravel(order="K")

    def erf(self, values: Array) -> Array:
        return np.interp(values, *_erf_table())

    def any_value_differs(self, first: Array, second: Array) -> bool:
        # NumPy compares 16-bit floats one at a time, so let the bits answer when they can.
        with np.errstate(invalid="ignore"):
            return self.any_bit_differs(first, second) and bool((first != second).any())


@functools.cache
def _erf_table() -> tuple[Array, Array]:
    """NumPy has no erf."""
    points = np.linspace(-6, 6, 2**16 + 1)
    return points, np.array(list(map(erf, points)))


class _TorchArrays(Arrays):
    def __init__(self, torch_device: str) -> None:
        import torch

        self.xp = torch
        self.torch_device = torch_device
        self._device = torch.device(torch_device)
        if torch_device != "cpu":
            self.block_size, self.kernel_alignment = DEVICE_BLOCK, 16

    def dtype(self, dtype: DType) -> Any:
        return torch_dtype(dtype)

    def view(self, flat: Array, view: View) -> Array:
        return flat.as_strided(view.shape, view.strides)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(torch_dtype(dtype), memory_format=self.xp.contiguous_format).contiguous()

    # torch and NumPy exchange only NumPy's own types, so the others travel as their bits.
    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        host = array.detach().cpu()
        if dtype := _NOT_IN_NUMPY.get(str(host.dtype).removeprefix("torch.")):
            bits = host.view(getattr(self.xp, f"int{8 * dtype.itemsize}"))
            return np.asarray(bits.numpy()).view(numpy_dtype(dtype))
        return np.asarray(host.numpy())

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Array:
        if dtype := _NOT_IN_NUMPY.get(array.dtype.name):
            return self.from_numpy(array.view(f"i{dtype.itemsize}")).view(torch_dtype(dtype))
        host = self.xp.from_numpy(np.require(array, requirements=["C", "W"]))
        return host.to(self.torch_device, copy=True)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def why_foreign(self, array: Any, is_written: bool) -> str | None:
        if not isinstance(array, self.xp.Tensor):
            return f"must be a torch tensor on {self._device}, not a {type(array).__name__}"
        if array.device != self._device:
            return f"must be on {self._device}, not {array.device}"
        if not is_dense(array):
            return "must be an ordinary tensor, not a sparse, nested, fake or wrapped one"
        if array._is_zerotensor():
            return "is an output, so it must be writable" if is_written else None
        if not array.untyped_storage().data_ptr() and array.numel():
            return "must have memory, but its storage has been freed"
        return None

    def is_laid_out(self, array: Array, view: View) -> bool:
        is_lazy = array.is_neg() or array._is_zerotensor()
        return not is_lazy and view.has_strides(array.stride())

    def flat(self, array: Array) -> Array:
        return array.detach().as_strided((array.numel(),), (1,))

    def erf(self, values: Array) -> Array:
        return values.erf()

    def any_pair_differs(self, pairs: Sequence[Pair]) -> bool:
        # One reduction and one wait for all, since each costs more than most comparisons.
        counts = [first.numel() for first, _ in pairs]
        flags = self.xp.empty(sum(counts), dtype=self.xp.bool, device=self._device)
        for (first, second), part in zip(pairs, flags.split_with_sizes(counts), strict=True):
            self.xp.ne(first, second, out=part if first.dim() == 1 else part.view_as(first))
        return bool(flags.any())

    def empty(self, count: int, dtype: DType) -> Array:
        is_aligned = self._device.type == "cuda"
        return self.allocate(count, dtype) if is_aligned else super().empty(count, dtype)

    def assign(self, target: Array, source: Array) -> None:
        target.detach().copy_(source.detach())

    def allocate(self, count: int, dtype: DType) -> Array:
        # torch aligns every allocation well enough.
        return self.xp.empty(count, dtype=torch_dtype(dtype), device=self._device)


def arrays_for(torch_device: str | None) -> Arrays:
    """torch's arrays on the named device, or NumPy's for None."""
    return _NumPyArrays() if torch_device is None else _TorchArrays(torch_device)
