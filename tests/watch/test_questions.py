"""The programs in questions/ get their answers from `labkit run`, and those in reports/ are shown at a marked line."""

import json
import re
import runpy
from pathlib import Path

import pytest
from helpers import PATIENCE, outcome

from labkit.cli import main

HERE = Path(__file__).parent
ANSWERS = {  # the flags, the kinds of finding, and patterns that the output must have
    "a_rows_differ_by_rank": ([], ["mismatch"], [r"float32\[\d+\]", "sparse=True"]),
    "b_gradients_stay_private": (
        ["--ranks", "1"],
        [],
        [
            r"3 workers share 1 parameter\. Their gradients are private: only worker 0 stepped, 30 times\.",
            r"in workers 1 and 2, the gradients of weight \(2\) never reach a step",
            "not checked: whether the gradients are those of one process",
        ],
    ),
    "b_never_shared": (
        ["--ranks", "1"],
        [],
        ["workers 0 and 1 trained private copies of weight and bias, .* The parent's own never changed"],
    ),
    "c_detached_and_never_trained": (
        [],
        [],
        [r"changed 2 parameters: head.weight and head.bias", "reached project.weight, project.bias, refine.weight and"],
    ),
    "d_every_worker_evaluates": (
        ["--ranks", "1"],
        [],
        ["2 workers share 2 parameters.* stepped 60 to 105 times", r"\d of 6 evaluations \(60 forward passes"],
    ),
    "e_edit_misses_the_masters": (
        ["--cpu"],
        [],
        ["have equal weights at the end", r"copies of 4 parameters, from which the model has parted in 0.weight "],
    ),
}
# What `labkit run` makes of each report: a finding of this kind, or a fact. The others are for `labkit verify`, or are
# in the docs' list of what cannot be seen.
FINDINGS = {
    "a3c_local_gradients_pile_up": "gradient",
    "ema_copied_back_on_rank0": "drift",
    "flat_average_skips_missing_gradients": "mismatch",
    "gradient_penalty_misses_last_bias": "ddp",
    "hogwild_forks_after_evaluating": "deadlock",
    "patience_reset_on_rank0_only": "deadlock",
    "rollout_queued_with_its_graph": "deadlock",
    "unscale_before_averaging": "drift",
}
FACTS = {
    "hogwild_scored_while_others_train": "were being stepped at",
    "layer_norm_clipped_on_rank0_only": "began with equal copies of norm.weight and norm.bias",
}
ONLY_VERIFY_NAMES_THE_LINE = {"ema_copied_back_on_rank0"}
REPORTS = sorted((HERE / "reports").glob("*.py"))


def run_script(path, flags, folder):
    main(["run", *flags, "--timeout", str(PATIENCE), "--json", str(folder / "run.json"), str(path)])
    report = json.loads((folder / "run.json").read_text())
    assert not report["failed_checks"]
    return report


@pytest.mark.parametrize("name", ANSWERS)
def test_question(name, tmp_path, capfd):
    flags, kinds, patterns = ANSWERS[name]
    report = run_script(HERE / "questions" / f"{name}.py", flags, tmp_path)
    output = capfd.readouterr().err
    assert [finding["kind"] for finding in report["findings"]] == kinds
    assert [pattern for pattern in patterns if not re.search(pattern, output)] == []
    assert "no findings" not in output


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.stem)
def test_report(path, tmp_path):
    program = runpy.run_path(str(path))
    if program.get("SCRIPT"):
        report = run_script(path, ["--ranks", "1"], tmp_path)
        findings, facts = report["findings"], report["summary"]
    else:
        result = outcome(program["main"], ranks=program["RANKS"])
        findings, facts = [finding.to_json_data(public=True) for finding in result.findings], result.facts
        assert not result.failed_checks
    if path.stem == "hogwild_forks_after_evaluating" and not findings:
        pytest.skip("this OpenMP survives a fork, or has only one thread")
    assert [finding["kind"] for finding in findings][:1] == ([FINDINGS[path.stem]] if path.stem in FINDINGS else [])
    shown = [finding["text"] for finding in findings]
    shown += [fact for fact in facts if any(words in fact for words in FACTS.values())]
    assert bool(shown) == (path.stem in FINDINGS | FACTS)
    if shown and path.stem not in ONLY_VERIFY_NAMES_THE_LINE:
        lines = path.read_text().splitlines()
        numbers = re.findall(rf"{path.name}, line (\d+)", "\n".join(shown))
        assert any(lines[int(number) - 1].endswith("# <- here") for number in numbers)
