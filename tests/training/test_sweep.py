import dataclasses
import functools
import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import distance, one_process, small_task

import labkit
from labkit.api.variants import make_plans


def make_task(lr=0.1, rows=22):
    return small_task(rows, optimizer=functools.partial(torch.optim.SGD, lr=lr))


def logging(job):
    for _ in job.batches:
        job.log(twice=2 * job.step)


@pytest.fixture(scope="module")
def study():
    sweep = {"ranks": [1, 2], "lr": np.array([0.1, 0.3]), "every": [1, 8]}
    variants = {"single": "single", "ddp": "ddp", "local": {"strategy": "local_sgd", "ranks": 2, "lr": 0.1}}
    return labkit.compare(variants, make_task, sweep=sweep, seeds=2, epochs=2, batch_size=7, progress=False)


def test_each_name_goes_to_whoever_takes_it_and_nothing_runs_twice(study):
    table = study.table[["strategy", "ranks", "lr", "every"]].fillna(0)
    assert {label: tuple(row) for label, row in table.iterrows()} == {
        "single, lr=0.1": ("single", 0, 0.1, 0),
        "single, lr=0.3": ("single", 0, 0.3, 0),
        **{f"ddp, ranks={ranks}, lr={lr}": ("ddp", ranks, lr, 0) for ranks in (1, 2) for lr in (0.1, 0.3)},
        **{f"local, every={every}": ("local", 2, 0.1, every) for every in (1, 8)},
    }
    assert distance(study.runs["ddp, ranks=2, lr=0.3"][1].model, one_process(make_task(0.3), 2, 7, seed=1)) < 1e-5
    assert [len(study.runs[f"local, every={every}"][0].calls) for every in (1, 8)] == [16, 2]
    speeds = study.table["samples_per_second"]
    baselines = [speeds[f"single, lr={lr}"] for lr in table["lr"]]
    assert np.allclose(study.table["speedup"], speeds / baselines)


def test_a_sweep_survives_saving_and_a_network(study, tmp_path):
    study.save(tmp_path / "study.labkit")
    loaded = labkit.load(tmp_path / "study.labkit")
    pd.testing.assert_frame_equal(loaded.table, study.table)
    pd.testing.assert_frame_equal(loaded.time_to(loss=1.05), study.time_to(loss=1.05))
    slow = loaded.on(labkit.Network(gbits=1e-6))
    assert slow.table["lr"].equals(study.table["lr"]) and slow.table.at["ddp, ranks=2, lr=0.1", "speedup"] < 0.1
    target = study.table.at["ddp, ranks=2, lr=0.3", "loss"] * 1.5
    assert slow.time_to(loss=target)["samples"].equals(study.time_to(loss=target)["samples"])
    slow.plot(x="ranks", y="seconds").savefig(io.BytesIO())


def test_a_column_against_a_swept_name(study):
    (axes,) = study.plot(x="ranks", y="speedup").axes
    *lines, ideal = axes.lines
    speedups = study.table["speedup"]
    assert ideal.get_xydata().tolist() == [[1, 1], [2, 2]] and len(lines) == 6
    assert lines[3].get_ydata().tolist() == [speedups[f"ddp, ranks={ranks}, lr=0.3"] for ranks in (1, 2)]
    (axes,) = study.plot(x="lr", y="loss").axes
    losses = sorted(run.loss for run in study.runs["single, lr=0.3"])
    assert axes.collections[0].get_segments()[1][:, 1].tolist() == losses


def test_any_column_of_the_history_or_any_logged_name(study):
    first, _ = study.plot(y="metric").axes
    lasts = [run.history["metric"].iloc[-1] for run in study.runs["single, lr=0.1"]]
    assert first.lines[0].get_ydata()[-1] == pytest.approx(np.median(lasts))
    (axes,) = labkit.train(logging, small_task(), epochs=1, batch_size=7).plot(y="twice").axes
    assert axes.lines[0].get_ydata().tolist() == [2, 4, 6, 8]
    for names, words in [({"y": "speedup"}, "swept name as x"), ({"x": "rank"}, "ranks"), ({"x": "lr", "y": "z"}, "z")]:
        with pytest.raises(ValueError, match=words):
            study.plot(**names)


def test_time_to_counts_every_seed(study):
    def seed(*metrics, higher_is_better=True):
        run = study.runs["single, lr=0.1"][0]
        history = pd.DataFrame({"seconds": [0.0, 1, 2], "samples": [0, 10, 20], "metric": metrics})
        return dataclasses.replace(
            run, history=history, _setting=run._setting._replace(higher_is_better=higher_is_better)
        )

    soon, late, never = seed(0, 0.9, 0.5), seed(0, 0.5, 1), seed(0, math.nan, 0.8)
    runs = {"all": [soon, late], "most": [soon, late, never], "few": [soon, never, never], "none": [never]}
    table = labkit.Comparison(runs | {"error": [seed(2, 1, 0.9, higher_is_better=False)]}).time_to(metric=0.9)
    expected = [[1.5, 15, 1], [2, 20, 2 / 3], [math.nan, math.nan, 1 / 3], [math.nan, math.nan, 0], [2, 20, 1]]
    np.testing.assert_allclose(table[["seconds", "samples", "reached"]], expected)
    for target in ({}, {"accuracy": 0.9}, {"loss": 1, "metric": 1}, {"loss": "low"}):
        with pytest.raises(TypeError, match="target"):
            study.time_to(**target)


def test_values_of_any_kind_and_functions_that_take_any_name():
    def own(job, dtype=None, **more):
        pass

    sweep = {"dtype": [torch.half, None], "colour": ["red"], "every": [{"head": 2}]}
    plans = make_plans([own, "cadence"], make_task, {"rows": 9}, sweep)
    assert {label: (plan.options, plan.rows) for label, plan in plans.items()} == {
        "own, dtype=torch.float16, colour=red": ({"dtype": torch.half, "colour": "red"}, 9),
        "own, dtype=None, colour=red": ({"dtype": None, "colour": "red"}, 9),
        "cadence, every={'head': 2}": ({"every": {"head": 2}}, 9),
    }


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"rnaks": [1]}, "Did you mean 'ranks'"),
        ({"lr": [0.1]}, "function that takes it"),
        ({"ranks": [1, 0]}, "ranks must be"),
        ({"ranks": 2}, "list of values"),
        ({"ranks": []}, "needs values"),
        ({"ranks": [2, 2]}, "needs values"),
        ({"seed": [0, 1]}, "seeds="),
        ({"epochs": range(1, 10**9)}, "limit of 10,000"),
        (["ranks"], "maps names"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_starts(sweep, words):
    with pytest.raises((TypeError, ValueError), match=words):
        labkit.compare(["single", "ddp"], small_task(model=lambda: pytest.fail("a run began")), sweep=sweep)


def test_a_variant_with_a_policy_of_its_own_is_not_labelled_with_another():
    variants = {"a": "hogwild", "b": {"strategy": "hogwild", "evaluate": "snapshot"}}
    plans = make_plans(variants, small_task(), {"evaluate": ["end", "pause"]})
    assert {row: plan.evaluate for row, plan in plans.items()} == {
        "a, end": "end",
        "a, pause": "pause",
        "b": "snapshot",
    }


def test_a_swept_value_need_not_be_hashable():
    plans = make_plans(["single", "ddp"], lambda shape: small_task(), {}, {"shape": [(1, [2]), (1, [3])]})
    assert len(plans) == 4 and len({plan.task for plan in plans.values()}) == 2


def test_rows_have_one_task_only_if_their_values_are_alike():
    variants = {"a": {"strategy": "single", "sizes": [1, 2]}, "b": {"strategy": "ddp", "sizes": [1, 2]}}
    plans = make_plans(variants, lambda sizes, share: small_task(), {}, {"share": [1, 1.0]})
    assert plans["a, share=1"].task is plans["b, share=1"].task is not plans["b, share=1.0"].task


def test_a_list_of_policies_does_not_hide_a_sweep_of_them():
    with pytest.raises(ValueError, match="both swept and given"):
        make_plans(["hogwild"], small_task(), {"evaluate": ["end", "pause"]}, {"evaluate": ["one_worker"]})


def test_a_swept_name_may_be_a_column_of_time_to():
    study = labkit.compare(
        "single", lambda samples: small_task(samples), seeds=1, sweep={"samples": [9]}, progress=False
    )
    assert study.time_to(loss=math.inf)[["samples_swept", "samples"]].values.tolist() == [[9, 0]]


def test_each_point_counts_the_rows_that_had_been_trained_on():
    def skips_its_last_epoch(job):
        optimizer = job.optimizer(job.model.parameters())
        for x, y in job.batches:
            if job.epoch < 3:
                optimizer.zero_grad()
                job.loss(job.model(x), y).backward()
                optimizer.step()

    history = labkit.train(skips_its_last_epoch, small_task(), ranks=1, epochs=3, batch_size=7, progress=False).history
    assert history["samples"].tolist() == (history["epoch"] * 22).round().clip(upper=44).tolist()


def test_a_comparison_that_ends_early_has_its_baseline():
    def fails(job):
        raise KeyError

    with pytest.raises(labkit.WorldError) as stopped:
        labkit.compare(["ddp", fails, "single"], small_task(), progress=False)
    assert stopped.value.comparison.table["speedup"]["single"] == 1


def test_a_sweep_of_rates_is_readable_and_says_where_it_diverged():
    rates = [0, *np.logspace(-2, 0, 5), 1e38]
    study = labkit.compare("single", make_task, seeds=1, sweep={"lr": rates}, progress=False)
    figure = study.plot(x="lr", y="loss")
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()][:3] == ["0", "0.01", "0.0316"]
    assert figure.axes[0].get_xscale() == "symlog"
    assert figure.subfigs[0].legends[0].texts[0].get_text() == "single (diverged at 1e+38)"
