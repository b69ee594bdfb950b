import pytest

from ftorch.shapes import ShapeModel
from tests.shapes.figures import ARROW, ELL, draw_polygon


@pytest.fixture(scope="module")
def model():
    """Views 0 to 4 are an L at angles from -0.4 to 0.4, and view 5 is an arrow."""
    masks = [draw_polygon(ELL, 56, angle=step / 5) for step in range(-2, 3)] + [draw_polygon(ARROW, 56)]
    return ShapeModel.from_masks(masks, ["ell"] * 5 + ["arrow"])
