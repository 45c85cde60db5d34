"""The `igemm` solver, and `bf16x6`, which is the same kernel with another way to multiply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from types import MappingProxyType

from convtune.case import Config, Value
from convtune.launches import Kernel
from convtune.problem import DType, Math, Problem
from convtune.solvers.base import Solver
from convtune.solvers.igemm import ranking
from convtune.solvers.igemm.tiling import Tiling
from convtune.solvers.shared import package_files
from convtune.solvers.shared.card import MOST_PROGRAMS, Card, dot_precision, uses_tensor_cores
from convtune.target import Target

# Below about this much work, launch latency decides, and a light kernel may beat a specialised one.
_SMALL_PROBLEM_FLOPS = 2_000_000_000
# For one thread. Beyond these it spills nearly everything, and compiling takes minutes.
_MOST_TOTALS = 256
_MOST_UNROLLED = 8192
_STRONG_TENSOR_CORES = ("sm_80", "sm_90", "sm_100")


class ImplicitGemm(Solver):
    """A portable implicit GEMM in Triton, for every direction, type and layout."""

    name = "igemm"
    devices: Sequence[str] = ("gpu", "interpreter")
    is_implicit_gemm = True
    space: Mapping[str, Sequence[Value]] = MappingProxyType(
        {
            "block_m": (16, 32, 64, 128, 256),
            "block_n": (16, 32, 64, 128, 256),
            "block_k": (16, 32, 64, 128, 256),
            "warps": (1, 2, 4, 8, 16),
            "stages": range(1, 9),
            "split_k": range(1, ranking.MOST_SPLITS + 1),
            "pack_a": (0, 1),
            "pack_b": (0, 1),
        }
    )

    def priority(self, problem: Problem, target: Target) -> int:
        return 2 if problem.useful_flops < _SMALL_PROBLEM_FLOPS else 1

    def configs(self, problem: Problem, target: Target) -> Iterable[Config]:
        return map(asdict, ranking.ranked_tilings(problem, self._card(target)))

    def why_invalid(self, problem: Problem, config: Config, target: Target) -> str | None:
        tiling, card = Tiling.of(config), self._card(target)
        if tiling.block_k < (least := ranking.least_block_k(problem)):
            return f"{problem.x_type} needs a block_k of at least {least}"
        totals = tiling.block_m * tiling.block_n // (tiling.warps * card.warp_size)
        is_scalar = not (uses_tensor_cores(problem) or card.emulates_fp32)
        unrolled = totals * tiling.block_k if is_scalar else 0
        if totals > _MOST_TOTALS or unrolled > _MOST_UNROLLED:
            return f"the tile is far too large for warps={tiling.warps}"
        if (needed := ranking.shared_memory(problem, tiling, card)) > card.shared_memory:
            return f"it needs {needed} bytes of shared memory, and there are {card.shared_memory}"
        if (tiles := tiling.plan(problem).tiles) > MOST_PROGRAMS:
            return f"{tiles} tiles are more than a grid can hold"
        return None

    def kernel(self, problem: Problem, config: Config, target: Target) -> Kernel:
        from convtune.solvers.igemm.build import build_kernel

        return build_kernel(problem, Tiling.of(config), self._precision(problem, target), target)

    def source_files(self) -> Iterable[Path]:
        return package_files(__file__)

    def _card(self, target: Target) -> Card:
        return Card.of(target)

    def _precision(self, problem: Problem, target: Target) -> str:
        return dot_precision(problem, target)


class EmulatedFp32(ImplicitGemm):
    """fp32 on the tensor cores: each value is cut into three of bf16, for six products."""

    name = "bf16x6"
    devices = ("gpu",)

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if problem.x_type is not DType.FP32 or problem.math is not Math.IEEE:
            return "it takes only fp32 at full precision"
        if target.is_amd or int(target.arch.removeprefix("sm_")) < 80:
            return f"it needs an NVIDIA GPU with bf16 tensor cores, not {target.arch}"
        return None

    def priority(self, problem: Problem, target: Target) -> int:
        """It leads where six tensor core products are quicker than one scalar one."""
        fills_tiles = min(problem.group_in_channels, problem.group_out_channels) >= 16
        return 3 if fills_tiles and target.arch in _STRONG_TENSOR_CORES else 1

    def _card(self, target: Target) -> Card:
        return replace(Card.of(target), emulates_fp32=True)

    def _precision(self, problem: Problem, target: Target) -> str:
        return "bf16x6"
