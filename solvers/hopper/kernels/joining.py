"""Joins neighbouring wgmmas into a wider one, which reads their shared left operand only once.

Triton's shapes are powers of two, and its operands single buffers. So the kernel multiplies a wide
right operand part by part, which is right as it stands, and the PTX is edited afterwards. The edit
also leaves out those of the last part's columns that belong to the next tile.
"""

import re

_MARK = re.compile(r"// join (\d+) products, (\d+) bytes apart, into (\d+) columns")
_PRODUCT = re.compile(r"(wgmma\.fence\.sync\.aligned;.*?wgmma\.commit_group\.sync\.aligned;)", re.S)
_WGMMA = re.compile(
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+(?P<kind>k\S+)\s+"
    r"\{(?P<sums>[^}]*)\}, (?P<left>%\w+), (?P<right>%\w+)(?P<flags>[^;]*);"
)
_GROUPING = re.compile(r"wgmma\.(fence|commit_group)\.sync\.aligned;")
_BRANCH_OR_WAIT = re.compile(r"\bbra\b|^\$L__BB|wgmma\.wait_group", re.M)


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
        raise ValueError("this version of Triton issues wgmmas in a form that is unknown")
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
        f"{{ .reg .b64 right; or.b64 right, {first['right']}, {offset};"
        f" wgmma.mma_async.sync.aligned.m64n{columns}{first['kind']}"
        f" {{{','.join(sums[: columns // 2])}}}, {first['left']}, right{first['flags']}; }}"
    )
