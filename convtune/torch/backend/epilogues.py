"""Follows a convolution's result through the steps that an epilogue can hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from convtune.torch.backend.activations import find_activation
from convtune.torch.backend.nodes import aten, is_exact_cast, is_static, value_of
from convtune.torch.backend.terms import Term, broadcast_term, term_of

_AFFINE = "affine"
"""Stands for `scale,bias`, into which any run of per-channel arithmetic is folded."""
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


@dataclass(frozen=True)
class Epilogue:
    end: Node
    """The node whose value the kernel gives. Nothing else reads those before it."""
    channel_axis: int = 1
    parts: tuple[str, ...] = ()
    scale: Term | None = None
    bias: Term | None = None
    add: Node | None = None
    addend: Node | None = None
    """What `add` adds."""
    statistics: Node | None = None
    """The `var_mean` of `end`."""
    has_computed_bias: bool = False
    has_activation: bool = False

    @property
    def steps(self) -> tuple[str, ...]:
        affine = [name for name in ("scale", "bias") if getattr(self, name) is not None]
        steps = [step for part in self.parts for step in (affine if part == _AFFINE else [part])]
        return (*steps, "stats") if self.statistics else tuple(steps)


def follow(
    start: Node, bias: Node | None, is_free: Callable[[Node], bool], channel_axis: int = 1
) -> Epilogue:
    """The longest epilogue that ends in the result's own type, of nodes that are free to take."""
    result = value_of(start)
    longest = Epilogue(start, channel_axis)
    if bias is not None:
        term = term_of(bias, result.shape[channel_axis])
        longest = replace(longest, parts=(_AFFINE,), bias=term or bias, has_computed_bias=not term)
    current: Epilogue | None = longest
    while current and (current := _extended(current, result)) and is_free(current.end):
        if value_of(current.end).dtype == result.dtype:
            longest = current
    return replace(
        longest, statistics=_statistics(longest.end, result) if channel_axis == 1 else None
    )


def _extended(epilogue: Epilogue, result: Any) -> Epilogue | None:
    value, parts = epilogue.end, epilogue.parts
    if not epilogue.has_activation and (found := find_activation(value, result.dtype)):
        return replace(epilogue, end=found[0], parts=(*parts, found[1]), has_activation=True)
    if len(value.users) != 1:
        return None
    (node,) = value.users
    if is_exact_cast(node, result.dtype):
        return replace(epilogue, end=node)
    if node.target not in _ARITHMETIC or node.kwargs or len(node.args) != 2:
        return None
    is_commutative = node.target in (aten.add.Tensor, aten.mul.Tensor)
    first, other = node.args[::-1] if is_commutative and node.args[1] is value else node.args
    if (
        first is not value
        or other is value
        or value_of(node).dtype not in (result.dtype, torch.float32)
    ):
        return None
    is_affine_open = not epilogue.has_computed_bias and _AFFINE not in parts[:-1]
    if is_affine_open and (term := broadcast_term(other, result, epilogue.channel_axis)):
        parts = parts if _AFFINE in parts else (*parts, _AFFINE)
        return _folded(replace(epilogue, end=node, parts=parts), node.target, term)
    if node.target is aten.add.Tensor and not epilogue.addend and _is_alike(other, result):
        return replace(epilogue, end=node, parts=(*parts, "add"), add=node, addend=other)
    return None


def _folded(epilogue: Epilogue, operator: Any, term: Term) -> Epilogue:
    scale, bias = epilogue.scale, epilogue.bias
    if operator in (aten.add.Tensor, aten.sub.Tensor):
        alone = term if operator is aten.add.Tensor else (aten.neg.default, term)
        return replace(epilogue, bias=(operator, bias, term) if bias else alone)
    alone = term if operator is aten.mul.Tensor else (aten.reciprocal.default, term)
    scale = (operator, scale, term) if scale else alone
    return replace(epilogue, scale=scale, bias=bias and (operator, bias, term))


def _is_alike(node: Any, result: Any) -> bool:
    if not is_static(node):
        return False
    value = value_of(node)
    # A copy of an expanded tensor would cost more than fusing it gains.
    is_expanded = any(isinstance(stride, int) and stride == 0 for stride in value.stride())
    is_same = (value.shape, value.dtype, value.device) == (
        result.shape,
        result.dtype,
        result.device,
    )
    return bool(is_same and not is_expanded)


def _statistics(end: Node, result: Any) -> Node | None:
    rank = result.dim()
    for value in end, *(each for each in end.users if is_exact_cast(each, torch.float32)):
        for node in value.users if value_of(value).dtype == torch.float32 else ():
            if node.target is not aten.var_mean.correction or len(node.args) != 2:
                continue
            axes = sorted(axis % rank for axis in node.args[1] or ())
            if axes == [0, *range(2, rank)] and node.kwargs.get("correction") == 0:
                return node
    return None
