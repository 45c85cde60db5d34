"""What several GPU solvers have in common."""

from pathlib import Path

SPLIT_K_FILE = Path(__file__).with_name("split_k.py")
"""For `Solver.source_files`, which must not import the module: that would import Triton."""


def package_files(module_file: str) -> list[Path]:
    """The source of the package that holds a module, and of this one."""
    folders = (Path(module_file).parent, Path(__file__).parent)
    return [path for folder in folders for path in sorted(folder.glob("*.py"))]
