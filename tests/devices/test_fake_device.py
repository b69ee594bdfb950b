import os
import subprocess
import sys
from pathlib import Path

from ftorch.io import write_range_folder


def test_results_on_a_fake_device_equal_those_on_the_cpu(model_file, scenes, tmp_path):
    """Without a GPU, nothing else takes the CUDA branches or detects a tensor that is left on the CPU."""
    write_range_folder(tmp_path / "scenes", scenes[:3])
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.devices.device_smoke", model_file, "scenes"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
