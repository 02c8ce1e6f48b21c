"""A diverted process sees what an undiverted one would, and leaves the user's files as they were."""

import glob
import os
import random
import shutil
from pathlib import Path

import torch
from helpers import healthy, ship_by_value

from labkit.debug.verify.files import Diversion

ship_by_value(__name__)


def populate(folder):
    (folder / "old/inner").mkdir(parents=True)
    for name in "a", "old/a", "old/b", "old/inner/a":
        (folder / name).write_text(name)


def contents(folder):
    paths = glob.glob("**", root_dir=folder, recursive=True)
    return {path: (folder / path).is_dir() or (folder / path).read_bytes() for path in sorted(paths)}


def append(path, _):
    with open(path, "a") as file:
        file.write("more")


def save_and_load(path, _):
    torch.save(torch.ones(2), f"{path}.pt")
    return torch.load(f"{path}.pt", mmap=True).tolist()


def shuffle_files(folder, seed):
    """Random changes, and what each gave or whether it raised."""
    changes = [
        lambda path, other: Path(path).write_text(other),
        lambda path, _: Path(path).touch(exist_ok=False),
        lambda path, _: os.makedirs(path, exist_ok=True),
        lambda path, _: os.remove(path) if os.path.isfile(path) else os.rmdir(path),
        lambda path, _: shutil.rmtree(path),
        lambda path, other: os.path.isfile(path) and os.path.isfile(other) and os.replace(path, other),
        lambda path, other: os.path.exists(other) or other.startswith(path) or os.rename(path, other),
        lambda path, other: bool(shutil.copy2(path, other)),
        lambda path, _: sorted(os.listdir(path)),
        lambda path, _: Path(path).read_text(),
        append,
        save_and_load,
    ]
    os.chdir(folder)
    choices, outcomes = random.Random(seed), []
    names = ["a", "b", "old", "old/a", "old/b", "old/inner", "old/inner/a", "new", "new/a"]
    for _ in range(40):
        try:
            outcomes.append(choices.choice(changes)(*choices.sample(names, 2)))
        except (OSError, RuntimeError):
            outcomes.append("raised")
    return outcomes, contents(folder)


def test_random_changes_are_seen_and_do_not_reach_the_originals(tmp_path, monkeypatch):
    seeds = range(40)
    for seed in seeds:
        populate(tmp_path / f"plain{seed}")
        populate(tmp_path / f"diverted{seed}")
    before = contents(tmp_path / "diverted0")

    def diverted():
        Diversion(tmp_path / "scratch")
        return [shuffle_files(tmp_path / f"diverted{seed}", seed) for seed in seeds]

    monkeypatch.chdir(tmp_path)
    assert healthy(diverted, ranks=1)[0] == [shuffle_files(tmp_path / f"plain{seed}", seed) for seed in seeds]
    assert all(contents(tmp_path / f"diverted{seed}") == before for seed in seeds)
