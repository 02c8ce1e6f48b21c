"""Run a lesson in a real kernel as a learner would: edit it, choose Run All, and then run cells again."""

import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

LESSONS = {path.name[:2]: path for path in sorted(Path(__file__).parents[2].glob("notebooks/[0-9][0-9]_*.ipynb"))}


def read(number):
    return nbformat.read(LESSONS[number], as_version=4)


def code_cells(lesson):
    return [cell for cell in lesson.cells if cell.cell_type == "code"]


def edited(number, **constants):
    """The lesson with other values for constants, each of which must have a line of its own in the first cell."""
    lesson = read(number)
    first = code_cells(lesson)[0]
    for name, value in constants.items():
        first.source, count = re.subn(rf"^{name} = .*$", f"{name} = {value!r}", first.source, flags=re.MULTILINE)
        assert count == 1, f"The first cell of lesson {number} sets {name} {count} times."
    return lesson


def with_task(source, **constants):
    """Lesson 12 with `source` in its your-task cell, up to the section on scripts, which makes no use of the task."""
    lesson = edited("12", **constants)
    (cell,) = [cell for cell in lesson.cells if "your-task" in cell.metadata.get("tags", [])]
    cell.source = source
    (end,) = [index for index, cell in enumerate(lesson.cells) if "## To several machines" in cell.source]
    assert not any(re.search(r"\btask\b", cell.source) for cell in lesson.cells[end:] if cell.cell_type == "code")
    del lesson.cells[end:]
    return lesson


def then_each_cell_again(lesson):
    """Last cell first, so that each meets whatever the later ones have left behind."""
    for cell in reversed(code_cells(lesson)):
        lesson.cells.append(nbformat.v4.new_code_cell(cell.source))
    return lesson


def run(lesson, folder, check=""):
    """Raises if a cell does. `check` is code to run afterwards, on the lesson's variables. Returns the text shown."""
    lesson.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(lesson, timeout=600, kernel_name="python3", resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in code_cells(lesson) for output in cell.outputs]
    return "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
