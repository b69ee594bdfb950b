"""The tuned values of the range detector. Those that stored weights depend on are constants of their modules."""

from dataclasses import dataclass

from ftorch.ops.detection.pruning import PruningConfig


@dataclass(frozen=True, kw_only=True)
class IcpStage:
    """One run of ICP.

    Attributes:
        ray_count: The number of rays that are fitted.
        tolerance_scales: The factor on the inlier tolerance in each iteration.
    """

    ray_count: int
    tolerance_scales: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class RangeDetectorConfig:
    """The tuned values of `RangeDetector`. Counts are per image, label and pass, and `effort` scales them.

    Attributes:
        min_window_count: The number of windows whose templates are matched in a nearly empty image.
        window_count_factor: That number grows as this factor times the square root of the number of occupied windows.
        templates_per_window: The number of a window's 25 indexed templates that become poses.
        template_pruning: Selects among those poses. Scores are sums of fractions, about 2 for a perfect match.
        reference_count: The number of scene points that vote. About ten must fall on an object.
        pairs_per_reference: The number of neighbors that each is paired with.
        max_pair_distance: The radius of that neighborhood, in object diameters. Farther points are mostly clutter.
        normal_radius: The half width of the differences that give normals, in object diameters.
        peaks_per_reference: The number of poses that each reference point proposes.
        voting_pruning: Selects among those poses. Scores are fractions of the surface that agree with the image.
        coarse_icp: Refines every proposal. Its wide tolerance covers the spacing of views and of votes.
        coarse_pruning: Selects among its results, by the log-odds of the evidence scorer.
        ambiguous_count: The number of the best hypotheses whose nearly symmetric poses are tried too.
        ambiguity_icp: Refines those poses, which start closer to the surface than proposals do.
        ambiguity_pruning: Selects among the hypotheses and those poses, by log-odds. Right poses score above -3.5.
        scored_ray_count: The number of rays from which the evidence scorer's features are computed.
        fine_icp: Refines the remaining hypotheses down to the sensor's accuracy.
        fine_pruning: Drops the hypotheses that have converged to one pose, ahead of the verifier.
        ground_weight: The weight of the ground term in ICP, for vehicles. It is below 1 since ground is uneven.
        multistart_radius: In object radii, of the translations from which `refine` also starts: about ICP's basin.
        given_pose_bonus: In log-odds. Another start must beat the given pose by this, so that `refine` does not move
            to a neighboring instance.
        min_search_fraction: The fraction of a hypothesis's inliers that must lie inside the search mask.
        min_inlier_fraction: The fraction of a hypothesis's visible rays that must be inliers off the support planes.
            A flat object fits anywhere inside a table.
        max_overlap: The fraction of a detection's inliers that a better detection may explain too.
        area_weight: In log-odds per unit of log inlier area. Among conflicting detections it favors the one that
            explains more, since a part of a large object can resemble a small one.
        confident_score: The pixels of detections above this probability are excluded from the next pass.
        crowded_count: An image with this many confident detections of one label gets further passes, until one finds
            nothing new.
        max_pass_count: Bounds the number of passes, and so the number of instances to about 1,000 of each label.
    """

    min_window_count: int = 48
    window_count_factor: float = 1.2
    templates_per_window: int = 6
    template_pruning: PruningConfig = PruningConfig(count=64, min_score=0.78, min_distance=0.2, crowding_penalty=0.03)

    reference_count: int = 1024
    pairs_per_reference: int = 128
    max_pair_distance: float = 0.55
    normal_radius: float = 0.025
    peaks_per_reference: int = 2
    voting_pruning: PruningConfig = PruningConfig(count=128, min_score=0.15, min_distance=0.2, crowding_penalty=0.03)

    coarse_icp: IcpStage = IcpStage(ray_count=96, tolerance_scales=(2.5, 2.0, 1.5, 1.2))
    coarse_pruning: PruningConfig = PruningConfig(count=40, min_score=-5.5, min_distance=0.12, crowding_penalty=0.5)
    ambiguous_count: int = 10
    ambiguity_icp: IcpStage = IcpStage(ray_count=96, tolerance_scales=(2.5, 1.8, 1.2))
    ambiguity_pruning: PruningConfig = PruningConfig(count=48, min_score=-4.5, min_distance=0.12, crowding_penalty=0.4)
    scored_ray_count: int = 192
    fine_icp: IcpStage = IcpStage(ray_count=300, tolerance_scales=(1.4, 1.0, 0.7, 0.5, 0.4, 0.3))
    fine_pruning: PruningConfig = PruningConfig(count=40, min_score=-4.5, min_distance=0.06, crowding_penalty=0.4)
    ground_weight: float = 0.5
    multistart_radius: float = 0.35
    given_pose_bonus: float = 1.0

    min_search_fraction: float = 0.5
    min_inlier_fraction: float = 0.1
    max_overlap: float = 0.3
    area_weight: float = 1.0
    confident_score: float = 0.6
    crowded_count: int = 3
    max_pass_count: int = 64
