"""The tuned values of matching pursuit."""

from dataclasses import dataclass

from ftorch.ops.contrast_correlation import ContrastEncoding
from ftorch.ops.likelihood_ratio import LikelihoodModel


@dataclass(frozen=True, kw_only=True)
class PursuitConfig:
    """The tuned values of matching pursuit. None depends on the units of the images or the templates.

    Attributes:
        min_visible_fraction: The fraction of a template's pixels that must be unexplained at its position. With fewer,
            a fragment of any template fits.
        candidate_fraction: The fraction of the positions that each feature set proposes in each step. The rank of a
            true match grows with the number of positions.
        candidate_pixel_budget: The limit on the total pixels of those candidates. Large templates are slower to fit,
            and have fewer chance matches.
        min_candidate_count: The lower limit on the count. Neighbors of a true match can rank above it.
        max_candidate_count: The upper limit on the count, which bounds the time of a step.
        max_fit_pixel_count: Candidates are compared on about this many of their pixels, since the time of a fit is
            quadratic in it. The selected candidate is then fitted on all.
        min_candidate_side: Pixels. A template with a shorter side has too few features, and gets the exact search.
        max_phase: Radians. The limit of the phase that encodes relative contrast; more tolerates less noise.
        half_phase_contrast: The relative contrast at half that phase. Above it, the tolerance grows with the contrast.
        flat_weight: The fraction of a flat patch's correlation that is subtracted, so flat regions are not proposed.
        high_pass_weight: The fraction of the local mean that is subtracted from the sign filters, so ramps are not.
        false_alarm_rate: The fraction of images without any template in which an atom may be significant.
        clutter_weight: Nats added to the significance threshold for each e-fold of placements above
            `clutter_placement_count`. Edges recur in photos, so the best chance match of a large search is better
            than independent trials would predict.
        clutter_placement_count: See `clutter_weight`.
        min_log_ratio: Nats. The lowest contribution of one pixel to the score, since the pixel may be occluded.
        pixel_penalty: Nats subtracted for each pixel. It exceeds what a featureless template gains on white noise.
        noise_floor: In standard deviations of the fitted template. Smaller prediction errors count as equal.
        noise_gain: The factor by which prediction from neighbors inflates the variance of white noise. A template
            gets no credit for avoiding that.
        predictor_ridge: The regularization of the neighbor weights, relative to the variance of the differences.
        subpixel_shift: Pixels. A match is also scored at this shift, since objects are seldom on the pixel grid.
        inlier_sigmas: The inlier tolerance of an opaque match, in standard deviations of the estimated noise.
        min_inlier_tolerance: As a fraction of the fitted template's range. It covers quantization in noiseless images.
        inlier_log_ratio: Nats. A pixel above this is an inlier whatever its residual; otherwise a blurred or unevenly
            lit object would be found twice.
    """

    min_visible_fraction: float = 0.3

    candidate_fraction: float = 1 / 256
    candidate_pixel_budget: int = 2**14
    min_candidate_count: int = 8
    max_candidate_count: int = 64
    max_fit_pixel_count: int = 1024
    min_candidate_side: int = 8
    max_phase: float = 18.0
    half_phase_contrast: float = 0.5
    flat_weight: float = 0.5
    high_pass_weight: float = 0.85

    false_alarm_rate: float = 0.05
    clutter_weight: float = 2.5
    clutter_placement_count: int = 6000
    min_log_ratio: float = -0.2
    pixel_penalty: float = 0.04
    noise_floor: float = 0.002
    noise_gain: float = 1.2
    predictor_ridge: float = 1e-3
    subpixel_shift: float = 0.35

    inlier_sigmas: float = 3.0
    min_inlier_tolerance: float = 0.02
    inlier_log_ratio: float = 0.2

    @property
    def contrast_encoding(self) -> ContrastEncoding:
        """The values that the candidate search's correlation takes."""
        return ContrastEncoding(
            max_phase=self.max_phase,
            half_phase_contrast=self.half_phase_contrast,
            flat_weight=self.flat_weight,
            high_pass_weight=self.high_pass_weight,
            min_visible_fraction=self.min_visible_fraction,
        )

    @property
    def likelihood_model(self) -> LikelihoodModel:
        """The values that the significance test takes."""
        return LikelihoodModel(
            noise_floor=self.noise_floor,
            noise_gain=self.noise_gain,
            predictor_ridge=self.predictor_ridge,
            min_log_ratio=self.min_log_ratio,
            pixel_penalty=self.pixel_penalty,
        )
