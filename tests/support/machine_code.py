"""Finds where ptxas made a kernel read a uniform register in place of a value that it lost."""

import functools
import re
import subprocess
import tempfile

_LINE = re.compile(
    r"^(?:(?P<label>\S+):|\s+/\*\w+\*/\s+(?P<guard>@\S+ )?(?P<code>[^;]*);).*?// (?P<chart>[|+].*)",
    re.MULTILINE,
)
_COPY = re.compile("U?MOV|UPRMT")
"""ptxas also copies registers, and halves of them, that nothing goes on to use."""


def unwritten_reads(cubin):
    """The instructions that may do so. A predicated write counts as a write."""
    listing = _listing(cubin)
    column = [name.strip() for name in re.search(r"\| +GPR.*", listing)[0].split("|")].index("UGPR")
    lines = list(_LINE.finditer(listing))
    labels = {line["label"]: number for number, line in enumerate(lines)}
    written_before, paths, found = {}, [(0, frozenset())], set()
    while paths:
        number, written = paths.pop()
        if number == len(lines) or written_before.get(number, {None}) <= written:
            continue
        written = written_before[number] = written & written_before.get(number, written)
        line = lines[number]
        code, marks = line["code"] or "", re.split("[|+]", line["chart"])[column]
        # Where A comes from registers, the two for its descriptor go unused.
        unused = 2 if re.search(r"GMMA\S* R\d+, R", code) else 0
        if set(sorted(_marked(marks, "vx"))[unused:]) - written and not _COPY.match(code):
            found.add(code.strip())
        targets = [] if code.startswith("BSSY") else re.findall(r"\.L_x_\d+", code)
        following = [labels[label] for label in targets]
        if line["guard"] or not re.match(r"(BRA `|BRX|EXIT|RET)", code):
            following.append(number + 1)
        paths += [(each, written | _marked(marks, "^x")) for each in following]
    return sorted(found)


def doubled_halves(cubin):
    """64-bit sums whose two halves are read from one register. It may have been written."""
    low_halves, found = {}, []
    for line in _LINE.finditer(_listing(cubin)):
        name, *operands = (line["code"] or "label").replace(",", "").split()
        if name == "UIADD3.X" and low_halves.get(operands[4]) == operands[1] != "URZ":
            found.append(line["code"].strip())
        elif name == "UIADD3" and operands[1].startswith("UP"):
            low_halves[operands[1]] = operands[2]
        low_halves = {carry: low for carry, low in low_halves.items() if [low] != operands[:1]}
    return found


@functools.lru_cache(maxsize=1)
def _listing(cubin):
    """Beside each instruction, a chart has a column for each register: v reads and ^ writes."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.nvdisasm.path, "-c", "-plr", "-lrm", "narrow", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _marked(marks, signs):
    return frozenset(register for register, mark in enumerate(marks) if mark in signs)
