"""Hand out the notebooks, and open them."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from labkit.common.files import write_atomically
from labkit.workshop import NOTEBOOKS

COURSE_PAGE = "start_here.ipynb"
_COPIES = ".labkit-course.json"  # a digest of each notebook as it was handed out, to tell an edit from an upgrade


class Copied(NamedTuple):
    new: list[str]
    kept: list[str]
    outdated: list[str]  # those of `kept` that labkit has a newer version of


def copy_course(folder: Path, with_solutions: bool) -> Copied:
    """Add the notebooks that the folder lacks, and overwrite none."""
    if not (NOTEBOOKS / COURSE_PAGE).is_file():
        raise FileNotFoundError("This installation of labkit has no notebooks. Install it again from its folder.")
    patterns = ["*.ipynb", "exercises/*.ipynb"]
    if with_solutions or (folder / "solutions" / "1_shared_memory.ipynb").exists():
        patterns.append("solutions/*.ipynb")
    copied = Copied([], [], [])
    before = _digests(folder)
    digests = dict(before)
    try:
        for notebook in (path for pattern in patterns for path in sorted(NOTEBOOKS.glob(pattern))):
            name = str(notebook.relative_to(NOTEBOOKS))
            content = notebook.read_bytes()
            digest = hashlib.sha256(content).hexdigest()
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target):
                copied.kept.append(name)
            else:
                with write_atomically(target, durable=False) as file:  # half of one would pass for the learner's own
                    file.write(content)
                copied.new.append(name)
            if target.is_file() and target.read_bytes() == content:
                digests[name] = digest
            elif digests.get(name) != digest:
                copied.outdated.append(name)
        if digests != before:
            (folder / _COPIES).write_text(json.dumps({"version": 1, "digests": digests}, indent=1))
    except OSError as error:
        raise OSError(f"Cannot write in {folder}: {error.strerror}. Name a folder that you can write to.") from None
    return copied


def _digests(folder: Path) -> dict[str, str]:
    """Without them, any notebook that differs counts as outdated."""
    try:
        content = json.loads((folder / _COPIES).read_bytes())
        return dict(content["digests"]) if content["version"] == 1 else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def jupyter_command(folder: Path) -> list[str]:
    return [
        *(sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", "--allow-root"),
        f"--ServerApp.root_dir={folder.resolve()}",
        f"--LabApp.default_url=/lab/tree/{COURSE_PAGE}",
        # Neither of these may go online.
        *("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly"),
    ]


def open_jupyter(folder: Path) -> NoReturn:
    sys.stdout.flush()
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    os.execv(sys.executable, jupyter_command(folder))
