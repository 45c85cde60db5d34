"""The two ways into a plan: custom operators for tracers, and a quicker one for eager mode.

The operators look for kernels when they run. So a compiled graph does not depend on the database,
and their results have the same strides whoever computes them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from convtune.torch import fallback, plans
from convtune.torch.fallback import Gradients
from convtune.torch.geometry import Geometry, memory_format

_GEOMETRY = (
    "SymInt[] stride, SymInt[]? padding, SymInt[] dilation, bool transposed,"
    " SymInt[] output_padding, SymInt groups"
)
# The strides decide the layout, and so the problem.
_TAGS = (torch.Tag.needs_exact_strides,)


def _geometry(options: Sequence[Any]) -> Geometry:
    return Geometry._make(tuple(each) if isinstance(each, list) else each for each in options)


def _empty_like(result: torch.Tensor, layout: Any) -> torch.Tensor:
    layout = layout if result.dim() > 1 else torch.contiguous_format
    return torch.empty(result.shape, dtype=result.dtype, device=result.device, memory_format=layout)


def _laid_out(result: torch.Tensor, layout: Any) -> torch.Tensor:
    if result.dim() == 1 or result.is_contiguous(memory_format=layout):
        return result
    return _empty_like(result, layout).copy_(result)


def _convolution(input: Any, weight: Any, bias: Any, *options: Any) -> torch.Tensor:
    output = plans.forward(input, weight, bias, _geometry(options))
    return _laid_out(output, memory_format(input, weight))


def _fake_convolution(input: Any, weight: Any, bias: Any, *options: Any) -> torch.Tensor:
    output = fallback.forward(input, weight, bias, _geometry(options))
    return _empty_like(output, memory_format(input, weight))


def _gradients(gradient: Any, input: Any, weight: Any, wanted: Any, *options: Any) -> list[Any]:
    gradients = plans.backward(gradient, input, weight, _geometry(options), wanted)
    layout = memory_format(input, weight)
    return [_laid_out(each, layout) for each in gradients if each is not None]


def _fake_gradients(
    gradient: Any, input: Any, weight: Any, wanted: Any, *options: Any
) -> list[Any]:
    alike = (input, weight, gradient.new_empty(gradient.shape[1]))
    layout = memory_format(input, weight)
    return [_empty_like(alike[index], layout) for index in range(3) if wanted[index]]


convolution = torch.library.custom_op(
    "convtune::convolution",
    _convolution,
    mutates_args=(),
    schema=f"(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor",
    tags=_TAGS,
)
convolution_backward = torch.library.custom_op(
    "convtune::convolution_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor input, Tensor weight, bool[] wanted, {_GEOMETRY}) -> Tensor[]",
    tags=_TAGS,
)


def is_observed() -> bool:
    """Whether a dispatch mode, such as a tracer's, has to see every operator."""
    return bool(torch._C._len_torch_dispatch_stack())


def _backward(ctx: Any, gradient: torch.Tensor, as_operator: bool) -> Gradients:
    input, weight = ctx.saved_tensors
    wanted = [*ctx.needs_input_grad[:3]]
    # A gradient that will be differentiated again, or one that vmap has batched.
    if torch.is_grad_enabled() or not torch._C._has_storage(gradient):
        return fallback.backward(gradient, input, weight, ctx.geometry, wanted)
    if not as_operator:
        return plans.backward(gradient, input, weight, ctx.geometry, wanted)
    found = iter(convolution_backward(gradient, input, weight, wanted, *ctx.geometry))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _save_for_backward(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = _geometry(inputs[3:])


def _operator_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_backward(ctx, gradient, as_operator=True), *[None] * len(Geometry._fields)


convolution.register_fake(_fake_convolution)
convolution.register_autograd(_operator_backward, setup_context=_save_for_backward)
convolution_backward.register_fake(_fake_gradients)


class ConvtuneConvolution(torch.autograd.Function):  # type: ignore[misc]
    """The operator without the dispatcher, whose Python layers cost more than many a kernel."""

    @staticmethod
    def forward(ctx: Any, input: Any, weight: Any, bias: Any, plan: plans.Plan) -> torch.Tensor:
        ctx.save_for_backward(input, weight)
        ctx.geometry = plan.geometry
        return plan.forward(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        is_traced = is_observed() or type(gradient) is not torch.Tensor
        return *_backward(ctx, gradient, as_operator=is_traced), None


# The Python layer round `apply` serves only torch.func, whose calls never come this far.
eager_convolution = super(torch.autograd.Function, ConvtuneConvolution).apply
