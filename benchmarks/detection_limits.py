"""The detector under occlusion, wrong sizes, given poses, two views and many instances, as in docs/accuracy.md."""

import argparse
import math
import resource
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import ftorch
from ftorch import Detections, Mesh, RangeDetector
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses, make_view_rotations
from ftorch.geometry.symmetries import compute_mssd
from ftorch.io import load_meshes, open_dataset
from ftorch.matching.results import to_object_poses
from ftorch.synthesis import Scenes, make_random_shape, render_depth

FAMILIES = "drill", "figurine", "bracket", "clamp"
SHAPE_SEED = 7
MAX_ERROR = 0.2  # MSSD in diameters


def compute_errors(detector: RangeDetector, detections: Detections, true_poses: Tensor) -> Tensor:
    """`(detections + 1, objects)` MSSD in diameters, for a bank of one object. The last row is infinite."""
    bank, label = detector.bank, torch.zeros(1, dtype=torch.long)
    actual, expected = (to_object_poses(poses, label, bank) for poses in (detections.poses, true_poses))
    errors = compute_mssd(actual[:, None], expected, bank.points[0, ::12], bank.symmetries[0]) / (2 * bank.radii)
    return torch.nn.functional.pad(errors, (0, 0, 0, 1), value=math.inf)


def measure_occlusion(cases: list[tuple[Mesh, RangeDetector]]) -> Iterator[str]:
    visible, is_found = [], []
    for mesh, detector in cases:
        for sample in Scenes([mesh], {"preset": "bin", "objects": (20, 30), "industrial": 1}, count=2):
            errors = compute_errors(detector, detector(sample.depth[None], sample.sensor), sample.target["poses"])
            visible.append(sample.target["visible"])
            is_found.append(errors.amin(0) < MAX_ERROR)
    for low, high in ((0.9, 1), (0.7, 0.9), (0.5, 0.7), (0.3, 0.5)):
        selected = torch.cat(is_found)[(torch.cat(visible) > low) & (torch.cat(visible) <= high)]
        yield f"{low:.0%} to {high:.0%} visible: {selected.sum()} of {len(selected)} found"


def measure_size_errors(cases: list[tuple[Mesh, RangeDetector]]) -> Iterator[str]:
    for scale in (0.9, 0.95, 1, 1.05, 1.1):
        counts = torch.zeros(3, dtype=torch.long)
        for mesh, detector in cases:
            settings = {"preset": "kinect", "objects": (4, 4), "size_change": 0}
            for sample in Scenes([replace(mesh, vertices=mesh.vertices * scale)], settings, count=2):
                errors = compute_errors(detector, detector(sample.depth[None], sample.sensor), sample.target["poses"])
                is_target, nearest = (
                    sample.target["visible"] > 0.5,
                    torch.nn.functional.pad(errors[:-1], (0, 1), value=9).amin(1),
                )
                counts += torch.stack(
                    [is_target.sum(), (errors.amin(0) < MAX_ERROR)[is_target].sum(), (nearest >= MAX_ERROR).sum()]
                )
        yield f"objects at {scale:.0%} of the mesh's size: {counts[1]} of {counts[0]} right, {counts[2]} false"


def measure_two_views(cases: list[tuple[Mesh, RangeDetector]]) -> Iterator[str]:
    """The second view is 35 degrees from the first. Both show the parts without their bin."""
    counts = torch.zeros(3, dtype=torch.long)
    for mesh, detector in cases:
        sample = Scenes([mesh], {"preset": "bin", "objects": (30, 30), "industrial": 1}, count=1)[0]
        poses, rotation = sample.target["poses"], axis_angle_to_matrix(torch.tensor([0, math.radians(35), 0])).double()
        center = poses[:, :3, 3].mean(0)
        to_views = torch.stack([torch.eye(4).double(), make_poses(rotation, center - rotation @ center)])
        depth = torch.stack(
            [render_depth([mesh] * len(poses), view @ poses, sample.sensor, (480, 640)) for view in to_views]
        )
        depth += 0.003 * mesh.radius * torch.randn_like(depth)
        results = (
            detector(depth[:1], sample.sensor),
            ftorch.detect_multiview(detector, depth, sample.sensor, to_views.inverse()),
        )
        counts += torch.tensor(
            [len(poses), *((compute_errors(detector, found, poses).amin(0) >= MAX_ERROR).sum() for found in results)]
        )
    yield f"of {counts[0]} parts, one view misses {counts[1]} and two miss {counts[2]}"


def measure_instances(cases: list[tuple[Mesh, RangeDetector]]) -> Iterator[str]:
    mesh, detector = cases[0]
    for side in (6, 12):
        offsets = torch.cartesian_prod(*[torch.arange(side) - (side - 1) / 2] * 2) * 2 * mesh.radius
        rotations = make_view_rotations(*(torch.rand(3, side**2) * math.tau))
        poses = make_poses(rotations, torch.nn.functional.pad(offsets, (0, 1), value=30 * mesh.radius))
        sensor = ftorch.PinholeSensor(1000, 1000, 35 * side, 35 * side)
        detections = detector(render_depth([mesh] * len(poses), poses, sensor, (70 * side, 70 * side))[None], sensor)
        count, peak = (
            (compute_errors(detector, detections, poses).amin(0) < MAX_ERROR).sum(),
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        yield f"{count} of {len(poses)} instances found; the process's peak memory is {peak / 2**20:.2f} GB"


def measure_refinement(data: Path) -> Iterator[str]:
    for name in ("driller", "lm_ape"):
        root = data / "bop" / name
        detector, converged = (
            RangeDetector(ftorch.render_templates(load_meshes(list(root.glob("models/*.ply")), units="mm"))),
            [],
        )
        for sample in open_dataset(root):
            axes, directions = torch.nn.functional.normalize(torch.randn(2, 10, 3), dim=2)
            poses = (
                sample.target["poses"]
                @ make_poses(axis_angle_to_matrix(axes * math.radians(20)), directions * 0.025).double()
            )
            zeros = torch.zeros(10, dtype=torch.long)
            refined = detector.refine(sample.depth[None], sample.sensor, poses=poses, labels=zeros, batch=zeros)
            converged.append(compute_errors(detector, refined, sample.target["poses"])[:-1, 0] < MAX_ERROR)
        yield f"{name}: {torch.cat(converged).float().mean():.1%} converge from 20 degrees and 25 mm"


MEASUREMENTS = {
    "occlusion": measure_occlusion,
    "size": measure_size_errors,
    "views": measure_two_views,
    "instances": measure_instances,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="adds the refinement of given poses in real frames")
    parser.add_argument("--parts", nargs="*", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    meshes = [make_random_shape(SHAPE_SEED, family=family) for family in FAMILIES if arguments.parts]
    cases = [(mesh, RangeDetector(ftorch.render_templates([mesh]))) for mesh in meshes]
    for lines in [
        *(MEASUREMENTS[part](cases) for part in arguments.parts),
        *([measure_refinement(arguments.data)] if arguments.data else []),
    ]:
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
