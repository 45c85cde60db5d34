"""The spellings of element types."""

from typing import NamedTuple

from convtune.problem import DType

_OTHER_SPELLINGS = {
    DType.FP32: "f32 float32 float",
    DType.FP16: "f16 float16 half",
    DType.BF16: "bfp16 bfloat16",
    DType.I8: "int8",
    DType.I32: "int32",
    DType.FP8: "f8e4m3fn f8e4m3fnuz",
    DType.BF8: "bfp8 f8e5m2 f8e5m2fnuz",
    DType.FP64: "f64 float64 double",
    DType.I64: "int64",
}
DTYPE_BY_NAME = {dtype.value: dtype for dtype in DType} | {
    name: dtype for dtype, names in _OTHER_SPELLINGS.items() for name in names.split()
}
_WIDER_RESULT = {DType.I8: DType.I32, DType.FP8: DType.FP32, DType.BF8: DType.FP32}


class Types(NamedTuple):
    x: DType
    w: DType
    y: DType

    @classmethod
    def of(cls, x: DType, w: DType | None = None, y: DType | None = None) -> "Types":
        """The types that go with an input's: the same, except that 8 bits give a wider output."""
        return cls(x, w or x, y or _WIDER_RESULT.get(x, x))


# Where one word names all three tensors. In rocMLIR's pairs the filter comes first.
TYPES_BY_NAME = {name: Types.of(dtype) for name, dtype in DTYPE_BY_NAME.items()} | {
    f"{w}_{x}": Types.of(x, w) for w in (DType.FP8, DType.BF8) for x in (DType.FP8, DType.BF8)
}
