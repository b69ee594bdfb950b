import errno

import pytest
import torch

import ftorch
from ftorch.core.files import FORMAT_VERSION, atomic_write, load_model, save_model


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, error):
    path = tmp_path / "model.pt"
    path.write_text("old")

    def write():
        with atomic_write(path) as file:
            file.write(b"half")
            raise error

    with pytest.raises(type(error)):
        write()
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_replacing_a_file_keeps_its_mode_throughout(tmp_path):
    path = tmp_path / "results.jsonl"
    path.touch(mode=0o600)
    with atomic_write(path):
        assert [entry.stat().st_mode & 0o777 for entry in tmp_path.iterdir()] == [0o600] * 2
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("position", [0.001, 0.3, 0.6, 0.9])
def test_a_model_with_one_flipped_bit_is_refused(tmp_path, position):
    path = tmp_path / "model.pt"
    save_model(path, bank={"weights": torch.ones(100_000)})
    data = bytearray(path.read_bytes())
    data[1024 + int(position * 400_000)] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"model\.pt: damaged"):
        load_model(path)


def test_a_full_disk_is_named(detector):
    with pytest.raises(OSError, match="No space"):
        detector.save("/dev/full")


def test_model_file_is_plain_data(model_file):
    assert torch.load(model_file, weights_only=True)["ftorch_format"] == FORMAT_VERSION


def test_newer_foreign_and_damaged_files_are_refused(model_file, tmp_path):
    path = tmp_path / "other.pt"
    for content, message in [
        ({"ftorch_format": FORMAT_VERSION + 1}, "upgrade ftorch"),
        ({"ftorch_format": FORMAT_VERSION}, "no complete detector"),
        ([torch.zeros(1)], "not an ftorch model"),
        (torch.nn.Linear(1, 1), "not an ftorch model"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=f"other.pt.*{message}"):
            ftorch.RangeDetector.load(path)
    for length in (0, 3, 5000):
        path.write_bytes(model_file.read_bytes()[:length])
        with pytest.raises(ValueError, match="damaged"):
            load_model(path)
