"""The solver for channels-first tensors on Hopper, which reads and writes them in place."""
