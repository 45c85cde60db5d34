"""Compiles Triton and Gluon launches, with no GPU present.

The stages are driven from here rather than through `triton.compile`, so that each can be kept as
it appears, the first can be replaced by an edited file, and Triton's unbounded cache is not used.
"""

import contextlib
import io
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton._C.libtriton import ir as triton_ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from convtune.core.errors import CompileError, UnavailableError
from convtune.core.fingerprint import fingerprint
from convtune.core.launches import Argument, Launch, Pointer, Scalar, TensorMap
from convtune.core.program import (
    CodeObject,
    Parameter,
    pointer_parameter,
    scalar_parameter,
    value_parameter,
)
from convtune.core.target import Target
from convtune.drivers import toolchain
from convtune.drivers.compilers.base import Stage
from convtune.drivers.compilers.ptxas_faults import unpair_sums

# Triton's name for a stage: ours, and the file's suffix.
_STAGES = {
    "ttir": ("ttir", ".mlir"),
    "ttgir": ("ttgir", ".mlir"),
    "llir": ("llvm", ".ll"),
    "ptx": ("ptx", ".ptx"),
    "amdgcn": ("asm", ".s"),
    "cubin": ("binary", ".cubin"),
    "hsaco": ("binary", ".hsaco"),
}
_ALIGNED = [["tt.divisibility", 16]]


def identity(launch: Launch, target: Target) -> str | None:
    if toolchain.custom_ptxas():
        return None
    function = launch.source.function
    module = function.fn.__module__
    return repr(
        (
            toolchain.installed_files("triton"),
            toolchain.variables("TRITON_", "PTXAS_", "LLVM_", "MLIR_", "AMDGCN_", "DISABLE_"),
            sorted(get_cache_invalidating_env_vars().items()),
            target.arch,
            _signature(launch),
            fingerprint((function, dict(launch.constants), _ptx_edits(launch)), module),
            # It follows calls into other libraries, but changes with every comment.
            None if _is_built_in(launch) else function.cache_key,
            sorted(launch.options.items()),
        )
    )


def _is_built_in(launch: Launch) -> bool:
    return bool(launch.source.function.fn.__module__.startswith("convtune."))


def _ptx_edits(launch: Launch) -> list[Callable[[str], str]]:
    """A user's kernel is spared no fault of the compiler, since it will meet them without us."""
    own = [launch.source.edit_ptx] if launch.source.edit_ptx else []
    return [*own, unpair_sums] if _is_built_in(launch) else own


def compile_launch(
    launch: Launch,
    target: Target,
    keep: Callable[[Stage], None] | None = None,
    ir: Path | None = None,
) -> CodeObject:
    def keep_stage(name: str, suffix: str, module: Any) -> None:
        if keep:
            keep(Stage(name, suffix, module if isinstance(module, bytes) else str(module).encode()))

    if reason := toolchain.why_triton_cannot_serve(target.arch):
        raise UnavailableError(reason)
    gpu = _triton_target(target)
    backend = make_backend(gpu)
    # Stated, since Triton's own default changes between versions.
    options = backend.parse_options({"enable_fp_fusion": True, **launch.options})
    source = _source(launch)
    stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    backend.add_stages(stages, options, source.language)
    context = triton_ir.context()
    triton_ir.load_dialects(context)
    backend.load_dialects(context)

    metadata = {"target": gpu, "hash": "", **options.__dict__}
    report = io.StringIO()
    stage = "mlir"
    try:
        if ir:
            module = triton_ir.parse_mlir_module(str(ir), context)
            module.context = context
        else:
            hooks = backend.get_codegen_implementation(options)
            module = source.make_ir(gpu, options, hooks, backend.get_module_map(), context)
        keep_stage("mlir", ".mlir", module)
        with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(report):
            triton.knobs.nvidia.dump_ptxas_log = True
            for stage, lower in stages.items():
                module = lower(module, metadata)
                for edit in _ptx_edits(launch) if stage == "ptx" else ():
                    module = edit(module)
                keep_stage(*_STAGES.get(stage, (stage, ".txt")), module)
                if stage == "llir":
                    metadata["parameters"] = _parameter_types(module)
                elif stage == "amdgcn":
                    report.write(module)
    except Exception as error:
        raise CompileError(f"Triton failed to make {stage}: {_explain(error)}") from error
    return CodeObject(module, _launch_metadata(metadata, gpu) | _resources(report.getvalue()))


def parameters(launch: Launch, code: CodeObject) -> list[Parameter]:
    declared, layouts = code.metadata["parameters"], iter(code.metadata["tensor_maps"])
    flat: list[Parameter] = []
    for argument in launch.arguments.values():
        if isinstance(argument, Pointer):
            flat.append(pointer_parameter(argument.buffer))
            continue
        if not isinstance(argument, TensorMap):
            flat.append(scalar_parameter(argument))
            continue
        # Triton takes a map to have the rank of its box, which an im2col one exceeds.
        dtype, rank = argument.dtype, len(argument.box)
        strides = [value_parameter("i64", stride) for stride in argument.strides[-rank:]]
        if layout := next(layouts, None):
            element = {"dtype": dtype.value, "itemsize": dtype.itemsize}
            own_box = {"box": argument.box} if argument.declared_box else {}
            flat.append({"kind": "tensor_map", **asdict(argument), **element, **layout, **own_box})
        else:
            # Without TMA, Triton emulates the descriptor from a pointer, shape and strides.
            flat.append(pointer_parameter(argument.buffer, argument.offset * dtype.itemsize))
            flat += [value_parameter("i64", size) for size in argument.shape] + strides
            # Flags follow, such as "pad with NaN". All are off; their number varies by version.
            while declared[len(flat)] == "i1":
                flat.append(value_parameter("i1", 0))
        flat += [value_parameter("i32", size) for size in argument.shape[-rank:]] + strides
    # Triton's global and profile scratch, which these kernels do not use.
    flat += [value_parameter("i64", 0)] * 2
    if len(flat) != len(declared):
        raise CompileError(f"the binary has {len(declared)} parameters, not {len(flat)}")
    return flat


def _triton_target(target: Target) -> Any:
    if target.is_amd:
        is_cdna = target.arch.startswith("gfx9")
        return GPUTarget("hip", target.arch, 64 if is_cdna else 32)
    return GPUTarget("cuda", int(target.arch.removeprefix("sm_")), 32)


def _source(launch: Launch) -> Any:
    names = launch.source.function.arg_names
    hints = {
        (names.index(name),): _ALIGNED
        for name, argument in launch.arguments.items()
        if isinstance(argument, Pointer)
    }
    kind = GluonASTSource if launch.source.function.is_gluon() else ASTSource
    return kind(launch.source.function, _signature(launch), dict(launch.constants), hints)


def _signature(launch: Launch) -> dict[str, str]:
    declared = launch.source.function.arg_names
    expected = [name for name in declared if name not in launch.constants]
    if expected != list(launch.arguments) or not set(launch.constants) <= set(declared):
        given = ", ".join([*launch.arguments, *launch.constants])
        raise CompileError(f"launch {launch.name} gives ({given}) for ({', '.join(declared)})")
    return {
        name: _type_name(launch.arguments[name], launch.source.function.is_gluon())
        if name in launch.arguments
        else "constexpr"
        for name in declared
    }


def _type_name(argument: Argument, is_gluon: bool) -> str:
    if isinstance(argument, Pointer):
        return f"*{argument.dtype.triton_name}"
    if isinstance(argument, TensorMap):
        box = list(argument.declared_box or argument.box)
        if not is_gluon:
            return f"tensordesc<{argument.dtype.triton_name}{box}>"
        element = triton.language.str_to_ty(argument.dtype.triton_name, None)
        layout = gl.NVMMASharedLayout.get_default_for(box, element)
        return f"tensordesc<{argument.dtype.triton_name}{box},{layout!r}>"
    return Scalar.of(argument).dtype.value


def _explain(error: BaseException) -> str:
    """The innermost cause first, since Triton wraps it once for each nested call."""
    innermost = error
    while innermost.__cause__ is not None:
        innermost = innermost.__cause__
    cause = getattr(innermost, "error_message", None) or str(innermost)
    return cause if str(error) == cause else f"{cause}\n{error}"


def _parameter_types(llvm: str) -> list[str]:
    declared = re.findall(r"^define .*_kernel void @[^(]+\((.*)\)", llvm, re.MULTILINE)[0]
    return re.findall(r"(?:^|, )(\w+) [^%]*%", declared)


def _launch_metadata(metadata: dict[str, Any], gpu: Any) -> dict[str, Any]:
    if metadata.get("global_scratch_size"):
        raise CompileError("the kernel makes a descriptor on the device: pass a TensorMap instead")
    return {
        "backend": gpu.backend,
        "symbol": metadata["name"],
        "parameters": metadata["parameters"],
        "threads": metadata["num_warps"] * gpu.warp_size,
        "shared": metadata["shared"],
        "cluster": metadata.get("num_ctas", 1),
        "cooperative": bool(metadata.get("launch_cooperative_grid")),
        "dependent_launch": bool(metadata.get("launch_pdl")),
        "tensor_maps": [
            {"swizzle": entry["swizzle"], "box": list(entry["block_size"])}
            for entry in metadata.get("tensordesc_meta") or []
        ],
    }


def _resources(report: str) -> dict[str, Any]:
    """Registers for each thread and bytes spilled, from ptxas's log or AMD's assembly."""

    def number(pattern: str) -> int:
        found = re.search(pattern, report)
        return int(found[1]) if found else 0

    return {
        "registers": number(r"Used (\d+) registers") or number(r"\.vgpr_count:\s*(\d+)"),
        "spills": number(r"(\d+) bytes spill stores") or 4 * number(r"\.vgpr_spill_count:\s*(\d+)"),
        "warnings": re.findall(r"Potential Performance Loss: (.*)", report),
    }
