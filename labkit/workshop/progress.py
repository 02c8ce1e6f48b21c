"""Verdicts saved beside the worksheets: one learner's progress, and a table of a class's."""

import collections
import csv
import fcntl
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labkit.common.files import write_atomically
from labkit.common.notices import notice, warn
from labkit.workshop.verdict import COLOURS, VERSION, Verdict

FILE = "labkit-progress.json"
_DATE_OR_TRUTH = re.compile(r"(?i)(true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]*\d)\s*")


class Progress(dict[str, str]):
    """Each exercise's status, by name."""

    def __repr__(self) -> str:
        lines = [self._counts()]
        for sheet, columns in self._by_sheet().items():
            lines += [f"{sheet}: {status}: {', '.join(names)}" for status, names in columns.items() if names]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from labkit.show.html import block, table, tag

        rows: list[list[str]] = [["worksheet", *(tag("b", status) for status in COLOURS)]]
        for sheet, columns in self._by_sheet().items():
            cells = [block("\n".join(names), style=f"color:{COLOURS[status]}") for status, names in columns.items()]
            rows.append([sheet, *cells])
        return block(tag("b", self._counts()), table(rows))

    def _by_sheet(self) -> dict[str, dict[str, list[str]]]:
        """The names of the exercises, by worksheet and then by status."""
        from labkit.workshop.checks.catalogue import SHEET_OF

        sheets: dict = collections.defaultdict(lambda: {status: [] for status in COLOURS})
        for name, status in self.items():
            sheets[SHEET_OF.get(name, "others")][status].append(name)
        return sheets

    def _counts(self) -> str:
        counts = collections.Counter(self.values())
        return ", ".join(f"{counts[status]} {status}" for status in COLOURS)


Class = dict[str, Progress | str]  # by learner; a text says why their file could not be read


def progress() -> Progress:
    """What is passed, failed and not attempted, by the latest answer to each exercise."""
    return _statuses(_read(_own_file()))


def course_exercises() -> dict[str, Any]:
    from labkit.workshop.checks.catalogue import EXERCISES

    return EXERCISES


def save(verdict: Verdict) -> None:
    path = _own_file()
    try:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # each open worksheet has a kernel of its own
            verdicts = _read(path)
            if verdict.status != "not attempted" or verdict.name not in verdicts:  # a fresh worksheet undoes nothing
                verdicts[verdict.name] = json.loads(verdict.to_json())
                with write_atomically(path) as file:
                    file.write(json.dumps({"version": VERSION, "verdicts": verdicts}, indent=1).encode())
        finally:
            os.close(folder)
    except (OSError, ValueError) as error:
        warn(f"this verdict was not saved. {error}")


def read_class(paths: Sequence[Path]) -> Class:
    """Each path is a learner's folder, or their progress file under any name."""
    learners: dict[Path, Progress | str] = {}
    for given in paths:
        path = Path(os.path.abspath(given))
        try:
            learners[path] = _statuses(_read(_learners_file(path)))
        except (OSError, ValueError) as error:
            if path.is_file() and ".json" not in path.name.lower():
                notice(f"{given} is left out: it is neither a learner's folder nor a {FILE}.")
            else:
                learners[path] = str(error)
    return dict(zip(_names(list(learners)), learners.values()))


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
    while len({parts[-1] for parts in names}) == 1 and min(map(len, names)) > 1:
        if len(names) == 1 and names[0][-1] not in (FILE, "exercises"):
            break
        names = [parts[:-1] for parts in names]
    shared = len(os.path.commonprefix([parts[:-1] for parts in names]))
    return ["/".join(parts[shared:]) for parts in names]


def _read(path: Path) -> dict[str, dict[str, Any]]:
    """The saved verdicts by name, which are none if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}. Move it away, and run the worksheets again.") from None
    match content:
        case {"version": 1, "verdicts": dict(verdicts)}:
            for name, verdict in verdicts.items():
                if not isinstance(verdict, dict) or verdict.get("status") not in list(COLOURS):
                    raise ValueError(f"{path} is damaged: {name!r} has an unknown status. Use one of {list(COLOURS)}.")
            return verdicts
        case {"version": version, "verdicts": _} | {"version": int(version)} if version != VERSION:
            raise ValueError(f"{path} has version {version!r}, and this labkit reads {VERSION}. Upgrade labkit.")
    raise ValueError(f"{path} is no progress file: it holds no verdicts.")


def _statuses(verdicts: dict[str, dict[str, Any]]) -> Progress:
    saved = {name: verdict["status"] for name, verdict in verdicts.items()}
    return Progress(dict.fromkeys(course_exercises(), "not attempted") | saved)
