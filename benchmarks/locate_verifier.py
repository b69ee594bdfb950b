"""Train the verifier of `FeatureMatcher` on synthetic scenes, and overwrite its shipped weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.locate_parts import PART_KINDS, make_part
from benchmarks.locate_scenes import OCCLUDERS, Instance, add_sensor_noise, make_background, paste_part
from ftorch.features.preprocessing import NormalizedImages, normalize_images
from ftorch.features.recognition.config import DEFAULT_CONFIG
from ftorch.features.recognition.evidence import Evidence
from ftorch.features.recognition.patterns import Pattern, build_patterns
from ftorch.features.recognition.references import prepare_reference
from ftorch.features.recognition.sampling import ImageMaps
from ftorch.features.recognition.search import Candidates, analyze_images, refine_poses, search_pattern
from ftorch.features.recognition.verifier import SHIPPED_WEIGHTS, PatternVerifier

SIZE = (240, 320)
GROUP_COUNT, PARTS_PER_GROUP, SCENES_PER_GROUP, INSTANCES_PER_PART = 100, 8, 4, 8
SEARCHES_PER_IMAGE = 8  # a VGA image searched over two octaves holds this many of the searches here
NEGATIVE_WEIGHT = 30  # of all negatives, relative to all positives; the bias is corrected afterwards
INPUT_NOISE = 0.05  # keeps the network from memorizing the few hard negatives
MAX_POSITIVE_ERROR, MIN_NEGATIVE_ERROR = 4.0, 8.0  # pixels
MIN_POSITIVE_SUPPORT = 0.15  # an instance with less is invisible


class Samples(NamedTuple):
    """The columns of `Evidence` in half precision, and whether each hypothesis is correct."""

    point_inputs: Tensor
    pose_inputs: Tensor
    positions: Tensor
    is_correct: Tensor

    def get_evidence(self, rows: Tensor) -> Evidence:
        return Evidence._make(column[rows].float() for column in self[:3])


def make_training_part(generator: np.random.Generator) -> tuple[np.ndarray, Pattern]:
    """A part and its pattern for one octave. Some parts are textured, and some references are noisy or aliased."""
    size = round(np.exp(generator.uniform(np.log(45), np.log(150))))
    part, variant = make_part(generator, generator.choice(PART_KINDS), size), generator.random()
    if variant < 0.1:
        part[0] = make_background(generator, (size, size))
        part[1] = np.maximum(part[1], variant < 0.04)
    elif variant < 0.3:
        part[1] = part[1] > 0.5
    reference = part.copy()
    reference[0] += generator.normal(0, generator.choice([0, 0, 0, 0.01]), part.shape[1:])
    scale_range = (0.5, 1) if generator.random() < 0.55 and size > 60 else (1, 2)
    reference = prepare_reference(torch.from_numpy(reference), "part")
    return part, build_patterns(reference, scale_range, DEFAULT_CONFIG)[0]


def paste_instance(
    generator: np.random.Generator, background: np.ndarray, part: np.ndarray, pattern: Pattern
) -> tuple[np.ndarray, Instance]:
    """Some instances are distorted or blotchy."""
    scale = pattern.zoom * pattern.downsampling
    return paste_part(
        generator,
        background,
        part,
        hidden_fraction=generator.choice([0, 0.15, 0.25, 0.25, 0.25, 0.33, 0.4]),
        occluder=generator.choice(OCCLUDERS, p=[0.45, 0.2, 0.2, 0.15]),
        scale_range=(1.06 * pattern.scale_range[0] * scale, pattern.scale_range[1] * scale / 1.06),
        max_shear=generator.choice([0, 0, 0, 0.01, 0.02]),
        texture=generator.choice([0, 0, 0, 0.015, 0.04]),
    )


def normalize_scene(generator: np.random.Generator, image: np.ndarray) -> NormalizedImages:
    return normalize_images(add_sensor_noise(generator, image), None, noise=None, config=DEFAULT_CONFIG.features)


def label_candidates(candidates: Candidates, pattern: Pattern, instance: Instance | None) -> Samples:
    """Every wrong hypothesis, and the correct one with the most support."""
    errors = torch.full_like(candidates.poses[:, 0], torch.inf)
    if instance:
        errors = torch.tensor(instance.measure_error(pattern.to_transforms(candidates.poses).numpy()))
    support = candidates.support.mean(1) * (errors < MAX_POSITIVE_ERROR)
    is_correct = (torch.arange(len(support)) == support.argmax()) & (support > MIN_POSITIVE_SUPPORT)
    rows = (is_correct | (errors > MIN_NEGATIVE_ERROR)) & candidates.is_valid
    return Samples(
        *(column.expand(len(rows), *column.shape[1:])[rows].half() for column in candidates.evidence), is_correct[rows]
    )


def sample_group(seed: int) -> Iterator[Samples]:
    """Search for a few parts in scenes that hold two of them, and align further instances from their true poses."""
    generator = np.random.default_rng(seed)
    parts = [make_training_part(generator) for _ in range(PARTS_PER_GROUP)]
    backgrounds = [make_background(generator, SIZE) for _ in range(SCENES_PER_GROUP)]
    for index, image in enumerate(backgrounds):
        instances = {}
        for label in (2 * index, 2 * index + 1):
            image, instances[label] = paste_instance(generator, image, *parts[label])
        images, factors = normalize_scene(generator, image), {pattern.downsampling for _, pattern in parts}
        levels = {factor: analyze_images(images.downsample(factor), DEFAULT_CONFIG)[0] for factor in factors}
        for label, (_, pattern) in enumerate(parts):
            for candidates in search_pattern(levels[pattern.downsampling], pattern, DEFAULT_CONFIG):
                samples = label_candidates(candidates, pattern, instances.get(label))
                # The second part may hide nearly all of the first.
                yield Samples._make(column[~samples.is_correct | (label % 2 == 1)] for column in samples)
    for part, pattern in parts * INSTANCES_PER_PART:
        side = round(1.5 * pattern.diameter * pattern.downsampling) + 24
        top, left = generator.integers(0, np.maximum(1, np.subtract(SIZE, side)))
        background = backgrounds[generator.integers(len(backgrounds))][top : top + side, left : left + side]
        image, instance = paste_instance(generator, background, part, pattern)
        (maps,) = ImageMaps.from_images(
            normalize_scene(generator, image).downsample(pattern.downsampling), DEFAULT_CONFIG
        )
        poses = pattern.from_transforms(torch.tensor(instance.transform, dtype=torch.float32)[None])
        samples = label_candidates(refine_poses(maps, pattern, poses, DEFAULT_CONFIG), pattern, instance)
        yield Samples._make(column[samples.is_correct] for column in samples)


def concatenate_samples(tables: list[Samples]) -> Samples:
    return Samples._make(map(torch.cat, zip(*tables, strict=True)))


@torch.no_grad()
def score_samples(verifier: PatternVerifier, samples: Samples, rows: Tensor) -> Tensor:
    return torch.cat([verifier(samples.get_evidence(chunk)) for chunk in rows.split(128)])


def train_verifier(samples: Samples, search_count: int, *, epoch_count: int = 16) -> PatternVerifier:
    """Minimize the cross-entropy. Negatives are drawn in proportion to their loss, and weighted to undo that."""
    torch.manual_seed(0)
    verifier = PatternVerifier()
    positives, negatives = samples.is_correct.nonzero()[:, 0], (~samples.is_correct).nonzero()[:, 0]
    optimizer, batch_size = torch.optim.AdamW(verifier.parameters(), weight_decay=0.05), min(32, len(positives))
    step_count = len(positives) // batch_size
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-3, total_steps=epoch_count * step_count, pct_start=0.15
    )
    probabilities = torch.full((len(negatives),), 1 / len(negatives))
    negatives_per_image = len(negatives) * SEARCHES_PER_IMAGE / search_count
    for epoch in range(epoch_count):
        if epoch % 4 == 1:
            losses = score_samples(verifier, samples, negatives).sigmoid().sqrt()
            probabilities = 0.8 * losses / losses.sum() + 0.2 / len(negatives)
        drawn = probabilities.multinomial(step_count * batch_size, replacement=True).view(step_count, -1)
        for positive_rows, indices in zip(
            positives[torch.randperm(len(positives))].split(batch_size), drawn, strict=False
        ):
            evidence = samples.get_evidence(torch.cat([positive_rows, negatives[indices]]))
            evidence.point_inputs.add_(torch.randn_like(evidence.point_inputs[:, :1]), alpha=INPUT_NOISE)
            evidence.pose_inputs.add_(torch.randn_like(evidence.pose_inputs), alpha=INPUT_NOISE)
            scores = verifier(evidence)
            weights = NEGATIVE_WEIGHT / (len(negatives) * probabilities[indices])
            loss = F.softplus(-scores[:batch_size]).mean() + (weights * F.softplus(scores[batch_size:])).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(verifier.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    verifier.requires_grad_(False).pose_layers[-1].bias.sub_(np.log(negatives_per_image / NEGATIVE_WEIGHT))
    return verifier


if __name__ == "__main__":
    samples = concatenate_samples([table for seed in range(GROUP_COUNT) for table in sample_group(seed)])
    verifier = train_verifier(samples, GROUP_COUNT * PARTS_PER_GROUP * SCENES_PER_GROUP)
    torch.save(verifier.state_dict(), SHIPPED_WEIGHTS)
