"""The widgets in real JupyterLab, in headless Chromium. Screenshots go to build/screenshots."""

from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

SCREENSHOTS = Path(__file__).parents[2] / "build" / "screenshots"
CELLS = [
    "%load_ext labkit\nimport labkit, torch.distributed as dist\nlabkit.widgets.strategies()",
    "labkit.widgets.collectives()",
    "labkit.run(lambda: [dist.barrier() for _ in range(20)]).zoom()",
    "def only_rank_0():\n    if dist.get_rank() == 0:\n        dist.barrier()  # <img src=x> $a$\n"
    "with labkit.expect('deadlock'):\n    labkit.run(only_rank_0)",
    "def late(values):\n    dist.barrier()\n    if dist.get_rank() == 0:\n        dist.barrier()\n"
    "labkit.check('global-mean', late)",
    "labkit.check('master-weights', lambda model, masters, limit: 0)",
    "labkit.progress()",
    # This explorer counts its runs, and is slow while a file called `hold` exists.
    "import dataclasses, os, time\n"
    "def slow_loss(output, y, loss=labkit.tasks.digits().loss):\n"
    "    time.sleep(0.05 if os.path.exists('hold') else 0)\n    return loss(output, y)\n"
    "explorer, runs = labkit.widgets.strategies(dataclasses.replace(labkit.tasks.digits(), loss=slow_loss)), []\n"
    "explorer._button.observe(lambda change: change.new and runs.append(1), 'disabled')\nexplorer",
    "print(len(runs), 'runs')",
]
SMALLEST_TEXT = 9 * 100 / 72  # pixels: 9 points in a figure of 100 dots an inch


@pytest.fixture(scope="module")
def page(lab, browser):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbformat.write(notebook, Path(lab["root_dir"], "test.ipynb"))
    page = browser.new_page(viewport={"width": 1400, "height": 4200})
    page.set_default_timeout(120_000)
    page.goto(f"{lab['url']}?token={lab['token']}")
    expect(page.get_by_role("heading", name="Multi-process PyTorch, by experiment")).to_be_visible()
    command(page, "docmanager:open", path="test.ipynb", kernel={"name": "python3"})
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.ready")
    command(page, "notebook:run-all-cells")
    return page


def command(page, name, **arguments):
    page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args); }", [name, arguments])


def output_of(page, index):
    notebook = page.locator("#" + page.evaluate("jupyterapp.shell.currentWidget.id"))
    return notebook.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")


def changes_its_figure(output, action):
    image = output.locator("img")
    before = image.get_attribute("src") if image.count() else ""
    action()
    expect(image).not_to_have_attribute("src", before)
    expect(image).to_be_visible()
    expect(image).not_to_have_js_property("naturalWidth", 0)


def test_the_strategy_explorer(page):
    output = output_of(page, 0)
    run = output.get_by_role("button", name="Run")
    output.get_by_label("ddp").uncheck()
    output.get_by_label("local_sgd").check()
    changes_its_figure(output, run.click)
    expect(output.locator("table")).to_contain_text("local_sgd")
    expect(output.locator("table")).not_to_contain_text("ddp")

    output.get_by_label("evaluate").select_option("dedicated")
    run.click()
    expect(output).to_contain_text("replica of its own")
    output.get_by_label("evaluate").select_option("pause")
    changes_its_figure(output, run.click)
    expect(output.locator("table")).to_contain_text("idle_seconds")


def test_the_collective_explorer(page):
    output = output_of(page, 1)
    run = output.get_by_role("button", name="Run")
    changes_its_figure(output, run.click)
    expect(run).to_be_enabled()
    output.get_by_label("collective").select_option("all_to_all")
    changes_its_figure(output, run.click)


def test_zooming_into_a_timeline(page):
    output = output_of(page, 2)
    expect(output.locator("img")).to_be_visible()
    changes_its_figure(output, lambda: output.locator(".noUi-handle-upper").drag_to(output.locator(".noUi-base")))


def test_the_stop_button_stops_the_explorer(page, lab):
    output, hold = output_of(page, 7), Path(lab["root_dir"], "hold")
    hold.touch()
    output.get_by_role("button", name="Run").click()
    expect(output).to_contain_text("Drawing takes a core")
    page.locator("jp-button[data-command='notebook:interrupt-kernel']:visible").click()
    expect(output).to_contain_text("Stopped")
    expect(output.locator("img")).to_be_hidden()
    expect(output.get_by_role("button", name="Run")).to_be_enabled()
    hold.unlink()


def test_a_double_click_trains_once(page):
    def runs():
        page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 8")
        command(page, "notebook:run-cell")  # the kernel comes to this after the clicks
        expect(output_of(page, 8)).to_contain_text("runs")
        return int(output_of(page, 8).inner_text().split()[0])

    output, before = output_of(page, 7), runs()
    for name in ("hogwild", "ddp"):
        output.get_by_label(name).uncheck()
    # Both clicks leave before the kernel can disable the button.
    output.get_by_role("button", name="Run").evaluate("button => { button.click(); button.click(); }")
    expect(output.locator("table")).to_contain_text("single")
    assert runs() == before + 1


def test_a_stronger_hint_waits_for_a_click(page):
    output = output_of(page, 5)
    assert "Clip them in place" not in output.inner_text()
    output.get_by_text("A stronger hint").click()
    assert "Clip them in place" in output.inner_text()


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_findings_and_figures_read_in_a_narrow_window_in_either_theme(page, theme):
    command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    expect(output_of(page, 3)).to_contain_text("dist.barrier()  # <img src=x> $a$")
    expect(output_of(page, 3).locator("img")).to_have_count(0)
    page.evaluate("jupyterapp.shell.collapseLeft()")
    page.set_viewport_size({"width": 700, "height": 5200})
    for index in (0, 1, 2, 4):
        image = output_of(page, index).locator("img")
        expect(image).to_be_visible()
        page.wait_for_function("image => image.getBoundingClientRect().right <= 700", arg=image.element_handle())
        assert SMALLEST_TEXT * image.evaluate("image => image.width / image.naturalWidth") >= 8.5
    page.screenshot(path=SCREENSHOTS / f"{theme.lower()}.png")


def test_the_last_figures_outlast_a_save_a_restart_and_a_reload(page):
    page.set_viewport_size({"width": 1100, "height": 4200})
    figures = [output_of(page, index).locator("img").get_attribute("src") for index in (0, 1, 2)]
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()
    page.wait_for_function("window.jupyterapp")
    page.evaluate("async () => { await jupyterapp.restored; }")
    command(page, "docmanager:open", path="test.ipynb")
    for index, figure in enumerate(figures):
        expect(output_of(page, index).locator("img")).to_be_visible()
        expect(output_of(page, index).locator("img")).to_have_attribute("src", figure)
    expect(output_of(page, 0).locator("table")).to_contain_text("local_sgd")
    page.screenshot(path=SCREENSHOTS / "reloaded.png")


def test_a_link_leads_from_the_course_page_to_an_exercise(page):
    page.set_viewport_size({"width": 1400, "height": 900})
    command(page, "docmanager:open", path="start_here.ipynb")
    page.get_by_role("link", name="sharded-lookup").click()
    expect(page.get_by_role("heading", name="sharded-lookup")).to_be_in_viewport()
