"""Questions about the nodes of a graph."""

from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default


def value_of(node: Any) -> Any:
    """Its fake tensor. None for a number, or a node that gives anything else."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) else None


def is_static(node: Any) -> bool:
    """Whether it is a tensor whose sizes are known."""
    value = value_of(node)
    return value is not None and all(isinstance(size, int) for size in value.shape)


def is_exact_cast(node: Node, dtype: Any) -> bool:
    """To the accumulator's type, or to `dtype`, in which the result is rounded anyway."""
    return node.target is CAST and node.args[1] in (torch.float32, dtype)


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def has_effects(node: Node) -> bool:
    return bool(node.op == "call_function" and node.is_impure(impure_random=False))


def epochs_of(graph: Graph) -> dict[Node, int]:
    """How many mutations come before each node. No work may be moved across one."""
    epochs, count = {}, 0
    for node in graph.nodes:
        epochs[node] = count
        count += has_effects(node)
    return epochs


def visible_outputs(graph: Graph) -> set[Node]:
    """The others are saved for the backward pass."""
    output = graph.output_node()
    return {output.args[0][at] for at in output.meta.get("user_visible_output_idxs", ())}
