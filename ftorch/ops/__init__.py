"""The exact building blocks: tensor in, tensor out, in torch on the CPU and in Triton on CUDA."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
