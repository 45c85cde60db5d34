"""Warp-specialised implicit GEMM for Hopper: TMA loads feed wgmma through rings in shared memory.

A problem becomes a kernel in four steps, of which only the last imports Triton:

- `operands` gives each tensor a form that TMA can address, repacking it if need be;
- `sweeps` cuts the pixels into boxes of 64, and works out what each tap reads;
- `planning` turns a config into the constants of `plan`, which `ranking` prices;
- `launches` pairs those with the code in `kernels`.
"""
