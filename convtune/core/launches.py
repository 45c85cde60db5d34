"""A kernel as data: workspaces, and launches whose arguments name buffers by role.

Nothing here touches a device. That is what lets a kernel be compiled offline, run between guard
zones, edited as IR, and replayed without convtune.
"""

import operator
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from convtune.core.dtypes import DType

MAIN_LAUNCH = "kernel"


@dataclass(frozen=True)
class Pointer:
    """The start of a buffer: an operand's or a workspace's name. It is 16-byte aligned."""

    buffer: str
    dtype: DType


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor: a strided view of a buffer, moved one box at a time.

    Axes run slowest first, and strides and offset count elements. `box` is the shape that lands
    in shared memory.
    """

    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] | None = None
    """How far apart, on each axis, the elements of a box lie. None takes neighbours."""
    offset: int = 0
    corners: tuple[tuple[int, int], ...] | None = None
    """For TMA's im2col mode, where `box` is pixels by channels. On each spatial axis, the offsets
    of the first window from the first pixel, and of the last window from the last."""
    declared_box: tuple[int, ...] | None = None
    """What Triton is told, if a side of `box` is no power of two. The kernel must leave room."""


@dataclass(frozen=True)
class Scalar:
    """A number that is passed as `i32`, `i64` or `fp32`, whatever its size."""

    value: float
    dtype: DType

    def __post_init__(self) -> None:
        if self.dtype not in (DType.I32, DType.I64, DType.FP32):
            raise ValueError(f"a scalar is i32, i64 or fp32, not {self.dtype}")
        object.__setattr__(self, "dtype", dtype := DType(self.dtype))
        limit = 2**dtype.info.precision
        if not dtype.is_integer:
            object.__setattr__(self, "value", float(self.value))
        elif not isinstance(self.value, int) or not -limit <= self.value < limit:
            raise ValueError(f"{dtype} cannot hold {self.value!r}")

    @classmethod
    def of(cls, number: "Scalar | float") -> "Scalar":
        """A bare float is fp32, and a bare integer is i32 if it fits."""
        if isinstance(number, Scalar):
            return number
        if isinstance(number, float):
            return cls(number, DType.FP32)
        return cls(operator.index(number), DType.I32 if -(2**31) <= number < 2**31 else DType.I64)


Argument = Pointer | TensorMap | Scalar | int | float


@dataclass(frozen=True)
class Mlir:
    """A module for IREE, whose function `@main` takes the launch's arguments.

    A buffer comes as a tensor of any static shape that holds just its elements, in stored order.
    """

    compiler: ClassVar[str] = "iree"
    text: str
    flags: Sequence[str] = ()
    """Further flags of `iree-compile`, as a list or as one string."""

    def __post_init__(self) -> None:
        if not isinstance(cast(object, self.text), str):
            raise TypeError(f"MLIR is text, not {type(self.text).__name__}")
        flags = shlex.split(self.flags) if isinstance(self.flags, str) else self.flags
        object.__setattr__(self, "flags", tuple(flags))
        if odd := [each for each in self.flags if not str(each).startswith("-")]:
            raise ValueError(f"a flag of iree-compile is like --name=value, not {odd[0]!r}")


@dataclass(frozen=True)
class Jit:
    """A `@triton.jit` or `@gluon.jit` function."""

    compiler: ClassVar[str] = "triton"
    function: Any
    edit_ptx: Callable[[str], str] | None = None
    """Changes the PTX before it is assembled, for instructions that Triton cannot emit."""


@dataclass(frozen=True)
class Binary:
    """What another compiler built: PTX, a cubin or an HSACO, or for the CPU a shared library.

    `entry` takes the launch's arguments in order, each buffer as one bare pointer.
    """

    compiler: ClassVar[str] = "binary"
    image: bytes = field(repr=False)
    """PTX may be given as text."""
    entry: str
    block: tuple[int, ...] = (1,)
    """On a GPU, the threads of a block."""
    shared_bytes: int = 0
    """On a GPU, dynamic shared memory."""
    stages: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The files that its compiler made on the way, by name and in order."""

    def __post_init__(self) -> None:
        if isinstance(image := cast(object, self.image), str):
            object.__setattr__(self, "image", image.encode())
        if not isinstance(self.image, bytes):
            raise TypeError(f"a binary's image is bytes, not {type(image).__name__}")
        if not isinstance(self.shared_bytes, int) or self.shared_bytes < 0:
            raise ValueError(f"shared_bytes cannot be {self.shared_bytes!r}")


@dataclass(frozen=True)
class Fill:
    """Sets every element of an output or a workspace. Its launch takes no arguments."""

    buffer: str
    value: Scalar | float = 0
    """A bare number takes the buffer's type."""


Source = Mlir | Jit | Binary | Fill


@dataclass(frozen=True)
class Workspace:
    """Scratch memory. Its content is undefined when a call begins."""

    dtype: DType
    count: int

    @classmethod
    def of_bytes(cls, nbytes: int) -> "Workspace":
        return cls(DType.I8, nbytes)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class Launch:
    source: Any
    """A `Source`. Bare text stands for `Mlir`, and a bare Triton function for `Jit`."""
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    """The run-time arguments, in the order that the source declares them."""
    grid: tuple[int, ...] = (1,)
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The `constexpr` arguments."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Compiler options, such as `num_warps`."""
    name: str = MAIN_LAUNCH
    """Names the launch's kept stages. The one that does the convolution keeps the default."""

    def __post_init__(self) -> None:
        if isinstance(self.source, str):
            object.__setattr__(self, "source", Mlir(self.source))
        elif hasattr(self.source, "arg_names"):
            object.__setattr__(self, "source", Jit(self.source))
        if not isinstance(self.source, Source):
            kind = type(self.source).__name__
            raise TypeError(
                f"a launch's source is MLIR text, a Triton function, a convtune.Binary or a"
                f" convtune.Fill, not {kind}"
            )


@dataclass(frozen=True)
class Kernel:
    """Everything that one call needs, launched in order."""

    launches: Sequence[Launch]
    workspaces: Mapping[str, Workspace] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [launch.name for launch in self.launches]
        if MAIN_LAUNCH not in names or len(set(names)) < len(names):
            raise ValueError(f"launches need distinct names, one of them {MAIN_LAUNCH!r}: {names}")
