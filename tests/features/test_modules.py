import copy
import pickle

import pytest
import torch

from benchmarks.features_scenes import make_stroke_scene, stack_with_noise
from ftorch import features

PAIRS = [
    (features.JunctionDetector, features.detect_junctions),
    (features.EdgeDetector, features.detect_edges),
    (features.BarDetector, features.detect_bars),
    (features.EndstopDetector, features.detect_endstops),
    (features.BlobDetector, features.detect_blobs),
    (features.FeatureTransform, features.feature_transform),
    (features.JunctionEnergy, features.junction_energy),
]
IMAGE = stack_with_noise([make_stroke_scene(0)], 0.03)[..., :48, :]


def extract_tensors(result):
    if isinstance(result, features.Decomposition):
        return result.residual
    return result if isinstance(result, torch.Tensor) else result.columns()


@pytest.mark.parametrize(("module", "function"), PAIRS)
def test_module_supports_pickling_autocast_and_strided_input(module, function):
    layer = copy.deepcopy(pickle.loads(pickle.dumps(module()))).to(torch.float32)
    layer.load_state_dict(module().state_dict())
    with torch.inference_mode(), torch.autocast("cpu"):
        actual = extract_tensors(layer(IMAGE.mT.contiguous().mT))
    expected = extract_tensors(function(IMAGE))
    assert len(expected["xy"] if isinstance(expected, dict) else expected)
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", [(0, 1, 20, 20), (1, 1, 1, 1), (2, 3, 1, 7), (1, 2, 5, 2)])
@pytest.mark.parametrize(("module", "function"), PAIRS)
def test_any_size_in_float64(module, function, shape):
    actual = extract_tensors(module()(torch.rand(shape, dtype=torch.float64)))
    if isinstance(actual, dict):
        assert (actual["levels"].shape, actual["xy"].dtype) == ((0, 4, shape[1]), torch.float64)
    else:
        assert (len(actual), actual.shape[2:], actual.dtype) == (shape[0], shape[2:], torch.float64)
        assert actual.isfinite().all()


def test_module_forwards_its_options():
    assert len(features.EdgeDetector(max_features=3)(IMAGE)) == 3
    assert set(features.FeatureTransform(kinds=["bar"])(IMAGE).features.names) == {"bar"}
    assert "scales=(1, 2)" in repr(features.BlobDetector(scales=[1, 2]))


def test_tensors_are_made_on_the_device_of_the_input():
    points = torch.tensor([[[20.0, 20]]])
    with torch.device("meta"):  # anything made without a device would land here, and fail
        assert features.feature_transform(IMAGE, scales=(1, 2)).reconstruct(5).is_cpu
        assert features.junction_energy(IMAGE[..., :9, :9]).is_cpu
        assert features.describe_junctions(IMAGE, points).xy.is_cpu
