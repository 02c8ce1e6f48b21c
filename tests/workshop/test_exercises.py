"""The worksheets, their generated copies, and the verdict on each wrong answer."""

import base64
import collections
import json
import re
import runpy
from pathlib import Path

import nbformat
import pytest
import torch
from labkit.workshop.checks.catalogue import EXERCISES, WORKSHEETS
from workshop.wrong_answers import collectives_and_ddp, find_the_bug, scale, shared_memory, unknown  # noqa: F401
from workshop.wrong_answers.registry import WRONG

import labkit
from labkit.workshop.trial import UNKNOWN_MISTAKE
from labkit.workshop.values import copied, same

ROOT = Path(__file__).parents[2]
SOLUTIONS = sorted(ROOT.glob("notebooks/solutions/*.ipynb"))
LESSONS = sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))
GENERATOR = runpy.run_path(str(ROOT / "tools/make_exercises.py"))
each_worksheet = pytest.mark.parametrize("solution", SOLUTIONS, ids=lambda path: path.stem)


def copy_of(solution):
    return ROOT / "notebooks/exercises" / solution.name


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def run_all(path, monkeypatch):
    """Runs a worksheet's cells in order, and returns the verdicts."""
    check, verdicts, variables = labkit.check, [], {"__name__": "__main__"}
    monkeypatch.setattr(labkit, "check", lambda *args: verdicts.append(check(*args)) or verdicts[-1])
    for cell in code_cells(path):
        exec(cell.source.removeprefix("%load_ext labkit\n"), variables)
    return verdicts


def write_solution(folder, *sources):
    path = folder / "solutions/sheet.ipynb"
    path.parent.mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources]), path)
    return path


def links(path):
    """Each link of a notebook, as the file that it leads to and its anchor."""
    texts = [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "markdown"]
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", "\n".join(texts))
    return [((path.parent / (name or path.name)).resolve(), anchor) for name, anchor in found]


def anchors(path):
    cells = nbformat.read(path, as_version=4).cells if path.suffix == ".ipynb" else []
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown") or path.read_text().lower()
    return [heading.replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]


def lessons_of_exercises():
    """By the links back in the statements."""
    cells = [cell for solution in SOLUTIONS for cell in nbformat.read(copy_of(solution), as_version=4).cells]
    statements = {match[1]: cell.source for cell in cells if (match := re.match(r"## (.*)", cell.source))}
    return {name: re.findall(r"\]\(\.\./(\d\d)_", text) for name, text in statements.items()}


@each_worksheet
def test_a_worksheet_has_a_heading_and_a_check_for_each_of_its_exercises(solution):
    names = [exercise.name for exercise in WORKSHEETS[solution.stem]]
    sources = "".join(cell.source for cell in code_cells(copy_of(solution)))
    assert re.findall(r'labkit.check\("(.*?)"', sources) == anchors(copy_of(solution))[1:] == names


def test_every_link_in_a_notebook_leads_to_a_file_and_a_heading():
    every = [(path.name, *link) for path in ROOT.glob("notebooks/**/[!.]*.ipynb") for link in links(path)]
    every = [link for link in every if "-checkpoint" not in link[0]]
    assert [link for link in every if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))] == []


def test_the_course_page_lists_every_lesson_and_exercise():
    targets, names = zip(*links(ROOT / "notebooks/start_here.ipynb"))
    assert set(LESSONS) <= set(targets) and set(EXERCISES) <= set(names)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_ends_with_its_exercises_and_the_next_lesson(lesson):
    ending = nbformat.read(lesson, as_version=4).cells[-1].source
    own = {name for name, lessons in lessons_of_exercises().items() if lesson.name[:2] in lessons}
    assert own <= set(re.findall(r"\(exercises/\w+\.ipynb#(.*?)\)", ending))
    assert lesson == LESSONS[-1] or f"({LESSONS[LESSONS.index(lesson) + 1].name})" in ending


def test_each_exercise_links_back_to_the_lessons_that_the_guide_names():
    guide = re.findall(r"^\| `([\w-]+)` \| ([\d, ]+) \|", (ROOT / "docs/workshop.md").read_text(), re.MULTILINE)
    assert {name: lessons.split(", ") for name, lessons in guide} == lessons_of_exercises()


def test_saved_figures_are_narrow_enough_to_read_in_a_small_window():
    too_wide = [
        path.name
        for path in [*LESSONS, *SOLUTIONS]
        for cell in code_cells(path)
        for output in cell.outputs
        if (image := output.get("data", {}).get("image/png")) and int.from_bytes(base64.b64decode(image)[16:20]) > 830
    ]
    assert too_wide == []


def test_the_first_releases_worksheets_call_the_same_names_with_the_same_parameters():
    released = json.loads((Path(__file__).parent / "samples/released-exercises.json").read_text())
    assert {name: EXERCISES[name].parameters for name in released} == released


def test_the_course_page_is_saved_without_anybodys_progress(tmp_path):
    page = ROOT / "notebooks/start_here.ipynb"
    assert [cell.outputs for cell in code_cells(page)] == [[]]
    notebook = nbformat.read(page, as_version=4)
    notebook.cells = [nbformat.v4.new_code_cell("1", metadata=own) for own in (code_cells(page)[0].metadata, {})]
    nbformat.write(notebook, tmp_path / page.name)
    runpy.run_path(str(ROOT / "tools/execute_notebooks.py"))["execute"](tmp_path / page.name)
    assert [len(cell.outputs) for cell in code_cells(tmp_path / page.name)] == [0, 1]


@pytest.mark.parametrize("exercise", [each for each in EXERCISES.values() if each.oracle], ids=lambda each: each.name)
def test_each_known_mistake_fails_and_is_told_from_the_others(exercise):
    torch.manual_seed(0)
    left = {key: hint for key, hint in exercise.hints.items() if callable(key)}
    for ranks in exercise.ranks:
        inputs = exercise.inputs(ranks)
        oracles = [exercise.oracle, *filter(callable, exercise.hints)]
        values = {oracle: [oracle(copied(inputs), rank) for rank in range(ranks)] for oracle in oracles}
        for mistake in [key for key in left if not same(values[key], values[exercise.oracle])]:
            alike = [exercise.hints[key] for key in oracles[1:] if same(values[mistake], values[key])]
            assert set(alike) == {left.pop(mistake)}, f"on {ranks} ranks"
    assert not left


def test_an_exercise_launches_each_world_size_once():
    assert [each.name for each in EXERCISES.values() if not len(each.ranks) == len(set(each.ranks)) <= 3] == []


def test_the_generated_copies_are_current():
    saved = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("notebooks/exercises/*.ipynb")}
    assert saved == {path.name: GENERATOR["worksheet"](path) for path in SOLUTIONS}, "run `make exercises`"


@each_worksheet
def test_solutions_are_saved_with_outputs_and_copies_without(solution):
    assert all(cell.outputs for cell in code_cells(solution) if "labkit.check" in cell.source)
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(copy_of(solution)))


@each_worksheet
def test_solutions_pass(solution, monkeypatch):
    last_verdicts = {verdict.name: verdict for verdict in run_all(solution, monkeypatch)}
    assert len(last_verdicts) == len(code_cells(copy_of(solution))) - 1
    assert all(verdict.passed for verdict in last_verdicts.values())


@each_worksheet
def test_each_check_in_a_solution_stops_the_notebook_if_it_goes_wrong(solution, monkeypatch):
    monkeypatch.setattr(labkit, "check", lambda name, fn: labkit.Verdict(name, "not attempted", ""))
    for cell in code_cells(solution)[1:]:
        with pytest.raises((AssertionError, AttributeError), match="not attempted|'kind'"):
            exec(cell.source, {"labkit": labkit})


@each_worksheet
def test_stubs_are_not_attempted_and_do_not_stop_run_all(solution, monkeypatch):
    statuses = [verdict.status for verdict in run_all(copy_of(solution), monkeypatch)]
    assert statuses == ["not attempted"] * (len(code_cells(copy_of(solution))) - 1)


def test_the_generator_removes_every_answer_and_keeps_the_rest(tmp_path):
    block = "    # BEGIN SOLUTION\n    secret()\n\n    secret()\n    # END SOLUTION\n"
    write_solution(tmp_path, f"def f():\n{block}    given()\n{block}", "# Solution\nsecret()")
    (made,) = GENERATOR["make_all"](tmp_path)
    stub = "    raise NotImplementedError  # replace this line with your answer\n"
    assert [cell.source for cell in code_cells(made)] == [f"def f():\n{stub}    given()\n{stub}"]


@pytest.mark.parametrize(
    "source", ["# BEGIN SOLUTION\nsecret()", "secret()\n# END SOLUTION", "given()\n# Solution\nsecret()"]
)
def test_the_generator_refuses_a_marker_that_would_leak_an_answer(source, tmp_path):
    with pytest.raises(ValueError, match="sheet.ipynb.*unpaired or misplaced"):
        GENERATOR["worksheet"](write_solution(tmp_path, source))


def test_each_exercise_has_wrong_answers_with_two_different_hints_and_one_with_none():
    hints = collections.Counter(name for name, _ in {(name, hint) for name, _, hint in WRONG})
    assert [name for name in EXERCISES if hints[name] < 3] == []
    assert {name for name, _, hint in WRONG if hint == UNKNOWN_MISTAKE} == set(EXERCISES)


@pytest.mark.parametrize(("name", "fn", "hint"), WRONG, ids=[f"{name}-{fn.__name__}" for name, fn, _ in WRONG])
def test_a_wrong_answer_fails_with_its_hint(name, fn, hint):
    verdict = labkit.check(name, fn)
    assert verdict.status == "failed"
    assert hint in verdict.hint, verdict


@pytest.mark.parametrize("name", EXERCISES)
def test_an_answer_that_ignores_its_inputs_fails(name):
    assert labkit.check(name, lambda *_: 0).status == "failed"
