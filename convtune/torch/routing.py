"""Sends a module's convolutions to `convtune.torch`, by giving it a subclass of its own class.

Its parameters, buffers, hooks and name stay as they are, and so do its checkpoints.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from convtune.torch import functional

_FUNCTIONS = {
    nn.Conv1d: functional.conv1d,
    nn.Conv2d: functional.conv2d,
    nn.Conv3d: functional.conv3d,
}


class _Routed:
    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds a class by its name, which a class made at run time cannot offer."""
        reduced = super().__reduce_ex__(2)
        if reduced[1] != (type(self),):
            return reduced  # The module pickles itself in a way of its own.
        return blank_module, (type(self).__bases__[1],), *reduced[2:]


class _Redirect(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return functional.REPLACEMENTS.get(function, function)(*args, **kwargs or {})


def route(module: nn.Module) -> None:
    if isinstance(module, _Routed | torch.jit.ScriptModule):
        return
    original: Any = type(module)
    if isinstance(module, torch.fx.GraphModule):
        for node in module.graph.nodes:
            node.target = functional.REPLACEMENTS.get(node.target, node.target)
        module.recompile()
    elif parametrize.is_parametrized(module):
        # torch has made it a class too, which must stay outermost to be removable.
        base = _routed_class(original.__bases__[0])
        module.__class__ = type(original.__name__, (base,), dict(vars(original)))
    else:
        module.__class__ = _routed_class(original)


def is_stock_layer(module: nn.Module) -> bool:
    """Whether its one convolution can be replaced without watching all that it does."""
    return _stock_function(type(module)) is not None


def blank_module(original: type) -> Any:
    """Pickled models name this function, so it has to stay where it is."""
    return object.__new__(_routed_class(original))


@functools.cache
def _routed_class(original: Any) -> type:
    if function := _stock_function(original):
        methods = {"_conv_forward": _conv_forward(function)}
    else:
        methods = {"forward": _redirected(original.forward)}
    return type(original.__name__, (_Routed, original), methods)


def _stock_function(kind: Any) -> Callable[..., torch.Tensor] | None:
    for stock, function in _FUNCTIONS.items():
        inherits = issubclass(kind, stock) and kind._conv_forward is stock._conv_forward
        if inherits and kind.forward is stock.forward:
            return function
    return None


def _conv_forward(convolve: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def conv_forward(layer: Any, input: Any, weight: Any, bias: Any) -> torch.Tensor:
        padding = layer.padding
        if layer.padding_mode != "zeros":
            sides = layer._reversed_padding_repeated_twice
            input, padding = nn.functional.pad(input, sides, mode=layer.padding_mode), 0
        return convolve(input, weight, bias, layer.stride, padding, layer.dilation, layer.groups)

    return conv_forward


def _redirected(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return original(*args, **kwargs)

    return forward
