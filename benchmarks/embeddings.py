"""What a step costs as an embedding table grows, measured on the code of lesson 09. Needs about 7 GB of memory."""

import ast
import json
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import labkit

LESSON = Path(__file__).resolve().parents[1] / "notebooks" / "09_large_embeddings.ipynb"
ROUNDS = 7
STEPS = 20  # per round
DENSE_STEPS = 2
BATCH = 512


def load_lesson() -> SimpleNamespace:
    """The lesson's imports, functions, classes and CONSTANTS, without running its experiments."""
    cells = [cell for cell in json.loads(LESSON.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    lines = [line for cell in cells for line in "".join(cell["source"]).splitlines() if not line.startswith("%")]
    definitions = [node for node in ast.parse("\n".join(lines)).body if _is_definition(node)]
    names: dict[str, Any] = {"__name__": "lesson"}
    exec(compile(ast.Module(definitions, []), "<lesson 09>", "exec"), names)
    return SimpleNamespace(**names)


def _is_definition(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]).isupper()
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


def _median_steps(lesson: SimpleNamespace, cases: list[tuple[str, int]]) -> list[float]:
    """Seconds a step for each (way, rows). The cases take turns on the same two ranks, always with fresh batches."""
    ways, train, weights, batches = lesson.WAYS, lesson.train, [], []
    for way, rows in cases:
        is_lazy = way == "shared"
        weights.append(labkit.shared_table(rows, lesson.DIM) if is_lazy else torch.zeros(lesson.DIM).expand(rows, -1))
        samples = ROUNDS * BATCH * (DENSE_STEPS if way == "dense DDP" else STEPS)
        batches.append(lesson.make_batches(labkit.tasks.ratings(users=rows, samples=samples), BATCH))

    def take_turns() -> list[float]:
        tables = [ways[way](weight) for (way, _), weight in zip(cases, weights)]
        seconds: list[list[float]] = [[] for _ in cases]
        for turn in range(ROUNDS):
            for table, own_batches, own_seconds in zip(tables, batches, seconds):
                _, log = train(table, own_batches[turn::ROUNDS])
                own_seconds += [step["seconds"] for step in log]
        return [statistics.median(own_seconds) for own_seconds in seconds]

    return labkit.run(take_turns, watch=False).values[0]


def measure() -> list[tuple[str, float, str]]:
    lesson = load_lesson()
    large, small = _median_steps(lesson, [("shared", 65_000_000), ("shared", 100_000)])
    dense, *row_wise = _median_steps(lesson, [(way, 10_000_000) for way in lesson.WAYS])
    return [
        ("Shared table: a step on 65,000,000 rows over a step on 100,000", large / small, "<= 1.5"),
        *(
            (f"10,000,000 rows: a dense DDP step over a {way} step", dense / seconds, ">= 50")
            for way, seconds in zip(list(lesson.WAYS)[1:], row_wise)
        ),
    ]


if __name__ == "__main__":
    for what, ratio, target in measure():
        print(f"{what}: {ratio:.2f} (target {target})")
