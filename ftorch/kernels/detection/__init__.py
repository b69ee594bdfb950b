"""The kernels of `ftorch.ops.detection`, whose modules of the same names explain every quantity.

A GPU's `tl.minimum` and `tl.maximum` ignore NaN, and torch's propagate it, so no result here depends on either.
"""
