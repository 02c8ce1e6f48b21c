"""Every lesson with other constants, and then each of its cells again. Slow: `make test-lessons` runs it by path."""

import pytest
from lessons import tasks
from lessons.running import LESSONS, edited, run, then_each_cell_again, with_task

EDITS = [
    ("00", {"RANKS": 3, "SEEDS": 1}),
    ("01", {"RANKS": 2}),
    ("01", {"RANKS": 6}),
    ("02", {"RANKS": 5, "STEPS": 150}),
    ("03", {"WORKERS": [1, 3], "MOMENTUM": 0.5, "SEEDS": 1}),
    ("04", {"RANKS": 3, "EPOCHS": 3, "PATIENCE": 1}),
    ("05", {"RANKS": 3, "STEPS": 12, "SMALL_SHARD": 20}),
    ("06", {"RANKS": 3, "BUCKET_MIB": 4, "MICRO_BATCHES": 3}),
    ("07", {"EPISODE_LENGTHS": [5, 2], "BATCHES": [2, 6]}),
    ("08", {"RANKS": 3}),
    ("08", {"RANKS": 4, "EVERY": 5, "SEEDS": 1}),
    ("09", {"RANKS": 3, "USERS": 2_000_000, "DIM": 8}),
    ("10", {"RANKS": 3, "CYCLES": 2}),
    ("11", {"RANKS": 3, "STEPS": 60, "BROADCAST_EVERY": 7}),
    ("12", {"RANKS": 3, "EPOCHS": 2, "BATCH": 48, "SEEDS": 1}),
    ("13", {"RANKS": 2, "BATCH": 3}),
    ("13", {"RANKS": 4, "BATCH": 1, "EPOCHS": 4}),
    ("14", {"RANKS": 2, "AVERAGE_EVERY": 3}),
    ("15", {"RANKS": 2}),
    ("15", {"RANKS": 8, "LAYERS": 6}),
    ("16", {"RANKS": 3}),
    ("16", {"RANKS": 8, "MICRO_BATCHES": 12}),
]


def test_no_lesson_is_left_out():
    assert dict(EDITS).keys() == LESSONS.keys()


@pytest.mark.parametrize(("number", "constants"), EDITS, ids=str)
def test_a_lesson_follows_its_constants_and_any_cell_runs_again(number, constants, tmp_path):
    lesson = edited(number, **constants)
    is_first_edit = dict(reversed(EDITS))[number] == constants
    run(then_each_cell_again(lesson) if is_first_edit else lesson, tmp_path)


@pytest.mark.parametrize("name", ["REGRESSION", "AWKWARD", "SPARSE", "TEXT", "CARTPOLE"])
def test_your_own_model_may_be_any_task(name, tmp_path):
    run(with_task(getattr(tasks, name), EPOCHS=2, SEEDS=1), tmp_path)
