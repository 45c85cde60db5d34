"""Fails if the installed convtune lacks a file of the checkout, as a new subpackage easily does."""

import sys
from pathlib import Path

import convtune

checkout, installed = Path(sys.argv[1]), Path(convtune.__file__).parent
assert not installed.is_relative_to(checkout), f"{installed} is not an installed copy"
folders = {
    "convtune": installed,
    "solvers": installed / "solvers",
    "drivers": installed / "drivers",
}
missing = [
    str(path)
    for name, copy in folders.items()
    for path in (checkout / name).rglob("*.*")
    if path.suffix != ".pyc" and not (copy / path.relative_to(checkout / name)).exists()
]
sys.exit(f"not in the wheel: {', '.join(missing)}" if missing else 0)
