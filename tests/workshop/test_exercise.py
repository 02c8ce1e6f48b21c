"""`labkit.check` and `labkit.Exercise`: verdicts, how they show, and answers that hang, crash or make no sense."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import labkit
from labkit.workshop import trial

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each rank would import pytest


def global_mean(values):
    totals = torch.tensor([values.sum(), len(values)])
    dist.all_reduce(totals)
    return totals[0] / totals[1]


def test_a_pass_is_true_and_says_what_was_tried():
    verdict = labkit.check("global-mean", global_mean)
    assert verdict and verdict.passed and (verdict.status, verdict.hint, verdict.finding) == ("passed", "", None)
    assert str(verdict).startswith("global-mean: passed. Right in 2 trials, on 2 and 3 ranks.")


def test_checking_leaves_the_notebooks_random_numbers_alone_and_works_under_no_grad():
    before = torch.get_rng_state()
    with torch.no_grad():
        verdict = labkit.check("average-gradients", lambda model: 0)
    assert "still the rank's own" in verdict.hint
    assert torch.equal(before, torch.get_rng_state())


def only_a_docstring(values):
    """To do."""


def raises_with_words(values):
    raise NotImplementedError("later")


@pytest.mark.parametrize("stub", [only_a_docstring, raises_with_words, lambda values: None])
def test_a_stub_is_not_attempted(stub):
    verdict = labkit.check("global-mean", stub)
    assert verdict.status == "not attempted" and not verdict and not verdict.passed


def test_torchs_own_not_implemented_error_is_a_failure():
    verdict = labkit.check("global-mean", lambda values: values.to_sparse().sort())
    assert verdict.status == "failed" and "NotImplementedError" in verdict.finding.summary


def test_an_unknown_name_lists_the_near_ones_or_else_all():
    with pytest.raises(ValueError, match="Did you mean 'ring-gather'"):
        labkit.check("ring_gather", global_mean)
    with pytest.raises(ValueError, match="There are clip-weights, .* and pipeline-send"):
        labkit.check("?", global_mean)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="name comes first"):
        labkit.check(global_mean, "global-mean")
    with pytest.raises(TypeError, match="uncalled"):
        labkit.check("global-mean", 0.5)


def test_a_wrong_signature_gets_the_right_one():
    assert labkit.check("claim-batch", global_mean).hint == "It must take (counter, lock)."


@pytest.mark.parametrize(
    "value", ["text", {"mean": 1}, [[1], [2, 3]], torch.eye(2).to_sparse(), float("nan")], ids=type
)
def test_a_value_of_any_type_gets_a_verdict(value):
    for name in ("global-mean", "sharded-lookup", "snapshot"):
        assert labkit.check(name, lambda *_: value).status == "failed"


def spins(values):
    while True:
        values = values + 0


def waits_for_its_own_lock(values):
    lock = threading.Lock()
    with lock, lock:
        return 0


@pytest.mark.parametrize("fn", [spins, waits_for_its_own_lock])
def test_a_hang_ends_with_the_line_that_each_rank_is_at(fn, monkeypatch):
    monkeypatch.setattr(trial, "TIME_LIMIT", 0.5)
    verdict = labkit.check("global-mean", fn)
    assert verdict.finding.kind == "timeout" and "never ends" in verdict.hint
    assert [(site.rank, site.filename) for site in verdict.finding.sites] == [(0, __file__), (1, __file__)]
    assert "raise timeout" not in str(verdict)


def test_a_barrier_inside_the_lock_is_diagnosed_without_a_timeout():
    def answer(model, buffers, x, y, lr, lock):
        with lock:
            dist.barrier()

    verdict = labkit.check("gradient-buffer", answer)
    assert "rank 1 waits for the lock, and rank 0 keeps it" in verdict.finding.summary
    assert verdict.finding.sites[0].source == "with lock:" and "before any barrier" in verdict.hint


def test_a_crash_is_a_verdict():
    assert labkit.check("global-mean", lambda values: os._exit(3)).finding.kind == "crash"


def test_a_deadlock_shows_the_calls_and_a_blown_budget_the_timeline():
    deadlocked = labkit.check("global-mean", lambda values: dist.barrier() or dist.get_rank() or dist.barrier())
    wasteful = labkit.check("global-mean", lambda values: dist.barrier() or global_mean(values))
    assert deadlocked.finding.kind == "deadlock" and "used 2 calls, and the budget is 1" in wasteful.message
    for verdict in (deadlocked, wasteful):
        assert verdict._repr_html_().count('src="data:image/png;base64,iVBOR') == 1


def test_a_finding_appears_once_and_only_in_the_verdict(capfd):
    def answer(model, scale, step):
        next(model.parameters()).data += dist.get_rank()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        verdict = labkit.check("weight-noise", answer)
    assert capfd.readouterr() == ("", "")
    assert verdict.finding.sites == []  # the line that wrapped the model is the check's, not the learner's
    assert str(verdict).count("The replicas") == verdict._repr_html_().count("The replicas") == 1


def raises_markup(values):
    raise ValueError("<script>")


@pytest.mark.parametrize("fn", [raises_markup, lambda values: "<script>"])
def test_the_learners_text_stays_text(fn):
    html = labkit.check("global-mean", fn)._repr_html_()
    assert "<script>" not in html and "&lt;script&gt;" in html


def test_a_verdict_as_json():
    verdict = labkit.check("global-mean", raises_markup)
    saved = json.loads(verdict.to_json())
    assert [saved[key] for key in ("version", "name", "status", "hint")] == [1, "global-mean", "failed", verdict.hint]
    assert list(saved["finding"]) == ["kind", "summary", "details", "sites"]
    assert list(saved["finding"]["sites"][0]) == ["rank", "filename", "lineno", "doing", "location", "source"]
    assert saved["finding"]["kind"] == "error" and saved["finding"]["sites"][0]["filename"] == __file__
    assert json.loads(labkit.check("global-mean", global_mean).to_json())["finding"] is None


def test_the_fix_is_kept_behind_a_click():
    def clips_the_model_alone(model, masters, limit):
        for p, master in zip(model.parameters(), masters):
            p.data.copy_(master).clamp_(-limit, limit)

    verdict = labkit.check("master-weights", clips_the_model_alone)
    shown, hidden = verdict._repr_html_().split("<details>")
    assert "Clip them" in verdict.stronger_hint and "Clip them" in hidden
    assert "Clip" not in shown + str(verdict) and "would be saved" in verdict.message


def global_max(**changes):
    fields = {
        "inputs": lambda ranks: [(torch.arange(3.0) + rank,) for rank in range(ranks)],
        "oracle": lambda inputs, rank: torch.cat([values for (values,) in inputs]).max(),
        "ranks": [1, 3],
        "budget": {"calls": 1, "bytes": 4},
        "hints": {
            lambda inputs, rank: inputs[rank][0].max(): "own",
            "wrong": ("gentle", "strong"),
            "bytes": "less",
            "deadlock": "everyone",
        },
    }
    return labkit.Exercise("global-max", **fields | changes)


def reduced(tensor, op=dist.ReduceOp.MAX):
    dist.all_reduce(tensor, op)
    return tensor


@pytest.mark.parametrize(
    ("fn", "status", "hint"),
    [
        (lambda values: reduced(values.max()).numpy(), "passed", ""),
        (lambda values: values.max(), "failed", "own"),
        (lambda values: reduced(values.max(), dist.ReduceOp.SUM), "failed", "gentle"),
        (lambda values: reduced(values).max(), "failed", "less"),
        (lambda values: dist.get_rank() or reduced(values.max()), "failed", "everyone"),
    ],
)
def test_an_instructors_own_exercise(fn, status, hint):
    verdict = labkit.check(global_max(), fn)
    assert (verdict.name, verdict.status, verdict.hint) == ("global-max", status, hint)
    assert labkit.progress()["global-max"] == status


def test_an_exercise_may_hand_out_shared_memory_and_a_lock():
    def count(counter, lock):
        with lock:
            counter += 1
        dist.barrier()
        return counter.item()

    def inputs(ranks):
        return [(torch.tensor(5).share_memory_(), multiprocessing.get_context("spawn").Lock())] * ranks

    assert labkit.check(labkit.Exercise("count", inputs, lambda inputs, rank: inputs[0][0] + len(inputs)), count)


def test_the_oracle_sees_the_gradients_and_forward_passes_that_the_ranks_see():
    def inputs(ranks):
        models = [torch.nn.Linear(3, 1) for _ in range(ranks)]
        for model in models:
            model.weight.step_size = 0.5
            model.last_output = model(torch.randn(4, 3))
            model.last_output.sum().backward()
        return [(model, model(torch.randn(2, 3))) for model in models]

    def seen(model, output):
        grad = model.weight.grad * model.weight.step_size
        return [grad, model.last_output.detach(), output.detach(), output.requires_grad]

    exercise = labkit.Exercise("seen", inputs, lambda inputs, rank: seen(*inputs[rank]), ranks=[2])
    assert labkit.check(exercise, seen)
    assert not labkit.check(exercise, lambda model, output: seen(model.weight.grad.zero_() is None or model, output))


def test_a_known_mistake_must_match_on_every_rank_and_alone():
    def verdict(**hints):
        oracles = {(lambda inputs, rank, value=value: value[rank]): hint for hint, value in hints.items()}
        return labkit.check(global_max(ranks=[2], hints=oracles), lambda values: dist.get_rank())

    assert verdict(first_only=[0, 7], both=[0, 1]).hint == "both"
    assert verdict(one=[0, 1], other=[0, 1]).hint == verdict(first_only=[0, 7]).hint == trial.UNKNOWN_MISTAKE


def test_a_judge_sees_the_shared_inputs_and_the_calls_and_a_hint_may_look_at_the_trial():
    def judge(trial):
        if len(trial.calls):
            trial.fail(f"it called {trial.calls['op'].iloc[0]}.", ("gentle", "strong"))
        trial.compare([trial.inputs[0][0] - trial.before[0][0]])

    exercise = labkit.Exercise(
        "mark",
        lambda ranks: [(torch.ones(ranks).share_memory_(),)] * ranks,
        lambda inputs, rank: torch.ones(len(inputs)),
        ranks=[2],
        judge=judge,
        describe=lambda inputs: "with a shared tensor",
        hints={"error": lambda trial: f"{trial.finding.kind} on {trial.ranks}"},
    )
    assert labkit.check(exercise, lambda marks: marks[dist.get_rank()].add_(1))
    waits = labkit.check(exercise, lambda marks: dist.barrier())
    assert (waits.message, waits.stronger_hint) == ("On 2 ranks, with a shared tensor: it called barrier.", "strong")
    assert labkit.check(exercise, lambda marks: marks[2]).hint == "error on 2"


def test_an_oracle_that_works_in_place_does_not_do_the_learners_work():
    def driver(answer, values):
        answer(values)
        return values

    exercise = global_max(oracle=lambda inputs, rank: inputs[rank][0].mul_(2), driver=driver, hints={})
    assert labkit.check(exercise, lambda values: values.mul_(2))
    assert "[0.0, 1.0, 2.0], and one process gets [0.0, 2.0, 4.0]" in labkit.check(exercise, lambda x: x * 2).message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"oracle": 3.0}, "must be functions"),
        ({"ranks": 2}, "world sizes"),
        ({"ranks": [0]}, "1 or more"),
        ({"budget": {"call": 1}}, "limits calls and bytes"),
        ({"budget": {"calls": -1}}, "0 or more"),
        ({"hints": ["Try max."]}, "hints is a dict"),
        ({"inputs": lambda ranks: [torch.ones(1)] * ranks}, "list of 1 tuples"),
    ],
)
def test_a_mistake_in_an_exercise_is_raised_and_not_blamed_on_the_learner(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        labkit.check(global_max(**changes), global_mean)


def test_the_guides_examples_pass():
    guide = (Path(__file__).parents[2] / "docs/workshop.md").read_text()
    variables = {"__name__": "__main__"}
    for block in guide.split("```python")[1:]:
        exec(block.split("```")[0], variables)
    assert [labkit.progress()[name] for name in ("global-mean", "global-max", "halve-shared")] == ["passed"] * 3


def test_importing_labkit_loads_no_exercises_pandas_or_matplotlib():
    code = "import sys, labkit; print({'labkit.workshop.checks', 'pandas', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
