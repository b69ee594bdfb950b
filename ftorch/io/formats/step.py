"""STEP files, tessellated by OpenCASCADE through cascadio."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ftorch.core.files import PathLike
from ftorch.io.formats.parsing import import_extra

# The chord error is at most 0.5% of each edge's length, and neighboring facets differ by at most 0.3 radians.
_SCRIPT = """
import pathlib, sys, cascadio
glb = cascadio.load(sys.stdin.buffer.read(), tol_linear=0.005, tol_relative=True, tol_angular=0.3)
pathlib.Path(sys.argv[1]).write_bytes(glb)
"""


def convert_step_to_glb(path: PathLike) -> bytes:
    """The GLB of a STEP file, in meters, with its assembly's transforms and its own axes.

    OpenCASCADE runs in a subprocess: it reports the entities that it skips only on stdout, and can crash on them.
    """
    import_extra("cascadio", "step", path)
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "mesh.glb")
        command = [sys.executable, "-P", "-c", _SCRIPT, str(output)]
        process = subprocess.run(command, input=Path(path).read_bytes(), capture_output=True, check=False)
        if error := re.search(rb"ERR [^*\n]*", process.stdout):
            raise ValueError(error[0].decode(errors="replace"))
        if process.returncode or not output.stat().st_size:
            raise ValueError("OpenCASCADE cannot tessellate it")
        return output.read_bytes()
