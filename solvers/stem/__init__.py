"""A network's first layer on Hopper: x has too few channels for TMA, so threads gather it."""
