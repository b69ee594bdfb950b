"""Small images of single features, drawn independently of the models that are fitted to them."""

import numpy as np
import torch

from benchmarks.features_scenes import render_function

CENTER = (19.3, 20.6)


def render_pattern(intensity, size=40, center=CENTER):
    """A (1, 1, size, size) image of a function of the complex offset from the center."""
    return render_function(lambda x, y: intensity(x - center[0] + 1j * (y - center[1])), size)[None]


def render_wedges(degrees, levels, **options):
    return render_pattern(
        lambda z: np.array(levels)[np.searchsorted(degrees, np.angle(z, deg=True) % 360) - 1], **options
    )


def rotate_offsets(z, degrees):
    return z * np.exp(-1j * np.radians(degrees))


def add_noise(images, noise=0.02):
    return images + noise * torch.randn_like(images)


def assert_same_features(actual, expected, tolerance=1e-3):
    """The same features, in any order."""
    assert len(actual) == len(expected) > 0
    actual = actual[(expected.xy[:, None] - actual.xy).norm(dim=2).argmin(1)]
    assert actual.names == expected.names
    torch.testing.assert_close(actual.xy, expected.xy, atol=tolerance, rtol=0, check_dtype=False)
