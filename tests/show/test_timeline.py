import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import outcome, ship_by_value
from matplotlib.figure import Figure

import labkit
from labkit.show.style import draw_bars, png

ship_by_value(__name__)


def texts(figure):
    png(figure)
    return "\n".join(text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text")))


@pytest.fixture(scope="module")
def result():
    def main():
        for _ in range(3):
            with labkit.span(r"_costs $\nonsense$"):
                dist.all_reduce(torch.ones(1000))

    return labkit.run(main, ranks=3)


def test_a_lane_per_rank_and_a_key_with_the_users_spans(result):
    figure = result.timeline(title="$^$")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["rank 0", "rank 1", "rank 2"]
    assert all(word in texts(figure) for word in ("compute", "waiting", "communication", "_costs"))


def test_a_stretch_of_time(result):
    assert result.timeline(0.001, 0.002).axes[0].get_xlim() == (1000, 2000)  # microseconds
    assert "(s)" in texts(result.timeline(100, 200))
    with pytest.raises(ValueError, match="start must be before end"):
        result.timeline(2, 1)


def test_the_longest_calls_in_view_are_shown_with_their_lines():
    def main():
        dist.barrier()  # costs $1$
        time.sleep(0.2 * dist.get_rank())
        dist.all_reduce(torch.ones(1))

    result = labkit.run(main)
    first, slow = (result.calls[result.calls["op"] == op].iloc[0] for op in ("barrier", "all_reduce"))
    middle = (slow["start"] + slow["end"]) / 2
    assert r"dist.barrier()  # costs \$1\$" in texts(result.timeline())
    zoomed = texts(result.timeline(middle, slow["end"]))
    assert "(1) all_reduce" in zoomed and "dist.all_reduce(torch.ones(1))" in zoomed
    assert str(slow["lineno"]) in zoomed and first["source"][:14] not in texts(result.timeline(start=slow["end"]))


def test_the_zoom_slider_redraws(result):
    controls, image, _ = result.zoom().children
    (slider,) = controls.children
    whole = bytes(image.value)
    slider.value = (0, slider.max / 2)
    assert bytes(image.value).startswith(b"\x89PNG") and bytes(image.value) != whole


def test_a_run_with_no_calls_and_one_that_was_not_watched():
    assert "rank 1" in texts(labkit.run(int).timeline())
    with pytest.raises(ValueError, match="watch=True"):
        labkit.run(int, watch=False).timeline()


def test_a_failed_run_shows_the_last_calls_and_marks_the_disagreement():
    def main():
        for size in (1, 2, 3, 4, 5, 6, 7 + dist.get_rank()):
            dist.all_reduce(torch.ones(size))

    failed = outcome(main)
    shown = texts(failed.timeline())
    assert "first disagreement" in shown and "#2," not in shown
    assert [shown.count(f"float32[{size}]") for size in (6, 7, 8)] == [2, 1, 1]
    assert "communication" in texts(failed.timeline(start=0))


def test_a_failed_run_on_many_ranks_shows_the_one_at_fault():
    def main():
        dist.all_reduce(torch.ones(1)) if dist.get_rank() < 7 else None

    shown = texts(outcome(main, ranks=8).timeline())
    assert "4 of 8 ranks shown" in shown and "\nrank 7\n" in shown


def test_very_many_bars_become_one_image_shaded_by_their_share_of_the_time():
    axes, starts = Figure().subplots(), np.arange(90_000.0)
    draw_bars(axes, starts, starts + 0.25, (0, 180_000), 0, 1, "red")
    shade = axes.images[0].get_array()[0, :, 3]
    assert not axes.collections and np.allclose(shade[:450], 0.25) and np.allclose(shade[450:], 0)
