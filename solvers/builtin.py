"""The built-in solvers. A bare checkout has no entry points, so they are listed here."""

BUILT_IN: tuple[str, ...] = (
    # Each is `module:class`.
    "convtune.solvers.igemm.solver:ImplicitGemm",
    "convtune.solvers.igemm.emulated:EmulatedFp32",
    "convtune.solvers.depthwise.solver:Depthwise",
    "convtune.solvers.depthwise.solver:SmallGroups",
    "convtune.solvers.vector.solver:VectorSolver",
    "convtune.solvers.hopper.solver:HopperSolver",
    "convtune.solvers.stem.solver:StemSolver",
    "convtune.solvers.planar.solver:PlanarSolver",
    "convtune.solvers.depthwise.banded.solver:BandedSolver",
    "convtune.solvers.linalg.solver:LinalgSolver",
)
