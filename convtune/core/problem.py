"""A convolution problem: sizes, types, layouts and direction.

In every direction `x` is the forward input, `w` the filter and `y` the forward output. The
direction says which of the three is the result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import prod
from typing import Literal

from convtune.core.dtypes import DType
from convtune.core.epilogue import INTEGER_STEPS, Operand, checked_epilogue, operands_of
from convtune.core.errors import InputError

Role = Literal["x", "w", "y"]
"""One of the convolution's own three operands."""
ROLES: tuple[Role, ...] = ("x", "w", "y")
_FLOAT_TYPES = (DType.FP32, DType.FP16, DType.BF16)


class Direction(StrEnum):
    FWD = "fwd"
    BWD = "bwd"
    WRW = "wrw"


class Math(StrEnum):
    """Whether fp32 operands may be rounded to TF32 before they are multiplied."""

    IEEE = "ieee"
    TF32 = "tf32"


@dataclass(frozen=True)
class Axis:
    """One spatial axis. Output `o` under tap `t` reads `o * stride + t * dilation - pad_before`."""

    size: int
    filter: int
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of y reads the same pixel of x, and no other."""
        return self == Axis(self.size, 1, dilation=self.dilation)

    @property
    def window(self) -> int:
        """The span of the dilated filter."""
        return (self.filter - 1) * self.dilation + 1

    @property
    def out(self) -> int:
        return (self.size + self.pad_before + self.pad_after - self.window) // self.stride + 1

    @property
    def pixels_read(self) -> int:
        taps = range(self.filter)
        return len(
            {o * self.stride + t * self.dilation for t in taps for o in self.outputs_reached(t)}
        )

    def outputs_reached(self, tap: int) -> range:
        """The outputs for which `tap` reads the input and not its padding."""
        shift = tap * self.dilation - self.pad_before
        first = max(0, -(shift // self.stride))
        return range(first, max(first, min(self.out, (self.size - 1 - shift) // self.stride + 1)))


@dataclass(frozen=True)
class Tensor:
    """A dense tensor whose axes are named by letters.

    G is the group, C the channel within a group, and D, H, W are spatial. N is the image, except
    in the filter, where it is the output channel within a group.
    """

    dtype: DType
    layout: str
    """The letters in stored order, slowest first."""
    sizes: Mapping[str, int]

    @property
    def numel(self) -> int:
        return prod(self.sizes.values())

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[letter] for letter in self.layout)

    def size(self, letter: str) -> int:
        """An axis's size. A 2-D tensor has a depth of 1."""
        return self.sizes.get(letter, 1)

    def stride(self, letter: str) -> int:
        """An axis's stride in elements. A 2-D tensor's depth has stride 0."""
        if letter not in self.layout:
            return 0
        return prod(self.stored_shape[self.layout.index(letter) + 1 :])


@dataclass(frozen=True)
class View:
    """A shape and its strides, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def has_strides(self, strides: tuple[float, ...]) -> bool:
        """The stride of an axis of size 1 means nothing."""
        return strides == self.strides or all(
            size == 1 or wanted == found
            for size, wanted, found in zip(self.shape, self.strides, strides, strict=True)
        )


@dataclass(frozen=True)
class Problem:
    """One direction of one convolution. Construction raises `InputError` if it is impossible."""

    direction: Direction
    batch: int
    in_channels: int
    """The total over all groups, as is `out_channels`."""
    out_channels: int
    axes: tuple[Axis, ...]
    """(H, W) or (D, H, W). A 1-D problem has an axis of size 1."""
    groups: int = 1
    x_type: DType = DType.FP32
    w_type: DType = DType.FP32
    y_type: DType = DType.FP32
    x_layout: str = "NGCHW"
    w_layout: str = "GNCHW"
    y_layout: str = "NGCHW"
    math: Math = Math.IEEE
    epilogue: tuple[str, ...] = ()
    """The steps that follow the sum, such as `("bias", "leaky_relu:0.1")`."""
    bias_type: DType | None = None
    """None where there is no bias, or it has the result's type."""

    def __post_init__(self) -> None:
        if len(self.axes) not in (2, 3):
            raise InputError(f"a problem has 2 or 3 spatial axes, not {len(self.axes)}")
        _require_at_least(1, batchsize=self.batch, groupsize=self.groups)
        for key, channels in ("in_channels", self.in_channels), ("out_channels", self.out_channels):
            _require_at_least(1, **{key: channels})
            if channels % self.groups:
                raise InputError(f"{self.groups} groups do not divide {key} {channels}")
        for letter, axis in zip(self.spatial.lower(), self.axes, strict=True):
            _check_axis(letter, axis)
        layouts = {"in": self.x_layout, "fil": self.w_layout, "out": self.y_layout}
        for name, layout in layouts.items():
            if sorted(layout) != sorted("NGC" + self.spatial):
                raise InputError(f"{name}_layout {layout} is not an order of NGC{self.spatial}")
        if self.factor_type is not DType.FP32:
            # The setting means nothing for other types, so it must not make two problems of one.
            object.__setattr__(self, "math", Math.IEEE)
        if self.epilogue != ():
            object.__setattr__(self, "epilogue", checked_epilogue(self.epilogue))
        if self.bias_type and ("bias" not in self.epilogue or self.bias_type is self.result.dtype):
            object.__setattr__(self, "bias_type", None)

    @property
    def spatial(self) -> str:
        """The letters of the spatial axes."""
        return "DHW"[-len(self.axes) :]

    @property
    def axes_3d(self) -> tuple[Axis, ...]:
        """(D, H, W), with a depth of 1 for a 2-D problem, so that one kernel serves both."""
        return (Axis(1, 1), *self.axes)[-3:]

    @property
    def group_in_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        return prod(axis.filter for axis in self.axes)

    @cached_property
    def x(self) -> Tensor:
        sizes = (self.batch, self.group_in_channels, *(axis.size for axis in self.axes))
        return self._tensor(self.x_type, self.x_layout, sizes)

    @cached_property
    def w(self) -> Tensor:
        channels = (self.group_out_channels, self.group_in_channels)
        return self._tensor(self.w_type, self.w_layout, (*channels, *(a.filter for a in self.axes)))

    @cached_property
    def y(self) -> Tensor:
        sizes = (self.batch, self.group_out_channels, *(axis.out for axis in self.axes))
        return self._tensor(self.y_type, self.y_layout, sizes)

    def _tensor(self, dtype: DType, layout: str, sizes: tuple[int, ...]) -> Tensor:
        letters = "GNC" + self.spatial
        return Tensor(dtype, layout, dict(zip(letters, (self.groups, *sizes), strict=True)))

    @cached_property
    def operands(self) -> Mapping[str, Tensor]:
        """Every tensor of a call, by name."""
        fused = {each.name: self._epilogue_tensor(each) for each in operands_of(self.epilogue)}
        return {"x": self.x, "w": self.w, "y": self.y, **fused}

    def _epilogue_tensor(self, operand: Operand) -> Tensor:
        if not operand.is_per_channel:
            return self.result
        dtype = self.bias_type if operand.name == "bias" else operand.dtype
        channels = self.in_channels if self.direction is Direction.BWD else self.out_channels
        return Tensor(dtype or self.result.dtype, "C", {"C": channels})

    @cached_property
    def outputs(self) -> Mapping[str, Tensor]:
        fused = [operand.name for operand in operands_of(self.epilogue) if operand.is_output]
        return {name: self.operands[name] for name in (self.result_role, *fused)}

    @cached_property
    def inputs(self) -> Mapping[str, Tensor]:
        return {name: each for name, each in self.operands.items() if name not in self.outputs}

    def tensor(self, name: str) -> Tensor:
        return self.operands[name]

    @property
    def result(self) -> Tensor:
        result: Tensor = getattr(self, self.result_role)
        return result

    @property
    def result_role(self) -> Role:
        if self.direction is Direction.FWD:
            return "y"
        return "x" if self.direction is Direction.BWD else "w"

    @property
    def factor_roles(self) -> tuple[Role, ...]:
        """The two inputs that are multiplied."""
        return tuple(role for role in ROLES if role != self.result_role)

    @property
    def factor_type(self) -> DType:
        """The first factor's. The other has the same, or both are 8-bit floats."""
        return self.w_type if self.direction is Direction.BWD else self.x_type

    def torch_view(self, role: str) -> View | None:
        """A tensor on torch's axes: (N, C, ...), (K, C/G, ...) or (N, K, ...).

        None where the layout parts G from the channels: no one stride then steps through them.
        """
        tensor = self.tensor(role)
        if tensor.layout == "C":
            return View(tensor.stored_shape, (1,))
        grouped = "N" if tensor is self.w else "C"
        shape = {letter: tensor.size(letter) for letter in "NC" + self.spatial}
        strides = {letter: tensor.stride(letter) for letter in shape}
        if self.groups > 1:
            if shape[grouped] == 1:
                strides[grouped] = tensor.stride("G")
            elif tensor.stride("G") != shape[grouped] * strides[grouped]:
                return None
            shape[grouped] *= self.groups
        return View(tuple(shape.values()), tuple(strides.values()))

    @property
    def reduction_length(self) -> int:
        """The most terms that any one element of the result can sum."""
        if self.direction is Direction.WRW:
            return self.batch * prod(axis.out for axis in self.axes)
        is_forward = self.direction is Direction.FWD
        return self.taps * (self.group_in_channels if is_forward else self.group_out_channels)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.operands.values())

    @property
    def needed_bytes(self) -> int:
        """Each tensor once, less the pixels of an input that no output reads."""
        pixels = prod(axis.size for axis in self.axes)
        read = pixels if self.result_role == "x" else prod(axis.pixels_read for axis in self.axes)
        return self.nbytes - self.x.nbytes // pixels * (pixels - read)

    @property
    def useful_flops(self) -> int:
        """Twice the multiplications that involve no padding."""
        pairs = prod(
            sum(len(axis.outputs_reached(tap)) for tap in range(axis.filter)) for axis in self.axes
        )
        return 2 * self.batch * self.out_channels * self.group_in_channels * pairs

    def why_unsupported(self) -> str | None:
        """Why convtune cannot validate this problem on any device, or None if it can."""
        return self._why_types_unsupported() or self._why_epilogue_unsupported()

    def _why_epilogue_unsupported(self) -> str | None:
        if self.epilogue and self.direction is Direction.WRW:
            return "an epilogue follows the forward direction or backward data, not the weights"
        if not self.y_type.is_integer:
            if self.bias_type in (None, *_FLOAT_TYPES):
                return None
            return f"a bias of {self.bias_type} is not supported: it must be fp32, fp16 or bf16"
        if self.bias_type or set(self.epilogue) - set(INTEGER_STEPS):
            return f"an i32 result takes only the steps {', '.join(INTEGER_STEPS)}, all in i32"
        return None

    def _why_types_unsupported(self) -> str | None:
        types = (self.x_type, self.w_type, self.y_type)
        if types == (DType.I8, DType.I8, DType.I32):
            return None if self.direction is Direction.FWD else "int8 is supported forward only"
        if len(set(types)) == 1 and self.x_type in _FLOAT_TYPES:
            return None
        result = self.result.dtype
        has_float8_factors = all(self.tensor(role).dtype.is_float8 for role in self.factor_roles)
        if has_float8_factors and (result.is_float8 or result in _FLOAT_TYPES):
            return None
        return (
            f"types {', '.join(types)} are not supported: input, filter and output must all be"
            " fp32, fp16 or bf16, or be i8, i8 and i32, or else both factors must be fp8 or bf8"
            " and the result a float of up to 32 bits"
        )

    def _types_label(self) -> str:
        if self.factor_type.is_float8:
            factors = dict.fromkeys(getattr(self, f"{role}_type") for role in self.factor_roles)
            return f"{'*'.join(factors)}>{self.result.dtype}"
        return self.x_type if self.math is Math.IEEE else self.math

    def __str__(self) -> str:
        """A short label for people. The conv-config string is the form that reads back."""

        def joined(values: list[int]) -> str:
            return "x".join(map(str, values))

        def option(name: str, values: list[int], usual: int) -> str:
            if set(values) == {usual}:
                return ""
            return f"{name}{values[0] if len(set(values)) == 1 else joined(values)}"

        words = [
            self.direction,
            self._types_label(),
            self.x_layout.replace("G", ""),
            f"n{self.batch} c{self.in_channels} {joined([axis.size for axis in self.axes])}",
            f"k{self.out_channels} {joined([axis.filter for axis in self.axes])}",
            option("s", [axis.stride for axis in self.axes], 1),
            option("d", [axis.dilation for axis in self.axes], 1),
            option("p", [axis.pad_before for axis in self.axes], 0),
            option("g", [self.groups], 1),
            "".join(f"+{step}" for step in self.epilogue),
        ]
        return " ".join(word for word in words if word)


def _require_at_least(least: int, **values: int) -> None:
    for key, value in values.items():
        if value < least:
            raise InputError(f"{key} must be at least {least}, not {value}")


def _check_axis(letter: str, axis: Axis) -> None:
    positive = {
        f"in_{letter}": axis.size,
        f"fil_{letter}": axis.filter,
        f"conv_stride_{letter}": axis.stride,
        f"dilation_{letter}": axis.dilation,
    }
    _require_at_least(1, **positive)
    _require_at_least(0, **{f"padding_{letter}": min(axis.pad_before, axis.pad_after)})
    if axis.out < 1:
        padded = axis.size + axis.pad_before + axis.pad_after
        raise InputError(
            f"fil_{letter} spans {axis.window} pixels, more than the {padded} of the padded input"
        )
