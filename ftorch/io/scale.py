"""Reading only images whose scale fits a model's."""

from torch import Tensor

from ftorch.io.samples import RangeSample
from ftorch.matching.scale import find_scale_mismatches


def check_scale(sample: RangeSample, radii: Tensor) -> RangeSample:
    """Return `sample`, or raise an error that names its file if objects of these `radii` cannot be resolved in it."""
    if problem := find_scale_mismatches(sample.depth[None], sample.sensor, radii)[0]:
        raise ValueError(f"{sample.path}: {problem}")
    return sample
