"""The digest of what is launched, to which a verdict belongs."""

import functools
import hashlib
import re

from msgspec import msgpack

from convtune.build.candidate import Candidate
from convtune.core import elf
from convtune.core.fingerprint import fingerprint
from convtune.core.program import Executable, OpaqueKernel, Program

_PTX_FILE = re.compile(rb'^[ \t]*\.file\s+\d+\s+"[^"\n]*"[ \t\d,]*$', re.MULTILINE)
_FOLLOW_DEBUG_INFO = (".symtab", ".strtab", ".note.gnu.build-id")


def program_digest(kernel: Executable, candidate: Candidate) -> str:
    """It covers what the solver declares too, since that decides which checks a program meets."""
    launched: object
    if isinstance(kernel, Program):
        launched = [
            (
                _without_debug_info(each.code.image),
                each.code.metadata,
                each.parameters,
                each.grid,
            )
            for each in kernel.launches
        ]
    elif isinstance(kernel, OpaqueKernel):
        launched = kernel.fingerprint, candidate.key
    else:
        launched = [
            fingerprint(each, each.source.function.fn.__module__) for each in kernel.launches
        ]
    declared = candidate.solver.exact, sorted(candidate.relaxed)
    return hashlib.sha256(msgpack.encode((launched, kernel.workspaces, declared))).hexdigest()[:32]


@functools.lru_cache(maxsize=64)
def _without_debug_info(image: bytes) -> list[bytes]:
    """A binary names its source's path, lines and date, which change with any comment."""
    sections = elf.Elf(image).sections if image.startswith(elf.MAGIC) else ()
    if not sections:
        return [_PTX_FILE.sub(b"", image) if b"\0" not in image else image]
    return [
        each.name.encode() + (each.content or str(each.size).encode())
        for each in sections
        if (each.is_loaded or "debug" not in each.name) and each.name not in _FOLLOW_DEBUG_INFO
    ]
