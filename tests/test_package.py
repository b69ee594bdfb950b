import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_wheel_trains_outside_the_checkout(tmp_path, monkeypatch):
    build_wheel = pytest.importorskip("hatchling.build").build_wheel
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/ftorch/py.typed").exists()
    script = "import sys, ftorch.cli.main as cli; print(cli.__file__); sys.exit(cli.main(['fit', '--config', 'smoke']))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith(str(tmp_path / "site"))
    assert (tmp_path / "smoke.pt").exists()
