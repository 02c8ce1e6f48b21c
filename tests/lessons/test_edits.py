"""The edits that learners make most, in real kernels. sweep.py does the same for every lesson."""

import pytest
from lessons import tasks
from lessons.running import edited, run, then_each_cell_again, with_task


def test_selective_updates_follow_other_ranks_and_another_cadence(tmp_path):
    check = """
assert list(sent["bytes"].columns) == [1, 2, 4]
assert list(study.runs) == ["every step", "every 2 steps", "every 2 steps, accumulated"]
assert all(len(run.values) == 3 for (run,) in study.runs.values())
"""
    run(edited("08", RANKS=3, EVERY=2, SEEDS=1), tmp_path, check)


def test_your_own_model_may_be_a_regression_with_no_metric(tmp_path):
    check = """
assert isinstance(trained, nn.Linear) and 0 < good_enough < 5e-4
assert comparison.time_to(loss=good_enough).at["ddp", "reached"] > 0
"""
    shown = run(with_task(tasks.REGRESSION, SEEDS=1), tmp_path, check)
    assert float(shown.partition("Time to a loss of ")[2].partition(",")[0]) > 0


@pytest.mark.slow
def test_sharding_follows_ranks_that_divide_neither_its_width_nor_its_layers(tmp_path):
    shown = run(then_each_cell_again(edited("15", RANKS=3, LAYERS=7)), tmp_path)
    assert shown.count("Saved on 3 ranks and resumed on 2") == 2


@pytest.mark.slow
def test_pipelines_follow_other_ranks(tmp_path):
    check = 'assert orders["1F1B"] == ["FFBFBB", "FBFBFB"]'
    run(then_each_cell_again(edited("16", RANKS=2, MICRO_BATCHES=3)), tmp_path, check)
