"""Verdicts saved beside the worksheets: one learner's progress, and a table of a class's."""

import collections
import csv
import fcntl
import json
import os
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from labkit.common.notices import warn
from labkit.common.words import listed
from labkit.workshop.verdict import COLOURS, VERSION, Verdict

FILE = "labkit-progress.json"
_DATE_OR_TRUTH = re.compile(r"(?i)(true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]*\d)\s*")


class Progress(dict[str, str]):
    """Each exercise's status, by name."""

    def __repr__(self) -> str:
        lines = [
            f"{sheet}: {status}: {listed(names, most=len(names))}"
            for sheet, exercises in _worksheets(self).items()
            for status in COLOURS
            if (names := [name for name in exercises if self[name] == status])
        ]
        return "\n".join([self._counts(), *lines])

    def _repr_html_(self) -> str:
        def cell(names: list[str], status: str) -> str:
            lines = "<br>".join(escape(name) for name in names if self[name] == status)
            return f'<td style="text-align:left;vertical-align:top;color:{COLOURS[status]}">{lines}</td>'

        head = "".join(f'<th style="text-align:left">{title}</th>' for title in ("worksheet", *COLOURS))
        rows = "".join(
            f'<tr><th style="text-align:left">{sheet}</th>{"".join(cell(names, status) for status in COLOURS)}</tr>'
            for sheet, names in _worksheets(self).items()
        )
        table = f'<table style="margin:4px 0;table-layout:auto;font-size:inherit"><tr>{head}</tr>{rows}</table>'
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{self._counts()}</b>{table}</div>'

    def _counts(self) -> str:
        counts = collections.Counter(self.values())
        return ", ".join(f"{counts[status]} {status}" for status in COLOURS)


Class = dict[str, Progress | str]  # by learner; a text says why their file could not be read


def progress() -> Progress:
    """What is passed, failed and not attempted, by the latest answer to each exercise."""
    path = _own_file()
    return _statuses(_read(path) if path.exists() else {})


def save(verdict: Verdict) -> None:
    path = _own_file()
    try:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # each open worksheet has a kernel of its own
            verdicts = _read(path) if path.exists() else {}
            if verdict.status != "not attempted" or verdict.name not in verdicts:  # a fresh worksheet undoes nothing
                verdicts[verdict.name] = json.loads(verdict.to_json())
                draft = path.with_name(f".{FILE}")
                draft.write_text(json.dumps({"version": VERSION, "verdicts": verdicts}, indent=1))
                draft.replace(path)
        finally:
            os.close(folder)
    except (OSError, ValueError) as error:
        warn(f"this verdict was not saved. {error}")


def read_class(folders: Sequence[Path]) -> Class:
    folders = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    learners: Class = {}
    for folder, name in zip(folders, _names(folders)):
        try:
            learners[name] = _statuses(_read(_learners_file(folder)))
        except (OSError, ValueError) as error:
            learners[name] = str(error)
    return learners


def class_text(learners: Class) -> str:
    """A row for each exercise, since a terminal has no room for a column each."""
    import pandas as pd

    table = pd.DataFrame({name: own for name, own in learners.items() if isinstance(own, Progress)})
    totals = pd.DataFrame({"total passed": (table == "passed").sum()}).T
    return pd.concat([table.fillna("-").replace("not attempted", "-"), totals]).to_string(line_width=120)


def write_csv(learners: Class, path: Path) -> None:
    exercises = list(dict.fromkeys(name for own in learners.values() if isinstance(own, Progress) for name in own))
    rows: list[list[Any]] = [["learner", *exercises, "total passed", "problem"]]
    for name, own in learners.items():
        if isinstance(own, Progress):
            statuses = [own.get(exercise, "not attempted") for exercise in exercises]
            rows.append([name, *statuses, statuses.count("passed"), ""])
        else:
            rows.append([name, *("" for _ in exercises), "", own])
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:  # Excel needs the mark
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run =1+1 as a formula, make a number of 007 and a date of April-2."""
    is_at_risk = isinstance(cell, str) and cell and (not cell[0].isalpha() or _DATE_OR_TRUTH.fullmatch(cell))
    return f"'{cell}" if is_at_risk else cell


def _own_file() -> Path:
    here = Path.cwd()
    return here / "exercises" / FILE if (here / "exercises").is_dir() and not (here / FILE).exists() else here / FILE


def _learners_file(folder: Path) -> Path:
    if folder.is_file():
        return folder
    found = [path for pattern in ("", "exercises/", "*/exercises/") for path in sorted(folder.glob(pattern + FILE))]
    if not found:
        raise FileNotFoundError(f"There is no {FILE} in {folder}. It appears beside the worksheets at the first check.")
    if len(found) > 1:
        raise ValueError(f"{folder} holds {len(found)} files called {FILE}. Name each learner's own folder or file.")
    return found[0]


def _names(folders: list[Path]) -> list[str]:
    """The part of each path that the others do not have."""
    names = [folder.parts for folder in folders]
    while min(map(len, names)) > 1 and len(lasts := {parts[-1] for parts in names}) == 1:
        if len(names) == 1 and not lasts & {FILE, "exercises"}:
            break
        names = [parts[:-1] for parts in names]
    shared = len(os.path.commonprefix([parts[:-1] for parts in names]))
    return ["/".join(parts[shared:]) for parts in names]


def _read(path: Path) -> dict[str, dict[str, Any]]:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] == VERSION:
            if all(verdict["status"] in COLOURS for verdict in content["verdicts"].values()):
                return content["verdicts"]
            raise ValueError("a verdict has an unknown status")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else "it is no record of verdicts"
        raise ValueError(f"{path} is damaged: {reason}. Move it away, and run the worksheets again.") from None
    raise ValueError(f"{path} has version {content['version']!r}, and this labkit reads {VERSION}. Upgrade labkit.")


def _statuses(verdicts: dict[str, dict[str, Any]]) -> Progress:
    names = [name for names in _worksheets(verdicts).values() for name in names]
    return Progress({name: verdicts[name]["status"] if name in verdicts else "not attempted" for name in names})


def _worksheets(names: Iterable[str]) -> dict[str, list[str]]:
    """The course's exercises by worksheet, and then any other of these names."""
    from labkit.workshop.checks.catalogue import EXERCISES, WORKSHEETS

    sheets = {sheet: [exercise.name for exercise in exercises] for sheet, exercises in WORKSHEETS.items()}
    others = [name for name in names if name not in EXERCISES]
    return sheets | {"others": others} if others else sheets
