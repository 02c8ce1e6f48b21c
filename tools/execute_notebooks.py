"""Run notebooks from top to bottom, and save them with outputs that read well on GitHub.

A cell with the tag `save-without-output` is saved as if it had not run, since each reader gets an output of their own.
"""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def is_worth_saving(output: nbformat.NotebookNode) -> bool:
    """A saved widget shows only an error, and a progress bar that has been cleared shows nothing."""
    if output.output_type == "stream":
        return bool(output.text.strip())
    return output.output_type == "error" or (WIDGET_VIEW not in output.data and any(output.data.values()))


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        timeout=300,
        kernel_name="python3",
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    )
    client.execute()
    for cell in notebook.cells:
        if "save-without-output" in cell.metadata.get("tags", []):
            cell.outputs = []
            cell.execution_count = None
        elif cell.cell_type == "code":
            cell.outputs = list(filter(is_worth_saving, cell.outputs))
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        started = time.monotonic()
        execute(Path(name))
        print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
