"""Kernel families: which problems each takes, its configs, and the kernel for a config."""
