"""A call of one of torch's convolutions, and the problems that it amounts to.

torch.compile traces `read_geometry` and `compute_dtype`, so they keep to plain Python.
"""

import functools
import os
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

from convtune.core.arrays import torch_dtype
from convtune.core.dtypes import DType
from convtune.core.errors import InputError
from convtune.core.problem import ROLES, Axis, Direction, Math, Problem
from convtune.formats.tensors import layout_for_rank

DTYPES = {torch_dtype(dtype): dtype for dtype in (DType.FP32, DType.FP16, DType.BF16)}


class Geometry(NamedTuple):
    """A convolution's options, with one value for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...] | None
    """None is torch's 'same'."""
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def sides(self, filter_sizes: tuple[int, ...]) -> list[tuple[int, int]]:
        """The padding before and after each axis. 'same' puts an odd pixel after."""
        if self.padding is not None:
            return [(side, side) for side in self.padding]
        totals = [step * (size - 1) for step, size in zip(self.dilation, filter_sizes, strict=True)]
        return [(total // 2, total - total // 2) for total in totals]


class Problems(NamedTuple):
    """The problem behind each result. A transposed convolution's forward pass is a `bwd`."""

    output: Problem
    input_gradient: Problem
    weight_gradient: Problem


def read_geometry(
    rank: int,
    transposed: bool,
    stride: Any,
    padding: Any,
    dilation: Any,
    output_padding: Any,
    groups: Any,
) -> Geometry | None:
    """None for options that are torch's to reject, or to make sense of."""
    is_named = isinstance(padding, str)
    strides, dilations = _per_axis(stride, rank), _per_axis(dilation, rank)
    paddings, extras = _per_axis(0 if is_named else padding, rank), _per_axis(output_padding, rank)
    if not (strides and dilations and paddings and extras and _is_integer(groups)):
        return None
    if is_named and not transposed and padding == "same" and all(each == 1 for each in strides):
        return Geometry(strides, None, dilations, transposed, extras, groups)
    if is_named and (transposed or padding != "valid"):
        return None
    return Geometry(strides, paddings, dilations, transposed, extras, groups)


read_geometry_once = functools.lru_cache(maxsize=1024, typed=True)(read_geometry)


def _per_axis(option: Any, rank: int) -> tuple[int, ...] | None:
    values = tuple(option) if isinstance(option, (tuple, list)) else (option,)
    values = values * rank if len(values) == 1 else values
    return values if len(values) == rank and all(_is_integer(each) for each in values) else None


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def autocast_dtype(input: torch.Tensor) -> Any:
    """None if autocast is off."""
    kind = "cuda" if input.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def compute_dtype(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, autocast: Any
) -> Any:
    """The type that the convolution runs in. None if no kernel could."""
    if input.device.type not in ("cuda", "cpu") or input.dtype not in DTYPES:
        return None
    for tensor in (weight,) if bias is None else (weight, bias):
        is_alike = tensor.dtype in DTYPES if autocast else tensor.dtype == input.dtype
        if not is_alike or tensor.device != input.device:
            return None
    return autocast or input.dtype


def memory_format(input: torch.Tensor, weight: torch.Tensor) -> Any:
    """torch's rule for the results: channels last if either operand is, and never in 1-D."""
    formats = (suggest_memory_format(input), suggest_memory_format(weight))
    return formats[1] if formats[0] == torch.contiguous_format else formats[0]


def tf32_settings() -> tuple[str, bool]:
    """The flags on which TF32 depends. Unlike `allow_tf32`, this reads both of torch's ways."""
    return torch._C._get_fp32_precision_getter("cuda", "conv"), torch._C._get_cudnn_enabled()


def _math(input: torch.Tensor, weight: torch.Tensor, geometry: Geometry, dtype: Any) -> Math:
    """TF32 only where torch would give the call to cuDNN, and cuDNN might use it."""
    if not input.is_cuda or dtype is not torch.float32 or tf32_settings() != ("tf32", True):
        return Math.IEEE
    if os.environ.get("NVIDIA_TF32_OVERRIDE", "1") != "1":
        return Math.IEEE
    padding = [before for before, _ in geometry.sides(tuple(weight.shape[2:]))]
    try:
        backend = torch._C._select_conv_backend(
            input, weight, None, *geometry._replace(padding=tuple(padding))
        )
    except RuntimeError:  # A malformed call, which torch will reject.
        return Math.IEEE
    # Most depthwise layers go to a kernel of torch's own.
    return Math.TF32 if backend.name.startswith(("Cudnn", "Miopen")) else Math.IEEE


def problems_of(
    input: torch.Tensor, weight: torch.Tensor, geometry: Geometry, dtype: Any
) -> Problems | None:
    """None if the batched call is empty or malformed, or amounts to no problem."""
    rank = len(geometry.stride)
    if not input.dim() == weight.dim() == rank + 2 or dtype not in DTYPES:
        return None
    in_channels, out_channels = weight.shape[1] * geometry.groups, weight.shape[0]
    axes = _axes(tuple(input.shape[2:]), tuple(weight.shape[2:]), geometry)
    if not axes or input.shape[1] != (out_channels if geometry.transposed else in_channels):
        return None
    axes = (Axis(1, 1), *axes) if rank == 1 else axes
    layout = "NCHW" if memory_format(input, weight) == torch.contiguous_format else "NHWC"
    x_layout, w_layout, y_layout = (layout_for_rank(layout, role, len(axes)) for role in ROLES)
    math = _math(input, weight, geometry, dtype)

    def problem(direction: Direction) -> Problem:
        return Problem(
            direction=direction,
            batch=input.shape[0],
            in_channels=in_channels,
            out_channels=out_channels,
            axes=axes,
            groups=geometry.groups,
            x_type=DTYPES[dtype],
            w_type=DTYPES[dtype],
            y_type=DTYPES[dtype],
            x_layout=x_layout,
            w_layout=w_layout,
            y_layout=y_layout,
            math=math,
        )

    try:
        fwd, bwd, wrw = map(problem, Direction)
    except InputError:
        return None
    return Problems(bwd, fwd, wrw) if geometry.transposed else Problems(fwd, bwd, wrw)


def with_bias(problem: Problem) -> Problem:
    return replace(problem, epilogue=("bias",))


def _axes(
    sizes: tuple[int, ...], filter_sizes: tuple[int, ...], geometry: Geometry
) -> tuple[Axis, ...] | None:
    axes = []
    for index, (before, after) in enumerate(geometry.sides(filter_sizes)):
        size, taps = sizes[index], filter_sizes[index]
        stride, dilation = geometry.stride[index], geometry.dilation[index]
        if geometry.transposed:
            # The plain convolution that leads from this one's output back to its input.
            extra = geometry.output_padding[index]
            if not 0 <= extra < stride:
                return None
            size = (size - 1) * stride + (taps - 1) * dilation + 1 - before - after + extra
        axes.append(Axis(size, taps, stride, dilation, before, after))
    return tuple(axes)
