"""What a launch may wrongly take from the one before: leftovers, addresses and operands."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from convtune.core.arrays import Array
from convtune.core.trial import Fault
from convtune.validation.check import Check, Data
from convtune.validation.checks.ingredients import Ingredients, Operands
from convtune.validation.checks.scaling import Exponents
from convtune.validation.checks.tensors import (
    LETTERS,
    Change,
    Coordinates,
    kept_span,
    mapped,
    offsets_of,
    put,
    summed_axis,
    times,
    unravel,
    used_element,
)
from convtune.validation.checks.terms import TERM, signs_times, single_terms
from convtune.validation.data_sets import EXACT
from convtune.validation.guards import FINITE_BYTE

_FINEST_NUDGE = 19
"""In bits. It is within the usual tolerances of `allclose`, and exact in any split of fp32."""
_SWAP_CANDIDATES = 16


def leftover_checks(source: Ingredients, has_workspaces: bool) -> Iterator[Check]:
    def check(name: str, make: partial[Data], held: str) -> Check:
        holders = "the output and workspaces hold" if has_workspaces else "the output holds"
        condition = f"{holders} finite leftovers at the start: {held}"
        return Check(f"leftovers/{name}", make, Fault.LEFTOVERS, condition)

    for role in source.roles:
        make = partial(_after_exact, source, role)
        left = check(role, make, f"what a launch with another {role} left")
        yield replace(left, is_screened=True, after=EXACT, keeps_workspaces=True)
    same = check("same", partial(_over, source, times(1.0)), "what the same launch left")
    yield replace(same, after=EXACT, keeps_workspaces=True)
    make = partial(_over, source, lambda values, _: abs(values) * 0.0)
    yield replace(check("zeros", make, "zeros"), workspace_byte=0)
    info = source.whole.result.dtype.info
    large = 2.0 ** (info.max_exponent - 1 if source.is_float else info.precision - 2)
    make = partial(_over, source, lambda values, _: source.xp.full_like(values, large))
    yield replace(check("large", make, "large values"), workspace_byte=FINITE_BYTE)
    make = partial(_over_nearly_right, source)
    yield check("nearly-right", make, "the right result, but for one element")


def placement_checks(source: Ingredients, workspaces: Sequence[str]) -> Iterator[Check]:
    names = (*source.whole.operands, *workspaces)
    make, least = partial(source.basic, EXACT), source.arrays.kernel_alignment
    for moved in [names, *((name,) for name in names)]:
        is_all = moved is names
        suffix, subject = ("", "every buffer") if is_all else (f"/{moved[0]}", moved[0])
        condition = f"{subject} has moved to another address since the launch before"
        yield Check(f"moved{suffix}", make, Fault.MOVED, condition, is_all, EXACT, moved=moved)
        yield Check(
            f"alignment{suffix}",
            make,
            Fault.ALIGNMENT,
            f"{subject} is aligned to {least} bytes and no more",
            is_all,
            moved=moved,
            misalignment=least,
        )


def stale_checks(source: Ingredients, exact: bool) -> Iterator[Check]:
    for role in source.roles:
        yield from _few_changed(source, role)
    for role in source.roles:
        yield from _lone_changed(source, role, exact)


def _stale(name: str, make: partial[Data], change: str, after: str = EXACT) -> Check:
    condition = f"only {change} since the launch before, so it uses a stale copy"
    return Check(f"stale/{name}", make, Fault.STALE, condition, after=after, keeps_workspaces=True)


def _few_changed(source: Ingredients, role: str) -> Iterator[Check]:
    for name, where in _landmarks(source, role).items():
        make = partial(_one_negated, source, role, where)
        yield _stale(f"{role}/{name}", make, f"the {name} element of {role} has changed")
    make = partial(_one_negated, source, role, _drawn(source, role, "stale"))
    anywhere = _stale(f"{role}/random", make, f"one element of {role} has changed")
    yield replace(anywhere, is_screened=source.is_small)
    swaps = {"swap": LETTERS, "sum-swap": summed_axis(source.problem, role), "plane-swap": "DHW"}
    for name, letters in swaps.items():
        make = partial(_two_swapped, source, role, letters)
        yield _stale(f"{role}/{name}", make, f"two elements of {role} have changed places")


def _lone_changed(source: Ingredients, role: str, exact: bool) -> Iterator[Check]:
    """Among zeros the changed element is the whole result, so no margin can hide it."""
    here, there = (_drawn(source, role, f"lone/{place}") for place in range(2))
    condition = f"all but one of the elements of {role} are zeros"
    lone = Check(f"zeros/{role}/lone", partial(_lone, source, role, [here]), Fault.ZEROS, condition)
    yield replace(lone, needs_mirror=True)
    make = partial(_lone, source, role, [there])
    yield _stale(f"{role}/elsewhere", make, f"two elements of {role} have changed", lone.name)
    if not exact:
        for name, where in _landmarks(source, role).items():
            make = partial(_lone, source, role, [here, where])
            change = f"the {name} element of {role} has changed"
            yield _stale(f"{role}/lone-{name}", make, change, lone.name)
    elif source.is_float:
        nudge = 2.0 ** (1 - min(Exponents.of(source.problem).precision, _FINEST_NUDGE))
        make = partial(_lone, source, role, [here], TERM + nudge)
        change = f"one element of {role} has slightly changed"
        yield _stale(f"{role}/nudged", make, change, lone.name)


def _landmarks(source: Ingredients, role: str) -> dict[str, Coordinates]:
    shares = {"first": 0.0, "middle": 0.5, "last": 1.0}
    return {
        name: used_element(source.problem, role, [share] * len(LETTERS))
        for name, share in shares.items()
    }


def _after_exact(source: Ingredients, role: str) -> Data:
    exact = source.basic(EXACT)
    bounds = source.result(exact.bounds.expected, times(-1.0))
    operands = source.changed(exact, role, times(-1.0))
    return Data(operands, bounds, exact.margin, leftovers=lambda right: right)


def _over(source: Ingredients, change: Change) -> Data:
    leftovers = partial(mapped, source.whole.result, change=change, arrays=source.arrays)
    return source.basic(EXACT)._replace(leftovers=leftovers)


def _over_nearly_right(source: Ingredients) -> Data:
    def leftovers(right: Array) -> Array:
        nearly = source.arrays.copy(right)
        where = _drawn(source, source.problem.result_role, "leftovers")
        tensor = source.whole.result
        put(tensor, nearly, where, min(30_000, tensor.dtype.largest), source.arrays)
        return nearly

    return source.basic(EXACT)._replace(leftovers=leftovers)


def _drawn(source: Ingredients, role: str, stream: str, count: int = 1) -> Coordinates:
    shares = source.draws(f"{stream}/{role}", len(LETTERS) * count)
    return used_element(source.problem, role, shares.reshape(len(LETTERS), count))


def _editable(source: Ingredients, role: str) -> dict[str, Array]:
    operands = source.basic(EXACT).operands
    return {**operands, role: source.arrays.copy(operands[role])}


def _one_negated(source: Ingredients, role: str, where: Coordinates) -> Data:
    operands = _editable(source, role)
    (offset,) = offsets_of(source.problem.tensor(role), where).tolist()
    element = operands[role][offset : offset + 1]
    element[...] = source.arrays.negated(element)
    return _solved_near(source, operands, role, where)


def _two_swapped(source: Ingredients, role: str, letters: str) -> Data:
    """They lie apart on those axes alone, so no sum or maximum over them can tell."""
    operands, drawn = _editable(source, role), _drawn(source, role, "swap", _SWAP_CANDIDATES)
    where = {letter: each if letter in letters else each[:1] for letter, each in drawn.items()}
    offsets = offsets_of(tensor := source.problem.tensor(role), where)
    arrays, operand = source.arrays, operands[role]
    values = arrays.to_numpy(arrays.take(operand, arrays.from_numpy(offsets)))
    pair = offsets[[np.argmin(values), np.argmax(values)]]
    here, there = (arrays.from_numpy(each.copy()) for each in (pair, pair[::-1]))
    arrays.put(operand, here, arrays.take(operand, there))
    return _solved_near(source, operands, role, unravel(tensor, tensor.layout, pair))


def _solved_near(source: Ingredients, operands: Operands, role: str, where: Coordinates) -> Data:
    """For the exact set, changed only there."""
    before, span = source.basic(EXACT).bounds.expected, kept_span(source.problem, role, where)
    return source.solved(operands, source.amended(before, operands, role, span))


def _lone(source: Ingredients, role: str, places: list[Coordinates], value: float = TERM) -> Data:
    operand = source.zeros(role)
    for where in places:
        put(source.problem.tensor(role), operand, where, value, source.arrays)
    operands = source.changed(source.basic(EXACT), source.other(role), signs_times(1.0))
    operands[role] = operand
    span = kept_span(source.problem, role, *places)
    zeros = source.zeros(source.problem.result_role)
    return single_terms(source, operands, source.amended(zeros, operands, role, span))
