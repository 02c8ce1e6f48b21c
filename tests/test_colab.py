"""labkit in a kernel with the versions of IPython, ipykernel and ipywidgets that Colab pins."""

import os
from pathlib import Path

import pytest
from kernels import Kernel

PACKAGES = Path(__file__).parents[1] / "build" / "colab"
pytestmark = pytest.mark.skipif(not PACKAGES.exists(), reason="`make test` installs Colab's versions")


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colab")
    path = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    with Kernel(folder, env=os.environ | {"PYTHONPATH": path, "IPYTHONDIR": str(folder)}) as kernel:
        kernel.run("import IPython, ipywidgets")
        assert kernel.value("(IPython.version_info[:2], ipywidgets.version_info[:2])") == ((7, 34), (7, 7))
        yield kernel


def test_a_diagnosis_names_the_cell_and_the_line(colab):
    number = colab.value("get_ipython().execution_count") + 1
    output = colab.attempt("def step():\n    dist.all_reduce(torch.ones(4 + dist.get_rank()))\nlabkit.run(step)")
    assert output.error == "WorldError" and len(output.traceback.splitlines()) < 10
    assert f"Cell In[{number}], line 2   dist.all_reduce(" in output.traceback


def test_cells_run_on_ranks(colab):
    number = colab.value("get_ipython().execution_count") + 1
    output = colab.attempt("%%ranks 0\nfrom IPython.display import Markdown, display\ndisplay(Markdown('*a*'))\ntypo")
    assert output.displays[0]["text/markdown"] == "*a*" and f"Cell In[{number}], line 4   typo" in output.traceback
    assert "%%time" in colab.attempt("%%ranks\n%time 1").stderr


def test_training_and_the_widgets(colab):
    assert colab.value("labkit.train('ddp', labkit.tasks.digits(), epochs=2).metric") > 0.7
    for widget in ("widgets.strategies()", "widgets.collectives()", "run(dist.barrier).zoom()"):
        assert "application/vnd.jupyter.widget-view+json" in colab.run(f"labkit.{widget}").displays[0]


def test_a_rank_updates_a_display(colab):
    cell = "%%ranks 0\nfrom IPython.display import clear_output\nprint(0)\nclear_output()\n"
    output = colab.run(cell + "display(1, display_id=True).update(2)")
    assert (output.stdout, output.displays) == ("", [{"text/plain": "[rank 0] 2"}])
