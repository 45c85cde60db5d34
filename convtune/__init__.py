"""An auto-tuner for MLIR-generated convolution kernels that validates every config it tries."""
