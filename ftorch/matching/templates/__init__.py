"""What the detector derives from meshes: the template bank and the lookup tables built from it."""
