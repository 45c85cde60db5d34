"""What several solvers have in common."""

from pathlib import Path


def package_files(module_file: str) -> list[Path]:
    """The source of the package that holds a module, and of this one."""
    folders = (Path(module_file).parent, Path(__file__).parent)
    return [path for folder in folders for path in sorted(folder.rglob("*.py"))]
