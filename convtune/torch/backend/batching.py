"""Has Inductor do the small pointwise work around all the layers in a few launches.

In training a layer has six such kernels: the casts of its weight and of its gradient, and batch
norm's inverse deviation, running statistics and count. Each takes little but its launch.
"""

import itertools
import operator
from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, Node

from convtune.torch.backend import operators
from convtune.torch.backend.nodes import (
    CAST,
    aten,
    epochs_of,
    has_effects,
    is_static,
    is_view,
    value_of,
    visible_outputs,
)

_WRITE = aten.copy_.default
_MAX_VECTOR_SIZE = 1 << 14


def batch_weight_casts(graph: Graph, weights: Iterable[Node]) -> None:
    """Those of parameters, which move to the graph's start."""
    epochs = epochs_of(graph)
    casts = [
        node
        for node in dict.fromkeys(weights)
        if node.target is CAST and node.args[0].op == "placeholder" and epochs.get(node) == 0
    ]
    if len(casts) > 1:
        start = next(n for n in graph.nodes if n.op != "placeholder" and n not in casts)
        for node in casts:
            start.prepend(node)
        _batch(graph, casts, start)


def batch_results(graph: Graph, weight_gradients: Collection[Node]) -> None:
    """The vectors and the gradients' casts that it returns or writes back, at the graph's end."""
    end = next(node for node in graph.nodes if has_effects(node) or node.op == "output")
    visible, written_sources, results = visible_outputs(graph), _written_sources(graph), []
    lone = _with_no_kernel_to_join(graph)
    for node in itertools.takewhile(lambda each: each is not end, graph.nodes):
        if not (is_static(node) and node.users) or (is_view(node) and node in visible):
            continue
        is_gradient = node.target is CAST and node.args[0] in weight_gradients
        is_last = all(user.op == "output" or user.target is _WRITE for user in node.users)
        # Inductor would let one part of the kernel overwrite what another has yet to read.
        is_alone = written_sources[node] <= {u.args[0] for u in node.users if u.target is _WRITE}
        if is_last and is_alone and (is_gradient or (node in lone and _is_vector(node))):
            results.append(node)
    if len(results) > 1:
        _batch(graph, results, end)


def _written_sources(graph: Graph) -> dict[Node, set[Node]]:
    """For each node, the inputs that it depends on and that the graph writes to."""
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=_WRITE)}
    sources: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        sources[node] = ({node} & written).union(*(sources[n] for n in node.all_input_nodes))
    return sources


def _with_no_kernel_to_join(graph: Graph) -> set[Node]:
    """Pointwise work on inputs and our kernels' outputs alone, and views of it."""
    stored: set[Node] = set()
    computed: set[Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or node.target is operators.kernel:
            stored.add(node)
        elif all(each in stored or each in computed for each in node.all_input_nodes):
            if torch.Tag.pointwise in getattr(node.target, "tags", ()):
                computed.add(node)
            elif is_view(node) or node.target is operator.getitem:
                (stored if node.args[0] in stored else computed).add(node)
    return computed


def _is_vector(node: Node) -> bool:
    return bool(value_of(node).dim() <= 1 and value_of(node).numel() <= _MAX_VECTOR_SIZE)


def _batch(graph: Graph, nodes: list[Node], before: Node) -> None:
    """Inductor computes the operands of a `foreach` operator within its kernel."""
    with graph.inserting_before(before):
        copies = graph.call_function(aten._foreach_copy.default, (nodes, nodes))
        for index, node in enumerate(nodes):
            copy = graph.call_function(operator.getitem, (copies, index))
            node.replace_all_uses_with(copy, lambda user: user is not copies)
