"""Rendering meshes into a template bank."""
