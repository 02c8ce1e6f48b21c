import collections
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import labkit
from labkit.cli import _read_sweep, main

ROOT = Path(__file__).parents[1]


def test_compare_prints_the_table_and_saves_the_figure(tmp_path, capsys):
    arguments = ["compare", "--strategies", "single,ddp", "--ranks", "3", "--epochs", "1", "--seeds", "1"]
    assert main([*arguments, "--output", str(tmp_path / "figure.png")]) == 0
    rows = {line.split()[0]: line.split()[1] for line in capsys.readouterr().out.splitlines()[2:]}
    assert rows["single"] == rows["ddp"] and rows["digits;"] == "3"
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_compare_sweeps(tmp_path, capsys):
    arguments = ["compare", "--strategies", "single,ddp", "--epochs", "1", "--seeds", "1"]
    assert main([*arguments, "--sweep", "ranks=1,2", "--sweep", "lr=.1", "--output", str(tmp_path / "f.svg")]) == 0
    labels = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert labels == ["single, lr=0.1", "ddp, ranks=1, lr=0.1", "ddp, ranks=2, lr=0.1"]
    assert "ideal" in (tmp_path / "f.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sweep", "ranks"], "as in ranks=1,2,4"),
        (["--sweep", "rank=1,2"], "Did you mean 'ranks'"),
        (["--strategies", "gossip"], "Unknown strategy"),
        (["--ranks", "0"], "ranks must be"),
        (["--output", "figure.doc"], "must end in"),
        (["--output", "no/such/figure.png"], "no folder"),
    ],
)
def test_compare_with_bad_options(arguments, words, capsys):
    assert main(["compare", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_doctor_on_a_sound_machine(capsys):
    assert main(["doctor"]) == 0
    assert "a planted mismatch was caught" in capsys.readouterr().out


def test_doctor_says_how_to_mend_things(monkeypatch, capsys):
    monkeypatch.setenv("LABKIT_START_METHOD", "frok")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(64e6))
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert "FAIL 2 ranks" in said and "Set it to 'fork' or 'spawn'" in said
    assert sys.platform != "linux" or "--shm-size" in said


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_away_from_the_checkout(source, tmp_path, capsys):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in ("labkit", "notebooks"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)

    def call(*command, cwd=tmp_path, **options):
        return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    pip, offline = (sys.executable, "-m", "pip", "--quiet"), ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        call(*pip, "wheel", *offline, str(copy))
        target = str(next(tmp_path.glob("torch_labkit-*.whl")))
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
        for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "copy")):
            call("git", *command, cwd=copy)
        target = f"git+{copy.as_uri()}"
    call(*pip, "install", *offline, "--no-compile", "--target", str(site), target)
    shutil.rmtree(copy)

    environ = os.environ | {"PYTHONPATH": str(site)}
    call(site / "bin" / "labkit", "lab", "mine", "--copy-only", "--solutions", env=environ)
    expected = [path for path in (ROOT / "notebooks").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    assert len(list((tmp_path / "mine").rglob("*.ipynb"))) == len(expected)
    assert (site / "labkit/notebooks/checks/catalogue.py").exists()
    if source == "git":  # pip builds the same wheel from it
        return

    sheet = nbformat.read(tmp_path / "mine/solutions/2_collectives_and_ddp.ipynb", as_version=4)
    sheet.cells.append(nbformat.v4.new_code_cell("print(*labkit.run(lambda: labkit.__file__).values)"))
    NotebookClient(sheet, resources={"metadata": {"path": tmp_path / "mine/exercises"}}).execute(env=environ)
    assert set(sheet.cells[-1].outputs[0].text.split()) == {str(site / "labkit" / "__init__.py")} != {labkit.__file__}
    assert main(["progress", str(tmp_path / "mine")]) == 0
    assert capsys.readouterr().out.split()[-3:] == ["total", "passed", "8"]


def test_a_swept_value_may_hold_commas():
    assert _read_sweep(["every={'0':2,'2':3},None", "lock=none,step"]) == {
        "every": [{"0": 2, "2": 3}, None],
        "lock": ["none", "step"],
    }
