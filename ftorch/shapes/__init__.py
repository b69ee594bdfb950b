"""Shape modes, and the search for silhouettes."""

from ftorch.shapes.config import Energy, ShapeSearchConfig
from ftorch.shapes.matches import ShapeMatches
from ftorch.shapes.model import ShapeModel
from ftorch.shapes.search import ShapeSearch, search_shapes
from ftorch.shapes.verifier import ShapeVerifier

__all__ = ["Energy", "ShapeMatches", "ShapeModel", "ShapeSearch", "ShapeSearchConfig", "ShapeVerifier", "search_shapes"]
