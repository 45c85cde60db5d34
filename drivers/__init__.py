"""One driver for each kind of device, and the compilers that feed them."""
