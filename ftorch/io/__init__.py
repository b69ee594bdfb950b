"""Reading and writing photos, range images, point clouds and meshes; the range folder, BOP and KITTI data sets."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
