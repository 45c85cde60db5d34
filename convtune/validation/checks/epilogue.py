"""Checks of an epilogue's own steps and operands, on sums that are simple enough to be right."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf, nan

import numpy as np

from convtune.core.arrays import Array
from convtune.core.dtypes import DType
from convtune.core.trial import Fault
from convtune.validation.bounds import Bounds
from convtune.validation.check import Check, Data
from convtune.validation.checks.copying import channel_weights, copied, drawn
from convtune.validation.checks.non_finite import all_nan
from convtune.validation.checks.scaling import Exponents, shifting
from convtune.validation.checks.tensors import LETTERS, Block, Change, times
from convtune.validation.checks.terms import TERM
from convtune.validation.data_sets import EXACT, THIN
from convtune.validation.epilogue.exposure import Exposure

_UNITS = "epilogue/units"
_SCREENED = ("curve", "small", "large")
_FAR = 64
"""Sums of this size lie well outside the window of any activation."""


def _check(name: str, make: Callable[[], Data], fault: Fault, condition: str) -> Check:
    return Check(name, make, fault, condition, needs_mirror=True)


def step_checks(exposure: Exposure) -> Iterator[Check]:
    def check(name: str, make: Callable[[], Data], condition: str) -> Check:
        made = _check(f"epilogue/{name}", make, Fault.EPILOGUE, condition)
        return replace(made, is_screened=name in _SCREENED and exposure.source.is_small)

    if exposure.has_activation:
        yield check("curve", partial(sweep, exposure), "the activation gets values from -9 to 9")
    if exposure.has_activation and exposure.source.is_float:
        limits = Exponents.of(exposure.problem, exposure.exact)
        spans = {"small": (max(limits.lowest, -24), 0), "large": (3, min(8, limits.highest - 1))}
        if limits.highest > 9:
            spans["huge"] = 8, limits.highest - 1
        for name, (low, high) in spans.items():
            condition = f"the activation gets {name} values, of magnitudes 2^{low} to 2^{high}"
            yield check(name, partial(_magnitudes, exposure, low, high), condition)
    if not exposure.operands:
        return
    yield check("units", partial(_units, exposure), "each sum is one term")
    yield check(
        "wide", partial(_wide, exposure), "the epilogue's operands are as large as the sums"
    )
    yield check("alone", partial(_alone, exposure), "the sums are zero")
    for name in exposure.leading:
        for suffix, sign in ({"": 1, "/negative": -1} if name == "scale" else {"": -1}).items():
            condition = f"large sums of either sign are brought back near zero by {name}"
            yield check(f"cancel/{name}{suffix}", partial(_cancel, exposure, name, sign), condition)


def in_place_checks(exposure: Exposure) -> Iterator[Check]:
    if "add" in exposure.operands:
        exact = partial(exposure.source.basic, EXACT)
        check = _check("in-place", exact, Fault.IN_PLACE, "add is the very buffer of the result")
        check = replace(check, is_in_place=True)
        yield replace(check, is_screened=True)
        yield replace(check, name="in-place/thin", make=partial(exposure.arranged_basic, THIN))


def operand_checks(exposure: Exposure, may_flush: bool, may_spread: bool) -> Iterator[Check]:
    for name in exposure.operands:
        yield from _stale_checks(exposure, name)
        changes: dict[str, tuple[Change, Fault, str]] = {
            f"zeros/{name}/all": (times(0.0), Fault.ZEROS, "only zeros"),
            f"zeros/{name}/some": (partial(_thirds, 0.0), Fault.ZEROS, "some zeros"),
        }
        if exposure.source.is_float and not may_spread:
            has_infinity = exposure.problem.tensor(name).dtype.has_infinity
            for word, value in (
                {"NaN": nan} | ({"infinities": inf} if has_infinity else {})
            ).items():
                change = partial(_thirds, value)
                changes[f"non-finite/{name}/{word.lower()}"] = change, Fault.NON_FINITE, word
        for title, (each, fault, held) in changes.items():
            make = partial(_units_with, exposure, name, each)
            yield _check(title, make, fault, f"{name} holds {held}")
        if exposure.source.is_float:
            yield from _range_checks(exposure, name, may_flush)
    if "scale" in exposure.operands and not may_spread:
        make, condition = partial(_nan_times_zero, exposure), "NaN meets a scale of zero"
        yield Check("non-finite/scale/times-zero", make, Fault.NON_FINITE, condition)


def _stale_checks(exposure: Exposure, name: str) -> Iterator[Check]:
    def check(title: str, make: Callable[[], Data], change: str) -> Check:
        condition = f"only {change} since the launch before, so it uses a stale copy"
        stale = _check(f"stale/{name}/{title}", make, Fault.STALE, condition)
        return replace(stale, after=_UNITS, keeps_workspaces=True)

    count = exposure.problem.tensor(name).numel
    anywhere = int(exposure.source.draws(f"stale/{name}", 1)[0] * count)
    for title, index in {"first": 0, "last": count - 1, "random": anywhere}.items():
        make = partial(_units_with, exposure, name, partial(_one_negated, index))
        yield check(title, make, f"one element of {name} has changed")
    make = partial(_swapped, exposure, name)
    yield check("swap", make, f"two elements of {name} have changed places")


def _range_checks(exposure: Exposure, name: str, may_flush: bool) -> Iterator[Check]:
    limits = Exponents.of(exposure.problem, exposure.exact)
    reach = exposure.problem.tensor(name).dtype.info.max_exponent
    if name == "scale":
        # The sums make up for it, so they may lie far outside the range of the result.
        large, small = min(-2 * (limits.lowest + 1), 100), -min(2 * (limits.highest - 2), 100)
    else:
        results = Exponents.of_result(exposure.problem, exposure.exact)
        large, small = min(results.highest, reach) - 1, max(results.lowest, 1 - reach) + 1
    for word, exponent in {"large": large, "small": small}.items():
        make = partial(_at_magnitude, exposure, name, exponent, -exponent)
        condition = f"{name} is {word}, at a magnitude of 2^{exponent}"
        yield _check(f"range/{name}/{word}", make, Fault.RANGE, condition)
    if exposure.exact and not may_flush:
        make = partial(_at_magnitude, exposure, name, -reach - 1, min(2 * limits.highest - 4, 124))
        yield _check(f"subnormals/{name}", make, Fault.SUBNORMALS, f"{name} is subnormal")


def sweep(exposure: Exposure) -> Data:
    source = exposure.source
    return _copied(exposure, drawn(source, lambda u: u * (6 if source.is_float else 9)), 9)


def _copied(exposure: Exposure, image: Change, peak: float, gain: float = 1.0) -> Data:
    weights = channel_weights(exposure.source) * gain
    return copied(exposure.source, exposure.exact, image, weights, 4 * peak)


def _magnitudes(exposure: Exposure, low: int, high: int) -> Data:
    arrays = exposure.source.arrays

    def shaped(draws: Array) -> Array:
        """From bits, since exp2 differs between machines."""
        bits = arrays.cast((127 + low + (high - low) * abs(draws)) * 2.0**23, DType.I32)
        return arrays.xp.copysign(bits.view(draws.dtype), draws)

    return _copied(exposure, drawn(exposure.source, shaped), 2.0 ** (high + 1))


def _wide(exposure: Exposure) -> Data:
    """It reaches every branch of an activation that follows another."""
    operands = {name: exposure.dense(name, "wide", 4.0) for name in exposure.operands}
    if "scale" in operands:
        operands["scale"] *= 8
    return sweep(exposure)._replace(epilogue=operands)


def _alone(exposure: Exposure) -> Data:
    """Zeros stay zeros under any transform, so even an inexact solver has no margin here."""
    source = exposure.source
    operands = source.changed(source.basic(EXACT), source.other("w"), times(0.0))
    sums = Bounds.exactly(source.zeros(source.problem.result_role))
    epilogue = {name: exposure.dense(name, "alone", 2.0) for name in exposure.operands}
    return Data(operands, sums, epilogue=epilogue)


def _cancel(exposure: Exposure, name: str, sign: int) -> Data:
    """What the activation would hide of large sums, or rounding would take from them, is kept."""
    source = exposure.source
    far = _FAR if exposure.exact or not source.is_float else _FAR // 8
    made = _copied(exposure, drawn(source, lambda u: far + 3 * u), 2 * far)
    if name == "scale":
        operand = abs(exposure.dense(name, "cancel", 1.0)) * (2 * sign / far)
    else:
        operand = exposure.by_channel(name, channel_weights(source) * (sign * far))
    return made._replace(epilogue={name: operand})


def _at_magnitude(exposure: Exposure, name: str, exponent: int, of_sums: int) -> Data:
    """Sums are zero unless they meet a scale."""
    operand = exposure.changed(name, exposure.dense(name, "range", 1.0), shifting(exponent))
    if name != "scale":
        return _alone(exposure)._replace(epilogue={name: operand})
    xp, half = exposure.source.xp, 2.0 ** (of_sums // 2)
    image = drawn(exposure.source, lambda u: (u + xp.sign(u) / 2) * half)
    return _copied(exposure, image, 3 * half**2, half)._replace(epilogue={name: operand})


def _units(exposure: Exposure) -> Data:
    source = exposure.source
    weights = np.sign(channel_weights(source)) * np.float32(TERM if source.is_float else 1)
    made = copied(source, exposure.exact, drawn(source, source.xp.sign), weights, 1.5 * TERM)
    return made._replace(epilogue=exposure.integers(1.0))


def _units_with(exposure: Exposure, name: str, change: Change) -> Data:
    made = _units(exposure)
    assert made.epilogue
    operand = exposure.changed(name, made.epilogue[name], change)
    return made._replace(epilogue={**made.epilogue, name: operand})


def _swapped(exposure: Exposure, name: str) -> Data:
    made = _units(exposure)
    assert made.epilogue
    operand = made.epilogue[name]
    values = exposure.source.arrays.widened(operand)
    least, most = int(values.argmin()), int(values.argmax())
    values[[least, most]] = values[[most, least]]
    operand[...] = values
    return made


def _nan_times_zero(exposure: Exposure) -> Data:
    made = all_nan(exposure.source, exposure.source.other("w"))
    return made._replace(epilogue={"scale": exposure.constant("scale", 0.0)})


def _thirds(factor: float, values: Array, block: Block) -> Array:
    """Every third value is multiplied, so that zeros and infinities have both signs."""
    return block.arrays.xp.where(block.index(LETTERS) % 3 == 0, values * factor, values)


def _one_negated(index: int, values: Array, block: Block) -> Array:
    return block.arrays.xp.where(block.index(LETTERS) == index, -values, values)
