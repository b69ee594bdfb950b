"""Sensors, poses, meshes and point clouds."""
