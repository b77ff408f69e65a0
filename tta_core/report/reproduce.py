"""Execute the notebooks, then rewrite their .ipynb files and figures/.

    python -m tta_core.report.reproduce [NAME ...]

Everything is made under build/ first, so a failure leaves the committed files as they were.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

CELL_SECONDS = 1200
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


class NotebookError(Exception):
    """A notebook is unknown, or did not run to its end."""


def find(root: Path) -> list[str]:
    """The notebooks of a checkout: their paths under notebooks/, without the suffix."""
    folder = root / "notebooks"
    names = (path.relative_to(folder).with_suffix("") for path in folder.rglob("*.py"))
    return sorted(name.as_posix() for name in names if ".ipynb_checkpoints" not in name.parts)


def reproduce(root: Path, names: Sequence[str] = ()) -> None:
    """Run the named notebooks (all by default), and publish their outputs if every one succeeds."""
    root = root.resolve()
    known = find(root)
    if not known:
        raise NotebookError(f"no notebooks in {root / 'notebooks'}; run this in a checkout")
    if unknown := sorted(set(names) - set(known)):
        raise NotebookError(f"unknown notebooks {unknown}; choose from {known}")
    chosen = [name for name in known if name in names or not names]
    finished = {}
    for name in chosen:
        print(f"Running {name}", flush=True)
        finished[name] = _tidy(_execute(root, name), root)
    _publish(root, finished, everything=not names)


def _staged_figures(root: Path, name: str) -> Path:
    return root / "build" / "figures" / name


def _kernel_manager(figures: Path) -> type[AsyncKernelManager]:
    """Starts this very interpreter, whatever the machine has registered as "python3"."""

    class OwnKernel(AsyncKernelManager):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self.transport_encryption = "auto"

        @property
        def kernel_spec(self) -> KernelSpec:
            env = {"TTA_FIGURES": str(figures), "TTA_SIZE": "full"}
            return KernelSpec(**get_kernel_dict(), env=env)

    return OwnKernel


def _execute(root: Path, name: str) -> NotebookNode:
    source = root / "notebooks" / f"{name}.py"
    executed = root / "build" / "notebooks" / f"{name}.ipynb"
    executed.parent.mkdir(parents=True, exist_ok=True)
    figures = _staged_figures(root, name)
    if figures.exists():
        shutil.rmtree(figures)
    notebook = jupytext.read(source, fmt="py:percent")
    notebook.metadata = nbformat.from_dict(METADATA)
    try:
        notebook = papermill.execute_notebook(
            notebook,
            executed,
            cwd=source.parent,  # as in JupyterLab and nbval
            kernel_manager_class=_kernel_manager(figures),
            execution_timeout=CELL_SECONDS,
            coalesce_streams=True,
            shutdown_kernel="immediate",
            progress_bar=False,
            stderr_file=sys.stderr,
        )
    except (papermill.PapermillExecutionError, CellTimeoutError, DeadKernelError) as error:
        raise NotebookError(f"{name} failed; see {executed}\n{error}") from error
    # papermill accepts sys.exit(0), skipped cells and cells tagged as allowed to raise.
    for number, cell in enumerate(notebook.cells, start=1):
        if cell.cell_type == "code" and cell.source.strip() and not ran_cleanly(cell):
            raise NotebookError(f"cell {number} of {name} did not run to its end; see {executed}")
    return notebook


def ran_cleanly(cell: NotebookNode) -> bool:
    """Whether a code cell was executed and raised nothing."""
    raised = any(output.output_type == "error" for output in cell.outputs)
    return cell.execution_count is not None and not raised


def _tidy(notebook: NotebookNode, root: Path) -> NotebookNode:
    """Remove what differs between two equal runs: cell ids, timings and this machine's paths."""
    notebook.metadata = nbformat.from_dict(METADATA)
    places = {str(Path(sys.prefix)): "<environment>", str(root): ".", str(Path.home()): "~"}
    for number, cell in enumerate(notebook.cells, start=1):
        cell.id = f"cell-{number}"
        cell.metadata = {"tags": tags} if (tags := cell.metadata.get("tags")) else {}
        if cell.cell_type != "code":
            continue
        # Progress bars and warnings went to the terminal as the cell ran.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            fields = output.get("data", output)
            for key in [key for key in fields if key.startswith("text")]:
                for place, label in places.items():
                    fields[key] = fields[key].replace(f"{place}/", f"{label}/")
    return notebook


def _publish(root: Path, notebooks: dict[str, NotebookNode], *, everything: bool) -> None:
    figures = root / "figures"
    for folder in [figures] if everything else [figures / name for name in notebooks]:
        if folder.exists():
            shutil.rmtree(folder)
    for name, notebook in notebooks.items():
        if (staged := _staged_figures(root, name)).exists():
            shutil.copytree(staged, figures / name)
        nbformat.write(notebook, root / "notebooks" / f"{name}.ipynb")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Execute the notebooks and rewrite figures/.")
    parser.add_argument("names", nargs="*", help="such as 01_what_to_adapt; all by default")
    try:
        reproduce(Path.cwd(), parser.parse_args(arguments).names)
    except NotebookError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
