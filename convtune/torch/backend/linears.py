"""A linear layer on each pixel of an image, as in ConvNeXt, is a 1x1 convolution."""

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from convtune.torch.backend import operators
from convtune.torch.backend.nodes import aten, is_static, value_of

TO_CHANNELS_FIRST = [0, 3, 1, 2]


class Linear(NamedTuple):
    image: Node
    """Its channels are its last axis."""
    weight: Node
    bias: Node
    result: Node
    channel_axis: int
    """That of the result."""


def linear_of(node: Node) -> Linear | None:
    if node.target is not aten.addmm.default or node.kwargs or len(node.users) != 1:
        return None
    (bias, rows, columns), (result,) = node.args, node.users
    if not (_permutes(columns, [1, 0]) and rows.target is result.target is aten.reshape.default):
        return None
    image, weight = rows.args[0], columns.args[0]
    # In fp32, a matmul and a convolution follow different TF32 flags.
    if not all(map(is_static, (image, weight, bias, result))) or value_of(node).itemsize != 2:
        return None
    shape, (outputs, inputs) = value_of(image).shape, value_of(weight).shape
    found = shape, value_of(result).shape, value_of(bias).shape
    if len(shape) != 4 or found != ((*shape[:3], inputs), (*shape[:3], outputs), (outputs,)):
        return None
    if len(result.users) == 1 and _permutes(user := next(iter(result.users)), TO_CHANNELS_FIRST):
        return Linear(image, weight, bias, user, 1)
    return Linear(image, weight, bias, result, 3)


def add_factors(graph: Graph, image: Node, weight: Node) -> dict[str, Node]:
    """The convolution's, as views of the linear layer's."""
    dense = torch.empty_like(value_of(image), memory_format=torch.contiguous_format)
    # Stored before it is permuted, it gets the loops that it would have had for the matmul.
    stored = graph.call_function(operators.stored, (image, list(dense.stride())))
    return {
        "x": channels_first(graph, stored),
        "w": graph.call_function(aten.reshape.default, (weight, [*value_of(weight).shape, 1, 1])),
    }


def channels_first(graph: Graph, image: Node) -> Node:
    return graph.call_function(aten.permute.default, (image, TO_CHANNELS_FIRST))


def channels_last(graph: Graph, image: Node) -> Node:
    return graph.call_function(aten.permute.default, (image, [0, 2, 3, 1]))


def _permutes(node: Node, axes: list[int]) -> bool:
    return node.target is aten.permute.default and list(node.args[1]) == axes
