"""Runs the Python bodies of Gluon kernels on the CPU, to check their indices and barriers.

Triton's interpreter knows nothing of TMA, wgmma or warp roles. This covers the part of the language
that the Hopper solvers use, and takes no account of layouts.
"""

import functools
import random
from types import FunctionType, SimpleNamespace
from unittest import mock

import numpy as np
import triton

from convtune.core.arrays import numpy_dtype
from convtune.core.launches import TensorMap
from convtune.drivers.interpreter.programs import run_programs
from tests.support.gluon_simulator_block import ThreadBlock
from tests.support.gluon_simulator_cluster import Cluster, ClusterOperations
from tests.support.gluon_simulator_memory import (
    Block,
    Descriptor,
    Pointers,
    Scalar,
    require,
)


def _simulated(argument, buffers):
    if isinstance(argument, int):
        return Scalar(argument)
    memory = buffers[argument.buffer]
    return Descriptor(argument, memory) if isinstance(argument, TensorMap) else Pointers(memory)


def simulate(kernel, buffers, shared_memory, seed=0):
    """Runs every launch on `buffers`, which are flat arrays by name. Missing workspaces are NaN."""
    buffers = {
        name: np.full(workspace.nbytes, -1, np.int8).view(numpy_dtype(workspace.dtype))
        for name, workspace in kernel.workspaces.items()
    } | buffers
    order = random.Random(seed)
    touched = set()
    for launch in kernel.launches:
        # It need not wait if it shares no buffer with the launches from the last that did.
        named = {getattr(each, "buffer", None) for each in launch.arguments.values()}
        must_wait = launch.options.get("launch_pdl", False) and (not touched or touched & named)
        touched |= named
        if launch.name in ("repair", "sum_moments", "combine_moments"):
            # These are `igemm`'s, in plain Triton.
            run_programs(launch, buffers, None)
            continue
        arguments = {
            name: _simulated(argument, buffers) for name, argument in launch.arguments.items()
        }
        (programs,) = launch.grid
        cluster = Cluster(order)
        for program in range(programs):
            cluster = Cluster(order) if cluster.is_complete else cluster
            block = ThreadBlock(program, cluster, must_wait)
            with mock.patch.object(triton.JITFunction, "__call__", _caller(cluster)):
                launch.source.function(**arguments, **launch.constants)
            require(block.shared_bytes <= shared_memory, "shared memory runs out")
        touched = named if block.waited_first else touched
        require(cluster.is_complete, "the grid ends within a cluster")


def _caller(cluster):
    """Calls a kernel function's own body, with stand-ins for the names that it imports."""
    stand_ins = functools.cache(_stand_ins)

    @functools.cache
    def rebound(function, block):
        if function.__name__ in ClusterOperations.NAMES:
            return getattr(block.operations, function.__name__)
        scope = {
            name: value.value if isinstance(value, triton.language.constexpr) else value
            for name, value in function.__globals__.items()
        }
        return FunctionType(function.__code__, scope | stand_ins(block))

    def call(jitted, *arguments, **named):
        return rebound(jitted.fn, cluster.running)(*arguments, **named)

    return call


def _gather(values, indices, axis):
    require(0 <= indices.min() <= indices.max() < values.shape[axis], "a gather is out of range")
    return np.take_along_axis(values, indices, axis)


@np.errstate(invalid="ignore")
def _mma(left, right, total):
    return total + left.astype(total.dtype) @ right.astype(total.dtype)


def _as_value(result):
    is_index = result.ndim == 0 and result.dtype.kind in "ib"
    return Scalar(result) if is_index else np.atleast_1d(result).view(Block)


def _stand_ins(block):
    def nothing(*arguments):
        return None

    language = SimpleNamespace(
        uint16=np.uint16,
        uint32=np.uint32,
        int8=np.int8,
        int32=np.int32,
        int64=np.int64,
        float32=np.float32,
        constexpr=lambda value: value,
        static_range=range,
        range=lambda *bounds, **hints: range(*bounds),
        to_tensor=lambda value: _as_value(np.asarray(value)),
        program_id=lambda axis: Scalar(block.program),
        cdiv=lambda numerator, denominator: (numerator + denominator - 1) // denominator,
        minimum=lambda *values, propagate_nan=None: _as_value(np.minimum(*values)),
        maximum=lambda *values, propagate_nan=None: _as_value(np.maximum(*values)),
        where=lambda *values: _as_value(np.where(*values)),
        abs=np.abs,
        exp2=np.exp2,
        rsqrt=lambda values: 1 / np.sqrt(values),
        static_assert=lambda holds: require(holds, "a static assertion fails"),
        arange=lambda start, end, layout=None: np.arange(start, end).view(Block),
        full=lambda shape, value, dtype, layout: np.full(shape, value, dtype).view(Block),
        convert_layout=lambda values, layout, assert_trivial=False: values,
        cast=lambda value, dtype: value if dtype is np.int64 else np.float32(value),
        expand_dims=np.expand_dims,
        gather=_gather,
        join=lambda *halves: np.stack(halves, axis=-1).view(Block),
        sum=lambda values, axis: _as_value(np.sum(values, axis)),
        num_warps=lambda: block.role.warps,
        pointer_type=lambda dtype: dtype,
        atomic_add=block.atomic_add,
        atomic_xchg=block.atomic_xchg,
        atomic_cas=block.atomic_cas,
        load=block.load,
        store=block.store,
        allocate_shared_memory=block.allocate_shared_memory,
        inline_asm_elementwise=block.inline_assembly,
        NVMMADistributedLayout=nothing,
        NVMMASharedLayout=nothing,
        DotOperandLayout=nothing,
        SliceLayout=nothing,
        BlockedLayout=nothing,
        SwizzledSharedLayout=nothing,
    )
    return {
        "gl": language,
        "tl": language,
        "tma": block,
        "mbarrier": SimpleNamespace(
            init=block.init,
            expect=block.expect,
            arrive=block.arrive,
            wait=block.wait,
            MBarrierLayout=nothing,
        ),
        "hopper": SimpleNamespace(
            warpgroup_mma_init=block.warpgroup_mma_init,
            warpgroup_mma=block.warpgroup_mma,
            warpgroup_mma_wait=block.warpgroup_mma_wait,
            fence_async_shared=nothing,
        ),
        "mma_v2": _mma,
        "async_copy": block,
        "async_load": block.async_load,
        "range": lambda *bounds: map(Scalar, range(*bounds)),
        "unrolled": range,
        "run_roles": block.run_roles,
        "tma_load": block.tma_load,
        "tma_store": block.tma_store,
        "sync_threads": nothing,
        "cuda": SimpleNamespace(gdc_wait=block.gdc_wait, gdc_launch_dependents=nothing),
    }
