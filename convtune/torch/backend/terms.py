"""Formulas over a graph's inputs that give one value for each channel, such as batch norm's."""

from typing import Any

from torch.fx import Node

from convtune.torch.backend.nodes import CAST, aten, is_static, value_of
from convtune.torch.geometry import DTYPES

Term = Any
"""A node, a number, or a tuple of an operator and its terms."""

_ARITHMETIC = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default),
    *(aten.sqrt.default, aten.rsqrt.default, aten.reciprocal.default),
}
_SAME_VALUES = {
    *(CAST, aten.clone.default, aten.alias.default, aten.permute.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.reshape.default, aten.squeeze.dim, aten.squeeze.dims),
}
_MAX_DEPTH = 16


def broadcast_term(node: Any, result: Any, channel_axis: int) -> Term | None:
    """For a node that broadcasts against `result` along the channels alone."""
    if not is_static(node) or value_of(node).device != result.device:
        return None
    shape = [1] * (result.dim() - value_of(node).dim()) + list(value_of(node).shape)
    per_channel = [size if axis == channel_axis else 1 for axis, size in enumerate(result.shape)]
    return term_of(node, result.shape[channel_axis]) if shape == per_channel else None


def term_of(node: Any, channels: int, depth: int = 0) -> Term | None:
    """None unless it is a vector that the graph's inputs and constants alone decide."""
    if not is_static(node) or depth > _MAX_DEPTH:
        return None
    value = value_of(node)
    if value.dtype not in DTYPES or value.numel() != channels or channels not in value.shape:
        return None
    if node.op in ("placeholder", "get_attr"):
        return node
    if node.target in _SAME_VALUES:
        return term_of(node.args[0], channels, depth + 1)
    if node.target not in _ARITHMETIC or node.kwargs:
        return None
    terms = [
        each if isinstance(each, int | float) else term_of(each, channels, depth + 1)
        for each in node.args
    ]
    return None if None in terms else (node.target, *terms)


def leaves_of(term: Term) -> list[Node]:
    """Each once, in the order of their first use."""
    if isinstance(term, tuple):
        return list(dict.fromkeys(leaf for each in term for leaf in leaves_of(each)))
    return [term] if isinstance(term, Node) else []


def with_leaves(term: Term, leaves: dict[Node, Any]) -> Term:
    if isinstance(term, tuple):
        return tuple(with_leaves(each, leaves) for each in term)
    return leaves[term] if isinstance(term, Node) else term
