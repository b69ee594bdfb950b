import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from lightning_fabric.utilities import move_data_to_device
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from ftorch import PinholeSensor
from ftorch.io import (
    BopDataset,
    KittiDataset,
    RangeFolder,
    RangeSample,
    batch_ranges,
    collate_ranges,
    open_dataset,
    read_range,
    write_range_folder,
)
from ftorch.io.datasets.kitti import read_kitti_calibration
from tests.io.files import (
    CALIBRATION,
    CAMERA,
    CAMERA_JSON,
    LABELS,
    make_depth,
    make_depth_mm,
    make_scan,
    write_bop,
    write_cloud,
    write_image,
    write_json,
    write_kitti,
)

POSE = [[0, -1, 0, 0.1], [1, 0, 0, 0.2], [0, 0, 1, 1.0], [0, 0, 0, 1]]


@pytest.fixture
def directory(tmp_path):
    """Three images, the last of another size, and files that are not images."""
    for name, rows in (("a é.PNG", 24), ("b.png", 24), ("c.npy", 10), ("._b.png", 1)):
        write_image(tmp_path / name, make_depth_mm()[:rows])
    trimesh.creation.box().export(tmp_path / "mesh.ply")
    write_json(tmp_path / "sensor.json", CAMERA_JSON)
    records = [
        {"image": ".\\a é.PNG", "label": "te\u0302te ", "pose": POSE, "visible": fraction} for fraction in (1, 0.3)
    ]
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n\n" for record in records)
    (tmp_path / "truth.jsonl").write_text(text, "utf-8-sig", newline="\r\n")
    return tmp_path


def make_sample(scale=1, sensor=CAMERA):
    target = {"names": ["a"], "poses": torch.tensor([POSE]).double(), "visible": torch.tensor([0.75])}
    return RangeSample(make_depth() * scale, sensor, torch.eye(4).double(), "", target)


def test_a_range_folder_gives_images_and_truth(directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    data = open_dataset(directory.name)
    assert isinstance(data, RangeFolder)
    assert data.paths == [f"{directory.name}/{name}" for name in ("a é.PNG", "b.png", "c.npy")]
    first, second, _ = data
    assert (first.target["names"], first.target["ignore"].tolist()) == (["tête"] * 2, [False, True])
    assert first.target["poses"].tolist() == [POSE] * 2
    assert second.target["poses"].shape == (0, 4, 4)
    assert open_dataset(data.paths[0])[0].target["names"] == ["tête"] * 2


def test_damaged_truth_is_named_by_line_and_does_not_stop_detection(directory):
    (directory / "truth.jsonl").write_text('\n{"image": "b.png", "label": "a"}')
    assert [one.target for one in open_dataset(directory, truth=False)] == [None] * 3
    with pytest.raises(ValueError, match=r"truth\.jsonl, line 2: .*'pose' is missing"):
        open_dataset(directory)


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="holds no range files"):
        open_dataset(tmp_path)
    with pytest.raises(FileNotFoundError):
        open_dataset(tmp_path / "gone")


@pytest.mark.parametrize("part", ["", "test", "test/000003"])
def test_bop_at_any_level(tmp_path, part):
    write_bop(tmp_path, [(1, np.array(POSE)[:3, :3], [100, 200, 1000])])
    data = open_dataset(tmp_path / part)
    assert (type(data), len(data), data[1].sensor, data[1].target["names"]) == (BopDataset, 2, CAMERA, ["obj_000001"])
    assert_close(data[1].depth, make_depth(), equal_nan=True)
    assert_close(data[1].target["poses"], torch.tensor([POSE], dtype=torch.float64))
    assert data.read_models()["obj_000001"].diameter == pytest.approx(0.15)
    assert_close(read_range(data.paths[1]).depth, make_depth(), equal_nan=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_kitti_boxes_are_placed_in_the_scan(tmp_path, encoding):
    (write_kitti(tmp_path) / "label_2/000000.txt").write_text(LABELS, encoding, newline="\r\n")
    data = open_dataset(tmp_path)
    target = data[0].target
    assert isinstance(data, KittiDataset)
    assert (target["names"], target["ignore"].tolist()) == (["Car", "Van", "Car"], [False, True, True])
    assert_close(target["poses"][:, :3, 3].float(), torch.tensor([[10, 0, 0], [8.7, 5, 0], [30, -3, 0]]))
    assert_close(target["poses"][0, :3, :3].float(), torch.eye(3))
    assert target["sizes"][0].tolist() == [4, 2, 2]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_transforms_and_lightning(directory):
    data = pickle.loads(pickle.dumps(RangeFolder(directory, transform=v2.Normalize([0.0], [0.5]))))
    ((pair, single),) = DataLoader(data, batch_size=3, num_workers=1, collate_fn=collate_ranges)
    assert_close(pair.depth, (make_depth() * 2).expand(2, 1, 24, 32), equal_nan=True)
    assert (pair.sensor, pair.targets[0]["poses"].tolist(), single.paths) == (CAMERA, [POSE] * 2, data.paths[2:])
    (moved,) = move_data_to_device([pair], torch.device("meta"))
    assert (moved.depth.is_meta, moved.to_input.shape, moved.sensor) == (True, (2, 4, 4), CAMERA)


def test_batches_are_bounded_by_count_pixels_and_sensor():
    samples = [make_sample()] * 5 + [make_sample(sensor=PinholeSensor(1, 1, 0, 0))]
    assert [len(batch.paths) for batch in batch_ranges(samples, 3)] == [3, 2, 1]
    assert [len(batch.paths) for batch in batch_ranges(samples, 3, pixels=1600)] == [2, 2, 1, 1]
    assert [len(batch.paths) for batch in batch_ranges(samples, 3, pixels=1)] == [1] * 6


def test_a_stream_is_read_only_as_far_as_needed():
    stream = iter([make_sample()] * 10)
    next(batch_ranges(stream, 3))
    assert len(list(stream)) == 7


def test_a_written_folder_reads_back_with_its_farthest_range(tmp_path):
    write_range_folder(tmp_path / "out", (make_sample(scale) for scale in (1, 40)))
    near, far = open_dataset(tmp_path / "out")
    assert_close(near.depth, make_depth(), equal_nan=True)
    assert_close(far.depth, make_depth() * 40, equal_nan=True)
    assert (far.sensor, far.target["names"], far.target["visible"].tolist()) == (CAMERA, ["a"], [0.75])
    assert_close(far.target["poses"], make_sample().target["poses"])


def test_writing_replaces_only_its_own_output_and_only_when_done(tmp_path):
    write_range_folder(tmp_path, [make_sample()] * 3)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="one sensor"):
        write_range_folder(tmp_path, [make_sample(2), make_sample(sensor=PinholeSensor(1, 1, 0, 0))])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    write_range_folder(tmp_path, [make_sample()])
    assert len(open_dataset(tmp_path)) == 1
    write_json(tmp_path / "sensor.json", CAMERA_JSON)
    with pytest.raises(ValueError, match="did not write"):
        write_range_folder(tmp_path, [make_sample()])


def list_splits(dataset):
    return {Path(path).parts[-4] for path in dataset.paths}


def test_bop_never_scores_training_images_in_place_of_others(tmp_path):
    write_bop(tmp_path, [(1, np.eye(3), [0, 0, 900])])
    for split in ("train_pbr", "val"):
        shutil.copytree(tmp_path / "test", tmp_path / split)
    assert list_splits(open_dataset(tmp_path)) == {"test"}
    (tmp_path / "test/000003/scene_gt.json").unlink()
    assert list_splits(open_dataset(tmp_path)) == {"val"}
    assert list_splits(open_dataset(tmp_path, truth=False)) == {"test"}
    shutil.rmtree(tmp_path / "val")
    shutil.rmtree(tmp_path / "test/000003/depth")
    with pytest.raises(ValueError, match="holds no range files"):
        open_dataset(tmp_path)


def test_bop_takes_one_of_several_splits(tmp_path):
    write_bop(tmp_path, [])
    shutil.copytree((tmp_path / "test").rename(tmp_path / "test_kinect"), tmp_path / "test_canon")
    with pytest.raises(ValueError, match=r"several splits \(test_canon, test_kinect\)"):
        open_dataset(tmp_path)
    (tmp_path / "test_canon").rename(tmp_path / "test_primesense")
    assert list_splits(open_dataset(tmp_path)) == {"test_primesense"}


def test_bop_with_sensor_suffixes_and_cad_models(tmp_path):
    scene = write_bop(tmp_path, [(1, np.eye(3), [0, 0, 900])]) / "test/000003"
    (tmp_path / "models").rename(tmp_path / "models_cad")
    for path in list(scene.iterdir()):
        path.rename(path.with_stem(f"{path.stem}_photoneo"))
    shutil.copytree(scene / "depth_photoneo", scene / "depth_cam1")
    shutil.copy(scene / "scene_camera_photoneo.json", scene / "scene_camera_cam1.json")
    dataset = open_dataset(tmp_path)
    assert (len(dataset), dataset[0].sensor, dataset[0].target["names"]) == (2, CAMERA, ["obj_000001"])
    other = open_dataset(scene / "depth_cam1")
    assert (other[0].target, list(other.read_models())) == (None, ["obj_000001"])


def test_bop_targets_select_images_and_instances(tmp_path):
    write_bop(tmp_path, [(object_id, np.eye(3), [0, 0, 900]) for object_id in (1, 1, 2)])
    write_json(tmp_path / "test/000003/scene_gt_info.json", {"7": [{"visib_fract": f} for f in (0.05, 0.8, 1)]})
    write_json(tmp_path / "test_targets_bop19.json", [{"scene_id": 3, "im_id": 7, "obj_id": 1, "inst_count": 1}])
    (sample,) = open_dataset(tmp_path / "test")
    assert (Path(sample.path).name, sample.target["ignore"].tolist()) == ("000007.png", [True, False, True])
    assert len(open_dataset(tmp_path, truth=False)) == 2


def test_kitti_tracking_has_the_boxes_of_the_object_layout(tmp_path):
    expected = open_dataset(write_kitti(tmp_path / "object"))[0].target
    split = tmp_path / "tracking/training"
    write_cloud(split / "velodyne/0004/000002.bin", make_scan(columns=720))
    labels = "".join(f"{frame} 5 {line}\n" for frame in (1, 2) for line in LABELS.splitlines())
    calibration = CALIBRATION.replace("R0_rect:", "R_rect").replace("Tr_velo_to_cam:", "Tr_velo_cam")
    for name, text in (("label_02", labels), ("calib", calibration)):
        (split / name).mkdir()
        (split / name / "0004.txt").write_text(text)
    for root in (split.parent, split, split / "velodyne/0004"):
        (sample,) = open_dataset(root)
        assert sample.target["names"] == expected["names"]
        assert_close(sample.target["poses"], expected["poses"])


@pytest.mark.parametrize(
    ("scan", "calibration"),
    [
        ("dataset/sequences/00/velodyne/0.bin", {"dataset/sequences/00/calib.txt": "Tr: 0 -1 0 0 0 0 -1 0 1 0 0 -0.5"}),
        (
            "2011_09_26/2011_09_26_drive_0001_sync/velodyne_points/data/0.bin",
            {
                "2011_09_26/calib_velo_to_cam.txt": "calib_time: 15-Mar-2012\nR: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 -0.5",
                "2011_09_26/calib_cam_to_cam.txt": "R_rect_00: 1 0 0 0 1 0 0 0 1",
            },
        ),
    ],
)
def test_kitti_odometry_and_raw_at_any_level(tmp_path, scan, calibration):
    path = write_cloud(tmp_path / scan, make_scan())
    for name, text in calibration.items():
        (tmp_path / name).write_text(text)
    for parent in Path(scan).parents:
        assert open_dataset(tmp_path / parent).paths == [str(path)]
    assert read_kitti_calibration(path).scan_to_camera[:3].tolist() == [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, -0.5]]
