"""Our kernels on torch's tensors, with all that can be worked out beforehand done once."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import profiler

from convtune.core.arrays import ALIGNMENT, arrays_for, numpy_dtype, torch_dtype
from convtune.core.dtypes import DType
from convtune.core.problem import Problem, View
from convtune.core.tensors import address_if_aligned
from convtune.drivers.base import BindAt, Call
from convtune.runtime.convolution import Convolution
from convtune.torch.geometry import DTYPES

_MAX_CALLS_KEPT = 256
_MAX_ARRAYS_KEPT = 4096

_inductors: Any = torch._C._dynamo.guards
"""The helpers of Inductor's code, which skip the dispatcher."""

Addresses = tuple[int, ...]
address_of = Tensor.data_ptr


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class TensorKernel:
    """Takes the operands that `names` lists.

    They must be dense tensors with plain memory, of the problem's shapes and types, on the
    kernel's device.
    """

    def __init__(
        self, convolution: Convolution, names: Sequence[str], device: torch.device, rank: int
    ) -> None:
        problem = convolution.problem
        self._convolution = convolution
        self._label = f"convtune::{problem.direction} {convolution.solver}"
        self._names = (*names, *problem.outputs)
        self._views = [tensor_view(problem, name, rank) for name in self._names]
        is_cpu = device.type == "cpu"
        self._alignment = arrays_for(None if is_cpu else str(device)).kernel_alignment
        self._bind_at = _on_the_cpu(convolution) if is_cpu else convolution.bind_at
        self._calls: dict[Addresses, Call] = {}
        self._empty = _allocator(device)
        self.written = [
            Buffer(view.shape, view.strides, torch_dtype(each.dtype))
            for view, each in zip(self._views[len(names) :], problem.outputs.values(), strict=True)
        ]
        """The result, any statistics, and then one buffer for all the workspaces, if it has any."""
        sizes = (each.nbytes + -each.nbytes % ALIGNMENT for each in convolution.workspaces.values())
        *starts, self.workspace_bytes = itertools.accumulate(sizes, initial=0)
        self._workspace_starts = dict(zip(convolution.workspaces, starts, strict=True))
        if starts:
            self.written.append(Buffer((self.workspace_bytes,), (1,), torch.uint8))
        self._allocators = [functools.partial(self._empty, *each) for each in self.written]
        self._new_result = self._allocators[0]
        self._new_workspace = self._allocators[-1] if starts else None

    def fits(self, index: int, operand: Tensor) -> bool:
        """Whether it has the strides that the problem gives it."""
        return self._views[index].has_strides(operand.stride())

    def laid_out(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """With a copy for each that does not fit."""
        return [
            each if self.fits(index, each) else self._copy(each, self._views[index])
            for index, each in enumerate(operands)
        ]

    def allocate(self) -> list[Tensor]:
        return [each() for each in self._allocators]

    def run(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
        """An eager call's result, from operands that fit. Loops would double its cost."""
        result, workspace = self._new_result(), None
        addresses: Addresses
        if bias is None:
            addresses = first.data_ptr(), second.data_ptr(), result.data_ptr()
        else:
            addresses = first.data_ptr(), second.data_ptr(), bias.data_ptr(), result.data_ptr()
        if self._new_workspace:
            workspace = self._new_workspace()
            addresses += (workspace.data_ptr(),)
        if (call := self._calls.get(addresses)) and not profiler._is_profiler_enabled:
            call()
        else:
            tensors = first, second, bias, result, workspace
            self.launch(addresses, [each for each in tensors if each is not None])
        return result

    def run_any(self, *operands: Tensor) -> Tensor:
        return self.run(*self.laid_out(operands))

    def launch(self, addresses: Addresses, owners: Sequence[Tensor]) -> None:
        """On operands that fit, and then the written buffers. Each lies within its owner."""
        # A model's tensors come back to the same addresses at every step.
        call = self._calls.get(addresses) or self._bind(addresses, owners)
        if profiler._is_profiler_enabled:
            with profiler.record_function(self._label):
                call()
        else:
            call()

    def tensors_at(self, addresses: Addresses, owners: Sequence[Tensor]) -> dict[str, Tensor]:
        """The operands and the outputs of a launch."""
        return {
            name: _inductors._reinterpret_tensor(
                owner, view.shape, view.strides, (address - owner.data_ptr()) // owner.itemsize
            )
            for name, view, address, owner in zip(
                self._names, self._views, addresses, owners, strict=False
            )
        }

    def _bind(self, addresses: Addresses, owners: Sequence[Tensor]) -> Call:
        for owner in owners:
            _refuse_if_freed(owner)
        if not self._bind_at or any(address % self._alignment for address in addresses):
            tensors = self.tensors_at(addresses, owners)
            arrays = {name: _adapted(tensor) for name, tensor in tensors.items()}
            return functools.partial(self._convolution, **arrays)
        named = dict(zip(self._names, addresses, strict=False))
        for name, start in self._workspace_starts.items():
            named[name] = addresses[-1] + start
        if len(self._calls) >= _MAX_CALLS_KEPT:
            self._calls.clear()
        call = self._calls[addresses] = self._bind_at(named)
        return call

    def _copy(self, tensor: Tensor, view: View) -> Tensor:
        _refuse_if_freed(tensor)
        return self._empty(view.shape, view.strides, tensor.dtype).copy_(tensor)


def _refuse_if_freed(tensor: Tensor) -> None:
    if not address_if_aligned(tensor, 1):
        raise RuntimeError("a convolution's operand must have memory; its storage has been freed")


def _adapted(tensor: Tensor) -> Any:
    """A problem has at least two spatial axes, and a CPU kernel takes NumPy's arrays."""
    tensor = tensor.unsqueeze(2) if tensor.dim() == 3 else tensor
    if tensor.is_cuda:
        return tensor
    view = View(tuple(tensor.shape), tensor.stride())
    return _array_at(tensor.data_ptr(), view, DTYPES[tensor.dtype], tensor)


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    empty: Callable[..., Tensor] = getattr(_inductors, f"_empty_strided_{device.type}")
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return empty
    index, current = device.index, torch._C._cuda_getDevice

    def on_its_card(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        if current() == index:
            return empty(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return on_its_card


def tensor_view(problem: Problem, name: str, rank: int) -> View:
    """An operand as torch has it: in 1-D, without the problem's height of 1."""
    view = problem.torch_view(name)
    assert view, "torch's own layouts keep the groups with the channels"
    if rank > 1 or len(view.shape) == 1:
        return view
    return View(view.shape[:2] + view.shape[3:], view.strides[:2] + view.strides[3:])


def _on_the_cpu(convolution: Convolution) -> BindAt | None:
    if not (bind := convolution.in_place):
        return None
    sizes = {name: (each.numel, each.dtype) for name, each in convolution.problem.operands.items()}
    sizes |= {name: (each.count, each.dtype) for name, each in convolution.workspaces.items()}

    def bind_at(addresses: Mapping[str, int]) -> Call:
        arrays = {name: _flat_array_at(at, *sizes[name]) for name, at in addresses.items()}
        # Binding notes the thread's floating-point mode, so it is left to each call.
        return lambda: bind(arrays)()

    return bind_at


@functools.lru_cache(maxsize=_MAX_ARRAYS_KEPT)
def _flat_array_at(address: int, count: int, dtype: DType) -> Any:
    """It owns no memory. A model's tensors come back to the same addresses at every step."""
    return _array_at(address, View((count,), (1,)), dtype)


def _array_at(address: int, view: View, dtype: DType, owner: object = None) -> Any:
    """`Tensor.numpy` would leave the storage unresizable for good, which breaks FSDP."""
    interface = {
        "data": (address, False),
        "shape": view.shape,
        "strides": tuple(stride * dtype.itemsize for stride in view.strides),
        "typestr": f"<i{dtype.itemsize}",
        "version": 3,
    }
    bits = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return bits.view(numpy_dtype(dtype))
