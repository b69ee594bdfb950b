"""Comparison of a pipeline's results between devices or back ends."""

from dataclasses import dataclass, fields, is_dataclass

import torch
from torch import Tensor

# The absolute tolerance of each compared column. Integer columns must be equal.
COLUMN_TOLERANCES = {
    **dict.fromkeys(["batch", "labels", "kinds", "templates"], 0.5),
    **dict.fromkeys(["xy", "widths", "radii"], 0.05),  # pixels
    **dict.fromkeys(["boxes", "centers", "contours"], 0.5),  # pixels
    **dict.fromkeys(["poses", "transforms", "angles", "levels", "gains", "offsets", "costs"], 0.01),
    "scores": 0.01,  # relative above 1
}
PIXEL_TOLERANCE = 0.01


@dataclass(frozen=True)
class Comparison:
    """How many rows of a table, or pixels of an image, have no counterpart within the tolerances."""

    name: str
    mismatch_count: int
    total_count: int
    details: str

    @property
    def mismatch_fraction(self) -> float:
        return self.mismatch_count / max(1, self.total_count)


def flatten_tensors(result) -> list[Tensor]:
    """Every tensor in a result record, on the CPU."""
    if is_dataclass(result):
        return [tensor for field in fields(result) for tensor in flatten_tensors(getattr(result, field.name))]
    return [result.detach().cpu()] if isinstance(result, Tensor) else []


def are_identical(first, second) -> bool:
    """Whether two results are equal bit for bit."""
    pairs = zip(flatten_tensors(first), flatten_tensors(second), strict=True)
    return all(a.shape == b.shape and a.numpy().tobytes() == b.numpy().tobytes() for a, b in pairs)


def compare_results(actual, expected, name: str = "rows") -> list[Comparison]:
    """Compare each table and image of two results. The order of rows is ignored, since near ties may swap."""
    if isinstance(expected, Tensor):
        return [_compare_images(actual.cpu(), expected.cpu(), name)]
    if hasattr(expected, "columns"):
        return [_compare_tables(actual, expected, name)]
    names = [field.name for field in fields(expected)] if is_dataclass(expected) else []
    return [item for name in names for item in compare_results(getattr(actual, name), getattr(expected, name), name)]


def assert_results_match(actual, expected) -> None:
    """Require two non-empty results to agree in every row and pixel."""
    comparisons = compare_results(actual, expected)
    assert comparisons
    for comparison in comparisons:
        assert comparison.total_count > 0, comparison
        assert comparison.mismatch_count == 0, comparison


def _compare_images(actual: Tensor, expected: Tensor, name: str) -> Comparison:
    is_close = actual.double().isclose(expected.double(), rtol=0, atol=PIXEL_TOLERANCE, equal_nan=True)
    max_error = (actual.double() - expected.double()).nan_to_num().abs().max()
    return Comparison(name, int((~is_close).sum()), expected.numel(), f"max error {max_error:.2g}")


def _compare_tables(actual, expected, name: str) -> Comparison:
    total_count = max(len(actual), len(expected))
    details = f"{len(actual)} rows, expected {len(expected)}"
    if not len(actual) or not len(expected):
        return Comparison(name, total_count, total_count, details)
    actual, expected = _normalize_columns(actual), _normalize_columns(expected)
    actual_rows, expected_rows = (torch.cat(list(columns.values()), 1) for columns in (actual, expected))
    distances, nearest = torch.cdist(expected_rows, actual_rows, p=torch.inf).min(1)
    errors = {column: (actual[column][nearest] - expected[column]).abs().amax(1) for column in expected}
    details += "; median/max error over tolerance: " + ", ".join(
        f"{column} {error.median():.2g}/{error.max():.2g}" for column, error in errors.items()
    )
    return Comparison(name, total_count - len(nearest[distances <= 1].unique()), total_count, details)


def _normalize_columns(table) -> dict[str, Tensor]:
    """The compared columns as `(N, K)` matrices, in units of their tolerances."""
    columns = {name: getattr(table, name, None) for name in COLUMN_TOLERANCES}
    columns = {name: column.cpu().double() for name, column in columns.items() if column is not None}
    columns["scores"] = columns["scores"].asinh()
    if "angles" in columns:
        columns["angles"] = torch.cat([columns["angles"].cos(), columns["angles"].sin()], 1)
    return {
        name: column.reshape(len(table), -1).nan_to_num(1e9, 2e9, -2e9) / COLUMN_TOLERANCES[name]
        for name, column in columns.items()
    }
