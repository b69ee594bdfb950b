"""The stages of every detector, at each scale: propose, extract windows, select a model, veto and suppress."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ftorch.core.precision import disable_mixed_precision
from ftorch.features.config import DetectorConfig, FeatureConfig
from ftorch.features.preprocessing import NormalizedImages
from ftorch.features.results import Features
from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.feature_proposals import ProposalRule, Proposals, propose_positions
from ftorch.ops.feature_table import KINDS, MODEL_BY_KIND, REJECTED
from ftorch.ops.feature_windows import extract_windows
from ftorch.ops.groups import argsort_by_group, compute_group_ranks
from ftorch.ops.point_suppression import suppress_points
from ftorch.ops.region_selection import SelectionRule, apply_vetoes, fit_models, select_models

MAX_SCALE = 256
_CHUNK_SIZE = {"cpu": 4096, "cuda": 65536}  # windows
_MIN_CAPACITY = 16  # proposals


def run_detectors(
    images: NormalizedImages,
    kinds: Collection[str],
    *,
    scales: Sequence[int],
    threshold: float,
    max_features: int | None,
    config: FeatureConfig,
) -> Features:
    """The features of `kinds`, by image and best first. With the kernels, only the final compaction synchronizes."""
    if not threshold > 0:
        raise ValueError(f"threshold must be above 0, not {threshold}")
    check_scales(scales)
    models = {MODEL_BY_KIND[kind] for kind in kinds}
    detectors = [detector for detector in config.detectors if models.intersection(detector.models)]
    reported_kinds = {kind for kind in KINDS for detector in detectors if MODEL_BY_KIND[kind] in detector.models}
    # The second pass, with exact sizes, runs only if a padded list was full.
    for is_padded in (should_use_float32_kernel(images.values), False):
        with disable_mixed_precision(images.values.device):
            features, last_rows = _detect_at_scales(images, detectors, scales, threshold, is_padded, config)
        batch = features.batch
        if not reported_kinds.issubset(kinds):
            batch = batch.where(features.is_kind(*kinds), REJECTED)
        if max_features is not None:
            batch = batch.where(compute_group_ranks(batch, features.scores) < max_features, REJECTED)
        rejected_count, *last_batches = torch.stack([(batch == REJECTED).sum(), *last_rows]).tolist()
        if set(last_batches) <= {REJECTED}:
            break
    return features[argsort_by_group(batch, features.scores)[rejected_count:]]


def check_scales(scales: Sequence[int]) -> None:
    """Require at least one scale, each an integer from 1 to `MAX_SCALE`."""
    if not scales or not all(isinstance(scale, int) and 1 <= scale <= MAX_SCALE for scale in scales):
        raise ValueError(f"scales must be integers from 1 to {MAX_SCALE}, such as (1, 2, 4), not {scales}")


def iterate_chunks(points: Tensor) -> Iterator[slice]:
    """Slices that bound the memory of the windows. There is at least one, so that no points give an empty table."""
    chunk_size = _CHUNK_SIZE["cpu" if points.is_cpu else "cuda"]
    return (slice(start, start + chunk_size) for start in range(0, max(1, len(points)), chunk_size))


def make_proposal_rule(kind: str, threshold: float, config: FeatureConfig) -> ProposalRule:
    """The rule for one of `DetectorConfig.proposal`."""
    sigma, unit = {
        "corner": (config.corner_sigma, config.corner_threshold),
        "edge": (config.edge_sigma, config.edge_threshold**2),
        "bar": (config.bar_sigma, config.bar_threshold**2),
        "blob": (config.blob_sigma, config.blob_threshold**2),
    }[kind]
    shared = {name: value for name, value in vars(config).items() if name in ProposalRule._fields}
    return ProposalRule(kind=kind, sigma=sigma, min_response=threshold * unit, response_unit=unit, **shared)


def select_features(
    images: NormalizedImages, proposals: Proposals, detector: DetectorConfig, threshold: float, config: FeatureConfig
) -> Features:
    """One fitted feature for each proposal. Those that fail a test have a `batch` of `REJECTED`."""
    windows = extract_windows(
        images.values,
        images.valid,
        proposals.batch,
        proposals.xy,
        clutter_fraction=images.clutter_fraction,
        taper_exponents=(config.noisy_taper_exponent, config.clean_taper_exponent),
    )
    iterations = dict.fromkeys(detector.models, detector.iterations)
    iterations |= dict.fromkeys(detector.null_models, config.null_iterations)
    shared = {name: value for name, value in (vars(config) | vars(detector)).items() if name in SelectionRule._fields}
    features, max_veto_costs = select_models(
        windows,
        fit_models(windows, iterations),
        detector.models,
        SelectionRule(min_score=threshold, **shared),
        responses=proposals.responses,
        unit=images.unit,
        offset=images.offset,
        scale=images.scale,
    )
    if detector.veto_models:
        accepted = replace(windows, batch=features.batch.contiguous())
        fits = fit_models(accepted, dict.fromkeys(detector.veto_models, config.null_iterations))
        apply_vetoes(features.batch, fits, detector.veto_models, max_veto_costs)
    return Features(**vars(features))


def _detect_at_scales(
    images: NormalizedImages,
    detectors: Sequence[DetectorConfig],
    scales: Sequence[int],
    threshold: float,
    is_padded: bool,
    config: FeatureConfig,
) -> tuple[Features, list[Tensor]]:
    """The features by detector and scale; and the last `batch` of each padded list, which is an image if it is full."""
    tables: list[list[Features]] = [[] for _ in detectors]
    last_rows = []
    for scale in sorted(set(scales)):
        scaled, proposals = images.downsample(scale), {}
        for kind in dict.fromkeys(detector.proposal for detector in detectors):
            density = config.ridge_capacity if kind in ("edge", "bar") else config.point_capacity
            capacity = _MIN_CAPACITY + round(density * scaled.valid.numel()) if is_padded else None
            rule = make_proposal_rule(kind, threshold, config)
            proposals[kind] = propose_positions(scaled.values, scaled.valid, rule, capacity=capacity)
            last_rows += [proposals[kind].batch[-1]] if is_padded else []
        for detector, finer_tables in zip(detectors, tables, strict=True):
            batch, xy, responses = proposals[detector.proposal]
            chunks = (
                Proposals(batch[rows], xy[rows], None if responses is None else responses[rows])
                for rows in iterate_chunks(xy)
            )
            features = Features.cat([select_features(scaled, chunk, detector, threshold, config) for chunk in chunks])
            _suppress_features(features, finer_tables, scale, detector, config)
            finer_tables.append(features)
    return Features.cat([table for detector_tables in tables for table in detector_tables]), last_rows


def _suppress_features(
    features: Features, finer_tables: Sequence[Features], scale: int, detector: DetectorConfig, config: FeatureConfig
) -> None:
    """Reject, in place, the features that are near one of a finer scale or of a higher score."""
    order = features.scores.argsort(descending=True, stable=True)
    batch, xy = features.batch[order], features.xy[order]
    if finer_tables:
        radius = max(detector.nms_radius, config.min_cross_scale_radius) * scale
        all_batches = torch.cat([*(table.batch for table in finer_tables), batch])
        all_points = torch.cat([*(table.xy for table in finer_tables), xy])
        is_kept = suppress_points(all_batches, all_points, radius, greedy=False)
        batch.masked_fill_(~is_kept[len(is_kept) - len(batch) :], REJECTED)
    batch.masked_fill_(~suppress_points(batch, xy, detector.nms_radius * scale, greedy=False), REJECTED)
    features.batch.scatter_(0, order, batch)
