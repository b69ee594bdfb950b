"""Triton kernels and their launchers. Only `ftorch.ops` calls them."""
