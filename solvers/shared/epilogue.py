"""Hands an epilogue to the launch that applies it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from convtune.core.dtypes import DType
from convtune.core.epilogue import Step, steps_before_rounding
from convtune.core.launches import Argument, Launch, Pointer
from convtune.core.problem import Problem

OPERANDS = ("scale", "bias", "add")


@dataclass(frozen=True)
class Epilogue:
    """What a kernel knows of it at compile time. The default has no steps."""

    steps: tuple[Step, ...] = ()
    channels: int = 0
    group_channels: int = 0

    @classmethod
    def of(cls, problem: Problem) -> "Epilogue":
        steps = steps_before_rounding(problem.epilogue)
        group_channels = problem.result.size("C")
        return (
            cls(steps, problem.groups * group_channels, group_channels)
            if problem.epilogue
            else cls()
        )

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(step.name for step in self.steps if step.name in OPERANDS)


def per_channel_bytes(operands: tuple[str, ...], columns: int) -> int:
    """The shared memory in which `epilogue_staging` holds a tile's scale and bias."""
    return 2 * columns * DType.FP32.itemsize if {"scale", "bias"} & set(operands) else 0


def pointers_of(problem: Problem) -> dict[str, Pointer]:
    return {name: Pointer(name, tensor.dtype) for name, tensor in problem.operands.items()}


def with_epilogue(launch: Launch, epilogue: Epilogue, operands: Mapping[str, Argument]) -> Launch:
    """Gives the source's `epilogue` and its `scale`, `bias` and `add`: None where there is none."""
    arguments = {**launch.arguments, **{name: operands[name] for name in epilogue.operands}}
    absent = dict.fromkeys(name for name in OPERANDS if name not in arguments)
    constants = {**launch.constants, **absent, "epilogue": epilogue}
    declared = launch.source.function.arg_names
    in_order = {name: arguments[name] for name in declared if name in arguments}
    return replace(launch, arguments=in_order, constants=constants)
