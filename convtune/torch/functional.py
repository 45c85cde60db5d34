"""torch.nn.functional's convolutions, with our kernels where they have been tuned."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convtune.torch import modes, operators, plans
from convtune.torch.geometry import (
    Geometry,
    autocast_dtype,
    compute_dtype,
    read_geometry,
    read_geometry_once,
)

Sizes = int | Sequence[int]


def _plain(rank: int, theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        output = _ours(input, weight, bias, (rank, False, stride, padding, dilation, 0, groups))
        if output is None:
            return theirs(input, weight, bias, stride, padding, dilation, groups)
        return output

    return _named_as(theirs, convolve)


def _transposed(rank: int, theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        options = (rank, True, stride, padding, dilation, output_padding, groups)
        output = _ours(input, weight, bias, options)
        if output is None:
            return theirs(input, weight, bias, stride, padding, output_padding, groups, dilation)
        return output

    return _named_as(theirs, convolve)


def _named_as(theirs: Callable[..., Tensor], ours: Callable[..., Tensor]) -> Callable[..., Tensor]:
    ours.__name__ = ours.__qualname__ = theirs.__name__
    # torch.compile counts recompilations for each code object.
    ours.__code__ = ours.__code__.replace(co_name=theirs.__name__)
    ours.__module__ = "convtune.torch"
    ours.__doc__ = f"`torch.nn.functional.{theirs.__name__}`, with our kernels where they won."
    return ours


conv1d = _plain(1, torch.conv1d)
conv2d = _plain(2, torch.conv2d)
conv3d = _plain(3, torch.conv3d)
conv_transpose1d = _transposed(1, torch.conv_transpose1d)
conv_transpose2d = _transposed(2, torch.conv_transpose2d)
conv_transpose3d = _transposed(3, torch.conv_transpose3d)

REPLACEMENTS = {
    torch.conv1d: conv1d,
    torch.conv2d: conv2d,
    torch.conv3d: conv3d,
    torch.conv_transpose1d: conv_transpose1d,
    torch.conv_transpose2d: conv_transpose2d,
    torch.conv_transpose3d: conv_transpose3d,
}


def _ours(input: Any, weight: Any, bias: Any, options: tuple[Any, ...]) -> Tensor | None:
    """The output, or None to leave the whole call, errors included, to torch."""
    is_traced = torch.compiler.is_compiling()
    if is_traced or not modes.is_ordinary(input, weight, bias):
        if modes.switched_off or modes.is_transformed():
            return None
        if not is_traced and torch._C._is_torch_function_mode_enabled():
            # A mode would see, and slow, every step of the way to the kernel, and the kernel's own.
            with torch._C.DisableTorchFunction():
                return _ours(input, weight, bias, options)
        if not modes.suits_operators(input, weight, bias):
            return None
        if not is_traced and modes.is_counting_flops():
            return None
        run, geometry = _as_operator, read_geometry(*options)
    else:
        try:
            run, geometry = _eagerly, read_geometry_once(*options)
        except TypeError:  # A list cannot be a key.
            run, geometry = _eagerly, read_geometry(*options)
    if geometry is None:
        return None
    if input.dim() != len(geometry.stride) + 1:
        return run(input, weight, bias, geometry)
    if not modes.suits_operators(input, weight, bias):
        return None
    output = run(input.unsqueeze(0), weight, bias, geometry)
    return None if output is None else output.squeeze(0)


def _as_operator(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Tensor | None:
    dtype = compute_dtype(input, weight, bias, autocast_dtype(input))
    if dtype is None or not input.dim() == weight.dim() == len(geometry.stride) + 2:
        return None
    return operators.convolution(*_cast(input, weight, bias, dtype), *geometry)


def _eagerly(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
) -> Tensor | None:
    autocast = autocast_dtype(input) if torch._C._is_any_autocast_enabled() else None
    plan = plans.plan_for(input, weight, bias, geometry, autocast)
    return plan and run_plan(plan, input, weight, bias)


def run_plan(plan: plans.Plan, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None if it has no kernel of ours for the call."""
    is_recorded = torch.is_grad_enabled() and (
        weight.requires_grad or input.requires_grad or (bias is not None and bias.requires_grad)
    )
    if not (plan.has_kernels if is_recorded else plan.for_output):
        plan.tallies[0].calls += 1
        return None
    if plan.casts:
        input, weight, bias = _cast(input, weight, bias, plan.dtype)
    if is_recorded:
        return operators.differentiable(input, weight, bias, plan)
    return plan.forward(input, weight, bias)


def _cast(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    return (
        input if input.dtype == dtype else input.to(dtype),
        weight if weight.dtype == dtype else weight.to(dtype),
        bias if bias is None or bias.dtype == dtype else bias.to(dtype),
    )
