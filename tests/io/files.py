"""Small files of every kind, written by libraries other than the readers'."""

import json
import struct

import cv2
import numpy as np
import pytest
import torch
import trimesh
from pypcd4 import Encoding, PointCloud

from ftorch import PinholeSensor

CAMERA = PinholeSensor(fx=60, fy=62, cx=15.5, cy=11.25)
CAMERA_JSON = {"kind": "pinhole", "fx": 60, "fy": 62, "cx": 15.5, "cy": 11.25, "meters_per_unit": 0.001}
IMAGE_SUFFIXES = [".png", ".tif", ".pgm", ".pfm", ".exr", ".npy", ".npz"]
CLOUD_SUFFIXES = [".bin", ".pcd", ".ply", ".las", ".laz", ".npy"]


def make_depth_mm():
    depth = np.random.default_rng(0).integers(900, 1500, (24, 32)).astype(np.uint16)
    depth[3:6, 4:9] = 0
    return depth


def make_depth():
    return torch.from_numpy(np.where(make_depth_mm() > 0, make_depth_mm() / 1000, np.nan)).float()[None]


def make_scan(elevations_deg=range(-15, 16, 2), columns=360, radius=10.0):
    """A z-up scan from inside an upright cylinder, as `(beams, columns, 3)`."""
    elevation, azimuth = np.meshgrid(
        np.radians(elevations_deg), np.arange(columns) * 2 * np.pi / columns, indexing="ij"
    )
    return radius * np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], -1)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def write_image(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    match suffix := path.suffix.lower():
        case ".exr":
            OpenEXR = pytest.importorskip("OpenEXR")
            OpenEXR.File({"type": OpenEXR.scanlineimage}, {"Z": values.astype(np.float32)}).write(str(path))
        case ".npy" | ".npz":
            with path.open("wb") as file:
                np.save(file, values) if suffix == ".npy" else np.savez(file, data=values, K=np.eye(3), note="text")
        case _:
            path.write_bytes(cv2.imencode(suffix, values.astype(np.float32) if suffix == ".pfm" else values)[1])
    return path


def write_cloud(path, points, encoding=Encoding.BINARY_COMPRESSED):
    path.parent.mkdir(parents=True, exist_ok=True)
    flat = points.reshape(-1, 3)
    match path.suffix.lower():
        case ".bin":
            np.pad(flat, [(0, 0), (0, 1)]).astype("<f4").tofile(path)
        case ".pcd":
            cloud = PointCloud.from_xyz_points(flat)
            if points.ndim == 3:
                cloud.metadata.height, cloud.metadata.width = points.shape[:2]
            cloud.save(path, encoding)
        case ".ply":
            path.write_bytes(trimesh.PointCloud(flat).export(file_type="ply"))
        case ".las" | ".laz":
            cloud = pytest.importorskip("laspy").create()
            cloud.header.scales, cloud.header.offsets = [1e-4] * 3, flat.mean(0).round()
            cloud.x, cloud.y, cloud.z = flat.T
            cloud.write(path)
        case _:
            write_image(path, points)
    return path


def write_bop(root, objects, *, symmetric=False):
    """Two frames that each show `objects`, a list of (number, rotation, translation in mm)."""
    scene = root / "test/000003"
    camera = {"cam_K": [60, 0, 15.5, 0, 62, 11.25, 0, 0, 1], "depth_scale": 0.5}
    truth = [{"obj_id": n, "cam_R_m2c": np.ravel(r).tolist(), "cam_t_m2c": t} for n, r, t in objects]
    for frame in (0, 7):
        write_image(scene / f"depth/{frame:06d}.png", make_depth_mm() * 2)
    write_json(scene / "scene_camera.json", {"0": camera, "7": camera})
    write_json(scene / "scene_gt.json", {"0": truth, "7": truth})
    facts = {"diameter": 150.0} | ({"symmetries_discrete": []} if symmetric else {})
    write_json(root / "models/models_info.json", {"1": facts})
    trimesh.creation.box([100, 100, 50]).export(root / "models/obj_000001.ply")
    return root


CALIBRATION = "P0: 1 0 0 0 0 1 0 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 -0.5\n"
LABELS = """\
Car 0.00 0 0 0 0 0 0 2 2 4 0 1 9.5 -1.5707963
Van 0.00 0 0 0 0 0 0 2 2 4 -5 1 8.2 0
Car 0.00 0 0 0 0 0 0 2 2 4 3 1 29.5 0
Pedestrian 0.00 0 0 0 0 0 0 2 1 1 3 1 5 0
DontCare -1 -1 -10 0 0 0 0 -1 -1 -1 -1000 -1000 -1000 -10
"""


def write_kitti(root):
    """One scan, with a car at (10, 0), a van at (8.7, 5), and a car at (30, -3) that has no points."""
    write_cloud(root / "velodyne/000000.bin", make_scan(columns=720))
    for directory, text in (("calib", CALIBRATION), ("label_2", LABELS)):
        (root / directory).mkdir()
        (root / directory / "000000.txt").write_text(text)
    return root


def write_ply(path, elements, encoding="binary_little_endian", notes=()):
    """`elements` maps each name to its property declarations, such as "float x", and its rows."""
    header, body = ["ply", f"format {encoding} 1.0", *notes], b""
    codes = {"uchar": "B", "int": "i", "float": "f", "double": "d"}
    for name, (properties, rows) in elements.items():
        header += [f"element {name} {len(rows)}", *(f"property {declaration}" for declaration in properties)]
        for row in rows:
            fields = []
            for (*types, _), value in zip(map(str.split, properties), row, strict=True):
                items = [(types[1], len(value)), *((types[2], item) for item in value)] if types[1:] else None
                fields += items or [(types[0], value)]
            layout = (">" if "big" in encoding else "<") + "".join(codes[kind] for kind, _ in fields)
            values = [value for _, value in fields]
            body += f"{' '.join(map(str, values))}\n".encode() if encoding == "ascii" else struct.pack(layout, *values)
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + body)
    return path


def write_step_cylinder(path, *, radius, height, prefix):
    """A solid cylinder on the z axis, in meters with an SI `prefix` such as ".MILLI."."""
    entities = f"""
        APPLICATION_CONTEXT('automotive_design'); PRODUCT_CONTEXT('',#1,'mechanical'); PRODUCT('a','a','',(#2));
        PRODUCT_DEFINITION_FORMATION('','',#3); PRODUCT_DEFINITION_CONTEXT('part definition',#1,'design');
        PRODUCT_DEFINITION('design','',#4,#5); PRODUCT_DEFINITION_SHAPE('','',#6);
        (LENGTH_UNIT() NAMED_UNIT(*) SI_UNIT({prefix},.METRE.)); (NAMED_UNIT(*) PLANE_ANGLE_UNIT() SI_UNIT($,.RADIAN.));
        (GEOMETRIC_REPRESENTATION_CONTEXT(3) GLOBAL_UNIT_ASSIGNED_CONTEXT((#8,#9)) REPRESENTATION_CONTEXT('',''));
        DIRECTION('',(0.,0.,1.)); DIRECTION('',(1.,0.,0.));
        CARTESIAN_POINT('',(0.,0.,0.)); CARTESIAN_POINT('',(0.,0.,{height:f}));
        CARTESIAN_POINT('',({radius:f},0.,0.)); CARTESIAN_POINT('',({radius:f},0.,{height:f}));
        AXIS2_PLACEMENT_3D('',#13,#11,#12); AXIS2_PLACEMENT_3D('',#14,#11,#12);
        VERTEX_POINT('',#15); VERTEX_POINT('',#16); CIRCLE('',#17,{radius:f}); CIRCLE('',#18,{radius:f});
        EDGE_CURVE('',#19,#19,#21,.T.); EDGE_CURVE('',#20,#20,#22,.T.);
        ORIENTED_EDGE('',*,*,#23,.T.); ORIENTED_EDGE('',*,*,#24,.T.); EDGE_LOOP('',(#25)); EDGE_LOOP('',(#26));
        FACE_BOUND('',#27,.F.); FACE_BOUND('',#28,.T.); FACE_BOUND('',#27,.T.); FACE_BOUND('',#28,.F.);
        PLANE('',#17); PLANE('',#18); CYLINDRICAL_SURFACE('',#17,{radius:f});
        ADVANCED_FACE('',(#29),#33,.F.); ADVANCED_FACE('',(#30),#34,.T.); ADVANCED_FACE('',(#31,#32),#35,.T.);
        CLOSED_SHELL('',(#36,#37,#38)); MANIFOLD_SOLID_BREP('',#39);
        ADVANCED_BREP_SHAPE_REPRESENTATION('',(#40),#10); SHAPE_DEFINITION_REPRESENTATION(#7,#41)"""
    data = "".join(f"#{number}={entity.strip()};\n" for number, entity in enumerate(entities.split(";"), 1))
    header = "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    path.write_text(f"ISO-10303-21;\nHEADER;\n{header}\nENDSEC;\nDATA;\n{data}ENDSEC;\nEND-ISO-10303-21;\n")
    return path
