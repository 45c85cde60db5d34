"""Times forward problems in cuDNN's graph API, as the tuner times ours. It needs its front end."""

import functools
import multiprocessing
import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import cudnn
import torch

from convtune.core.arrays import torch_dtype
from convtune.core.dtypes import DType
from convtune.core.problem import Problem
from convtune.drivers.cuda.driver import GpuDriver

MAX_PLANS = 14
MAX_PROCESSES = 16
_UNSUPPORTED = (RuntimeError, cudnn.cudnnGraphNotSupportedError)
_TYPES = {
    DType.FP32: cudnn.data_type.FLOAT,
    DType.FP16: cudnn.data_type.HALF,
    DType.FP8: cudnn.data_type.FP8_E4M3,
}


class _Plan(NamedTuple):
    graph: Any
    number: int
    tensors: dict[str, Any]


def cudnn_times(problems: Sequence[Problem]) -> dict[Problem, float]:
    """The microseconds of each one's best plan, if it has any.

    Most plans are compiled as they are built, so several processes do that. Once all have
    finished, they take turns on the card.
    """
    count = min(len(problems), len(os.sched_getaffinity(0)), MAX_PROCESSES)
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(count, spawn) as pool:
        work = functools.partial(_build_and_time, manager.Barrier(count), manager.Lock())
        shares = list(pool.map(work, (problems[first::count] for first in range(count))))
    return {problem: us for share in shares for problem, us in share.items()}


def _build_and_time(all_built: Any, card: Any, problems: Sequence[Problem]) -> dict[Problem, float]:
    try:
        driver, handle = GpuDriver(), cudnn.create_handle()
        plans = {problem: list(_build_plans(problem, handle)) for problem in problems}
    finally:
        all_built.wait()
    with card:
        times = {each: list(_time_plans(each, plans[each], driver, handle)) for each in problems}
        torch.cuda.empty_cache()
    return {problem: min(each) for problem, each in times.items() if each}


def _build_plans(problem: Problem, handle: Any) -> Iterator[_Plan]:
    has_two_forms = {"scale", "silu"} & set(problem.epilogue)
    for is_other_form in (False, True) if has_two_forms else (False,):
        try:
            graph, tensors = _graph(problem, handle, is_other_form)
        except _UNSUPPORTED:
            continue
        built = 0
        for number in range(graph.get_execution_plan_count()):
            with suppress(*_UNSUPPORTED):
                graph.build_plan_at_index(number)
                built += 1
                yield _Plan(graph, number, tensors)
            if built == MAX_PLANS:
                break


def _time_plans(
    problem: Problem, plans: Sequence[_Plan], driver: GpuDriver, handle: Any
) -> Iterator[float]:
    sets = [
        {
            name: torch.randn(tensor.numel, device="cuda").to(torch_dtype(tensor.dtype))
            for name, tensor in problem.operands.items()
        }
        for _ in range(driver.buffer_sets(problem.nbytes))
    ]

    def execute(plan: _Plan, workspace: torch.Tensor, buffers: dict[str, torch.Tensor]) -> None:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        bound = {tensor: buffers[name] for name, tensor in plan.tensors.items()}
        plan.graph.execute_plan_at_index(bound, workspace, plan.number, handle)

    for plan in plans:
        with suppress(*_UNSUPPORTED):
            nbytes = max(1, plan.graph.get_workspace_size_plan_at_index(plan.number))
            workspace = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
            calls = [functools.partial(execute, plan, workspace, each) for each in sets]
            yield statistics.median(driver.time(calls, lambda launches: None))


def _graph(problem: Problem, handle: Any, is_other_form: bool) -> tuple[Any, dict[str, Any]]:
    """cuDNN gets the better of two forms. The other has one `scale` for all channels, which is
    less work than ours, and `silu` as a product with a sigmoid."""
    single = _TYPES[DType.FP32]
    graph = cudnn.pygraph(handle=handle, intermediate_data_type=single, compute_data_type=single)

    def describe(name: str) -> tuple[list[int], list[int], Any]:
        view, dtype = problem.torch_view(name), _TYPES[problem.tensor(name).dtype]
        if len(view.shape) > 1:
            return list(view.shape), list(view.strides), dtype
        channels = 1 if name == "scale" and is_other_form else view.shape[0]
        return [1, channels, 1, 1], [channels, 1, channels, channels], dtype

    tensors = {}
    for name in problem.inputs:
        shape, strides, dtype = describe(name)
        tensors[name] = graph.tensor(dim=shape, stride=strides, data_type=dtype)
    value = graph.conv_fprop(
        tensors["x"],
        tensors["w"],
        padding=[axis.pad_before for axis in problem.axes],
        stride=[axis.stride for axis in problem.axes],
        dilation=[axis.dilation for axis in problem.axes],
    )
    value = graph.mul(value, tensors["scale"]) if "scale" in tensors else value
    # Its ready-made kernels have the add before the bias.
    value = graph.add(value, tensors["add"]) if "add" in tensors else value
    value = graph.bias(value, tensors["bias"]) if "bias" in tensors else value
    value = graph.relu(value) if "relu" in problem.epilogue else value
    if "silu" in problem.epilogue and is_other_form:
        value = graph.mul(value, graph.sigmoid(value))
    elif "silu" in problem.epilogue:
        # By position, since the front end 1.18 swaps the names of these two, and their defaults.
        value = graph.swish(value, single, 1.0)
    outputs = [value, *(graph.genstats(value) if "stats" in problem.epilogue else ())]
    for name, output in zip(problem.outputs, outputs, strict=True):
        shape, strides, dtype = describe(name)
        output.set_output(True).set_data_type(dtype).set_dim(shape).set_stride(strides)
        tensors[name] = output
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    return graph, tensors
