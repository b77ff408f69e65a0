"""The committed .ipynb files and figures/ are what the .py sources produce."""

import base64
from pathlib import Path

import jupytext
import nbformat
import pytest

from tta_core.report.reproduce import find, ran_cleanly

ROOT = Path(__file__).parents[2]
NAMES = find(ROOT)


def executed(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)


@pytest.mark.parametrize("name", NAMES)
def test_the_pair_has_the_same_cells(name):
    def cells(notebook):
        return [(c.cell_type, c.source, c.metadata.get("tags")) for c in notebook.cells]

    source = jupytext.read(ROOT / "notebooks" / f"{name}.py")
    assert cells(executed(name)) == cells(source), "run `make reproduce`"


@pytest.mark.parametrize("name", NAMES)
def test_every_code_cell_ran_in_order(name):
    code = [cell for cell in executed(name).cells if cell.cell_type == "code"]
    assert all(map(ran_cleanly, code))
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))


@pytest.mark.parametrize("name", NAMES)
def test_the_saved_figures_are_the_ones_shown(name):
    outputs = [
        out.get("data", {}) for cell in executed(name).cells for out in cell.get("outputs", [])
    ]
    shown = [base64.b64decode(data["image/png"]) for data in outputs if "image/png" in data]
    shown += [data["text/markdown"].encode() for data in outputs if "text/markdown" in data]
    saved = [path.read_bytes() for path in (ROOT / "figures" / name).iterdir()]
    assert sorted(saved) == sorted(shown)


def test_nothing_is_orphaned():
    folder, figures = ROOT / "notebooks", ROOT / "figures"
    pairs = {path for path in folder.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts}
    assert pairs == {folder / f"{name}.ipynb" for name in NAMES}
    assert {path.parent for path in figures.rglob("*.*")} == {figures / name for name in NAMES}
