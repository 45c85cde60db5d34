"""Has Inductor's code call our kernels directly, on buffers that it allocates and reuses.

Through the dispatcher, a call would cost the host more than most convolutions take on a GPU.
"""

from collections.abc import Sequence
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from convtune.torch.backend import operators
from convtune.torch.kernels import Buffer

NEEDED_OPTIONS = {"cpp_wrapper": False, "fx_wrapper": False}
"""Only Inductor's Python wrapper can make these calls."""


class _Launch(ir.ExternKernelOut):  # type: ignore[misc]
    """Its own buffer is the result. It fills the statistics and the workspace in place."""

    def __init__(self, name: str, layout: Any, operands: list[Any], filled: list[Any]) -> None:
        launch = f"extern_kernels.convtune[{name!r}].launch"
        super().__init__(layout, [*operands, *filled], python_kernel_name=launch)
        self._operand_count = len(operands)
        self.mutation_outputs = [
            ir.MutationOutput(ir.NoneLayout(device=layout.device), each, self)
            for each in self.inputs[len(operands) :]
        ]

    def codegen(self, wrapper: Any) -> None:
        buffers = [*self.inputs[: self._operand_count], self, *self.inputs[self._operand_count :]]
        addresses, owners = zip(*map(_address_and_owner, buffers), strict=True)
        if self.get_name() in V.graph.removed_buffers:  # Only the statistics are read.
            wrapper.writeline(wrapper.make_buffer_allocation(self))
        self.codegen_comment(wrapper, "convtune")
        wrapper.writeline(
            f"{self.get_kernel_name()}(({', '.join(addresses)}), {', '.join(owners)})"
        )


class _Concatenation(ir.ExternKernelOut):  # type: ignore[misc]
    def codegen_args(self) -> list[str]:
        return [f"[{', '.join(super().codegen_args())}]"]


def _address_and_owner(buffer: Any) -> tuple[str, str]:
    """As code. A slice is never made, since only its address is needed."""
    owner, offset = buffer.codegen_reference(), 0
    if owner.startswith("reinterpret_tensor(") and str(buffer.layout.offset).isdigit():
        owner, offset = buffer.get_name(), buffer.layout.offset * buffer.get_dtype().itemsize
    return f"{owner}.data_ptr()" + (f" + {offset}" if offset else ""), owner


def _layout(device: Any, buffer: Buffer) -> Any:
    shape, strides = map(convert_shape_to_inductor, (buffer.shape, buffer.strides))
    return ir.FixedLayout(device, buffer.dtype, shape, strides)


def _kernel(operands: Sequence[Any], name: str) -> Any:
    """Inductor has laid the operands out as the node's `eager_input_vals` are."""
    kernel, device = operators.bound[name], operands[0].get_device()
    result, *others = kernel.written
    inputs = [ir.ExternKernel.realize_input(each) for each in operands]
    filled = [
        lowering.empty_strided(each.shape, each.strides, dtype=each.dtype, device=device)
        for each in others
    ]
    launch = _Launch(name, _layout(device, result), inputs, filled)
    return [ir.TensorBox.create(launch), *filled][: kernel.output_count]


def _concatenate(vectors: Sequence[Any]) -> Any:
    joined = Buffer((sum(each.get_numel() for each in vectors),), (1,), vectors[0].get_dtype())
    inputs = [ir.ExternKernel.realize_input(each) for each in vectors]
    layout = _layout(vectors[0].get_device(), joined)
    return ir.TensorBox.create(_Concatenation(layout, inputs, python_kernel_name="torch.cat"))


def _stored(tensor: Any, strides: Sequence[int]) -> Any:
    tensor.realize()
    return tensor


def register() -> None:
    # Looked up at each call, since a module from Inductor's cache may outlive a binding.
    extern_kernels.convtune = operators.bound
    for operator, lower in (
        (operators.kernel, _kernel),
        (operators.concatenate, _concatenate),
        (operators.stored, _stored),
    ):
        lowering.register_lowering(operator, type_promotion_kind=None)(lower)
