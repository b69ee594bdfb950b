import copy
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks import locate_verifier
from benchmarks.locate_parts import make_part
from benchmarks.locate_scenes import add_sensor_noise, make_background, paste_part
from ftorch import FeatureMatcher
from ftorch.features import MatcherConfig
from ftorch.features.preprocessing import normalize_images
from ftorch.features.recognition.evidence import compute_level_consistency
from ftorch.features.recognition.hashing import PairTable, _list_pairs
from ftorch.features.recognition.keypoints import Keypoints
from ftorch.features.recognition.matcher import DEFAULT_MIN_SCORE
from ftorch.features.recognition.sampling import ImageMaps
from ftorch.features.recognition.search import refine_poses, restart_alignment
from ftorch.ops.similarity import make_poses, transform_points

SIZE, SCALE = (128, 160), (0.7, 1.4)


def make_reference(kind="plate", size=64, seed=1):
    return torch.from_numpy(make_part(np.random.default_rng(seed), kind, size))


def make_scene(references, centers=(None,), *, size=SIZE, seed=2, **options):
    generator = np.random.default_rng(seed)
    image, instances = 0.3 + 0.4 * make_background(generator, size), []
    for reference, center in zip(references, centers, strict=False):
        image, instance = paste_part(generator, image, reference.numpy(), center=center, **options)
        instances.append(instance)
    return add_sensor_noise(generator, image), instances


def measure_error(matches, instance):
    return instance.measure_error(matches.transforms.numpy()).min(initial=math.inf)


REFERENCE = make_reference()
IMAGE, (INSTANCE,) = make_scene([REFERENCE])


@pytest.fixture(scope="module")
def matcher():
    return FeatureMatcher([REFERENCE], scale=SCALE)


@pytest.mark.parametrize("kind", ["plate", "smooth", "wrench", "gasket"])
def test_finds_a_partly_hidden_part_once(kind):
    reference = make_reference(kind, 80)
    image, (instance,) = make_scene([reference])
    matches = FeatureMatcher([reference], scale=SCALE)(image)
    assert len(matches) == 1
    assert measure_error(matches, instance) < 1
    corners = np.concatenate([np.add(instance.points, [dx, dy]) for dx in (-0.5, 0.5) for dy in (-0.5, 0.5)])
    points = corners @ instance.transform[:, :2].T + instance.transform[:, 2]
    assert matches.boxes[0].tolist() == pytest.approx([*points.min(0), *points.max(0)], abs=1.5)


def test_finds_a_small_part_of_several_levels():
    reference = make_reference("plate", 36)
    image, (instance,) = make_scene([reference], hidden_fraction=0, scale_range=(1, 1))
    assert measure_error(FeatureMatcher([reference], scale=SCALE)(image), instance) < 1


def test_finds_several_overlapping_parts_with_their_labels():
    references = [REFERENCE, make_reference("letter")]
    centers = [(45, 64), (88, 60), (170, 64)]
    image, instances = make_scene(
        [*references, REFERENCE], centers, size=(128, 220), hidden_fraction=0, scale_range=(1, 1)
    )
    matches = FeatureMatcher(references, scale=(0.9, 1.1))(image)
    assert len(matches) == 3
    assert (matches.scores.diff() <= 0).all()
    for label, instance in zip([0, 1, 0], instances, strict=True):
        assert measure_error(matches[matches.labels == label], instance) < 1


def test_large_instance_is_searched_in_a_coarser_level():
    image, (instance,) = make_scene([REFERENCE], size=(260, 260), scale_range=(3.5, 3.5), hidden_fraction=0)
    matcher = FeatureMatcher([REFERENCE], scale=(2.5, 5))
    assert matcher.patterns[0].downsampling == 2
    assert measure_error(matcher(image), instance) < 1.5


def test_hashing_and_edge_voting_each_find_the_part():
    reference = make_reference("bracket", 80)
    image, (instance,) = make_scene([reference], hidden_fraction=0)

    def locate(**changes):
        return FeatureMatcher([reference], scale=SCALE, config=MatcherConfig(**changes))(image)

    assert measure_error(locate(voted_density=0), instance) < 1
    assert measure_error(locate(hashed_density=0), instance) < 1
    assert not len(locate(hashed_density=0, voted_density=0))


def test_alignment_reduces_the_error(matcher):
    config = MatcherConfig(hashed_density=0, coarse_radii=(), fine_radii=())
    unaligned = FeatureMatcher([REFERENCE], scale=SCALE, min_score=-math.inf, config=config)(IMAGE)
    assert measure_error(matcher(IMAGE), INSTANCE) < 0.4 < measure_error(unaligned, INSTANCE)


def test_restarts_escape_a_local_minimum():
    reference = make_reference("bracket", 80)
    image, (instance,) = make_scene([reference], hidden_fraction=0, scale_range=(1, 1))
    (pattern,), config = FeatureMatcher([reference], scale=SCALE).patterns, MatcherConfig(coarse_radii=(0.5,) * 3)
    (maps,) = ImageMaps.from_images(normalize_images(image, None, noise=None, config=config.features), config)
    start = pattern.from_transforms(torch.tensor(instance.transform).float()[None]) + torch.tensor([0, 0, 7, 0])
    (restarted,) = restart_alignment(maps, pattern, start, torch.zeros(1), config)
    errors = [
        instance.measure_error(pattern.to_transforms(candidates.poses).numpy()).min()
        for candidates in (restarted, refine_poses(maps, pattern, start, config))
    ]
    assert errors[0] < 1 < 4 < errors[1]


def test_verifier_rejects_clutter_that_alignment_accepts():
    reference, (image, _) = make_reference("bracket"), make_scene([])
    matches = FeatureMatcher([reference], scale=SCALE, min_score=-math.inf)(image)
    assert len(matches) > 0
    assert matches.scores.max() < DEFAULT_MIN_SCORE


def test_verifier_uses_the_levels_inside_the_outline():
    reference = make_reference("letter")
    image = F.pad(reference[1:], (20, 20, 20, 20))[None]
    textured = image * (1 + 0.5 * F.interpolate(torch.randn(1, 1, 26, 26), scale_factor=4, mode="bilinear"))
    scores = FeatureMatcher([reference], scale=(1, 1), min_score=-math.inf)(torch.cat([image, textured])).split()
    assert scores[0].scores[0] > scores[1].scores[0] + 3


def test_level_consistency_is_low_where_the_levels_differ(matcher):
    (pattern,), config = matcher.patterns, MatcherConfig()
    gray, opacity = F.pad(REFERENCE, (20, 20, 20, 20))
    images = torch.stack([gray * opacity, torch.rand_like(gray) * opacity])[:, None]
    maps = ImageMaps.from_images(normalize_images(images, None, noise=0.01, config=config.features), config)
    poses, support = pattern.from_transforms(torch.tensor([[[1.0, 0, 20], [0, 1, 20]]])), torch.ones(1, 64)
    same, different = (compute_level_consistency(one, pattern, poses, support, config).mean() for one in maps)
    assert same > 0.75 > 0.5 > different


def test_training_separates_the_classes(monkeypatch):
    for name, value in {
        "SIZE": (96, 96),
        "PARTS_PER_GROUP": 2,
        "SCENES_PER_GROUP": 1,
        "INSTANCES_PER_PART": 18,
    }.items():
        monkeypatch.setattr(locate_verifier, name, value)
    samples = locate_verifier.concatenate_samples(list(locate_verifier.sample_group(0)))
    verifier = locate_verifier.train_verifier(samples, 2, epoch_count=60)
    scores = locate_verifier.score_samples(verifier, samples, torch.arange(len(samples.is_correct)))
    assert scores[samples.is_correct].median() > scores[~samples.is_correct].quantile(0.9)


def test_suppression_removes_duplicates(matcher):
    config = MatcherConfig(max_shared_support=1.1)
    assert len(FeatureMatcher([REFERENCE], scale=SCALE, config=config)(IMAGE)) > len(matcher(IMAGE)) == 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda gray, opacity: (torch.stack([gray, gray, gray, opacity]) * 255).round().byte(),
        lambda gray, opacity: gray.where(opacity > 0.5, torch.nan)[None],
        lambda gray, opacity: torch.stack([gray * (opacity > 0.99), opacity]),
        lambda gray, opacity: (gray * opacity + 1 - opacity)[None],
    ],
    ids=["rgba_bytes", "nan", "black_matte", "white_background"],
)
def test_reference_formats_give_the_same_match(convert):
    assert measure_error(FeatureMatcher([convert(*REFERENCE)], scale=SCALE)(IMAGE), INSTANCE) < 1


def test_opaque_crop_is_found_without_an_outline():
    image = make_scene([], seed=5)[0]
    matches = FeatureMatcher([image[0, :, 30:100, 40:120]], scale=(1, 1))(image.rot90(2, (2, 3)))
    torch.testing.assert_close(matches.transforms, torch.tensor([[[-1.0, 0, 119], [0, -1, 97]]]), atol=0.3, rtol=0)


def test_invariant_to_gain_offset_dtype_holes_and_batching(matcher):
    holes = torch.rand_like(IMAGE) < 0.02
    images = torch.cat([IMAGE * 4000 + 30000, torch.zeros_like(IMAGE), IMAGE.masked_fill(holes, torch.nan)]).double()
    expected, actual = matcher(IMAGE), matcher(images)
    assert actual.batch.tolist() == [0, 2]
    torch.testing.assert_close(actual.scores[:1], expected.scores, atol=0.05, rtol=0)
    assert (INSTANCE.measure_error(actual.transforms.numpy()) < 1).all()
    assert not len(matcher(IMAGE, torch.zeros_like(holes)))


def test_module_supports_pickling_autocast_and_half_precision(matcher):
    restored = copy.deepcopy(pickle.loads(pickle.dumps(matcher))).half()
    restored.load_state_dict(matcher.state_dict())
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        actual = restored(IMAGE)
    torch.testing.assert_close(actual.columns(), matcher(IMAGE).columns())


@pytest.mark.parametrize("shape", [(0, 1, 20, 20), (1, 1, 1, 1), (2, 3, 1, 7)])
def test_tiny_inputs_give_no_matches(matcher, shape):
    matches = matcher(torch.rand(shape))
    assert (matches.transforms.shape, matches.boxes.shape, matches.batch_size) == ((0, 2, 3), (0, 4), shape[0])


@given(st.floats(0, math.tau), st.floats(0.75, 1.35))
def test_pair_table_retrieves_any_similarity(angle, scale):
    xy = torch.tensor([[-30.0, -20], [35, -10], [5, 30], [-20, 25]])
    missing, pose = torch.full((4,), torch.nan), make_poses(torch.tensor([angle]), scale, torch.tensor([[90.0, 70]]))
    model = Keypoints(
        batch=torch.zeros(4, dtype=torch.long),
        batch_size=1,
        xy=xy,
        directions=torch.tensor([0.5, 3.0, 4.5, torch.nan]),
        widths=torch.tensor([1.5, 0.0, 4.0, torch.nan]),
        sizes=missing,
        levels=torch.tensor([[0.0], [30], [60], [90]]),
        contrasts=torch.full((4,), 30.0),
        ray_counts=torch.full((4,), 2),
        scores=torch.ones(4),
    )
    table = PairTable(model, 80, MatcherConfig())
    image = replace(model, xy=transform_points(pose, xy)[0], directions=model.directions + angle + 0.1)
    image = image[image.xy[:, 1].argsort()]
    poses = table(image, SCALE, 100)
    assert (poses - pose).abs().amax(1).min() < 1e-3
    assert not len(table(replace(image, levels=-image.levels), SCALE, 100))


def test_pair_listing_matches_all_pairs(monkeypatch):
    monkeypatch.setattr("ftorch.features.recognition.hashing._CHUNK_SIZE", 7)
    xy = torch.stack([100 * torch.rand(40), (100 * torch.rand(40)).sort().values], 1)
    distances = (xy[:, None] - xy).norm(dim=2)
    expected = ((distances >= 5) & (distances <= 30)).triu(1).nonzero()
    assert torch.equal(torch.cat(list(_list_pairs(xy, min_length=5, max_length=30))), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"references": []}, "at least one"),
        ({"references": [torch.ones(50, 50)]}, r"references\[0\] must have shape"),
        ({"references": [torch.ones(50, 50, 4)]}, "1 to 4 channels"),
        ({"references": [torch.zeros(2, 50, 50)], "names": ["clear.png"]}, "clear.png: every pixel is transparent"),
        ({"references": [torch.ones(2, 6, 6)]}, "below the minimum"),
        ({"scale": (2, 1)}, "scale"),
        ({"scale": (1, math.inf)}, "scale"),
        ({"min_score": math.nan}, "min_score"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        FeatureMatcher(**{"references": [REFERENCE], **options})
