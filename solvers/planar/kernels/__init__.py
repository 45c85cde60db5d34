"""The device code of the planar solver."""
