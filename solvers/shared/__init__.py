"""What several GPU solvers have in common."""

from pathlib import Path

SPLIT_K_FILE = Path(__file__).with_name("split_k.py")
"""For `Solver.source_files`, which must not import the module: that would import Triton."""
