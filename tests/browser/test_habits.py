"""What people do in notebooks, done in %%ranks cells."""

import re
import textwrap
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

SCREENSHOTS = Path(__file__).parents[2] / "build" / "screenshots"
CELLS = {
    "start": "%load_ext labkit\nimport labkit\nworld = labkit.World(ranks=2)",
    "imports": "%%ranks\nimport os, time, torch.distributed as dist\nrank = dist.get_rank()",
    "displays": """
        %%ranks 0
        import matplotlib.pyplot as plt
        from IPython.display import HTML, Image, Markdown, display
        for height in (1, 2):
            plt.figure(figsize=(3, 1))
            plt.plot([0, height])
            plt.savefig("plot.png")
            plt.show()
        display(Markdown("**bold**"), HTML("<i>slanted</i>"), Image("plot.png"))
        print("<u>text</u>")
        typo
    """,
    "bar": """
        %%ranks
        from tqdm.auto import tqdm
        for step in tqdm(range(3)):
            time.sleep(0.2)
            while step == 2 and not os.path.exists("bar seen"):
                time.sleep(0.05)
    """,
    "nested": """
        %%ranks
        for epoch in tqdm(range(5), desc="epoch"):
            for batch in tqdm(range(6), desc="batch", leave=False):
                time.sleep(0.15)
                while (epoch, batch) == (3, 4) and not os.path.exists("bars seen"):
                    time.sleep(0.05)
            if rank == 0:
                print("RESULT", epoch)
    """,
    "in place": """
        %%ranks 0
        from IPython.display import clear_output
        for step in range(3):
            clear_output(wait=True)
            print("step", step)
        loss = display(Markdown("loss **9**"), display_id=True)
        loss.update(Markdown("loss **1**"))
    """,
    "four": "%%ranks 4\nrank",
    "printing": """
        %%ranks
        for second in range(7 if rank == 0 else 0):
            print("saving", second)
            time.sleep(1)
        dist.barrier()
        "saved"
    """,
    "time": "%%ranks\n%time rank",
    "shell": "%%ranks\n!ls",
    "input": "%%ranks\ninput()",
    "breakpoint": "%%ranks 0\nbreakpoint()",
    "stop": """
        %%ranks
        for _ in range(2 - rank): dist.barrier()
        print("asleep"); time.sleep(600)
    """,
    "close": "world.close()\n'closed'",
    "again": "%%ranks\nrank",
}


@pytest.fixture(scope="module")
def page(lab, browser):
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source).strip()) for source in CELLS.values()]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), Path(lab["root_dir"], "habits.ipynb"))
    page = browser.new_page(viewport={"width": 1300, "height": 3600})
    page.set_default_timeout(120_000)
    page.goto(f"{lab['url']}lab/workspaces/habits?token={lab['token']}")
    page.wait_for_function("window.jupyterapp")
    page.evaluate("async () => { await jupyterapp.restored; }")
    command(page, "docmanager:open", path="habits.ipynb", kernel={"name": "python3"})
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.ready")
    run(page, "start"), run(page, "imports")
    yield page
    page.screenshot(path=SCREENSHOTS / "habits.png")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")


def command(page, name, **arguments):
    page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args); }", [name, arguments])


def run(page, name):
    """Starts the cell, and returns its output area."""
    index = list(CELLS).index(name)
    script = """index => {
        jupyterapp.shell.currentWidget.content.activeCellIndex = index;
        jupyterapp.commands.execute("notebook:run-cell");
    }"""
    page.evaluate(script, index)
    notebook = page.locator("#" + page.evaluate("jupyterapp.shell.currentWidget.id"))
    return notebook.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")


def test_plots_and_displays_are_shown_before_an_error(page):
    output = run(page, "displays")
    expect(output).to_contain_text("NameError")
    expect(output.locator("img")).to_have_count(3)
    for image in output.locator("img").all():
        expect(image).not_to_have_js_property("naturalWidth", 0)
    expect(output.locator("strong")).to_have_text("bold")
    expect(output.locator("i")).to_have_text("slanted")
    expect(output).to_contain_text("[rank 0] <u>text</u>")


def test_each_ranks_bar_moves_and_leaves_one_line(page, lab):
    output = run(page, "bar")
    expect(output).to_contain_text("[rank 0] 67%")
    expect(output).to_contain_text("[rank 1] 67%")
    Path(lab["root_dir"], "bar seen").touch()
    for rank in (0, 1):
        expect(output).to_contain_text(f"[rank {rank}] 100%|██████████| 3/3")
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status == 'idle'")
    expect(output).not_to_contain_text("2/3")
    assert len(output.inner_text().strip().splitlines()) == 2


def test_nested_bars_leave_the_prints_and_one_line_for_each_rank(page, lab):
    output = run(page, "nested")
    for rank in (0, 1):
        expect(output).to_contain_text(re.compile(rf"rank {rank}] epoch: +60%.*rank {rank}] batch: +67%"))
    output.screenshot(path=SCREENSHOTS / "nested.png")
    Path(lab["root_dir"], "bars seen").touch()
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status == 'idle'")
    expect(output).not_to_contain_text("batch")
    lines = sorted(line.strip()[:20] for line in output.inner_text().splitlines() if line.strip())
    results = [f"[rank 0] RESULT {epoch}" for epoch in range(5)]
    assert lines == [*results, "[rank 0] epoch: 100%", "[rank 1] epoch: 100%"]


def test_output_is_cleared_and_updated_in_place(page):
    output = run(page, "in place")
    expect(output.locator("strong")).to_have_text("1")
    assert " ".join(output.inner_text().split()) == "[rank 0] step 2 [rank 0] loss 1"


def test_a_rank_that_is_printing_gets_no_notice(page):
    output = run(page, "printing")
    expect(output).to_contain_text("[rank 1] 'saved'")
    assert "saving 6" in output.inner_text() and "labkit" not in output.inner_text()


@pytest.mark.parametrize(
    "name, advice",
    [
        ("four", "labkit.World(ranks=4)"),
        ("time", "put %%time on the line above"),
        ("shell", "os.system('ls')"),
        ("input", "--take"),
        ("breakpoint", "runs on past"),
    ],
)
def test_one_line_says_what_to_do_instead(page, name, advice):
    output = run(page, name)
    expect(output).to_contain_text(advice)
    assert len(output.inner_text().strip().splitlines()) == 1


def test_stop_shows_one_short_report_with_each_ranks_line(page):
    output = run(page, "stop")
    expect(output).to_contain_text("[rank 1] asleep")
    page.locator("[data-command='notebook:interrupt-kernel']:visible").click()
    expect(output).to_contain_text("dist.barrier()")
    expect(output).to_contain_text("time.sleep(600)")
    expect(output).to_contain_text("KeyboardInterrupt")
    assert len(output.inner_text().strip().splitlines()) < 12


def test_a_cell_says_that_its_world_was_closed(page):
    expect(run(page, "close")).to_contain_text("'closed'")
    output = run(page, "again")
    expect(output).to_contain_text("the world of 2 ranks was closed")
    expect(output).to_contain_text("the variables of the closed one are gone")
    assert "kept" not in output.inner_text()
