"""Finds the commands in a line, which may be any program's output.

Two mistakes are to be avoided: taking other text for a problem, and passing over a broken one.
So whatever looks enough like a convolution is handed to its reader, which may then refuse it.
"""

import difflib
import re
from enum import Enum, auto
from typing import NamedTuple

from convtune.errors import InputError
from convtune.formats.database_key import KEY_START
from convtune.formats.evidence import weigh
from convtune.formats.flags import is_flag, shown
from convtune.formats.miopen_driver import TYPES_BY_BASE


class Kind(Enum):
    MIOPEN_DRIVER = auto()
    CONV_CONFIG = auto()
    DATABASE_KEY = auto()
    OTHER_OPERATION = auto()


class Command(NamedTuple):
    """A command without the text around it, so that a log's repeats are equal."""

    kind: Kind
    text: str = ""
    logged_by: str = ""
    """The function or label under which MIOpen logged it."""
    is_typed: bool = False
    """Whether it is the value of `--conv-config`."""


_OTHER_OPERATION = Command(Kind.OTHER_OPERATION)

_HAS_BREAK = re.compile(r"""["'|;&<>]""")
# Quotes, also as JSON escapes them, and the shell's operators.
_BREAK = re.compile(r"""((?:\\r)?(?:\\n)?\\?["']|\s[12]>|[|;&<>])""")
_QUOTED_WORD = re.compile(r"""(?<=[\s=])(["'])([^\s"']+)\1""")
_QUOTED_NOTHING = re.compile(r"""(?<=\w)[ =](["'])\1(?!\S)""")
_COMMENT = re.compile(r"\s#")
_FIRST_FLAG = re.compile(r"-(?<![^\s,:=]-)-?[A-Za-z!@#$%^_]")
_OPTION = re.compile(r"-conv[-_]config(?:[=\s]+|$)")
_DRIVER = re.compile(r"MIOpenDriver(?:\.exe)?\s+")
_GENERATOR = re.compile(r"(?:rocmlir|miopen)-gen(?:\.exe)?$")
_BASE = re.compile(r"(?<![^\s,:])conv\w*(?=\s+-|$)", re.IGNORECASE)
_LOGGING_FUNCTION = re.compile(r"LogCmd\w+|miopen(?:Find)?Convolution\w+")
_ANNOUNCEMENT = re.compile(
    r"\[(?:LogCmd(?:Find)?Convolution\]|GetSolution\] --conv)|^miopen\w+Convolution\w+: \./"
)
_OTHER_BASE = re.compile(
    r"(?:pool|bnorm|activ|softmax|gemm|lrn|rnn|CBAInfer|dropout|reduce|tensorop|ctc|\w+norm)\w*",
)
_LABEL_END = re.compile(r"(?:[:\]),=$*.\t]|^[-+\u2022])$")
_HELP = ("-h", "-?", "--help")


def find_commands(line: str, *, is_typed: bool = False) -> list[Command]:
    """The commands of a cleaned line. `is_typed` says that the line is meant to be one."""
    if _HAS_BREAK.search(line):
        commands = _commands_between_breaks(line, is_typed)
    else:
        command = _command_in(line, is_typed=is_typed, stands_alone=True)
        commands = [command] if command else []
    if not commands and _ANNOUNCEMENT.search(line):
        raise InputError("the line is cut off before its command")
    return commands


def _commands_between_breaks(line: str, is_typed: bool) -> list[Command]:
    line = _QUOTED_WORD.sub(r"\2", _QUOTED_NOTHING.sub("=", line))
    pieces = ["", *_BREAK.split(line), ""]
    commands = []
    stands_alone = True
    follows_option = False
    for index in range(1, len(pieces), 2):
        opener, part, closer = pieces[index - 1 : index + 2]
        is_value = follows_option or (is_typed and stands_alone)
        command = _command_in(part.strip(), is_typed=is_value, stands_alone=stands_alone)
        if command:
            commands.append(command)
            if _COMMENT.search(part, part.find(" -") + 1):
                break
            following = pieces[index + 2] if closer else ""
            if command.kind is not Kind.OTHER_OPERATION:
                _check_ends(command, opener, part, closer, following)
        follows_option = part.rstrip("= ").endswith(("-conv-config", "-conv_config"))
        stands_alone = stands_alone and not part.strip()
    return commands


def _check_ends(command: Command, opener: str, part: str, closer: str, following: str) -> None:
    is_quoted = opener.endswith(('"', "'"))
    if is_quoted and not closer and part.lstrip().startswith(command.text):
        raise InputError("the closing quote is missing; is the line cut off?")
    if not (is_quoted and closer.endswith(opener[-1])) and is_flag(following.lstrip()):
        raise InputError(f"a stray {shown(closer)} comes before {shown(following.split()[0])}")


def _command_in(part: str, *, is_typed: bool, stands_alone: bool) -> Command | None:
    if driver := _DRIVER.search(part):
        return _after_driver(part[: driver.start()], _trimmed(part[driver.end() :]), is_typed)
    if stands_alone and KEY_START.match(part):
        return Command(Kind.DATABASE_KEY, part.split()[0])
    if option := _OPTION.search(part):
        part, is_typed = part[option.end() :], True
    flag = _FIRST_FLAG.search(part)
    if not (flag or is_typed):
        return None
    if command := _at_base_word(part, is_typed, stands_alone):
        return command
    if not flag:
        return None
    head, text = part[: flag.start()].rstrip(" "), _trimmed(part[flag.start() :])
    return _at_bare_flags(head, text, is_typed, stands_alone)


def _trimmed(text: str) -> str:
    """A command without the comment or the table columns that follow it."""
    if "#" in text:
        text = _COMMENT.split(text, maxsplit=1)[0]
    if "\t" in text:
        column, *others = text.split("\t")
        words = column.split()
        is_whole = len(words) > 2 and not is_flag(words[-1])
        if is_whole and not any(is_flag(word) for other in others for word in other.split()):
            text = column
    return text.rstrip()


def _after_driver(head: str, text: str, is_typed: bool) -> Command | None:
    function = _LOGGING_FUNCTION.search(head)
    logged_by = function[0] if function else ""
    base = text.split(maxsplit=1)[0] if text else ""
    command = Command(Kind.MIOPEN_DRIVER, text, logged_by, is_typed)
    if logged_by.endswith("Bias"):
        return _OTHER_OPERATION
    if base.lower() in TYPES_BY_BASE and logged_by:
        return command
    if is_flag(base):
        return command if weigh(text).is_likely else None
    if _OTHER_BASE.fullmatch(base):
        return _OTHER_OPERATION
    if not _resembles_base(base):
        return _OTHER_OPERATION if _begins_with_flag(text[len(base) :]) else None
    is_whole_line = text == base and " " not in head and len(base) <= len("convbfp16")
    return command if is_whole_line or is_typed or _has_arguments(text, base) else None


def _resembles_base(word: str) -> bool:
    word = word.lower()[:20]
    return word.startswith("conv") or bool(difflib.get_close_matches(word, TYPES_BY_BASE, 1, 0.75))


def _begins_with_flag(text: str) -> bool:
    return is_flag(text.lstrip())


def _has_arguments(text: str, base: str) -> bool:
    """Whether what follows a base word is arguments, even broken ones, and not prose."""
    rest = text[len(base) :].lstrip()
    if rest in _HELP:
        return False
    is_known = base.lower() in TYPES_BY_BASE
    return weigh(rest).sizes > 1 or (is_known and (is_flag(rest) or rest in ("-", "--", "\\")))


def _at_base_word(part: str, is_typed: bool, stands_alone: bool) -> Command | None:
    for base in _BASE.finditer(part):
        words_before = part[max(0, base.start() - 40) : base.start()].split()
        if words_before and is_flag(words_before[-1]):
            continue  # A flag's value, as in `-m conv`.
        text = _trimmed(part[base.start() :])
        is_first = base.start() == 0
        if is_first and is_typed:
            is_command = base[0].lower() in TYPES_BY_BASE or _has_arguments(text, base[0])
        elif is_first and stands_alone:
            is_command = _has_arguments(text, base[0])
        else:
            is_command = weigh(text).sizes >= 3 and not _FIRST_FLAG.search(
                " ".join(words_before[-2:])
            )
        return Command(Kind.MIOPEN_DRIVER, text, "", is_typed) if is_command else None
    return None


def _at_bare_flags(head: str, text: str, is_typed: bool, stands_alone: bool) -> Command | None:
    evidence = weigh(text)
    last_word = head.rsplit(maxsplit=1)[-1] if head.strip() else ""
    if evidence.says_other_operation or _OTHER_BASE.fullmatch(last_word):
        return _OTHER_OPERATION
    if _GENERATOR.search(last_word):
        return Command(Kind.CONV_CONFIG, text) if evidence.is_likely or is_typed else None
    if head:
        is_command = evidence.is_certain
    else:
        is_command = is_typed or (evidence.is_likely if stands_alone else evidence.is_certain)
    if not is_command:
        return None
    names_operation = evidence.is_rocmlirs and evidence.says_convolution
    if head and not _LABEL_END.search(head[-2:]) and not names_operation:
        if "/" in head or "." in head:
            return None  # The arguments of some other program.
        raise InputError(
            f"expected a base word such as conv before the flags, not {shown(head)};"
            " is the beginning of the line cut off?"
        )
    if evidence.is_rocmlirs or (is_typed and not evidence.short):
        return Command(Kind.CONV_CONFIG, text, "args" if last_word == "args:" else "")
    return Command(Kind.MIOPEN_DRIVER, text, "", is_typed)
