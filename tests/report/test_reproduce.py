import json
import sys

import nbformat
import pytest

from tta_core.report.reproduce import NotebookError, main, reproduce

GOOD = """# %% [markdown]
# # A title

# %%
import os, sys
from pathlib import Path

Path("python.txt").write_text(sys.executable)
folder = Path(os.environ["TTA_FIGURES"])
folder.mkdir(parents=True)
(folder / "size.md").write_text(os.environ["TTA_SIZE"])
print(Path("table.csv").resolve())
print("3.2 it/s", file=sys.stderr)
"""


def checkout(root, **notebooks):
    files = {f"notebooks/{name}.py": source for name, source in notebooks.items()}
    files |= {"figures/good/old.md": "old", "figures/gone/orphan.md": "old"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def published(root):
    paths = [*root.glob("figures/*/*"), *root.glob("notebooks/*.ipynb")]
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


def test_runs_are_repeatable_and_leave_no_orphans(tmp_path, monkeypatch):
    checkout(tmp_path, good=GOOD)
    decoy = tmp_path / "jupyter" / "kernels" / "python3" / "kernel.json"
    decoy.parent.mkdir(parents=True)
    decoy.write_text(json.dumps({"argv": ["false"], "display_name": "", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("TTA_SIZE", "small")

    reproduce(tmp_path, ["good"])
    first = published(tmp_path)
    assert set(first) == {"figures/good/size.md", "figures/gone/orphan.md", "notebooks/good.ipynb"}
    assert first["figures/good/size.md"] == "full"
    assert (tmp_path / "notebooks" / "python.txt").read_text() == sys.executable
    notebook = nbformat.reads(first["notebooks/good.ipynb"], 4)
    assert [output.text for output in notebook.cells[1].outputs] == ["./notebooks/table.csv\n"]

    reproduce(tmp_path)
    del first["figures/gone/orphan.md"]
    assert published(tmp_path) == first


def test_a_failing_cell_fails_the_command_and_loses_nothing(tmp_path, monkeypatch):
    checkout(tmp_path, good=GOOD, wrong="# %%\n1 / 0\n")
    before = published(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"(?s)wrong failed.*ZeroDivisionError"):
        main([])
    assert published(tmp_path) == before


@pytest.mark.parametrize(
    "source",
    [
        "# %%\nraise SystemExit(0)\n\n# %%\nprint(1)\n",
        '# %% tags=["skip-execution"]\nprint(1)\n',
        "# %%\nimport os\nos._exit(0)\n",
    ],
    ids=["exit", "skip", "dead kernel"],
)
def test_a_cell_that_does_not_run_is_a_failure(tmp_path, source):
    checkout(tmp_path, quiet=source)
    with pytest.raises(NotebookError, match="quiet"):
        reproduce(tmp_path)
    assert not (tmp_path / "notebooks" / "quiet.ipynb").exists()


def test_unknown_names_and_folders_are_refused(tmp_path):
    with pytest.raises(NotebookError, match="no notebooks"):
        reproduce(tmp_path)
    checkout(tmp_path, good=GOOD)
    with pytest.raises(NotebookError, match=r"unknown notebooks \['god'\].*good"):
        reproduce(tmp_path, ["god"])
