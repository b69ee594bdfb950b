"""The README, the docs and the notebooks work as written."""

import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

import ftorch
from ftorch.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_sources(sources, name):
    assert sources
    namespace = {"__name__": "example"}
    for source in sources:
        exec(compile(source, name, "exec"), namespace)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page):
    run_sources(find_code_blocks(page, "python"), page.name)


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    run_sources(["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"], notebook.name)


def test_readme_commands(capsys):
    lines = [line for block in find_code_blocks(ROOT / "README.md", "sh") for line in block.splitlines()]
    for line in ["ftorch demo", *(line for line in lines if line.startswith("ftorch "))]:
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    assert float(re.search(r"^ap +(\S+)", capsys.readouterr().out, re.MULTILINE)[1]) > 0.7
    assert Path("out/demo/detections.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_dotted_names_resolve_after_a_bare_import():
    """The script drops every submodule that an earlier name has loaded, since importing one makes it an attribute."""
    texts = [path.read_text(encoding="utf-8") for path in PAGES]
    names = {name for text in texts for name in re.findall(r"(?<![\w/.])(?<!from )(?<!-m )ftorch(?:\.\w+)+", text)}
    assert {"ftorch.draw.pursuit.draw_pursuit", "ftorch.shapes.Energy"} <= names
    script = """if True:
        import sys, ftorch
        for name in sys.argv[1:]:
            for package in [module for key, module in sys.modules.items() if key.partition(".")[0] == "ftorch"]:
                if "__getattr__" in vars(package):
                    for key in [key for key, value in vars(package).items() if type(value) is type(sys)]:
                        delattr(package, key)
            eval(name)
    """
    process = subprocess.run([sys.executable, "-c", script, *sorted(names)], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]


def test_the_site_documents_every_public_name(tmp_path):
    pytest.importorskip("zensical")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copytree(ROOT / "ftorch", tmp_path / "ftorch", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    subprocess.run([sys.executable, "-m", "zensical", "build"], check=True)
    html = "".join(path.read_text(encoding="utf-8") for path in tmp_path.glob("build/site/api/*.html"))
    documented = set(re.findall(r'<h\d id="ftorch[\w.]*\.(\w+)"', html))
    exports = [getattr(ftorch, name) for name in ftorch.__all__]
    packages = [ftorch, *filter(inspect.ismodule, exports)]
    expected = {name for package in packages for name in package.__all__ if callable(getattr(package, name))}
    assert (expected | {"Energy", "Atoms", "draw_pursuit", "project_cloud"}) - documented == set()
