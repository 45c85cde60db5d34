"""Takes a layer straight to its last plan, while nothing that led there has changed.

In a model the interpreter runs with cold caches, and the usual way costs as much as a launch.
"""

from operator import attrgetter
from typing import Any

from torch._C import _is_torch_function_mode_enabled
from torch.autograd import forward_ad

from convtune.torch.decisions import decider
from convtune.torch.geometry import autocast_dtype, read_geometry_once
from convtune.torch.modes import is_capturing, is_ordinary, switched_off
from convtune.torch.plans import Plan, plan_for

_options_of = attrgetter(
    "stride", "padding", "dilation", "groups", "padding_mode", "_convtune_only_in_graphs"
)


class Shortcut:
    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last: tuple[Any, Any, Any, Any] = None, None, None, None

    def plan(self, layer: Any, input: Any, weight: Any, bias: Any) -> Plan | None:
        """For a stock layer that is not transposed. None if the call must go the usual way."""
        if switched_off or _is_torch_function_mode_enabled() or forward_ad._current_level >= 0:
            return None
        options, lacks_bias = _options_of(layer), bias is None
        plans, last_options, lacked_bias, plan = self._last
        if plans is decider.plans and options == last_options and lacks_bias is lacked_bias:
            fits = plan.matches(input, weight) if lacks_bias else plan.matches(input, weight, bias)
            if fits and plan.read_settings() == plan.settings:
                return plan  # type: ignore[no-any-return]
        stride, padding, dilation, groups, padding_mode, only_in_graphs = options
        if padding_mode != "zeros" or only_in_graphs:
            return None
        if not is_ordinary(input, weight, bias) or is_capturing():
            return None
        rank, plans = len(layer.kernel_size), decider.plans
        try:
            geometry = read_geometry_once(rank, False, stride, padding, dilation, 0, groups)
        except TypeError:  # A list, which could also change unnoticed.
            return None
        if not geometry or input.dim() != rank + 2:
            return None
        if found := plan_for(input, weight, bias, geometry, autocast_dtype(input)):
            self._last = plans, options, lacks_bias, found
        return found
