"""Sends a module's convolutions to `convtune.torch`, by giving the instance methods of its own.

Its class, parameters, buffers and hooks stay as they are, and so do its checkpoints.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from convtune.torch import functional
from convtune.torch.modes import is_capturing
from convtune.torch.shortcut import Shortcut

_PLAIN = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {
    1: functional.conv_transpose1d,
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}
_ORIGINALS = {ours: theirs for theirs, ours in functional.REPLACEMENTS.items()}
_METHOD_NAMES = ("forward", "_conv_forward", "__reduce_ex__", "_replicate_for_data_parallel")
_ONLY_IN_GRAPHS = "_convtune_only_in_graphs"
_OWN_FORWARD = "_convtune_own_forward"
"""Keeps a `forward` that someone else had given the instance."""


class _Method:
    """A bound method that does not keep its module alive, so that `del model` frees memory."""

    __slots__ = ("_function", "_module")

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return type(self), (self._function, self._module())


class _ConvForward(_Method):
    __slots__ = ("_shortcut",)

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        super().__init__(function, module)
        self._shortcut = Shortcut()

    def __call__(self, input: Any, weight: Any, bias: Any) -> Any:
        layer: Any = self._module()
        if is_dynamo_compiling() or not (plan := self._shortcut.plan(layer, input, weight, bias)):
            return self._function(layer, input, weight, bias)
        output = functional.run_plan(plan, input, weight, bias)
        return type(layer)._conv_forward(layer, input, weight, bias) if output is None else output


class _Forward(_Method):
    """Exporters and trainers read a model's inputs from the `forward` that it stands for."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in ("__wrapped__", "__name__", "__code__"):
            raise AttributeError(name)
        module: Any = self._module()
        original = vars(module).get(_OWN_FORWARD) or type(module).forward.__get__(module)
        return original if name == "__wrapped__" else getattr(original, name)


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
    if isinstance(module, torch.fx.GraphModule):
        _replace_calls(module, functional.REPLACEMENTS)
    elif not isinstance(module, torch.jit.ScriptModule):
        vars(module).update({} if _has_methods(module) else _methods(module))
        vars(module)[_ONLY_IN_GRAPHS] = False


def route_for_graphs(model: nn.Module) -> None:
    """Has the model route its stock layers only while a CUDA graph captures it.

    That is one question for each run of the model. One for each layer would slow it.
    """
    is_traced = isinstance(model, torch.fx.GraphModule | torch.jit.ScriptModule)
    if not (is_traced or is_routed(model) or has_compiled_parts(model)):
        route(model)
        vars(model)[_ONLY_IN_GRAPHS] = True


def unroute(module: nn.Module) -> None:
    if isinstance(module, torch.fx.GraphModule):
        _replace_calls(module, _ORIGINALS)
    else:
        remove_methods(module)


def remove_methods(module: nn.Module) -> None:
    attributes = vars(module)
    for name in attributes.keys() - _without_methods(attributes).keys():
        del attributes[name]
    attributes.pop(_ONLY_IN_GRAPHS, None)
    if _OWN_FORWARD in attributes and "forward" not in attributes:
        attributes["forward"] = attributes.pop(_OWN_FORWARD)


def is_routed(module: nn.Module) -> bool:
    if isinstance(module, torch.fx.GraphModule):
        return any(node.target in _ORIGINALS for node in module.graph.nodes)
    return _has_methods(module) and not vars(module)[_ONLY_IN_GRAPHS]


def is_stock_layer(module: nn.Module) -> bool:
    """Whether its one convolution can be replaced without watching all that it does."""
    return _is_stock_plain(module) or _is_stock_transposed(module)


def blank_module(original: type) -> Any:
    """Pickled models name this function, so it has to stay where it is."""
    module: Any = object.__new__(original)
    route(module)
    return module


def _has_methods(module: nn.Module) -> bool:
    return isinstance(vars(module).get("__reduce_ex__"), _Method)


def _methods(module: nn.Module) -> dict[str, Any]:
    # A copy of the attributes would go on calling the original, so copies are routed anew.
    methods: dict[str, Any] = {
        "__reduce_ex__": _Method(_reduce, module),
        "_replicate_for_data_parallel": _Method(_replicate, module),
    }
    if _is_stock_plain(module):
        return methods | {"_conv_forward": _ConvForward(_conv_forward, module)}
    if "forward" in vars(module):
        methods[_OWN_FORWARD] = module.forward
    return methods | {"forward": _Forward(_forward, module)}


def _without_methods(attributes: Mapping[str, Any]) -> dict[str, Any]:
    ours = [name for name in _METHOD_NAMES if isinstance(attributes.get(name), _Method)]
    return {name: each for name, each in attributes.items() if name not in ours}


def _reduce(module: nn.Module, protocol: int) -> Any:
    kind: Any = type(module)
    reduced = kind.__reduce_ex__(module, 2)
    if reduced[1] != (kind,) or not isinstance(reduced[2], dict):
        return reduced  # The module pickles itself in a way of its own.
    return blank_module, (kind,), _without_methods(reduced[2]), *reduced[3:]


def _replicate(module: nn.Module) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    remove_methods(replica)
    route(replica)
    vars(replica)[_ONLY_IN_GRAPHS] = vars(module)[_ONLY_IN_GRAPHS]
    return replica


def _replace_calls(module: torch.fx.GraphModule, replacements: Mapping[Any, Any]) -> None:
    if nodes := [node for node in module.graph.nodes if node.target in replacements]:
        for node in nodes:
            node.target = replacements[node.target]
        module.recompile()


def _is_stock_plain(module: nn.Module) -> bool:
    kind: Any = type(module)
    return any(
        issubclass(kind, stock)
        and kind._conv_forward is stock._conv_forward
        and kind.forward is stock.forward
        for stock in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    )


def _is_stock_transposed(module: nn.Module) -> bool:
    forward = type(module).forward
    return _OWN_FORWARD not in vars(module) and (
        forward is nn.ConvTranspose2d.forward
        or forward is nn.ConvTranspose1d.forward
        or forward is nn.ConvTranspose3d.forward
    )


def _conv_forward(layer: Any, input: Any, weight: Any, bias: Any) -> torch.Tensor:
    if layer._convtune_only_in_graphs and not is_capturing():
        return type(layer)._conv_forward(layer, input, weight, bias)
    padding = layer.padding
    if layer.padding_mode != "zeros":
        sides = layer._reversed_padding_repeated_twice
        input, padding = nn.functional.pad(input, sides, mode=layer.padding_mode), 0
    convolve = _PLAIN[len(layer.kernel_size)]
    return convolve(input, weight, bias, layer.stride, padding, layer.dilation, layer.groups)


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    # Another wrapper of `forward` may still hold this one after `restore`.
    only_in_graphs = getattr(module, _ONLY_IN_GRAPHS, False)
    if only_in_graphs and not is_capturing():
        return _own_forward(module, *args, **kwargs)
    is_simple = len(args) == 1 and not kwargs
    if is_simple and _is_stock_transposed(module) and module.padding_mode == "zeros":
        options = module.stride, module.padding, module.output_padding, module.groups
        convolve = _TRANSPOSED[len(module.kernel_size)]
        return convolve(args[0], module.weight, module.bias, *options, module.dilation)
    if only_in_graphs:
        with _stock_layers_routed(module):
            return _own_forward(module, *args, **kwargs)
    with _Redirect():
        return _own_forward(module, *args, **kwargs)


def _own_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if _OWN_FORWARD in vars(module):
        return getattr(module, _OWN_FORWARD)(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _stock_layers_routed(model: nn.Module) -> ExitStack:
    undoing = ExitStack()
    # A compiled part would be compiled again, in the middle of the capture.
    for module in () if has_compiled_parts(model) else model.modules():
        if is_stock_layer(module) and not _has_methods(module):
            route(module)
            undoing.callback(remove_methods, module)
    return undoing


def has_compiled_parts(model: nn.Module) -> bool:
    return any(
        vars(each).get("_compiled_call_impl") or "_orig_mod" in each._modules
        for each in model.modules()
    )
