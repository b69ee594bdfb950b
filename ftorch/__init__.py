"""Find known objects in range images from their meshes alone, and decompose grey images."""

import lazy_loader

__version__ = "0.2.0"

# Names load on first use, from the list in __init__.pyi, so that `import ftorch` costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
