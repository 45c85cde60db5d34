"""The device code of the Hopper solver."""
