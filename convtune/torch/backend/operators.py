"""The operators that the back end puts into a graph, for `lowering` to turn into direct calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convtune.core.problem import Math
from convtune.torch.backend.unfused import unfused
from convtune.torch.decisions import Decision
from convtune.torch.geometry import tf32_settings
from convtune.torch.kernels import Addresses, TensorKernel, address_of
from convtune.torch.modes import switched_off
from convtune.torch.selection import device_of
from convtune.version import __version__

_library = torch.library.Library("convtune", "FRAGMENT")


class GraphKernel:
    """A kernel as a compiled graph calls it."""

    def __init__(
        self, decision: Decision, names: Sequence[str], device: torch.device, rank: int
    ) -> None:
        convolution = decision.convolution
        assert convolution
        self._kernel = kernel = TensorKernel(convolution, names, device, rank)
        self._problem, self._counter = convolution.problem, decision.counter
        self._is_tf32 = self._problem.math is Math.TF32
        is_gpu = device.type == "cuda"
        self._is_capturing = torch._C._cuda_isCurrentStreamCapturing if is_gpu else bool
        self.written, self.output_count = kernel.written, len(self._problem.outputs)
        place = __version__, device, device_of(device).threads, rank, kernel.workspace_bytes
        self.name = f"{'/'.join(map(str, place))}/{','.join(names)} {convolution.conv_config}"
        """It says all that a cached graph relies on."""

    def launch(self, addresses: Addresses, *owners: Tensor) -> None:
        """As `TensorKernel.launch`."""
        # Dynamo does not compile again when cuDNN's TF32 flag changes.
        if switched_off or (self._is_tf32 and tf32_settings() != ("tf32", True)):
            tensors = self._kernel.tensors_at(addresses, owners)
            values = unfused(self._problem, tensors)
            for name, value in zip(self._problem.outputs, values, strict=True):
                tensors[name].copy_(value)
            return
        if not self._is_capturing():
            self._counter.calls += 1
        self._kernel.launch(addresses, owners)

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """For a caller that has laid out and allocated nothing."""
        written = self._kernel.allocate()
        tensors = *self._kernel.laid_out(operands), *written
        self.launch(tuple(map(address_of, tensors)), *tensors)
        return written[: self.output_count]

    def fake(self, like: Tensor) -> list[Tensor]:
        outputs = self.written[: self.output_count]
        return [like.new_empty_strided(*each[:2], dtype=each.dtype) for each in outputs]


bound: dict[str, GraphKernel] = {}


def bind(decision: Decision, names: Sequence[str], device: torch.device, rank: int) -> str:
    """Gives the name by which `kernel` runs it."""
    made = GraphKernel(decision, names, device, rank)
    bound[made.name] = made
    return made.name


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"convtune::{name}", fake, lib=_library)
    return getattr(torch.ops.convtune, name).default


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides)


kernel = _define(
    "_kernel(Tensor[] operands, str name) -> Tensor[]",
    lambda operands, name: bound[name].run(operands),
    lambda operands, name: bound[name].fake(operands[0]),
)

concatenate = _define("_concatenate(Tensor[] vectors) -> Tensor", torch.cat, torch.cat)
"""torch's own kernel takes many tensors in one launch. Inductor's has a branch or a kernel each."""

stored = _define(
    "_stored(Tensor input, int[] strides) -> Tensor",
    lambda tensor, strides: _with_strides(tensor, strides).copy_(tensor),
    _with_strides,
)
"""Has Inductor keep a tensor in memory, and take `strides` for those that it has in eager mode.

It copies nothing. Inductor itself does, for a reader that depends on them.
"""
