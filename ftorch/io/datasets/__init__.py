"""Directory layouts of range data with ground truth."""
