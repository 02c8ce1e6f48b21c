import io
import os
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from oracle import ADAM, small_task

import labkit
from labkit.network.replay import Network


def compare(strategies, task=None, **options):
    return labkit.compare(
        strategies, task or small_task(), **{"epochs": 2, "batch_size": 7, "progress": False} | options
    )


def texts(figure):
    figure.savefig(io.BytesIO())
    return "\n".join(text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text")))


def test_the_same_first_weights_and_samples_for_all():
    def mine(job):
        labkit.strategies.allreduce(job)

    comparison = compare(["hogwild", "single", mine], seeds=2)
    table, runs = comparison.table, comparison.runs
    assert table.index.tolist() == ["hogwild", "single", "mine"]
    first_losses = {tuple(run.history["loss"].iloc[0] for run in same) for same in runs.values()}
    assert len(first_losses) == 1 and len(set(*first_losses)) == 2
    assert table.at["mine", "loss"] == pytest.approx(table.at["single", "loss"], abs=1e-5)
    assert np.allclose(table["speedup"], table["samples_per_second"] / table.at["single", "samples_per_second"])
    assert all(words in texts(comparison.plot()) for words in ("mine", "2 ranks on", "2 seeds", "communication"))


def test_a_diverged_run_is_shown_and_loses_nothing():
    wild = small_task(optimizer=lambda parameters: torch.optim.SGD(parameters, 1e30, weight_decay=1))
    comparison = compare({"calm": "ddp", "wild": {"strategy": "ddp", "task": wild}}, seeds=1)
    assert comparison.table["diverged"].tolist() == [0, 1] and comparison.table["loss"].isna().tolist() == [False, True]
    assert "wild (diverged)" in texts(comparison.plot()) and "diverged" in repr(comparison.runs["wild"][0])


def test_labels_stay_text():
    label = "_<script>$\\oops$</script>"
    comparison = compare({label: "single"}, seeds=1)
    assert "<script>" not in comparison._repr_html_() and "&lt;script&gt;" in comparison._repr_html_()
    assert "oops" in texts(comparison.plot())


def test_an_option_goes_to_the_strategies_that_take_it():
    table = compare(["single", "local_sgd"], seeds=[5], every=1).table
    assert table.at["local_sgd", "loss"] == pytest.approx(table.at["single", "loss"], abs=1e-5)


def test_policies_side_by_side():
    comparison = compare("hogwild", evaluate=["end", "pause", "every_worker"], seeds=1)
    table = comparison.table
    assert table["evaluations"].to_dict() == {"end": 1, "pause": 2, "every_worker": 4}
    assert table.loc["pause", ["torn", "metric_error"]].tolist() == [0, 0]
    assert table.at["end", "wall_seconds"] == comparison.runs["end"][0].evaluations["end"].item()
    assert table.at["end", "wall_seconds"] > table.at["end", "seconds"]
    pauses = comparison.runs["pause"][0].evaluations.iloc[:-1]  # rank 1 sits through these, so the mean rank half
    assert table.at["pause", "idle_seconds"] >= (pauses["end"] - pauses["start"]).sum() / 2 > 0
    assert "torn evaluation" in texts(comparison.runs["pause"][0].timeline())


def test_strategies_that_learn_the_same_end_at_the_same_loss_in_both_panels():
    figure = compare(["single", "allreduce"], seeds=2).plot()
    ends = [line.get_ydata()[-1] for axes in figure.axes if axes.get_ylabel() == "training loss" for line in axes.lines]
    assert ends == pytest.approx([ends[0]] * 4, rel=1e-4)


def test_a_warning_points_at_the_users_line():
    def never_averages(job):
        labkit.strategies.single(job)

    with pytest.warns(RuntimeWarning, match="apart") as caught:
        compare([never_averages], seeds=1)
    assert caught[0].filename == __file__


def test_oversubscription_is_said(monkeypatch):
    for cores, said in ((1, True), (2, False)):
        monkeypatch.setattr("labkit.training.measure.usable_cores", lambda cores=cores: cores)
        assert ("oversubscribed" in repr(compare(["ddp"], seeds=1))) is said


@pytest.mark.parametrize(
    ("strategies", "options", "words"),
    [
        ([], {}, "nothing to compare"),
        (["ddp", "ddp"], {}, "there twice"),
        (["single", "nope"], {}, "Unknown strategy 'nope'"),
        ({"a": {"lock": "step"}}, {}, "names no strategy"),
        (["ddp"], {"seeds": 0}, "seeds must be"),
        (["ddp"], {"seeds": 10**9}, "limit of 10,000"),
        (["ddp"], {"seeds": range(10**9)}, "from 1 to 10,000"),
        (["ddp"], {"seeds": [0, 2**64]}, "seed=.* is over the limit"),
        (["ddp"], {"lock": "step"}, "Unknown option for ddp"),
        (["hogwild", "ddp"], {"evaluate": "snapshot"}, "replica of its own"),
    ],
)
def test_mistakes_are_found_before_anything_runs(strategies, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        compare(strategies, small_task(model=lambda: pytest.fail("a run began")), **options)


def test_bytes_and_the_spread_over_seeds():
    comparison = compare(["single", "ddp", "hogwild", "queue"], seeds=2, ranks=3)
    table, gradients = comparison.table, 4 * (20 + 4 + 15)
    assert table.loc[["single", "hogwild"], "bytes"].tolist() == [0, 0] and table.at["queue", "bytes"] > 8 * gradients
    assert table.at["ddp", "bytes"] == pytest.approx(8 * gradients * 4 / 3, rel=0.05)  # and DDP's order of buckets
    assert table.at["ddp", "loss_std"] == pytest.approx(np.std([run.loss for run in comparison.runs["ddp"]], ddof=1))
    assert f"± {table.at['ddp', 'loss_std']:#.2g}" in repr(comparison)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's peak")
def test_memory_is_the_strategys_and_not_that_of_the_curves_copies():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(4, 2048), torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 3))

    def hoards(job):
        for _ in job.batches:
            if job.rank == 1 and job.step == 5:
                torch.ones(25_000_000)

    table = compare(["single", hoards], small_task(model=model), seeds=1).table
    weights = 4 * 2048 * 2055
    assert 2 * weights < table.at["single", "memory"] < 3.2 * weights  # 7 copies were kept for the curve
    assert table.at["hoards", "memory"] == pytest.approx(weights + 100e6, rel=0.15)


def test_an_error_or_an_interrupt_loses_no_finished_run():
    with pytest.raises(labkit.WorldError, match="1 run had finished") as failed:
        compare({"fine": "single", "broken": lambda job: 1 / 0})
    assert failed.value.comparison.table.index.tolist() == ["fine"]

    def interrupts(job):
        if job.rank == 0:
            os.kill(caller, signal.SIGINT)
        threading.Event().wait()

    caller = os.getpid()
    with pytest.raises(KeyboardInterrupt) as stopped:
        compare(["single", "ddp", interrupts])
    assert list(stopped.value.comparison.runs) == ["single", "ddp"] and "ddp" in texts(stopped.value.comparison.plot())
    with pytest.raises(ValueError) as refused:
        compare(["nope"])
    assert refused.value.comparison.table.empty and "no run finished" in repr(refused.value.comparison)
    assert labkit.Comparison.partial is stopped.value.comparison


def test_after_the_stop_button_the_finished_runs_outlast_the_next_error(kernel):
    kernel.run("import os, signal, threading; caller = os.getpid()")
    kernel.run("def stop(job): os.kill(caller, signal.SIGINT); threading.Event().wait()")
    stopped = kernel.attempt('labkit.compare(["single", stop], labkit.tasks.digits(), ranks=1, epochs=1)')
    assert "1 run had finished" in stopped.traceback and "labkit.Comparison.partial" in stopped.traceback
    kernel.attempt("1 / 0")
    assert "['single']" in kernel.run("print(list(labkit.Comparison.partial.runs))").stdout


def test_on_a_network_the_bytes_take_their_time_and_the_scores_stay():
    measured = compare(["single", "ddp", "local_sgd"], seeds=1, evaluate="pause")
    modelled = measured.on(Network(gbits=1e-6, latency=0))
    run, table = modelled.runs["ddp"][0], modelled.table
    wire = table["bytes"] * 8 / 1e3
    wire["local_sgd"] *= 2  # its replicas are averaged once more, to be evaluated after the first epoch
    assert table["seconds"][1:].tolist() == pytest.approx(wire[1:].tolist(), rel=0.2) and wire["ddp"] > 9
    assert run.time_split["communication"].min() == pytest.approx(wire["ddp"], rel=0.05)
    assert table["loss"].equals(measured.table["loss"]) and measured.runs["ddp"][0].seconds < run.seconds
    steps = run.updates.loc[run.updates["rank"] == 0, "seconds"]
    assert run.history["seconds"].tolist() == pytest.approx([0, *steps], abs=0.5)  # a step takes 1.2 s
    assert run.evaluations["start"].iloc[0] == pytest.approx(steps.iloc[3], abs=0.5) and run.calls["end"].max() > 9
    assert all(
        "modelled" in text for text in (repr(run), repr(modelled), texts(modelled.plot()), texts(run.timeline()))
    )


@pytest.mark.parametrize(
    ("strategy", "options", "words"), [("hogwild", {}, "shared memory"), ("ddp", {"watch": False}, "watch=True")]
)
def test_what_cannot_be_put_on_a_network(strategy, options, words):
    with pytest.raises(ValueError, match=words):
        compare(strategy, seeds=1, **options).on(Network())


def test_progress_in_a_notebook_is_no_widget(kernel):
    shown = kernel.run('labkit.train("single", labkit.tasks.digits(), epochs=1, slow_rank={0: 0.06});').displays
    assert shown == [{"text/html": ""}]  # one plain output, which was emptied at the end


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's peak")
def test_sharding_saves_the_memory_that_it_should():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(4, 256), *(torch.nn.Linear(256, 256) for _ in range(8)))

    table = compare(["ddp", "zero", "fsdp"], small_task(model=model, optimizer=ADAM), seeds=1).table
    weights = 4 * 256 * 257 * 8
    assert (table["bytes"] / weights / 8).tolist() == pytest.approx([1, 1.5, 1.5], rel=0.02)
    # Weights, gradients, Adam's two moments, and DDP's buckets. A step's temporaries come on top.
    assert table.at["ddp", "memory"] >= 5 * weights and table.at["zero", "memory"] >= 4 * weights
    assert 2 * weights <= table.at["fsdp", "memory"] < table.at["zero", "memory"]
    assert table.at["ddp", "memory"] - table.at["zero", "memory"] == pytest.approx(weights, rel=0.3)  # half of Adam's


def test_a_speed_up_is_over_the_single_row_of_the_same_task_and_settings():
    one, other, third = small_task(), small_task(), small_task()  # they have one name
    variants = {
        "single": {"strategy": "single", "task": one},
        "single, long": {"strategy": "single", "task": one, "epochs": 3},
        "single, other": {"strategy": "single", "task": other},
        "long": {"strategy": "ddp", "task": one, "epochs": 3},
        "other": {"strategy": "ddp", "task": other, "epochs": 3},
        "like neither": {"strategy": "ddp", "task": one, "epochs": 1},
        "third": {"strategy": "ddp", "task": third},
    }
    table = compare(variants, seeds=1, ranks=1).table
    speeds = table["samples_per_second"]
    expected = [1, 1, 1, speeds["long"] / speeds["single, long"], speeds["other"] / speeds["single, other"]]
    assert table["speedup"].tolist() == pytest.approx([*expected, np.nan, np.nan], nan_ok=True)


def test_a_printed_table_has_significant_digits_and_no_empty_columns():
    task = small_task(loss=lambda output, y: 2e-5 + 0 * output.mean(), val=None)
    header, _, row, _ = repr(compare("single", task, seeds=1)).splitlines()
    assert row.split()[1] == "2.00e-05" and not {"val_loss", "metric", "findings"} & set(header.split())


def test_no_label_covers_a_curve_and_curves_that_coincide_have_their_markers_apart():
    (run,) = compare("single", seeds=1).runs["single"]
    figure = labkit.Comparison({f"a long label {index} " * 9: [run] for index in range(4)}).plot()
    figure.savefig(io.BytesIO())
    legend = figure.subfigs[0].legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.get_window_extent()) for axes in figure.axes)
    assert legend.x0 >= 0 and legend.x1 <= figure.bbox.x1
    markers = [each.get_offsets()[:, 0].tolist() for each in figure.axes[0].collections[::2]]
    assert len(set(sum(markers, []))) == 4 * 4
