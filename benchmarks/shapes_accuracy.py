"""The shape search's accuracy in synthetic clutter and, with --data, in LM-O photos and HIT-UAV thermal images."""

import json
import time
from collections import defaultdict
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from torchvision.ops import box_iou

import ftorch
from benchmarks.harness import parse_arguments
from benchmarks.shapes_peers import make_peers
from ftorch.geometry.poses import compute_rotation_angle, make_view_rotations
from ftorch.io import read_photo
from ftorch.shapes.search import DEFAULT_MIN_SCORE
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.vehicles import vehicle
from ftorch.training.shapes.mining import TRUE_MATCH_IOU, compute_mask_ious
from ftorch.training.shapes.scenes import generate_scenes, make_training_mesh

SCENE_SIZES, PHOTO_SIZES, THERMAL_SIZES = (40, 64), (44, 210), (32, 150)
MIN_VISIBLE_FRACTION, MIN_BOX_IOU = 0.8, 0.5
HELD_OUT_SEED = 1  # the shipped verifier saw only seed 0


def render_scene(caster, rng, *, occluded_fraction=0.0, image_size=(160, 240)):
    """A noisy, cluttered image of a mesh in a pose between the `paper` views, and the mesh's mask."""
    height, width = image_size
    image = 0.5 + 0.08 * cv2.resize(rng.normal(size=(height // 16, width // 16)), (width, height), interpolation=2)
    for _ in range(height * width // 800):
        corners = rng.uniform(0, (width, height)) + rng.normal(0, 9, (rng.integers(3, 7), 2))
        cv2.fillConvexPoly(image, cv2.convexHull(corners.astype(np.int32)), rng.uniform(0.25, 0.75))
    rotation = make_view_rotations(*torch.tensor(rng.uniform((0, 0, -4), (360, 16, 4))).float().deg2rad())
    projected = torch.from_numpy(caster.mesh.vertices) @ rotation[:2].T
    pixel_size = float((projected.amax(0) - projected.amin(0)).max()) / rng.uniform(*SCENE_SIZES)
    center = torch.tensor(rng.uniform(42, (width - 42, height - 42))).float()
    grid = torch.stack(torch.meshgrid(torch.arange(2 * width), torch.arange(2 * height), indexing="xy"), -1) / 2 - 0.25
    origins = (grid - center) * pixel_size @ rotation[:2] - 2 * caster.mesh.radius * rotation[2]
    coverage = (caster.faces(origins, rotation[2]) >= 0).float().view(height, 2, width, 2).mean((1, 3)).numpy()
    image += coverage * (0.5 + rng.choice([-1, 1]) * rng.uniform(0.2, 0.35) - image)
    if occluded_fraction:  # a disk about one point of the outline, which contains that fraction of the outline
        contours, _ = cv2.findContours(np.uint8(coverage >= 0.5), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        outline = np.concatenate(contours)
        disk_center = rng.choice(outline)[0]
        radius = np.quantile(np.linalg.norm(outline[:, 0] - disk_center, axis=1), occluded_fraction)
        cv2.circle(image, disk_center.tolist(), round(radius), rng.uniform(0.25, 0.75), -1)
    image = cv2.GaussianBlur(image, (0, 0), 0.6) + rng.normal(0, 0.03, image_size)
    return torch.from_numpy(image).float()[None], torch.from_numpy(coverage >= 0.5)


def evaluate_methods(device, scene_count, methods=("beam", "exhaustive", "paper"), seed=1000):
    """How often the best match of each method has a mask IoU above 0.75."""
    mesh = vehicle("tank")
    model, caster = ftorch.ShapeModel.from_bank(ftorch.render_templates([mesh], views="paper")), RayCaster(mesh)
    for fraction in (0.0, 0.3):
        rngs = [np.random.default_rng(seed + index) for index in range(scene_count)]
        scenes = [render_scene(caster, rng, occluded_fraction=fraction) for rng in rngs]
        images, masks = (torch.stack(column).to(device) for column in zip(*scenes, strict=True))
        for method in methods:
            matches = ftorch.ShapeSearch(model, size=SCENE_SIZES, top=1, method=method).to(device)(images)
            actual, expected = matches.masks, masks[matches.batch]
            correct = ((actual & expected).sum((1, 2)) > 0.75 * (actual | expected).sum((1, 2))).sum()
            print(f"{fraction:.0%} occluded, {method}: {correct}/{scene_count}, {matches.hypotheses:,} hypotheses")


def evaluate_calibration(device, mesh_count, scenes_per_mesh=12):
    """The fraction of true matches in each bin of probability, on held-out meshes with 0 to 2 instances in a scene."""
    probabilities, is_true, empty_scene_scores = [], [], []
    for index in range(mesh_count):
        mesh = make_training_mesh(index, seed=HELD_OUT_SEED)
        model = ftorch.ShapeModel.from_bank(ftorch.render_templates([mesh], views="table"))
        search, rng = ftorch.ShapeSearch(model, min_score=0.1).to(device), np.random.default_rng([HELD_OUT_SEED, index])
        for scene in islice(generate_scenes(mesh, rng, seed=HELD_OUT_SEED, instance_range=(0, 2)), scenes_per_mesh):
            search.size = scene.size_range
            matches = search(scene.image.to(device)).to("cpu")
            probabilities.append(matches.probabilities)
            is_true.append(compute_mask_ious(matches.contours, scene.masks) >= TRUE_MATCH_IOU)
            if not len(scene.masks):
                empty_scene_scores.append(max(matches.scores.tolist(), default=0))
    probabilities, is_true = torch.cat(probabilities), torch.cat(is_true)
    for low, high in ((0.1, 0.3), (0.3, 0.6), (0.6, 0.9), (0.9, 1.0)):
        in_bin = (probabilities > low) & (probabilities <= high)
        mean, true_fraction = probabilities[in_bin].mean(), is_true[in_bin].float().mean()
        print(f"probability {low}-{high}: {in_bin.sum()} matches, mean {mean:.2f}, true {true_fraction:.2f}")
    false_count = sum(score >= DEFAULT_MIN_SCORE for score in empty_scene_scores)
    print(f"synthetic scenes without the object: a match in {false_count}/{len(empty_scene_scores)}")


def evaluate_photos(root: Path, empty_images: list[Path], device, **options):
    """Search every photo for each LM-O mesh, and also images that hold none of them."""
    best_hits, default_hits, recalled, pose_errors, false_alarms, seconds = [], [], [], [], [], []
    for path in sorted(root.glob("models/*.ply")):
        model = ftorch.ShapeModel.from_bank(ftorch.render_templates([path], units="mm", views="table"))
        search = ftorch.ShapeSearch(model, size=PHOTO_SIZES, min_score=0, **options).to(device)
        for image, sensor, box, pose, visible_fraction in read_instances(root, object_id=int(path.stem[4:])):
            start = time.process_time()
            matches = search(image[None].to(device), sensor).to("cpu")
            seconds.append(time.process_time() - start)
            is_correct = (box_iou(matches.boxes, box) >= MIN_BOX_IOU).any(1)
            default_hits += is_correct[matches.scores >= DEFAULT_MIN_SCORE].tolist()
            if visible_fraction < MIN_VISIBLE_FRACTION:
                continue
            best_hits.append(bool(is_correct[:1].any()))
            recalled.append(bool(is_correct[matches.scores >= DEFAULT_MIN_SCORE].any()))
            if best_hits[-1] and matches.scores[0] >= DEFAULT_MIN_SCORE:
                angle = compute_rotation_angle(matches.poses[0, :3, :3], pose[:, :3]).rad2deg()
                pose_errors.append([angle, (matches.poses[0, :3, 3] - pose[:, 3]).norm() / pose[:, 3].norm()])
        for image_path in empty_images:
            false_alarms.append(
                bool((search(read_photo(image_path)[None].to(device)).scores >= DEFAULT_MIN_SCORE).any())
            )
    print(f"photos: best match correct {sum(best_hits)}/{len(best_hits)}; {np.median(seconds):.2f} CPU seconds")
    print(f"photos: at the default threshold, {sum(recalled)} of {len(recalled)} objects are found")
    print(f"photos: at the default threshold, {sum(default_hits)} of {len(default_hits)} matches are correct")
    if pose_errors:
        degrees, distance_fraction = torch.tensor(pose_errors).median(0).values
        print(
            f"photos: median pose error of {len(pose_errors)}: {degrees:.1f} degrees, {distance_fraction:.1%} of range"
        )
    print(f"images without the object: a match in {sum(false_alarms)}/{len(false_alarms)}")


def evaluate_peers(root: Path):
    """How often the best match of each peer is correct in the photos, and its median time."""
    results = defaultdict(list)
    for path in sorted(root.glob("models/*.ply")):
        peers = make_peers(
            ftorch.ShapeModel.from_bank(ftorch.render_templates([path], units="mm", views="table")), PHOTO_SIZES
        )
        for image, _, box, _, visible_fraction in read_instances(root, object_id=int(path.stem[4:])):
            for name, peer in peers.items() if visible_fraction >= MIN_VISIBLE_FRACTION else ():
                start = time.process_time()
                results[name].append(
                    (bool((box_iou(peer(image), box) >= MIN_BOX_IOU).any()), time.process_time() - start)
                )
    for name, rows in results.items():
        hits, seconds = zip(*rows, strict=True)
        print(f"photos, {name}: best match correct {sum(hits)}/{len(hits)}; {np.median(seconds):.2f} CPU seconds")


def read_instances(root: Path, *, object_id: int):
    """Each BOP frame's image and sensor, and the object's `(0 or 1, 4)` box, `(3, 4)` pose and visible fraction."""
    for directory in sorted(root.glob("test/*")):
        poses, infos, cameras = (
            json.loads((directory / f"scene_{name}.json").read_text()) for name in ("gt", "gt_info", "camera")
        )
        for frame in poses:
            image, matrix = read_photo(next(directory.glob(f"gray/{int(frame):06d}.*"))), cameras[frame]["cam_K"]
            sensor = ftorch.PinholeSensor(fx=matrix[0], fy=matrix[4], cx=matrix[2], cy=matrix[5])
            box, pose, visible_fraction = torch.zeros(0, 4), None, 0
            for instance, info in zip(poses[frame], infos[frame], strict=True):
                if instance["obj_id"] == object_id:
                    x, y, width, height = info["bbox_obj"]
                    box, visible_fraction = torch.tensor([[x, y, x + width, y + height]]).float(), info["visib_fract"]
                    rotation, translation = torch.tensor(instance["cam_R_m2c"]), torch.tensor(instance["cam_t_m2c"])
                    pose = torch.cat([rotation.view(3, 3), translation[:, None] / 1000], 1)
            yield image, sensor, box, pose, visible_fraction


def evaluate_thermal(root: Path, mesh_directory: Path, device, **options):
    """AP at a box IoU of 0.5, against the axis-aligned box around each car's rotated one."""
    bank = ftorch.render_templates(sorted(mesh_directory.glob("*.ply")), units="m", views="table")
    search = ftorch.ShapeSearch(ftorch.ShapeModel.from_bank(bank), size=THERMAL_SIZES, min_score=0, **options).to(
        device
    )
    results, car_count = [], 0
    for name, objects in json.loads((root / "boxes.json").read_text()).items():
        cars = [entry for entry in objects if entry["class"] == "Car"]
        corners = [
            cv2.boxPoints(((car["cx"], car["cy"]), (car["w"], car["h"]), np.degrees(car["angle"]))) for car in cars
        ]
        boxes = torch.tensor([[*points.min(0), *points.max(0)] for points in corners]).view(-1, 4)
        matches, is_unmatched = search(read_photo(root / name)[None].to(device)).to("cpu"), torch.ones(len(cars))
        car_count += len(cars)
        for score, ious in zip(matches.scores.tolist(), box_iou(matches.boxes, boxes), strict=True):
            is_correct = bool((ious * is_unmatched >= MIN_BOX_IOU).any())
            if is_correct:
                is_unmatched[(ious * is_unmatched).argmax()] = 0
            results.append((score, is_correct))
    hits = np.array([is_correct for _, is_correct in sorted(results, reverse=True)])
    precisions = np.maximum.accumulate((hits.cumsum() / np.arange(1, len(hits) + 1))[::-1])[::-1]
    default_hits = [is_correct for score, is_correct in results if score >= DEFAULT_MIN_SCORE]
    print(f"thermal: AP {precisions[hits].sum() / car_count:.3f} and recall {hits.sum()}/{car_count}")
    print(f"thermal: at the default threshold, {sum(default_hits)} of {len(default_hits)} matches are cars")


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    evaluate_methods(args.device, 10 if args.quick else 100)
    evaluate_calibration(args.device, 2 if args.quick else 21)
    if args.data:
        evaluate_photos(args.data / "bop/lmo_photos", sorted(args.data.glob("thermal/*.jpg")), args.device)
        evaluate_peers(args.data / "bop/lmo_photos")
        evaluate_thermal(args.data / "thermal", args.data / "meshes/cars", args.device)
