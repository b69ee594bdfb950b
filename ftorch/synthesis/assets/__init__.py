"""Procedural meshes: solid primitives and clutter."""
