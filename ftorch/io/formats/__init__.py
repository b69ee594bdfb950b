"""Readers of single files: each returns the stored values, in the units of the file."""
