"""%%ranks and World in a real kernel."""

import pytest
from helpers import alive


@pytest.fixture
def notebook(kernel):
    kernel.run("world = labkit.World(ranks=2, timeout=60)")
    kernel.run("%%ranks\nimport os, time, torch, torch.distributed as dist\nrank = dist.get_rank()")
    yield kernel
    kernel.run("world.close(); del world")


def test_the_first_cell_starts_a_world(kernel):
    output = kernel.run("%%ranks\nimport os\nos.environ['RANK']")
    assert output.stdout == "[rank 0] '0'\n[rank 1] '1'\n"
    assert kernel.value("world.ranks") == 2
    kernel.run("world.close(); del world")


def test_variables_stay_and_come_back(notebook):
    notebook.run("%%ranks\nx = torch.tensor(rank + 1)\ndist.all_reduce(x)")
    assert notebook.run("%%ranks 1\nx += 10\nx").stdout == "[rank 1] tensor(13)\n"
    assert notebook.run("%%ranks\nx;").stdout == ""
    assert notebook.value("[x.item() for x in world['x']]") == [3, 13]


def test_a_class_made_on_the_ranks_comes_back(notebook):
    notebook.run("%%ranks\nclass Scaled(torch.nn.Module):\n    def forward(self, x): return x * rank\nnet = Scaled()")
    assert notebook.value("[net(5) for net in world['net']]") == [0, 5]


def test_take_keeps_shared_tensors_shared(notebook):
    notebook.run("shared, private = torch.zeros(2).share_memory_(), torch.zeros(2)\ndef double(x): return 2 * x")
    notebook.run("%%ranks --take shared, private double\nshared[rank] = private[rank] = double(rank + 1)")
    assert notebook.value("(shared.tolist(), private.tolist())") == (
        [2, 4],
        [0, 0],
    )


def test_a_function_gets_the_notebooks_latest_globals_but_the_ranks_own_variables(notebook):
    notebook.run("rank, factor = 'notebook', 2\ndef scaled(): return rank * factor")
    assert notebook.value("world.run(scaled).values") == [0, 2]
    notebook.run("factor = 3")
    assert notebook.value("world.run(scaled).values") == [0, 3]


def test_figures_and_rich_values_come_under_their_label(notebook):
    cell = """
        %%ranks 1
        import matplotlib.pyplot as plt
        class Rich:
            def _repr_html_(self): return "<b>rich</b>"
        plt.plot([1, 2])
        plt.show()
        Rich()
    """
    output = notebook.run(cell)
    assert output.stdout == "[rank 1]\n[rank 1]\n"
    assert output.displays[1]["text/html"] == "<b>rich</b>" and output.displays[0]["image/png"].startswith("iVBOR")
    notebook.attempt("%%ranks 1\nplt.plot([1, 2])\ntypo")
    assert notebook.run("%%ranks 1\npass").displays == []


def test_a_variable_that_only_the_notebook_has_is_named(notebook):
    notebook.run("only_here = 4")
    assert "%%ranks --take only_here" in notebook.attempt("%%ranks\nonly_here").traceback
    assert "--take nowhere" not in notebook.attempt("%%ranks\nnowhere").traceback


def test_a_typo_keeps_the_variables(notebook):
    output = notebook.attempt("%%ranks\nfine = 1\nprint(rnak)")
    assert output.error == "WorldError" and "Ranks 0 and 1 raised NameError" in output.traceback
    assert "Cell In[" in output.traceback and "line 3   print(rnak)" in output.traceback
    assert notebook.attempt("%%ranks\nif rank").error == "SyntaxError"
    assert notebook.value("world['fine']") == [1, 1]


def test_a_finding_is_shown_and_its_result_stored(notebook):
    output = notebook.run("%%ranks --expect mismatch --result failed\ndist.all_reduce(torch.ones(1 + rank))")
    (report,) = output.displays
    assert "line 2" in report["text/html"] and "kept their variables" in report["text/plain"]
    assert "image/png" in notebook.run("failed.timeline()").displays[0]
    assert notebook.value("world['rank']") == [0, 1]


@pytest.mark.parametrize("watch", [True, False])
def test_an_interrupted_call_never_pairs_with_the_next_cells(notebook, watch):
    notebook.run(f"world = labkit.World(watch={watch})")
    notebook.run("%%ranks\nimport os, time, torch, torch.distributed as dist\npid = os.getpid()")
    pids = notebook.value("world['pid']")
    cell = """
        %%ranks
        if dist.get_rank() == 0:
            work = dist.all_reduce(torch.tensor(100.0), async_op=True)
            print("in flight")
            work.wait()
        time.sleep(600)
    """
    notebook.start(cell)
    notebook.wait(until="in flight")
    notebook.interrupt()
    output = notebook.wait()
    assert output.error == "KeyboardInterrupt" and "kept their variables" in output.stderr
    assert notebook.value("world['pid']") == alive(pids) == pids
    output = notebook.run("%%ranks\nimport torch\ntorch.distributed.all_reduce(x := torch.tensor(1.0))\nx.item()")
    assert output.stdout == "[rank 0] 2.0\n[rank 1] 2.0\n"


@pytest.mark.parametrize(
    "line, words",
    [
        ("first", "Expected rank numbers"),
        ("4", "This world has ranks 0 and 1, and numbers after %%ranks pick some of those. For more ranks, run"),
        ("ranks=4", "labkit.World(ranks=4)"),
        ("-n 4", "labkit.World(ranks=4)"),
        ("--timeout soon", "invalid float value"),
        ("--timeout 0", "more than 0 seconds"),
        ("--result 1st", "name of a variable"),
        ("--take unshippable", "unshippable"),
        ("--take absent", "no variable 'absent'"),
        ("--expect hang", "Unknown kind"),
        ("--rank 0", "unrecognized arguments"),
    ],
)
def test_a_bad_option_gets_one_line_and_leaves_the_world_alone(notebook, line, words):
    notebook.run("unshippable = (n for n in ())")
    output = notebook.attempt(f"%%ranks {line}\nrank = None")
    assert words in output.stderr and len(output.stderr.splitlines()) == 1 and not output.traceback
    assert notebook.value("world['rank']") == [0, 1]


@pytest.mark.parametrize(
    "cell, error",
    [("\nif rank", "SyntaxError"), ("\nreturn", "SyntaxError"), ("--expect drift\n1", "AssertionError")],
)
def test_an_error_shows_none_of_labkits_files(notebook, cell, error):
    output = notebook.attempt(f"%%ranks {cell}")
    assert output.error == error and "magics.py" not in output.traceback and len(output.traceback.splitlines()) < 7


def test_two_plots_stay_two_and_displays_come_in_order_even_before_an_error(notebook):
    cell = """
        %%ranks 1
        import matplotlib.pyplot as plt
        from IPython.display import HTML, Image, Markdown, display
        for height in (1, 2):
            plt.plot([0, height])
            plt.show()
        display(Markdown("**bold**"), HTML("<i>slanted</i>"), Image(b"\\x89PNG\\r\\n\\x1a\\n", width=5), 42)
        plt.bar([0], [1])
        typo
    """
    output = notebook.attempt(cell)
    first, second, markdown, html, image, unshown = output.displays
    assert len({figure["image/png"] for figure in (first, second, unshown)}) == 3
    assert (markdown["text/markdown"], html["text/html"]) == ("**bold**", "<i>slanted</i>")
    assert image["image/png"].strip() == "iVBORw0KGgo=" and "[rank 1] 42\n" in output.stdout
    assert "NameError" in output.traceback


def test_a_function_displays_as_a_cell_does(kernel):
    cell = """
        from IPython.display import Markdown
        labkit.run(lambda: display(Markdown("# loss")), ranks=1);
    """
    assert [shown["text/markdown"] for shown in kernel.run(cell).displays] == ["# loss"]


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_a_progress_bar_is_seen_while_it_runs(notebook, module):
    notebook.start(f"%%ranks 0\nfrom {module} import tqdm\nfor _ in tqdm(range(2)): time.sleep(600)")
    assert "[rank 0] 0%|" in notebook.wait(until="0/2").stderr
    notebook.interrupt()
    notebook.wait()


@pytest.mark.parametrize(
    "line, advice",
    [
        ("%time x = 1", "put %%time on the line above %%ranks"),
        ("files = !ls -a", "os.system('ls -a')"),
        ("%matplotlib inline", "Run `%matplotlib inline` in an ordinary cell"),
        ("input('lr?')", "pass the answer on with --take"),
        ("breakpoint()", "runs on past this breakpoint"),
        ("import pdb; pdb.set_trace()", "runs on past this breakpoint"),
    ],
)
def test_what_needs_ipython_or_a_keyboard_gets_one_line(notebook, line, advice):
    output = notebook.attempt(f"%%ranks 0\nif rank == 0:\n    {line}")
    assert advice in output.stderr and len(output.stderr.splitlines()) == 1 and not output.traceback


def test_a_cell_can_be_timed(notebook):
    assert "[rank 1] 1\n" in (timed := notebook.run("%%time\n%%ranks\nrank").stdout) and "Wall time" in timed


def test_a_cell_that_is_run_again_after_its_world_was_closed(notebook):
    notebook.run("world.close(); world = labkit.World(ranks=3)")
    notebook.run("%%ranks\nx = 1")
    notebook.run("world.close()")
    output = notebook.attempt("%%ranks\nx")
    assert "the world of 3 ranks was closed, so this cell starts an empty one of 2" in output.stderr
    assert "variables of the closed one are gone" in output.traceback and "kept" not in output.traceback


def test_take_replaces_what_the_ranks_have_made_of_a_variable(notebook):
    notebook.run("seen = []\ndef note(): seen.append(1); return len(seen)")
    assert notebook.value("[world.run(note).values for _ in range(2)]") == [[1, 1], [2, 2]]
    notebook.run("%%ranks 0 --take seen\npass")
    output = notebook.run("print(world.run(note).values)")
    assert (output.stdout, output.stderr) == ("[1, 3]\n", "")


def test_a_cells_dataset_reaches_workers_that_are_spawned_as_on_macos(notebook):
    cell = """
        %%ranks 0
        import collections
        Batch, offset = collections.namedtuple("Batch", "x"), torch.ones(()).share_memory_()
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return Batch(index + offset.add_(1))
        loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=1, multiprocessing_context="spawn")
        [batch.x.tolist() for batch in loader], offset.item()
    """
    assert notebook.run(cell).stdout == "[rank 0] ([[2.0, 4.0], [6.0, 8.0]], 5.0)\n"


def test_a_cell_clears_its_output_and_updates_a_display(notebook):
    cell = """
        %%ranks 1
        from IPython.display import Markdown, clear_output, update_display
        print("gone"); display(Markdown("gone too"))
        clear_output(wait=True)
        text = display("first", display_id=True)
        display(Markdown("first"), display_id="named")
        text.update("second")
        update_display(Markdown("second"), display_id="named")
    """
    output = notebook.run(cell)
    text, markdown = output.displays
    assert (text["text/plain"], markdown["text/markdown"]) == ("[rank 1] 'second'", "second")
    assert output.stdout == "[rank 1]\n"
