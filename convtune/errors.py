"""The errors that convtune raises on purpose. Each maps to one exit code."""

import difflib
from collections.abc import Iterable


class ConvtuneError(Exception):
    """An error whose message is complete as it stands, and needs no traceback."""

    exit_code = 2


class InputError(ConvtuneError, ValueError):
    """A string, file, flag or setting is malformed."""


class UnavailableError(ConvtuneError):
    """The input is well formed, but nothing here can run it."""

    exit_code = 3


class CompileError(ConvtuneError):
    """A compiler rejected a kernel."""

    exit_code = 1


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of an error message: the nearest known word, or else all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {nearest[0]}?"
    return f"expected one of: {', '.join(known)}"
