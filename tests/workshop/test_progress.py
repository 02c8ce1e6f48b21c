import csv
import shutil
import threading
from pathlib import Path

import pytest
from labkit.workshop.checks.catalogue import EXERCISES

import labkit
from labkit.cli import main
from labkit.workshop.progress import FILE, save

SAMPLE = Path(__file__).parent / "samples/progress-1.json"


def learner(folder, content=None):
    path = Path(folder, "exercises", FILE)
    path.parent.mkdir(parents=True)
    path.write_bytes(SAMPLE.read_bytes() if content is None else content)
    return str(folder)


def table(*folders):
    assert main(["progress", "--output", "class.csv", "--", *folders]) == 0
    with open("class.csv", encoding="utf-8-sig", newline="") as file:
        return {row["learner"]: row for row in csv.DictReader(file)}


def test_the_latest_answer_counts_and_a_fresh_worksheet_undoes_nothing():
    assert labkit.progress() == dict.fromkeys(EXERCISES, "not attempted") and not list(Path().iterdir())
    seen = []
    for status in ("failed", "passed", "not attempted", "failed"):
        save(labkit.Verdict("snapshot", status, ""))
        seen.append(labkit.progress()["snapshot"])
    assert seen == ["failed", "passed", "passed", "failed"] and [path.name for path in Path().iterdir()] == [FILE]


def test_version_1_is_read_from_the_worksheets_and_from_the_course_page(monkeypatch):
    for folder in (learner("course"), "exercises"):
        monkeypatch.chdir(folder)
        shown = labkit.progress()
        assert (shown["global-mean"], shown["log-loss"], shown["<b>own</b>"]) == ("passed", "failed", "passed")
    assert str(shown).startswith(f"2 passed, 1 failed, {len(EXERCISES) - 2} not attempted")
    assert "&lt;b&gt;own" in shown._repr_html_() and "<b>own" not in shown._repr_html_()


def test_worksheets_that_save_at_once_lose_nothing():
    threads = [threading.Thread(target=save, args=[labkit.Verdict(name, "passed", "")]) for name in EXERCISES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(labkit.progress().values()) == {"passed"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (SAMPLE.read_bytes()[:80], "is damaged"),
        (b"[]", "no progress file"),
        (b'{"version": 1, "verdicts": {"snapshot": {"status": "=1+1"}}}', "'snapshot' has an unknown status"),
        (b'{"version": 2}', "Upgrade labkit"),
        (b'{"version": "1", "verdicts": {}}', "has version '1'"),
    ],
    ids=["cut", "list", "status", "newer", "text"],
)
def test_a_file_that_cannot_be_read_is_named_and_kept(content, words, capsys):
    Path(FILE).write_bytes(content)
    with pytest.warns(RuntimeWarning, match=f"not saved.*{FILE}.*{words}"):
        assert labkit.check("snapshot", lambda model, lock: None).status == "not attempted"
    with pytest.raises(ValueError, match=words):
        labkit.progress()
    assert Path(FILE).read_bytes() == content

    rows = table(learner("ann"), learner("bo", content), "nobody")
    assert [row["total passed"] for row in rows.values()] == ["2", "", ""] and words in rows["bo"]["problem"]
    said = capsys.readouterr().err
    assert f"bo/exercises/{FILE}" in said and "nobody" in said
    assert main(["progress", "bo"]) == 2


def test_a_stray_file_is_left_out_and_is_not_called_damaged(capsys):
    learner("class/ann")
    Path("class/notes.txt").write_text("Ann was late.")
    Path("class/photo.png").write_bytes(bytes(range(256)))
    shutil.copy(SAMPLE, "class/bo.txt")
    Path("class/cy.JSON").write_bytes(SAMPLE.read_bytes()[:80])
    rows = table(*sorted(map(str, Path("class").iterdir())))
    assert {name: row["total passed"] for name, row in rows.items()} == {"ann": "2", "bo.txt": "2", "cy.JSON": ""}
    notes, photo, cy = capsys.readouterr().err.splitlines()
    assert "notes.txt is left out" in notes and "photo.png is left out" in photo and "cy.JSON is damaged" in cy
    assert main(["progress", "class/notes.txt"]) == 2


def test_names_stay_text_in_a_spreadsheet():
    rows = table(*map(learner, ["=1+1", "-2", "@x", "007", 'Zoë, "Z"']))
    assert list(rows) == ["'=1+1", "'-2", "'@x", "'007", 'Zoë, "Z"']
    assert list(table(*map(learner, ["True", "April-2", "April"]))) == ["'True", "'April-2", "April"]
    assert rows["'007"]["log-loss"] == "failed" and rows["'007"]["'<b>own</b>"] == "passed"


def test_learners_are_named_by_what_sets_their_paths_apart():
    folders = [learner(f"class/{name}/labkit-lessons") for name in ("ann", "bo")]
    assert list(table(*folders, folders[0])) == list(table("class/ann", "class/bo")) == ["ann", "bo"]
    assert list(table(learner("di") + "/exercises")) == ["di"]
    assert list(table(shutil.copy(SAMPLE, "class/cy.json"), "class/ann")) == ["cy.json", "ann"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor(encoding):
    rows = table(learner("ann"), learner("bo", SAMPLE.read_text().replace("\n", "\r\n").encode(encoding)))
    assert rows["bo"] | {"learner": "ann"} == rows["ann"]


def test_the_table_never_replaces_a_notebook(capsys):
    assert main(["progress", learner("ann"), "--output", "ann/00_tour.ipynb"]) == 2
    assert "must end in .csv" in capsys.readouterr().err


def test_an_own_exercise_does_not_pass_its_namesake_in_the_course():
    labkit.check(labkit.Exercise("global-mean", lambda ranks: [()], lambda *_: 1, ranks=[1]), lambda: 1)
    assert (labkit.progress()["global-mean"], labkit.progress()["global-mean (own)"]) == ("not attempted", "passed")
