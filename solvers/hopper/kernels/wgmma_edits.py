"""Edits of the PTX that give wgmmas the operands which Triton cannot describe.

Its shapes are powers of two, and its operands single buffers. So the kernel multiplies a wide right
operand part by part, and an edit joins the parts, less the columns that belong to the next tile.
Another edit moves an operand to where a tile lies in a patch.
"""

import re
from functools import partial

_MARK = re.compile(r"// join (\d+) products, (\d+) bytes apart, into (\d+) columns")
_PRODUCT = re.compile(r"(wgmma\.fence\.sync\.aligned;.*?wgmma\.commit_group\.sync\.aligned;)", re.S)
_WGMMA = re.compile(
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+(?P<kind>k\S+)\s+"
    r"\{(?P<sums>[^}]*)\}, (?P<left>%\w+), (?P<right>%\w+)(?P<flags>[^;]*);"
)
_MOVE = re.compile(r"// move the (left|right) operand by (\d+)")
_GROUPING = re.compile(r"wgmma\.(fence|commit_group)\.sync\.aligned;")
_BRANCH_OR_WAIT = re.compile(r"\bbra\b|^\$L__BB|wgmma\.wait_group", re.M)
_UNKNOWN_FORM = "this version of Triton issues wgmmas in a form that is unknown"


def join_products(ptx: str) -> str:
    """A product is the wgmmas from a fence to a commit: one for each step along K."""
    if not (mark := _MARK.search(ptx)):
        return ptx
    count, part_bytes, columns = map(int, mark.groups())
    pieces = _PRODUCT.split(ptx)
    for start in range(1, len(pieces), 2 * count):
        run = slice(start, start + 2 * count - 1)
        pieces[run] = _joined(pieces[run], count, part_bytes, columns)
    return "".join(pieces)


def _joined(pieces: list[str], count: int, part_bytes: int, columns: int) -> list[str]:
    """They are products and what lies between. The last does the work of all."""
    products = [list(_WGMMA.finditer(product)) for product in pieces[::2]]
    if len(products) < count or not _can_join(products, pieces):
        raise ValueError(_UNKNOWN_FORM)
    steps = zip(*products, strict=True)
    last = _WGMMA.sub(lambda _: _wide_wgmma(next(steps), part_bytes, columns), pieces[-1])
    return [*(_GROUPING.sub("", _WGMMA.sub("", piece)) for piece in pieces[:-1]), last]


def _can_join(products: list[list[re.Match[str]]], pieces: list[str]) -> bool:
    """They share their left operands, and nothing needs one's sums before the last has started."""
    lefts = {tuple(wgmma["left"] for wgmma in product) for product in products}
    if len(lefts) > 1 or not all(products) or _BRANCH_OR_WAIT.search("".join(pieces)):
        return False
    for nth, (first, *_) in enumerate(products):
        later = _WGMMA.sub("", "".join(pieces[2 * nth :])[first.end() :])
        if set(first["sums"].split(",")) & set(re.findall(r"%\w+", later)):
            return False
    return True


def _wide_wgmma(parts: tuple[re.Match[str], ...], part_bytes: int, columns: int) -> str:
    first, sums = parts[0], [register for part in parts for register in part["sums"].split(",")]
    # The descriptor's "leading dimension byte offset" leads to the next part, unless K is fastest.
    offset = part_bytes // 16 << 16
    return (
        f"{{ .reg .b64 %right; or.b64 %right, {first['right']}, {offset};"
        f" wgmma.mma_async.sync.aligned.m64n{columns}{first['kind']}"
        f" {{{','.join(sums[: columns // 2])}}}, {first['left']}, %right{first['flags']}; }}"
    )


def move_operands(ptx: str) -> str:
    """Adds to a descriptor of each wgmma in a marked product. A joined one has its first's mark."""
    pieces = _PRODUCT.split(ptx)
    for nth in range(1, len(pieces), 2):
        if mark := _MOVE.search(pieces[nth - 1]):
            pieces[nth - 1] = _MOVE.sub("", pieces[nth - 1])
            pieces[nth], count = _WGMMA.subn(partial(_moved, mark[1], mark[2]), pieces[nth])
            if count != pieces[nth].count("wgmma.mma_async"):
                raise ValueError(_UNKNOWN_FORM)
    if _MOVE.search(edited := "".join(pieces)):
        raise ValueError(_UNKNOWN_FORM)
    return edited


def _moved(side: str, change: str, wgmma: re.Match[str]) -> str:
    before = wgmma.string[wgmma.start() : wgmma.start(side)]
    after = wgmma.string[wgmma.end(side) : wgmma.end()]
    return f"{{ .reg .b64 %moved; add.s64 %moved, {wgmma[side]}, {change}; {before}%moved{after} }}"
