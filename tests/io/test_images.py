import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from torch.testing import assert_close

from ftorch.io import read_photo
from tests.io.files import write_image


def make_pixels(channels, dtype=np.uint8):
    return np.random.default_rng(1).integers(0, np.iinfo(dtype).max, (5, 7, channels), dtype)


def to_channels(values):
    return torch.from_numpy(values / np.iinfo(values.dtype).max).float().permute(2, 0, 1)


def insert_chunk(png, kind, body):
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return png[:33] + chunk + png[33:]


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits_are_kept_in_rgb_order(tmp_path, suffix, channels):
    values = make_pixels(channels, np.uint16)
    path = write_image(tmp_path / f"é b{suffix}", values[..., [2, 1, 0, 3][:channels]] if channels > 1 else values)
    assert_close(read_photo(path, alpha=channels == 4), to_channels(values), atol=1e-7, rtol=0)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_alpha_comes_last_and_only_on_request(tmp_path, suffix, channels):
    values, path = make_pixels(channels), tmp_path / f"a{suffix}"
    Image.fromarray(values.squeeze()).save(path)
    colors = to_channels(values)[: 1 if channels < 3 else 3]
    opacity = to_channels(values)[-1:] if channels in (2, 4) else torch.ones(1, 5, 7)
    assert_close(read_photo(path), colors)
    assert_close(read_photo(path, alpha=True), torch.cat([colors, opacity]))


def test_a_palette_gives_its_colors_and_transparency(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([255, 0, 0, 0, 0, 255])
    image.save(tmp_path / "a.png", transparency=1)
    assert read_photo(tmp_path / "a.png", alpha=True)[:, 0].T.tolist() == [[1, 0, 0, 1], [0, 0, 1, 0]]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_turns_a_photo_upright(tmp_path, suffix):
    values, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    values[:8, :8], exif[274] = 255, 6
    Image.fromarray(values).save(tmp_path / f"a{suffix}", exif=exif, lossless=True)
    assert_close(
        read_photo(tmp_path / f"a{suffix}")[:1], to_channels(np.rot90(values, -1)[..., None]), atol=0.02, rtol=0
    )


def test_deep_color_png_is_turned_and_its_profile_is_silent(tmp_path, capfd):
    values, exif = make_pixels(3, np.uint16), Image.Exif()
    exif[274] = 8
    png = insert_chunk(cv2.imencode(".png", values[..., ::-1])[1].tobytes(), b"eXIf", exif.tobytes()[6:])
    (tmp_path / "a.png").write_bytes(insert_chunk(png, b"iCCP", b"bad\0\0" + zlib.compress(b"profile")))
    assert_close(read_photo(tmp_path / "a.png"), to_channels(np.rot90(values)))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("stored", "expected"), [([0.25, 0.5, np.nan], [0.25, 0.5, 0]), ([290, 300, 310], [0, 0.5, 1]), ([7, 7], [1, 1])]
)
def test_floats_are_stretched_only_if_they_must_be(tmp_path, stored, expected):
    assert read_photo(write_image(tmp_path / "a.tif", np.float32([stored]))).flatten().tolist() == expected


@pytest.mark.parametrize(
    "data",
    [
        b"P5 # note\n2 1\n4095\n\x0f\xff\x03\x33",
        b"P2 2 1 4095\n4095 819\n",
        b"P5 2 1 15\n\x0f\x03",
        b"P2 2 1 15\n15 3\n",
    ],
)
def test_pgm_is_divided_by_its_own_white(tmp_path, data):
    (tmp_path / "a.pgm").write_bytes(data)
    assert_close(read_photo(tmp_path / "a.pgm"), torch.tensor([[[1, 0.2]]]))


def test_deep_gray_png_with_alpha(tmp_path):
    values = make_pixels(2, np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    with (tmp_path / "a.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        header = struct.pack(">2I5B", 7, 5, 16, 4, 0, 0, 0)
        for kind, body in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
            PngImagePlugin.putchunk(file, kind, body)
    assert_close(read_photo(tmp_path / "a.png", alpha=True), to_channels(values), atol=1e-7, rtol=0)


def test_a_truncated_jpeg_is_refused(tmp_path):
    path = write_image(tmp_path / "a.jpg", np.tile(make_pixels(3), (20, 20, 1)))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(ValueError, match=r"a\.jpg: damaged"):
        read_photo(path)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    png = cv2.imencode(".png", make_pixels(1))[1].tobytes()
    header = struct.pack(">II", 30000, 30000) + png[24:29]
    tiff = b"II*\0" + struct.pack("<IH", 8, 2) + b"".join(struct.pack("<HHII", t, 4, 1, 30000) for t in (256, 257))
    for data in (
        png[:16] + header + struct.pack(">I", zlib.crc32(b"IHDR" + header)) + png[33:],
        tiff + bytes(4),
        b"Pf\n30000 30000\n-1\n",
    ):
        (tmp_path / "big").write_bytes(data)
        with pytest.raises(ValueError, match="900,000,000 pixels is more than the limit"):
            read_photo(tmp_path / "big")
