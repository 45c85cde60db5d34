"""Triton's interpreter, mended for the length of one launch.

This leans on Triton's private names. Every patch is undone on the way out, so the same process
can go on to compile.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from convtune.core.dtypes import DType
from convtune.core.errors import UnavailableError
from convtune.core.launches import Argument, Launch, Pointer, Scalar, TensorMap
from convtune.drivers.base import Buffers

_BUILDER = interpreter.interpreter_builder
_NARROW_FLOATS = {
    dtype.triton_name: getattr(ml_dtypes, dtype.info.array_name)
    for dtype in (DType.BF16, DType.FP8, DType.BF8)
}
# The builder's arithmetic, which treats such a value as the integer that stores it.
_ARITHMETIC = ("binary_op", "unary_op", "ternary_op", "create_fma", "create_dot")


def run_programs(
    launch: Launch, buffers: Buffers, on_program: Callable[[tuple[int, int, int]], None] | None
) -> None:
    function = launch.source.function
    if function.is_gluon():
        raise UnavailableError("the interpreter cannot run Gluon kernels")
    width, height, depth = (*launch.grid, 1, 1)[:3]
    body = _rewritten(function.fn)
    # Masked lanes may overflow or hold NaN, as they do on a GPU, where it draws no warning.
    with _mended_interpreter(function.fn), np.errstate(all="ignore"):
        arguments = {name: _value(given, buffers) for name, given in launch.arguments.items()}
        _BUILDER.set_grid_dim(width, height, depth)
        for z, y, x in itertools.product(range(depth), range(height), range(width)):
            _BUILDER.set_grid_idx(x, y, z)
            if on_program:
                on_program((x, y, z))
            body(**arguments, **launch.constants)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _scalar(value: float, triton_type: Any, numpy_type: Any) -> Any:
    handle = interpreter.TensorHandle(np.array([value], numpy_type), triton_type)
    return tl.tensor(handle, triton_type)


def _address(buffer: Any, dtype: DType, offset: int = 0) -> Any:
    address = buffer.ctypes.data + offset * dtype.itemsize
    return _scalar(address, tl.pointer_type(tl.str_to_ty(dtype.triton_name, None)), np.uint64)


def _value(argument: Argument, buffers: Buffers) -> Any:
    if isinstance(argument, Pointer):
        return _address(buffers[argument.buffer], argument.dtype)
    if isinstance(argument, TensorMap):
        return _descriptor(argument, buffers)
    scalar = Scalar.of(argument)
    name = scalar.dtype.info.array_name
    return _scalar(scalar.value, getattr(tl, name), getattr(np, name))


def _descriptor(view: TensorMap, buffers: Buffers) -> Any:
    if view.corners or view.declared_box or (view.steps and set(view.steps) != {1}):
        raise UnavailableError("the interpreter runs no TensorMap with steps, corners or two boxes")
    base = _address(buffers[view.buffer], view.dtype, view.offset)
    return tl.make_tensor_descriptor(
        base,
        shape=[tl.constexpr(size) for size in view.shape],
        strides=[tl.constexpr(stride) for stride in view.strides],
        block_shape=[tl.constexpr(size) for size in view.box],
    )


@contextmanager
def _mended_interpreter(function: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:

        def patch(owner: object, name: str, value: object) -> None:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        # Triton patches the language modules that a function can see. Its own library sees
        # `tl.core`, and a kernel sees `tl`.
        for seer in (function, tl.standard.zeros.fn):
            stack.callback(interpreter._patch_lang(seer).restore)
        patch(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        patch(tl.constexpr, "__getattr__", _constant_field)
        patch(triton.JITFunction, "__call__", _call_nested)
        for name in _ARITHMETIC:
            patch(_BUILDER, name, _through_fp32(getattr(_BUILDER, name)))
        cast = _rounding_to_nearest(_BUILDER.cast_impl)
        patch(_BUILDER, "cast_impl", cast)
        patch(_BUILDER, "create_fp_to_fp", cast)
        patch(
            _BUILDER,
            "get_bf16",
            lambda value: _narrowed(np.array([value], np.float32), tl.bfloat16),
        )
        # Launches run one after another here, so a dependent launch has nothing to wait for.
        for name in ("gdc_wait", "gdc_launch_dependents"):
            patch(tl.extra.cuda, name, lambda: None)
        # This check triples the cost of integer arithmetic, and only debug mode reads it.
        patch(_BUILDER, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
        yield


def _constant_field(constant: Any, name: str) -> Any:
    """The compiler reads a NamedTuple's fields through `tl.constexpr`, so this must too."""
    value = vars(constant).get("value")
    if name not in getattr(value, "_fields", ()):
        raise AttributeError(name)
    return getattr(value, name)


def _call_nested(jit_function: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(jit_function.fn)(*args, **kwargs)


def _is_narrow(value: object) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar.name in _NARROW_FLOATS


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    stored = value.data.view(_NARROW_FLOATS[value.dtype.scalar.name])
    return interpreter.TensorHandle(stored.astype(np.float32), tl.float32)


def _narrowed(data: Any, triton_type: Any) -> Any:
    """Rounds to the nearest, ties to even, where Triton's own conversion truncates."""
    numpy_type = _NARROW_FLOATS[triton_type.name]
    if triton_type.is_fp8():
        # A card's conversion saturates.
        largest = float(ml_dtypes.finfo(numpy_type).max)  # type: ignore[no-untyped-call]
        data = np.clip(data, -largest, largest)
    bits = f"uint{triton_type.primitive_bitwidth}"
    return interpreter.TensorHandle(data.astype(numpy_type).view(bits), triton_type)


def _through_fp32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def mended(*operands: Any) -> Any:
        handles = [value for value in operands if isinstance(value, interpreter.TensorHandle)]
        result = operation(*map(_widened, operands))
        # The last operand has the result's type: a dot's accumulator, a select's alternative.
        if _is_narrow(handles[-1]) and result.data.dtype != np.bool_:
            return _narrowed(result.data, handles[-1].dtype.scalar)
        return result

    return mended


def _rounding_to_nearest(cast: Callable[..., Any]) -> Callable[..., Any]:
    def mended(source: Any, to_type: Any, *rounding_mode: Any) -> Any:
        source = _widened(source)
        if to_type.scalar.name in _NARROW_FLOATS:
            return _narrowed(source.data, to_type.scalar)
        return cast(source, to_type)

    return mended
