"""What torch's state, and a tensor's kind, allow a call to be."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import _functorch, _is_torch_function_mode_enabled, _is_tracing
from torch._C._functorch import peek_interpreter_stack as _peek_transform
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from convtune.torch.geometry import tf32_settings

Settings = tuple[Any, ...]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_TRACERS_TYPES = (FakeTensor, FunctionalTensor)

switched_off: list[None] = []
"""An entry for each `disabled()` that is open."""

is_observed = torch._C._len_torch_dispatch_stack
"""Whether a dispatch mode, such as a tracer's, has to see every operator."""


@contextmanager
def disabled() -> Iterator[None]:
    """Leaves every call that begins meanwhile, on any thread, to torch."""
    switched_off.append(None)
    try:
        yield
    finally:
        switched_off.pop()


def is_transformed() -> bool:
    """By torch.func, forward-mode autograd or TorchScript, which have rules for torch's alone."""
    # Of the ways to ask this, only isinstance is traced rightly by torch.compile.
    is_mapped = isinstance(_functorch.peek_interpreter_stack(), _functorch.CInterpreter)
    return bool(is_mapped or forward_ad._current_level >= 0 or torch.jit.is_tracing())


def is_counting_flops() -> bool:
    """The counter knows only torch's convolution, and teaching it ours would import Triton."""
    modules = (type(mode).__module__ for mode in _get_current_dispatch_mode_stack())
    return "torch.utils.flop_counter" in modules


def suits_operators(first: Any, second: Any, optional: Any) -> bool:
    """A subclass, such as DTensor, knows torch's convolution and not ours."""
    for tensor in (first, second) if optional is None else (first, second, optional):
        if type(tensor) not in _PLAIN_TYPES and not isinstance(tensor, _TRACERS_TYPES):
            return False
        if tensor.layout != torch.strided or tensor.is_nested:
            return False
    return True


def is_ordinary(first: Any, second: Any, optional: Any) -> bool:
    """Whether a call is on torch's own classes, and nothing watches, transforms or forbids it."""
    return (
        type(first) in _PLAIN_TYPES
        and type(second) in _PLAIN_TYPES
        and (optional is None or type(optional) in _PLAIN_TYPES)
        and not (switched_off or is_observed() or _is_torch_function_mode_enabled())
        and not (_peek_transform() or forward_ad._current_level >= 0 or _is_tracing())
    )


def is_deterministic() -> bool:
    return bool(torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic())


def is_capturing() -> bool:
    is_on_a_gpu = not torch.compiler.is_compiling() and torch.cuda.is_initialized()
    return bool(is_on_a_gpu and torch._C._cuda_isCurrentStreamCapturing())


@functools.cache
def settings_reader(is_cuda: bool, dtype: Any, casts: bool) -> Callable[[], Settings]:
    """Reads the part of torch's state on which a plan for such an input depends.

    On a GPU, the first is whether a CUDA graph is being captured.
    """
    first = torch._C._cuda_isCurrentStreamCapturing if is_cuda else torch.get_num_threads
    algorithms, cudnns = torch._C._get_deterministic_algorithms, torch._C._get_cudnn_deterministic
    kind, may_be_tf32 = "cuda" if is_cuda else "cpu", is_cuda and dtype is torch.float32
    return lambda: (
        first(),
        algorithms() or cudnns(),
        may_be_tf32 and tf32_settings(),
        casts and torch.get_autocast_dtype(kind),
    )
