"""The two ways into a plan: custom operators for tracers, and a quicker one for eager mode.

The operators look for kernels when they run. So a compiled graph does not depend on the database,
and their results have the same strides whoever computes them. A graph that holds them may itself
be transformed, so wherever only torch's convolution has a rule, they turn into that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from convtune.torch import fallback, modes, plans
from convtune.torch.fallback import Gradients
from convtune.torch.geometry import Geometry, memory_format, tf32_settings
from convtune.torch.modes import switched_off

_GEOMETRY = (
    "SymInt[] stride, SymInt[]? padding, SymInt[] dilation, bool transposed,"
    " SymInt[] output_padding, SymInt groups"
)
_library = torch.library.Library("convtune", "FRAGMENT")


class _Unplanned(NamedTuple):
    """Stands for the plan of a call that goes on through the dispatcher."""

    geometry: Geometry
    forward: Callable[..., Tensor]
    usual_backward: None = None


def _geometry(options: Sequence[Any]) -> Geometry:
    return Geometry._make(tuple(each) if isinstance(each, list) else each for each in options)


def _empty_like(result: Tensor, layout: Any) -> Tensor:
    layout = layout if result.dim() > 1 else torch.contiguous_format
    return torch.empty(result.shape, dtype=result.dtype, device=result.device, memory_format=layout)


def _forward(run: Callable[..., Tensor], input: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return run(input, weight, bias, _geometry(options))


def _backward(
    run: Callable[..., Gradients], grad: Any, input: Any, weight: Any, wanted: Any, *options: Any
) -> list[Tensor]:
    gradients = run(grad, input, weight, _geometry(options), wanted)
    return [each for each in gradients if each is not None]


def _fake_forward(input: Any, weight: Any, bias: Any, *options: Any) -> Tensor:
    output = fallback.forward(input, weight, bias, _geometry(options))
    return _empty_like(output, memory_format(input, weight))


def _fake_backward(grad: Any, input: Any, weight: Any, wanted: Any, *options: Any) -> list[Tensor]:
    alike = (input, weight, grad.new_empty(grad.shape[1]))
    layout = memory_format(input, weight)
    return [_empty_like(alike[index], layout) for index in range(3) if wanted[index]]


def torchs_convolution(input: Any, weight: Any, bias: Any, *options: Any) -> Tensor:
    """`convolution` in torch's own operators."""
    return _forward(fallback.laid_out_forward, input, weight, bias, *options)


def _needs_torchs_rules(*tensors: Tensor | None) -> bool:
    is_counted = modes.is_observed() and modes.is_counting_flops()
    return bool(modes.is_transformed() or is_counted or not modes.suits_operators(*tensors))


def _forward_with_autograd(input: Any, weight: Any, bias: Any, *options: Any) -> Tensor:
    if _needs_torchs_rules(input, weight, bias):
        return torchs_convolution(input, weight, bias, *options)

    def run(*tensors: Tensor | None) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return convolution(*tensors, *options)

    if is_grad_enabled() and torch._C._any_requires_grad(input, weight, bias):
        return differentiable(input, weight, bias, _Unplanned(_geometry(options), run))
    return run(input, weight, bias)


def _backward_with_autograd(*arguments: Any) -> Any:
    is_recorded = is_grad_enabled() and torch._C._any_requires_grad(*arguments[:3])
    if is_recorded or _needs_torchs_rules(*arguments[:3]):
        return _backward(fallback.laid_out_backward, *arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return convolution_backward(*arguments)


def _forward_with_autocast(kind: str, *arguments: Any) -> Tensor:
    def cast(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        return tensor.to(torch.get_autocast_dtype(kind))

    key = torch._C._parse_dispatch_key(f"Autocast{kind.upper()}")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return convolution(*map(cast, arguments[:3]), *arguments[3:])


def _define(schema: str, fake: Callable[..., Any], **by_dispatch_key: Callable[..., Any]) -> Any:
    # The strides decide the layout, and so the problem.
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    name = _library.define(schema, tags=tags)
    for key, function in by_dispatch_key.items():
        _library.impl(name, function, key)
    torch.library.register_fake(f"convtune::{name}", fake, lib=_library)
    return getattr(torch.ops.convtune, name).default


convolution = _define(
    f"convolution(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor",
    _fake_forward,
    CPU=functools.partial(_forward, plans.forward),
    CUDA=functools.partial(_forward, plans.forward),
    CompositeExplicitAutograd=torchs_convolution,
    FuncTorchDynamicLayerFrontMode=torchs_convolution,
    Autograd=_forward_with_autograd,
    AutocastCPU=functools.partial(_forward_with_autocast, "cpu"),
    AutocastCUDA=functools.partial(_forward_with_autocast, "cuda"),
)
convolution_backward = _define(
    "convolution_backward(Tensor grad, Tensor input, Tensor weight, bool[] wanted,"
    f" {_GEOMETRY}) -> Tensor[]",
    _fake_backward,
    CPU=functools.partial(_backward, plans.backward),
    CUDA=functools.partial(_backward, plans.backward),
    CompositeExplicitAutograd=functools.partial(_backward, fallback.laid_out_backward),
    FuncTorchDynamicLayerFrontMode=functools.partial(_backward, fallback.laid_out_backward),
    Autograd=_backward_with_autograd,
)


class ConvtuneConvolution(torch.autograd.Function):  # type: ignore[misc]
    """Eager calls apply it directly, since the dispatcher costs more than many a kernel."""

    @staticmethod
    def forward(
        ctx: Any, input: Any, weight: Any, bias: Any, plan: plans.Plan | _Unplanned
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.plan = plan
        return plan.forward(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx.plan, (gradient, *ctx.saved_tensors), ctx.needs_input_grad), None


def _gradients(plan: Any, tensors: tuple[Any, Any, Any], needed: Sequence[bool]) -> Gradients:
    wanted, is_traced = [*needed[:3]], torch.compiler.is_compiling()
    # Only torch's gradients can be differentiated again, or batched by autograd's own vmap.
    if is_grad_enabled() or not (is_traced or torch._C._has_storage(tensors[0])):
        return fallback.backward(*tensors, plan.geometry, wanted)
    if is_traced or not modes.is_ordinary(*tensors):
        found = iter(convolution_backward(*tensors, wanted, *plan.geometry))
        return [next(found) if is_wanted else None for is_wanted in wanted]
    forward_plan = plan if isinstance(plan, plans.Plan) else None
    return plans.backward(*tensors, plan.geometry, wanted, forward_plan)


def _eager_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Skips the lookup for a pass like the plan's first. Dynamo traces `backward` instead."""
    (input, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
    usual = ctx.plan.usual_backward
    if usual and not (is_grad_enabled() or switched_off or forward_ad._current_level >= 0):
        plan, matches, tf32 = usual
        if matches(gradient, input, weight) and (not tf32 or tf32 == tf32_settings()):
            of_input, of_weight, of_bias = plan.backward(gradient, input, weight, needed)
            return of_input, of_weight, of_bias, None
    return *_gradients(ctx.plan, (gradient, input, weight), needed), None


# Both skip a layer of torch's Python. That round `apply` serves only torch.func, whose calls never
# come this far, and the node's only looks for `backward`.
differentiable = super(torch.autograd.Function, ConvtuneConvolution).apply
ConvtuneConvolution._backward_cls.apply = _eager_backward
