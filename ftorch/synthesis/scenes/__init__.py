"""Random scenes with ground truth: configs, layouts and data sets."""
