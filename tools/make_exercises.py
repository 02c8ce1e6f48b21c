"""Write notebooks/exercises from notebooks/solutions, which is the one source.

In a solution,
    # BEGIN SOLUTION ... # END SOLUTION     becomes `raise NotImplementedError`
    # The bug is below.                     becomes a `raise` that the learner deletes
    verdict = labkit.check(...), an assert  becomes the bare check, so that Run All goes on
    a cell that starts with `# Solution` or `**Solution.**` is left out.
"""

import re
from pathlib import Path

import nbformat

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"
_LEFT_OUT = re.compile(r"# Solution\n|\*\*Solution\.\*\*")
_REWRITES = {
    r"^( *)# BEGIN SOLUTION\n(?:(?!.*BEGIN SOLUTION).*\n)*? *# END SOLUTION$": (
        r"\1raise NotImplementedError  # replace this line with your answer"
    ),
    r"^( *)# The bug is below\.$": r"\1raise NotImplementedError  # delete this line, run the cell, then mend the bug",
    r"^verdict = (labkit\.check\(.*\))\nassert verdict\b.*\nverdict$": r"\1",
}
_LEFT_OVER = re.compile(r"(BEGIN|END) SOLUTION|# Solution|\*\*Solution|The bug is below|assert verdict", re.IGNORECASE)


def worksheet(solution: Path) -> str:
    """The text of the learners' copy."""
    notebook = nbformat.read(solution, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if not _LEFT_OUT.match(cell.source)]
    for cell in notebook.cells:
        cell.metadata = {}
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
            for pattern, replacement in _REWRITES.items():
                cell.source = re.sub(pattern, replacement, cell.source, flags=re.MULTILINE)
        marker = _LEFT_OVER.search(cell.source)
        if marker:
            raise ValueError(f"{solution.name}: {marker[0]!r} is unpaired or misplaced in this cell:\n{cell.source}")
    return nbformat.writes(notebook) + "\n"


def make_all(notebooks: Path = NOTEBOOKS) -> list[Path]:
    folder = notebooks / "exercises"
    texts = {folder / path.name: worksheet(path) for path in sorted(notebooks.glob("solutions/*.ipynb"))}
    folder.mkdir(exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    return list(texts)


if __name__ == "__main__":
    for made in make_all():
        print(made.relative_to(NOTEBOOKS.parent))
