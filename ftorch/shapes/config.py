"""The options and the tuned values of the shape search."""

import math
from dataclasses import dataclass

from ftorch.core.checks import check_choice

ENERGY_KINDS = ("direction", "gradient", "value")
POLARITY_SIGNS = {"either": 1, "bright": -1, "dark": 1}


@dataclass(frozen=True)
class Energy:
    """The choice among the paper's energies. Each treats a landmark that disagrees with the image as occluded.

    Attributes:
        kind: `"direction"` compares only the gradient's direction. `"gradient"` also expects a step of `expected`
            across the outline. `"value"` expects pixels of `expected` inside the outline, and other values outside.
        polarity: `"either"`, or whether objects are `"bright"` or `"dark"`. In range images, nearer is darker.
        expected: The step or the value, in the image's units.
        deviation: The standard deviation about `expected`.

    >>> Energy().signed, Energy(polarity="dark").signed
    (False, True)
    """

    kind: str = "direction"
    polarity: str = "either"
    expected: float = 0.0
    deviation: float = 0.0

    def __post_init__(self) -> None:
        check_choice(self.kind, "energy", ENERGY_KINDS)
        check_choice(self.polarity, "polarity", POLARITY_SIGNS)
        if self.kind != "direction" and not (math.isfinite(self.expected) and 0 < self.deviation < math.inf):
            raise ValueError(f"the {self.kind} energy needs an expected value and a positive deviation (--expected)")

    @property
    def signed(self) -> bool:
        """Whether opposite gradient directions disagree."""
        return self.polarity != "either" or self.kind == "value"


@dataclass(frozen=True, kw_only=True)
class ShapeSearchConfig:
    """The tuned values of the shape search, stage by stage.

    A *size* is the longest side of an outline's box. An *agreement* is one minus the direction energy as a fraction
    of its maximum, so it runs from 0 to 1.
    """

    # Gradients
    blur_sigma: float = 0.7
    """Pixels. The least smoothing that gives isotropic central differences."""
    coarse_blur_sigma: float = 0.55
    """Pixels. The same at the coarse level, whose images are already smoothed by resampling."""
    noise_factor: float = 1.0
    """The noise floor over the median squared residual of the blur: about half the gradient energy of white noise."""
    texture_factor: float = 0.04
    """The noise floor over the median squared gradient, so that faint texture has little weight."""
    min_relative_gradient: float = 5e-4
    """A fraction of the strongest gradient. It sets the noise floor of images without noise."""
    contrast_window: int = 9
    """Pixels. In alignment, gradients are divided by the energy in this window, so that their norm peaks on edges."""
    coarse_contrast_window: int = 5
    """Pixels. The same at the coarse level, where it lets a faint outline compete with strong clutter."""
    max_slope_dispersion: float = 0.5
    """A fraction of the median slope. That slope is subtracted if most of the image deviates from it by less."""
    max_octave_size: float = 144
    """Pixels. A larger outline is sampled in a coarser octave, so that alignment's steps do not skip edges."""
    occlusion_probability: float = 0.2
    """The prior probability that a landmark is occluded. It bounds the energy."""

    # Contour samples
    fine_normal_sigma: float = 1 / 80
    """Sizes. The blur of the silhouette that gives the expected directions in alignment and scoring."""
    coarse_normal_sigma: float = 1 / 48
    """Sizes. The same at the coarse level, whose images have 48 pixels along an outline."""
    inner_edge_weight: float = 0.5
    """Relative to the outline, per unit length: a crease shows in an image about half as often."""
    edge_correlation_lengths: tuple[float, float, float] = (0.5, 0.06, 0.4)
    """Sizes along an edge, sizes across it, and doubled radians, within which two samples see the same image edge."""

    # Coarse level
    size_ratio: float = 1.19
    """The maximum ratio of consecutive sizes. Alignment corrects the remaining error of up to 9%."""
    cells_per_size: int = 16
    """The resolution of the coarse grid. The cost of the correlation grows with its square."""
    pixels_per_cell: int = 3
    """The resolution of the gradients that a cell pools, which makes templates tolerate half a cell of error."""
    direction_bins: int = 12
    """Expected directions in half a turn: a bin is two to three `coarse_sigma` wide."""
    coarse_sigma: float = 0.1
    """Radians. The deviation of a gradient's direction; narrow, because pooling takes the best of several pixels."""
    isotropic_discount: float = 0.7
    """The fraction of a cell's mean agreement over directions that is subtracted, since texture matches them all."""
    surround_cells: int = 15
    """The side of the window whose mean agreement is subtracted, since clutter raises it."""
    rotation_step: float = math.radians(12)
    """Radians between in-plane rotations: half a step moves the ends of an outline by under a cell."""
    prototype_radius: float = 0.6
    """Cells, as the RMS over landmarks. Prototypes are added until every view is this near to one."""
    max_prototypes: int = 100
    """For each label, times the number of in-plane rotations. It bounds the cost of the correlation."""
    coarse_size_exponent: float = 0.15
    """Peaks are ranked by score times size to this power, since small sizes have more chance matches."""
    coarse_edge_exponent: float = 0.5
    """A template's weights grow with its edge count to this power, so that simple and intricate views compare."""
    coarse_shading_weight: float = 1.5
    """The weight of the shading's correlation beside that of the edges."""
    coarse_shading_baseline: float = 0.15
    """The shading correlation that clutter reaches by chance."""

    peak_tolerance: float = 0.15
    """A cell within this fraction of its best neighbor is a peak too: a prototype's center may miss the true view's."""
    cells_per_peak: int = 75
    """One peak is kept for this many cells, so that recall does not fall with the image's area."""
    peak_count_range: tuple[int, int] = (384, 6144)
    """The bounds on the peaks of each label and image."""
    views_per_peak: int = 2
    """The best templates at each peak that become proposals."""

    # Beam
    aligned_fraction: float = 0.6
    """The proposals that are aligned, as a fraction of the peaks."""
    peaks_per_beam_slot: int = 27
    """The peaks for each hypothesis that the beam keeps in its first round."""
    proposal_iou: float = 0.85
    """The box IoU above which only the better of two aligned proposals reaches the verifier."""
    neighbor_count: int = 8
    """The nearest views, the present one included, that each round of the beam tries."""
    beam_iou: float = 0.75
    """The box IoU above which the beam keeps only the better of two hypotheses."""
    beam_score: float = 0.5
    """If a hypothesis with this verifier score does not fit in the beam, the search repeats with a wider one."""

    # Alignment
    alignment_sigma: float = 0.25
    """Radians. The deviation of an edge's direction before the outline is aligned."""
    initial_steps: tuple[float, ...] = (0.025, 0.015)
    """Sizes between the 7 samples along a normal, in each iteration. The first spans the error of a coarse cell."""
    neighbor_steps: tuple[float, ...] = (0.015, 0.01)
    """The same, after a change to a neighboring view."""
    deformation_steps: tuple[float, ...] = (0.02, 0.015, 0.015, 0.015)
    """The same, in the fit of the viewpoint and the modes. The first spans a near object's perspective."""
    min_step: float = 0.8
    """Pixels. Bilinear samples that are closer add no information."""
    reweighting_rounds: int = 3
    """Solves in each iteration. In clutter a sample has several edges in range, and later rounds choose among them."""
    reweighting_sigma: float = 0.7
    """Steps. An edge this far from the last solution keeps 61% of its weight."""
    similarity_stiffness: float = 1e-4
    """The ridge weight on translation, scale and rotation, against sample weights that sum to 1."""
    stretch_stiffness: float = 5e-3
    """The ridge weight on stretch and shear, which fit clutter better than they fit a true view."""
    tilt_stiffness: float = 5e-4
    """The ridge weight on each out-of-plane rotation, in radians. It allows the spacing of the views."""
    perspective_stiffness: float = 3e-5
    """The ridge weight on the size over the distance. It allows an object that is two sizes away."""
    mode_stiffness: float = 2e-3
    """The ridge weight on each modal weight."""
    mode_count: int = 6
    """The maximum number of modes that are fitted. With more, the fit's kernel spills registers."""

    # Score
    score_sigma: float = 0.17
    """Radians. The deviation of an edge's direction once the outline is aligned."""
    surround_distance: float = 0.1
    """Sizes. The outline is shifted this far to measure the agreement that its surroundings give by chance."""
    surround_weight: float = 0.4
    """The fraction of that agreement that is subtracted."""
    baseline_agreement: float = 0.2
    """The agreement that alignment finds anywhere."""
    outline_only_penalty: float = 0.08
    """The agreement that a hypothesis loses if it is scored without its inner edges."""
    shading_weight: float = 1.2
    """The weight of the shading's agreement beside that of the edges."""
    shading_baseline: float = 0.085
    """The shading agreement that clutter reaches by chance."""
    stretch_penalty: float = 0.25
    """The agreement lost for each unit of anisotropy."""
    support_exponent: float = 0.22
    """Scores grow with size times edge count to this power: more evidence agrees less often by chance."""

    # Verifier
    cells_per_object: float = 3700
    """The coarse cells for each object in the verifier's training scenes. The odds in a larger search are divided by
    its cell count over this, which is a prior of one object in an image, so false matches do not grow with its area."""
    size_prior_exponent: float = 1.0
    """The odds grow with a match's size to this power, since an image holds more small candidates than large ones."""
    max_prior_correction: float = 4.0
    """Log-odds. The bound on that correction: a far larger search is a sign that it holds many objects."""

    # Suppression
    nms_iou: float = 0.4
    """The box IoU above which two matches are duplicates."""
    nms_containment: float = 0.75
    """Two matches are also duplicates if this fraction of the smaller box lies in the larger."""
    nms_min_area_ratio: float = 1 / 6
    """A contained box with a smaller fraction of the larger one's area may be another object, and stays."""
    nms_area_exponent: float = 1.0
    """Priority is the odds times the area to this power, since an object explains its part: a car, its roof."""

    # Pose
    pose_stiffness: float = 3e-4
    """The ridge weight on the rotation away from the matched view, in radians. It fixes what an outline leaves free."""
