"""Splits a line at quotes and at the shell's operators, where any command must end."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_MAY_BREAK = re.compile(r"""["'|;&<>]""")
# A quote may be escaped, or follow an escaped line end, as in JSON.
_BREAK = re.compile(r"""((?:\\r)?(?:\\n)?\\?["']|\s[12]>|[|&<>]|;(?!\S))""")
_QUOTED_WORD = re.compile(r"""(?<![^\s=])(["'])([^\s"']+)\1""")
_QUOTED_NOTHING = re.compile(r"""(?<=\w)[ =](["'])\1(?!\S)""")
_ESCAPED_QUOTES = ('\\"', "\\'")
_QUOTES = ('"', "'", *_ESCAPED_QUOTES)


class Part(NamedTuple):
    text: str
    is_quoted: bool = False
    end: str = ""
    """The quote or operator that ends it. Empty at the end of the line."""
    ends_in_opening_quote: bool = False

    @property
    def ends_in_operator(self) -> bool:
        return self.end not in ("", *_QUOTES)


def split_line(line: str) -> list[Part]:
    """Quotes round a single word, as in `--arch "gfx90a"`, are dropped and split nothing."""
    if not _MAY_BREAK.search(line):
        return [Part(line)]
    return list(_parts(_QUOTED_WORD.sub(r"\2", _QUOTED_NOTHING.sub("=", line))))


def _parts(line: str) -> Iterator[Part]:
    pieces = [*_BREAK.split(line), ""]
    open_quotes: set[str] = set()
    opened = ""
    for text, separator in zip(pieces[::2], pieces[1::2], strict=True):
        end = separator[-2:] if separator.endswith(_ESCAPED_QUOTES) else separator[-1:]
        # A quote after a space or `=` opens, whatever apostrophes have come before.
        is_opening = end in _QUOTES and (
            end not in open_quotes or (end != opened and text.endswith((" ", "=")))
        )
        yield Part(text.strip(), bool(opened), end, is_opening)
        is_apostrophe = text[-1:].isalnum()
        opened = end if is_opening and not is_apostrophe else ""
        if is_opening:
            open_quotes.add(end)
        else:
            open_quotes.discard(end)
