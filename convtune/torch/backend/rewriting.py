"""Puts our kernels into a graph, and takes out what they replace."""

import operator
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from convtune.core.problem import Direction
from convtune.torch.backend import linears, operators
from convtune.torch.backend.batching import batch_results, batch_weight_casts
from convtune.torch.backend.nodes import (
    aten,
    has_effects,
    is_static,
    is_view,
    value_of,
    visible_outputs,
)
from convtune.torch.backend.sites import Site
from convtune.torch.backend.vectors import add_vectors
from convtune.torch.decisions import Decision
from convtune.torch.kernels import tensor_view


def rewrite(
    module: GraphModule, chosen: Sequence[tuple[Site, Decision]], saves_channels_last: bool
) -> None:
    graph, sites = module.graph, [site for site, _ in chosen]
    saved = _saved_images(graph, sites) if saves_channels_last else []
    _keep_pooled_concatenations_channels_last(sites)
    replacements: dict[Node, Node] = {}
    # All go in before any comes out, since one site's operand may be another's result.
    for (site, decision), vectors in zip(chosen, add_vectors(graph, sites), strict=True):
        with graph.inserting_before(site.epilogue.end.next):
            replacements |= _add_kernel(graph, site, decision, vectors)
    for node in saved:
        _save_channels_last(graph, node, replacements.get(node, node))
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    _erase_unused(graph, replacements)
    for source, rank in {site.source: value_of(site.epilogue.end).dim() for site in sites}.items():
        if source.users:
            _narrow_backward(graph, source, rank)
    batch_weight_casts(graph, (site.factors["w"] for site in sites if "w" in site.factors))
    ends = (site.epilogue.end for site in sites if site.problem.direction is Direction.WRW)
    batch_results(graph, {replacements[end] for end in ends})
    graph.lint()
    module.recompile()


def _add_kernel(
    graph: Graph, site: Site, decision: Decision, vectors: dict[str, Node]
) -> dict[Node, Node]:
    """Gives the nodes that it makes needless, each with its replacement."""
    epilogue, result = site.epilogue, value_of(site.epilogue.end)
    factors = linears.add_factors(graph, *site.factors.values()) if site.is_linear else site.factors
    operands = factors | vectors | ({"add": epilogue.addend} if epilogue.addend else {})
    if is_permuted := epilogue.channel_axis != 1:
        result = result.permute(linears.TO_CHANNELS_FIRST)
        if epilogue.addend:
            operands["add"] = linears.channels_first(graph, epilogue.addend)
    rank = result.dim() - 2
    name = operators.bind(decision, list(operands), result.device, rank)
    call = graph.call_function(operators.kernel, (list(operands.values()), name))
    call.meta.update({k: v for k, v in site.source.meta.items() if k in ("custom", "stack_trace")})
    # Inductor lays each operand out as these are.
    views = [tensor_view(site.problem, each, rank) for each in operands]
    wanted = [result.new_empty_strided(view.shape, view.strides) for view in views]
    call.meta["eager_input_vals"] = (wanted, name), {}
    output = graph.call_function(operator.getitem, (call, 0))
    if tensor_view(site.problem, site.problem.result_role, rank).strides != result.stride():
        # The graph goes on in eager mode's strides, as it does when Inductor changes a layout.
        output = graph.call_function(operators.stored, (output, list(result.stride())))
    replacements = {epilogue.end: linears.channels_last(graph, output) if is_permuted else output}
    for node in epilogue.statistics.users if epilogue.statistics else ():
        # `var_mean` gives the variance first.
        vector = graph.call_function(operator.getitem, (call, 2 - node.args[1]))
        shape = list(value_of(node).shape)
        replacements[node] = graph.call_function(aten.reshape.default, (vector, shape))
    return replacements


def _keep_pooled_concatenations_channels_last(sites: Sequence[Site]) -> None:
    """In torch 2.11 Inductor would store them channels first, and so transpose them twice."""
    for node in (user for site in sites for user in site.epilogue.end.users):
        if node.target is aten.cat.default and _is_image(node):
            is_pooled = any("_pool" in str(user.target) for user in node.users)
            if is_pooled and value_of(node).is_contiguous(memory_format=torch.channels_last):
                node.meta["inductor_realize_to_strides"] = True


def _saved_images(graph: Graph, sites: Sequence[Site]) -> list[Node]:
    """The tensors around our kernels that are saved for the backward pass in another layout.

    Inductor saves those around its own convolutions channels-last, and no longer sees ours.
    """
    images = {site.epilogue.end for site in sites if _is_image(site.epilogue.end)}
    for node in graph.nodes:
        is_like = _is_image(node) or isinstance(node.meta.get("val"), tuple | list)
        if is_like and not is_view(node) and not images.isdisjoint(node.all_input_nodes):
            images.add(node)
    images.update(factor for site in sites for factor in site.factors.values())
    visible = visible_outputs(graph)
    return [
        node
        for node in graph.output_node().all_input_nodes
        if node in images and node not in visible and _is_image(node)
        if value_of(node).is_contiguous() and not has_effects(node)
        if not value_of(node).is_contiguous(memory_format=torch.channels_last)
    ]


def _is_image(node: Node) -> bool:
    return is_static(node) and value_of(node).dim() == 4


def _save_channels_last(graph: Graph, node: Node, value: Node) -> None:
    """Our kernels read the saved tensor too, so that it is copied once at most."""
    strides = torch.empty_like(value_of(node), memory_format=torch.channels_last).stride()
    readers = [
        each for each in node.users if each.op == "output" or each.target is operators.kernel
    ]
    after = value.next
    while after.op == "placeholder":
        after = after.next
    with graph.inserting_before(after):
        saved = graph.call_function(operators.stored, (value, list(strides)))
    for reader in readers:
        reader.replace_input_with(node, saved)


def _narrow_backward(graph: Graph, node: Node, rank: int) -> None:
    """torch is asked only for the gradients that are still its own."""
    wanted = [any(user.args[1] == index for user in node.users) for index in range(3)]
    node.update_arg(len(node.args) - 1, wanted)
    if wanted == [False, False, True]:
        with graph.inserting_before(node):
            axes = [0, *range(2, rank)]
            total = graph.call_function(aten.sum.dim_IntList, (node.args[0], axes))
        for user in node.users:
            user.replace_all_uses_with(total)
        _erase_unused(graph, node.users)


def _erase_unused(graph: Graph, nodes: Iterable[Node]) -> None:
    """And all that only they needed."""
    suspects = set(nodes)
    for node in reversed(graph.nodes):
        if node in suspects and not (node.users or node.op == "placeholder" or has_effects(node)):
            suspects.update(node.all_input_nodes)
            graph.erase_node(node)
