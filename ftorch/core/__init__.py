"""Argument and output checks, limits, errors, result records and versioned files."""
