"""Recognition of planar patterns from local features, each from one reference image."""
