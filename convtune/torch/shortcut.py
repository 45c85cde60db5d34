"""Takes a layer straight to its last plan, while nothing that led there has changed.

In a model the interpreter runs with cold caches, and the usual way costs as much as a launch.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _get_cudnn_deterministic,
    _get_deterministic_algorithms,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
)
from torch.autograd import forward_ad

from convtune.torch.decisions import decider
from convtune.torch.geometry import autocast_dtype, read_geometry_once, tf32_settings
from convtune.torch.modes import is_capturing, is_ordinary, switched_off
from convtune.torch.plans import Plan, plan_for


class Shortcut:
    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last: tuple[Any, Any, Any, Any] = None, None, None, None

    def plan(self, layer: Any, input: Any, weight: Any, bias: Any) -> Plan | None:
        """For a stock layer that is not transposed. None if the call must go the usual way."""
        if switched_off or _is_torch_function_mode_enabled() or forward_ad._current_level >= 0:
            return None
        options = layer.stride, layer.padding, layer.dilation, layer.groups, bias is None
        plans, last_options, settings, plan = self._last
        if plans is decider.plans and options == last_options:
            # Dispatch modes, transforms and tracers show in the keys that the guard compares.
            fits = (
                plan.matches(input, weight) if bias is None else plan.matches(input, weight, bias)
            )
            if fits and settings == _settings(input):
                return plan  # type: ignore[no-any-return]
        if not is_ordinary(input, weight, bias) or is_capturing():
            return None
        rank, plans = len(layer.kernel_size), decider.plans
        try:
            geometry = read_geometry_once(rank, False, *options[:3], 0, layer.groups)
        except TypeError:  # A list, which could also change unnoticed.
            return None
        if not geometry or input.dim() != rank + 2:
            return None
        if found := plan_for(input, weight, bias, geometry, autocast_dtype(input)):
            self._last = plans, options, _settings(input), found
        return found


def _settings(input: Tensor) -> tuple[Any, ...]:
    """Those on which `plan_for` depends."""
    is_cuda = input.is_cuda
    return (
        torch._C._cuda_isCurrentStreamCapturing() if is_cuda else torch.get_num_threads(),
        is_cuda and input.dtype is torch.float32 and tf32_settings(),
        _is_any_autocast_enabled() and autocast_dtype(input),
        _get_deterministic_algorithms() or _get_cudnn_deterministic(),
    )
