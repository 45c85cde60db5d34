"""Narrow layers on the tensor cores, in Gluon. It walks as the portable kernels do when they roll.

A product has a matrix for each channel or dot. With one channel in a group, that is a row of the
filter as a Toeplitz matrix, from a strip's source columns to its target columns. With several it
is one tap, block-diagonal from channels to channels.
"""
