import pytest
from oracle import small_task

import labkit
from labkit.widgets import _explorers
from labkit.widgets._explorers import _CALLS, before_and_after


def control(widget, description):
    if getattr(widget, "description", None) == description:
        return widget
    return next(filter(None, (control(child, description) for child in getattr(widget, "children", ()))), None)


def press_run(panel):
    control(panel, "Run").click()
    assert not control(panel, "Run").disabled
    *_, image, message = panel.children
    return bytes(image.value), message.value


def test_curves_grow_and_then_the_comparison_appears():
    explorer = labkit.widgets.strategies(small_task(200))
    images = []
    explorer.children[-2].observe(lambda change: images.append(change.new), "value")
    control(explorer, "epochs").value = 2
    control(explorer, "slow rank (ms)").value = 1
    image, table = press_run(explorer)
    assert image.startswith(b"\x89PNG") and len(images) > 1
    assert "hogwild" in table and "rank 1 slowed by 1 ms" in table


def test_errors_are_shown_in_place_as_text():
    explorer = labkit.widgets.strategies(small_task(loss=lambda *_: int("<b>")))
    assert "&lt;b&gt;" in press_run(explorer)[1]
    control(explorer, "evaluate").value = "dedicated"
    assert "replica of its own" in press_run(explorer)[1]


def test_an_interrupt_takes_the_unfinished_figure_away():
    def interrupt(change):
        if change.new:
            raise KeyboardInterrupt

    explorer = labkit.widgets.strategies(small_task(200))
    explorer.children[-2].observe(interrupt, "value")
    assert "Stopped" in press_run(explorer)[1] and explorer.children[-2].layout.display == "none"


def test_the_collective_explorer_draws_what_is_chosen():
    explorer = labkit.widgets.collectives()
    summed, caption = press_run(explorer)
    assert "Grey" in caption and "root" not in caption
    control(explorer, "reduce op").value = "MAX"
    assert "Grey" not in press_run(explorer)[1]
    control(explorer, "collective").value = "gather"
    gathered, caption = press_run(explorer)
    assert gathered != summed and control(explorer, "reduce op").disabled
    assert "Grey" not in caption and "Only the root" in caption


def test_every_strategy_steps_on_the_chosen_number_of_rows(monkeypatch):
    plans = {}
    monkeypatch.setattr(_explorers, "run_all", lambda made, *_: plans.update(made))
    explorer = labkit.widgets.strategies(small_task(2000))
    control(explorer, "ranks").value = 3
    press_run(explorer)
    assert {label: plan.batch_size for label, plan in plans.items()} == {"single": 64, "hogwild": 3 * 64, "ddp": 64}


def test_the_figure_is_an_ordinary_output_that_a_saved_notebook_keeps(kernel):
    output = kernel.run("explorer = labkit.widgets.collectives()\ndisplay(explorer)\nexplorer._button.click()")
    controls, figure, caption = output.displays
    assert "application/vnd.jupyter.widget-view+json" in controls
    assert figure["image/png"].startswith("iVBOR") and "first held its value" in caption["text/html"]


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("all_reduce", [[30, 32], [30, 32]]),
        ("broadcast", [[20, 21], [20, 21]]),
        ("reduce", [[], [30, 32]]),
        ("all_gather", [[10, 11, 20, 21]] * 2),
        ("gather", [[], [10, 11, 20, 21]]),
        ("scatter", [[20], [21]]),
        ("reduce_scatter", [[30], [32]]),
        ("all_to_all", [[10, 20], [11, 21]]),
    ],
)
def test_each_collective(name, after):
    call = _CALLS[name].format(root=1, op="SUM")
    assert labkit.run(before_and_after, name, 1, call).values == list(zip([[10, 11], [20, 21]], after))
