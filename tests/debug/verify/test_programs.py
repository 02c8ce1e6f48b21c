"""The verdict on each program of tests/watch/reports and tests/watch/silent that takes optimizer steps on ranks."""

import json
import runpy
from pathlib import Path

import pytest
from helpers import PATIENCE, outcome

import labkit
from labkit.cli import main

WATCH = Path(__file__).parents[2] / "watch"
PROGRAMS = {path.stem: path for folder in ("reports", "silent") for path in (WATCH / folder).glob("*.py")}

# The verdict on the program, and on its mended twin. "fails" is for ranks that hang or raise before they differ.
VERDICTS = {
    "codebook_learns_from_rank0_only": ("differs", "equal"),
    "ema_copied_back_on_rank0": ("differs", "equal"),
    "flat_average_skips_missing_gradients": ("fails", "equal"),
    "patience_reset_on_rank0_only": ("fails", "equal"),
    "unscale_before_averaging": ("differs", "equal"),
    # These draw batches or noise by hand.
    "averaged_but_never_broadcast": ("differs", "unknown"),
    "critic_left_out_of_averaging": ("differs", "unknown"),
    "freeze_after_wrap": ("differs", "unknown"),
    "gather_cuts_gradient": ("differs", "unknown"),
    "gradient_penalty_misses_last_bias": ("differs", "unknown"),
    "launcher_trains_a_copy": ("unknown", "unknown"),
    "ok_gather_for_metrics": ("unknown",),
    "optimizer_before_fully_shard": ("differs", "unknown"),
    "same_noise_on_every_rank": ("unknown", "unknown"),
    "spawn_shares_ddp_weights": ("differs", "unknown"),
    # These split a model by hand.
    "clip_each_pipeline_stage": ("unknown", "unknown"),
    "layer_norm_clipped_on_rank0_only": ("differs", "unknown"),
    # These draw the wrong rows, which is for the data check to find.
    "no_sampler_same_batches": ("unknown", "equal"),
    "set_epoch_forgotten": ("equal", "equal"),
    "split_differs_by_rank": ("equal", "equal"),
    "stream_not_split_by_worker": ("equal", "equal"),
    "ok_fixed_validation_sampler": ("equal",),
    "ok_tensor_parallel_same_batch": ("equal",),
}
CASES = [case for name, verdicts in VERDICTS.items() for case in zip([name, f"ok_mended_{name}"], verdicts)]


def test_no_program_is_left_out():
    texts = {name: path.read_text() for name, path in PROGRAMS.items()}
    on_ranks = {name for name, text in texts.items() if "SCRIPT = True" not in text or "init_process_group" in text}
    assert {name for name in on_ranks if "opt.step(" in texts[name] or ".step(opt" in texts[name]} == dict(CASES).keys()


def marked(name, expected):
    is_slow = PROGRAMS[name].parent.name == "silent" and "spawn" in PROGRAMS[name].read_text()
    return pytest.param(name, expected, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("name, expected", [marked(*case) for case in CASES])
def test_verdict(name, expected, tmp_path):
    program = runpy.run_path(str(PROGRAMS[name]))
    if program.get("SCRIPT"):
        report = tmp_path / "report.json"
        main(["verify", "--ranks", "1", "--timeout", str(PATIENCE), "--json", str(report), str(PROGRAMS[name])])
        data = json.loads(report.read_text())
    else:
        result = outcome(program["main"], launch=labkit.verify, ranks=program["RANKS"])
        data = {"verdict": result.verdict, "findings": [found.to_json_data(public=True) for found in result.findings]}
    kinds = [finding["kind"] for finding in data["findings"]]
    assert data["verdict"] == expected.replace("fails", "unknown")
    if expected == "differs":
        sources = [site["source"] for site in data["findings"][0]["sites"]]
        assert any(source.endswith("# <- here") or "opt.step()" in source for source in sources)
    elif expected == "fails" or program["KIND"] == "data":
        assert kinds == [program["KIND"]]
    else:
        assert kinds == []


def test_a_wrong_score_is_shown_beside_that_of_one_process():
    program = runpy.run_path(str(PROGRAMS["predictions_merged_out_of_order"]))
    assert "One process returned 1.0, and the ranks [0.5" in repr(outcome(program["main"], launch=labkit.verify))
