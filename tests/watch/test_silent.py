"""The programs in silent/ get the finding that their KIND asks for, at a line that they mark, or else none."""

import json
import runpy
from pathlib import Path

import pytest
from helpers import PATIENCE, outcome

from labkit.cli import main

PROGRAMS = sorted((Path(__file__).parent / "silent").glob("*.py"))
VARIED = sorted((Path(__file__).parent / "varied").glob("*.py"))  # model-labelled
CAUGHT_ALL_THE_SAME = {"copied_before_wait": "race"}
TWO_FINDINGS = {"load_before_first_save": ["error", "race"], "hooks_reduce_in_ready_order": ["mismatch", "gradient"]}
# Words that the report must have: its evidence, or the true cause.
SAYS = {
    "averaged_but_never_broadcast": "Broadcast rank 0's weights",
    "freeze_after_wrap": "as after a warm-up, pass find_unused_parameters=True",
    "fsdp_text_only_batch": "call the same modules",
    "hooks_reduce_in_ready_order": "the gradient of image.weight",
    "no_sampler_same_batches": "Ranks 0 and 1 saw the same 8 batches",
    "one_shared_tensor_per_sample": "Share one large tensor",
    "join_before_draining_queue": "Get everything from the queue first",
    "producer_exits_before_get": "that producer has exited",
    "spawn_given_a_lambda": "top level of the file",
    "error_trainer_holds_thread_lock": "top level of the file",
    "error_pipe_sender_gone": "that producer has exited",
    "set_epoch_forgotten": "set_epoch(epoch)",
}


def is_script(path):
    return "SCRIPT = True" in path.read_text()


@pytest.mark.parametrize("path", [path for path in PROGRAMS if not is_script(path)], ids=lambda path: path.stem)
def test_function(path, capfd):
    program = runpy.run_path(str(path))
    kind = CAUGHT_ALL_THE_SAME.get(path.stem, program["KIND"])
    findings = outcome(program["main"], ranks=program["RANKS"]).findings
    kinds = TWO_FINDINGS.get(path.stem) or ([] if kind in ("healthy", "silent") else [kind])
    assert [finding.kind for finding in findings] == kinds
    assert "switched off" not in capfd.readouterr().err
    for finding in findings:
        assert finding.hint and finding.sites and SAYS.get(path.stem, "") in str(finding)
        assert all(site.filename == str(path) and site.source.endswith("# <- here") for site in finding.sites)


@pytest.mark.parametrize("path", [path for path in VARIED if not is_script(path)], ids=lambda path: path.stem)
def test_the_same_kinds_written_in_other_ways(path, capfd):
    program = runpy.run_path(str(path))
    findings = outcome(program["main"], ranks=program["RANKS"]).findings
    assert program["KIND"] in ([finding.kind for finding in findings] or ["healthy"])
    assert all(site.filename == str(path) for finding in findings for site in finding.sites)
    assert "switched off" not in capfd.readouterr().err


def scripts():
    for path in filter(is_script, PROGRAMS + VARIED):
        yield pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if "spawn" in path.read_text() else [])


@pytest.mark.parametrize("path", list(scripts()))
def test_script(path, tmp_path, capfd):
    kind, report = runpy.run_path(str(path))["KIND"], tmp_path / "findings.json"
    status = main(["run", "--ranks", "1", "--timeout", str(PATIENCE), "--json", str(report), str(path)])
    findings = json.loads(report.read_text())["findings"]
    assert [finding["kind"] for finding in findings] == ([] if kind in ("healthy", "silent") else [kind])
    assert status == (kind in ("deadlock", "error")) and "switched off" not in capfd.readouterr().err
    for finding in findings:
        assert SAYS.get(path.stem, "") in finding["hint"]
        assert any(site["source"].endswith("# <- here") for site in finding["sites"])
