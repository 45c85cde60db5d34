"""The portable implicit GEMM, which takes every supported problem."""
