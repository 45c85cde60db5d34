"""Which kernel gives each result of a call, worked out at first sight and then looked up."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from convtune.core.errors import UnavailableError
from convtune.core.tensors import has_plain_memory
from convtune.torch import fallback, modes
from convtune.torch.decisions import Decision, decider
from convtune.torch.fallback import Gradients
from convtune.torch.geometry import (
    Geometry,
    Problems,
    compute_dtype,
    memory_format,
    problems_of,
    tf32_settings,
    with_bias,
)
from convtune.torch.kernels import TensorKernel, tensor_view
from convtune.torch.modes import Settings, settings_reader, switched_off
from convtune.torch.selection import device_of

_MAX_SHAPES, _MAX_PLANS_OF_A_SHAPE = 1 << 14, 32

Kernel = Callable[..., Tensor]


class UsualBackward(NamedTuple):
    """The first backward pass that followed a plan's forward pass."""

    plan: "Plan"
    matches: Callable[..., bool]
    """The guard on the gradient, the input and the weight."""
    tf32: object
    """The settings, if they matter."""


class Plan:
    """A call's kernels. None stands for torch's."""

    def __init__(
        self,
        geometry: Geometry,
        output_shape: tuple[int, ...],
        dtype: Any,
        layout: Any,
        kernels: Sequence[Kernel | None],
        decisions: Sequence[Decision],
        fuses_bias: bool,
        casts: bool,
    ) -> None:
        self.geometry, self.dtype, self.layout, self.casts = geometry, dtype, layout, casts
        self._output_shape, self._fuses_bias = output_shape, fuses_bias
        self.has_kernels = any(kernels)
        self.for_output, self._for_input, self._for_weight = kernels
        self._leaves_gradients = not all(kernels[1:])
        self.tallies = [each.counter for each in decisions]
        self.matches: Callable[..., bool] | None = None
        """The guard on the tensors that it was made for."""
        self.read_settings: Callable[[], Settings] = tuple
        self.settings: Settings = ()
        self.usual_backward: UsualBackward | None = None
        self._bias_shape = (-1, *[1] * len(geometry.stride))
        self._all_but_channels = (0, *range(2, len(geometry.stride) + 2))

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.tallies[0].calls += 1
        if not self.for_output:
            return fallback.forward(input, weight, bias, self.geometry)
        if self._fuses_bias:
            return self.for_output(input, weight, bias)
        output = self.for_output(input, weight)
        return output if bias is None else output.add_(bias.view(self._bias_shape))

    def takes_gradient(self, gradient: Tensor, input: Tensor) -> bool:
        """Autograd sees to this, but the operator may be called by anyone."""
        is_alike = gradient.dtype is self.dtype and gradient.get_device() == input.get_device()
        return bool(is_alike and gradient.shape == self._output_shape)

    def backward(
        self, gradient: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        """The gradient must have the plan's layout."""
        wants_input, wants_weight = wanted[0], wanted[1]
        self.tallies[1].calls += wants_input
        self.tallies[2].calls += wants_weight
        of_input = of_weight = None
        if self._leaves_gradients:
            of_input, of_weight = self._torchs_gradients(gradient, input, weight, wanted)
        if wants_input and self._for_input:
            of_input = self._for_input(gradient, weight)
        if wants_weight and self._for_weight:
            of_weight = self._for_weight(gradient, input)
        of_bias = gradient.sum(self._all_but_channels, dtype=gradient.dtype) if wanted[2] else None
        return [of_input, of_weight, of_bias]

    def _torchs_gradients(
        self, gradient: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        theirs = wanted[0] and not self._for_input, wanted[1] and not self._for_weight, False
        if not any(theirs):
            return [None, None]
        found = fallback.backward(gradient, input, weight, self.geometry, theirs)[:2]
        return [
            None if each is None else each.contiguous(memory_format=self.layout) for each in found
        ]


def plan_for(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, autocast: Any = None
) -> Plan | None:
    """The plan of a batched call, or None if it amounts to no problem."""
    read_settings = settings_reader(input.is_cuda, input.dtype, bool(autocast))
    settings = read_settings()
    is_capturing = input.is_cuda and settings[0]
    try:
        key = input.shape, weight.shape, bias is None, geometry, settings
    except RuntimeError:  # A nested tensor has no shape.
        return None
    tensors = (input, weight) if bias is None else (input, weight, bias)
    plans: dict[Any, Any] = decider.plans
    known: list[tuple[Callable[..., bool], Plan | None]] = plans.get(key, [])
    for matches, plan in () if is_capturing else known:
        if matches(*tensors):
            return plan
    if not all(map(has_plain_memory, tensors)):
        return None
    if is_capturing:
        return _make_plan(input, weight, bias, geometry, autocast, is_capturing=True)
    if len(set(map(id, tensors))) < len(tensors):  # No guard passes one tensor twice.
        return plan_for(input.detach(), weight.detach(), bias, geometry, autocast)
    if len(plans) >= _MAX_SHAPES:
        plans.clear()
    plan = _make_plan(input, weight, bias, geometry, autocast)
    matches = _guard(tensors)
    if plan:
        plan.matches, plan.read_settings, plan.settings = matches, read_settings, settings
    plans[key] = [(matches, plan), *known][:_MAX_PLANS_OF_A_SHAPE]
    return plan


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if not switched_off and (plan := plan_for(input, weight, bias, geometry)):
        return plan.forward(input, weight, bias).contiguous(memory_format=plan.layout)
    return fallback.laid_out_forward(input, weight, bias, geometry)


def backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    geometry: Geometry,
    wanted: Sequence[bool],
    forward_plan: Plan | None = None,
) -> Gradients:
    """It looks the plan up anew, since torch too reads the TF32 flag when the gradient is due."""
    if not switched_off and has_plain_memory(gradient):
        plan = plan_for(input, weight, None, geometry)
        if plan and plan.takes_gradient(gradient, input):
            laid_out = gradient.contiguous(memory_format=plan.layout)
            is_first = forward_plan and not forward_plan.usual_backward
            if forward_plan and is_first and laid_out is gradient and not modes.is_capturing():
                tf32 = input.is_cuda and plan.dtype is torch.float32 and tf32_settings()
                matches = _guard((gradient, input, weight))
                forward_plan.usual_backward = UsualBackward(plan, matches, tf32)
            return plan.backward(laid_out, input, weight, wanted)
    return fallback.laid_out_backward(gradient, input, weight, geometry, wanted)


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's: each tensor's class, type, device, sizes, strides and dispatch keys.

    Autocast, dispatch modes, transforms and tracers show in those keys.
    """
    guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guard.check


def _make_plan(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    autocast: Any,
    is_capturing: bool = False,
) -> Plan | None:
    dtype = compute_dtype(input, weight, bias, autocast)
    problems = problems_of(input, weight, geometry, dtype)
    if not problems:
        return None
    shape = tensor_view(problems.output, problems.output.result_role, len(geometry.stride)).shape
    if bias is not None and bias.shape != shape[1:2]:
        return None
    device = device_of(input.device)
    decide = functools.partial(decider.for_calls, device=device, is_capturing=is_capturing)
    # Where only the plain problem has a winner, the bias is added afterwards.
    if bias is not None and decide(fused := with_bias(problems.output)).winner:
        problems = problems._replace(output=fused)
    decisions = list(map(decide, problems))
    kernels = _kernels(problems, decisions, geometry, input, weight, bias)
    layout, fuses_bias = memory_format(input, weight), bool(problems.output.epilogue)
    return Plan(geometry, shape, dtype, layout, kernels, decisions, fuses_bias, bool(autocast))


def _kernels(
    problems: Problems,
    decisions: Sequence[Decision],
    geometry: Geometry,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> list[Kernel | None]:
    inner, outer = ("y", "x") if geometry.transposed else ("x", "y")
    operands = (inner, "w", *problems.output.epilogue), (outer, "w"), (outer, inner)
    # A cast keeps strides that fit, and `backward` lays the gradient out.
    given = {inner: input, "w": weight, "bias": bias}
    kernels: list[Kernel | None] = []
    for problem, decision, names in zip(problems, decisions, operands, strict=True):
        if decision.convolution:
            kernel = TensorKernel(decision.convolution, names, input.device, len(geometry.stride))
            fits = all(kernel.fits(at, given[n]) for at, n in enumerate(names) if n in given)
            kernels.append(kernel.run if fits else kernel.run_any)
        elif decision.is_open and decider.is_strict:
            kernels.append(functools.partial(refuse, problem, decision.reason))
        else:
            kernels.append(None)
    return kernels


def refuse(problem: object, reason: str, *operands: object) -> NoReturn:
    raise UnavailableError(
        f"CONVTUNE_STRICT is set, and nothing was decided for {problem}: {reason}"
    )
