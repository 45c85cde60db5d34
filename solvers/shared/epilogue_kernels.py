"""An epilogue's steps in Triton. They work element by element, so Gluon kernels call them too."""

import triton
import triton.language as tl

_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_operand(operand: tl.tensor, offsets: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """`operand` is None where no step reads it."""
    return 0 if operand is None else tl.load(operand + offsets, exists, other=0.0)


@triton.jit
def apply_steps(
    sums: tl.tensor, scale: tl.tensor, bias: tl.tensor, add: tl.tensor, epilogue: tl.constexpr
) -> tl.tensor:
    """The operands are values that broadcast to the sums. Nothing is rounded to a narrower type."""
    for position in tl.static_range(len(epilogue.steps)):
        sums = _apply_step(sums, scale, bias, add, epilogue, position)
    return sums


@triton.jit
def _apply_step(
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    add: tl.tensor,
    epilogue: tl.constexpr,
    position: tl.constexpr,
) -> tl.tensor:
    name: tl.constexpr = epilogue.steps[position].name
    if name == "scale":
        y = x * scale
    elif name == "bias":
        y = x + bias.to(x.dtype)
    elif name == "add":
        y = x + add.to(x.dtype)
    elif name == "relu":
        y = tl.maximum(x, 0, propagate_nan=_KEEP_NAN)
    elif name == "relu6":
        y = _relu6(x)
    elif name == "leaky_relu":
        y = tl.where(x > 0, x, x * epilogue.steps[position].slope)
    elif name == "sigmoid":
        y = _probability(x * -_LOG2_E)
    elif name == "silu":
        y = x * _probability(x * -_LOG2_E)
    elif name == "gelu":
        tail = _normal_tail(tl.abs(x))
        y = x * tl.where(x > 0, 1 - tail, tail)
    elif name == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u, which neither cancels nor overflows to NaN.
        y = x * _probability(x * (-2.302208198144325 - 0.1029432395800235 * x * x))
    else:
        tl.static_assert(name == "hardswish")
        y = x * (_relu6(x + 3) * (1 / 6))
    return y


@triton.jit
def _probability(log2_odds_against: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^x). `exp2` and `rsqrt` are one instruction each, unlike `exp` and a division."""
    root = tl.rsqrt(1 + tl.exp2(log2_odds_against))
    return root * root


@triton.jit
def _normal_tail(x: tl.tensor) -> tl.tensor:
    """The normal distribution's mass above x >= 0, to within 2^-21, for less than `erf` costs.

    The polynomial is a minimax fit to its logarithm, weighted by the mass. It falls without end.
    """
    high = 0.00792014114 + x * (-0.000737418327 + x * (3.51645894e-05 - 1e-06 * x))
    return tl.exp2(-1 + x * (-1.15112687 + x * (-0.459002153 + x * (-0.0531214448 + x * high))))


@triton.jit
def _relu6(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0, propagate_nan=_KEEP_NAN), 6, propagate_nan=_KEEP_NAN)
