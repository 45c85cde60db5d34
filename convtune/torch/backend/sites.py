"""Finds the places in a graph where one of our kernels could stand, and the problem of each."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from convtune.core.problem import Direction, Problem
from convtune.drivers.devices import Device
from convtune.torch.backend.epilogues import Epilogue, follow
from convtune.torch.backend.linears import TO_CHANNELS_FIRST, linear_of
from convtune.torch.backend.nodes import aten, epochs_of, is_static, is_view, value_of
from convtune.torch.geometry import DTYPES, Geometry, compute_dtype, problems_of, read_geometry
from convtune.torch.selection import device_of

_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
_LIBRARY_CALLS = (_FORWARD, _BACKWARD, aten.mm.default, aten.addmm.default, aten.bmm.default)
_POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


@dataclass(frozen=True)
class Site:
    source: Node
    """torch's convolution, its backward pass, or a linear layer's matmul."""
    problem: Problem
    factors: dict[str, Node]
    epilogue: Epilogue

    @property
    def device(self) -> Device:
        return device_of(value_of(self.epilogue.end).device)

    @property
    def is_linear(self) -> bool:
        return self.source.target is aten.addmm.default

    @property
    def is_stored(self) -> bool:
        """Whether Inductor would have to write the epilogue's value to memory."""
        return _is_stored(self.epilogue.end)


class _Result(NamedTuple):
    """One that we could compute."""

    node: Node
    problem: Problem
    """Without an epilogue."""
    factors: dict[str, Node]
    bias: Node | None = None
    channel_axis: int = 1


def convolutions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in (_FORWARD, _BACKWARD)]


def has_dynamic_sizes(convolution: Node) -> bool:
    return not all(map(is_static, convolution.all_input_nodes))


def find_sites(graph: Graph, channels_last: bool, is_inference: bool) -> list[Site]:
    """In the graph's order. `channels_last` is Inductor's choice for its 2-D convolutions."""
    epochs, sites = epochs_of(graph), []
    taken: set[Node | None] = set()
    for source in graph.nodes:
        is_linear = is_inference and source.target is aten.addmm.default
        if not (is_linear or source.target in (_FORWARD, _BACKWARD)):
            continue

        def is_free(node: Node, epoch: int = epochs[source]) -> bool:
            return node not in taken and epochs[node] == epoch

        results = _linear_result(source) if is_linear else _results(source, channels_last)
        for start, problem, factors, bias, axis in results:
            if not is_free(start):
                continue
            is_plain = problem.direction is Direction.WRW
            epilogue = Epilogue(start) if is_plain else follow(start, bias, is_free, axis)
            if is_linear and epilogue.end is start:
                continue  # torch's matmul adds the bias itself.
            # Two epilogues can meet only in an add, and the first takes it.
            taken.add(epilogue.add)
            is_read_as_it_is = isinstance(epilogue.bias, Node)
            bias_type = DTYPES[value_of(epilogue.bias).dtype if is_read_as_it_is else torch.float32]
            problem = replace(problem, epilogue=epilogue.steps, bias_type=bias_type)
            sites.append(Site(source, problem, factors, epilogue))
    return sites


def _linear_result(source: Node) -> Iterator[_Result]:
    if not (linear := linear_of(source)):
        return
    image = value_of(linear.image).permute(TO_CHANNELS_FIRST)
    values = image, value_of(linear.weight)[..., None, None]
    input, weight = (torch.empty_like(each, memory_format=torch.channels_last) for each in values)
    dtype = compute_dtype(input, weight, value_of(linear.bias), None)
    if problems := problems_of(input, weight, _POINTWISE, dtype):
        factors = {"x": linear.image, "w": linear.weight}
        yield _Result(linear.result, problems.output, factors, linear.bias, linear.channel_axis)


def _results(source: Node, channels_last: bool) -> Iterator[_Result]:
    if has_dynamic_sizes(source) or source.kwargs:
        return
    if source.target is _FORWARD:
        input, weight, bias, *options = source.args
    else:
        gradient, input, weight, _, *options, _ = source.args
        bias = None
    stride, padding, dilation, transposed, output_padding, groups = options
    values: list[Any] = [value_of(input), value_of(weight)]
    rank, dtype = values[1].dim() - 2, compute_dtype(values[0], values[1], value_of(bias), None)
    geometry = read_geometry(rank, transposed, stride, padding, dilation, output_padding, groups)
    if channels_last and source.target is _FORWARD and values[0].dim() == rank + 2 == 4:
        values = [torch.empty_like(each, memory_format=torch.channels_last) for each in values]
    if not (geometry and (problems := problems_of(values[0], values[1], geometry, dtype))):
        return
    inner, outer = ("y", "x") if transposed else ("x", "y")
    if source.target is _FORWARD:
        yield _Result(source, problems.output, {inner: input, "w": weight}, bias)
        return
    for node in source.users:
        if node.target is operator.getitem and node.args[1] == 0:
            yield _Result(node, problems.input_gradient, {outer: gradient, "w": weight})
        elif node.target is operator.getitem and node.args[1] == 1:
            yield _Result(node, problems.weight_gradient, {outer: gradient, inner: input})


def _is_stored(node: Node) -> bool:
    return any(
        user.op == "output" or user.target in _LIBRARY_CALLS or (is_view(user) and _is_stored(user))
        for user in node.users
    )
