"""The `labkit` command."""

import argparse
import ast
import contextlib
import signal
import sys
from pathlib import Path
from typing import Any

from labkit import tasks
from labkit.api import compare
from labkit.common.words import counted
from labkit.watch.registry import debugger
from labkit.workshop import course, doctor, progress
from labkit.world.result import WorldError

_TOUR = ["single", "hogwild", "allreduce", "ddp"]


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        return options.command(options)
    except (ValueError, TypeError, OSError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return 2
    except WorldError as error:
        print(f"labkit: {error.finding.kind}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="labkit", description="Run multi-process PyTorch, and see what happened.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    debugger.add_commands(commands)

    lab = commands.add_parser("lab", help="copy the lessons and exercises to a folder, and open JupyterLab there")
    lab.set_defaults(command=_lab)
    lab.add_argument(
        "folder", nargs="?", type=Path, default=Path("labkit-lessons"), metavar="DIR", help="default: %(default)s"
    )
    lab.add_argument("--copy-only", action="store_true", help="do not open JupyterLab")
    lab.add_argument("--solutions", action="store_true", help="copy the exercises' answers too")

    marks = commands.add_parser("progress", help="show which exercises learners have passed, from their saved verdicts")
    marks.set_defaults(command=_progress)
    marks.add_argument("folders", nargs="*", type=Path, metavar="FOLDER", help="one for each learner (default: .)")
    marks.add_argument("--output", type=Path, metavar="CSV", help="save the table of learners by exercise")

    race = commands.add_parser(
        "compare", help="compare strategies on the digits, as the tour does, and print the table"
    )
    race.set_defaults(command=_compare)
    race.add_argument("--strategies", nargs="+", default=_TOUR, metavar="NAME", help=f"default: {' '.join(_TOUR)}")
    race.add_argument("--ranks", type=int, default=2, help="default: %(default)s")
    race.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
    race.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")
    race.add_argument(
        "--sweep",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUES",
        help="run every combination, as in --sweep ranks=1,2,4 lr=0.1,0.3; the figure is against the first name",
    )
    race.add_argument("--output", type=Path, metavar="FIGURE", help="save the figure, as .png, .svg or .pdf")

    commands.add_parser("doctor", help="check this machine, and say how to mend what fails").set_defaults(
        command=_doctor
    )
    return parser


def _lab(options: argparse.Namespace) -> int:
    new, kept, outdated = course.copy_course(options.folder, options.solutions)
    print(f"{options.folder}: {counted(len(new), 'notebook')} copied, {len(kept)} already there and left as they are.")
    if new and kept:
        print("Added:", *new, sep="\n  ")
    if outdated:
        print("These have a newer version. To get it, rename your copy and run this again:", *outdated, sep="\n  ")
    if not (options.folder / "solutions").is_dir():
        print("For the exercises' answers, run this again with --solutions.")
    return 0 if options.copy_only else course.open_jupyter(options.folder)


def _progress(options: argparse.Namespace) -> int:
    output = _checked_output(options.output, ".csv")
    learners = progress.read_class(options.folders or [Path()])
    problems = [problem for problem in learners.values() if isinstance(problem, str)]
    for problem in problems:
        print(f"labkit: {problem}", file=sys.stderr)
    if len(problems) == len(learners):
        return 2
    print(progress.class_text(learners))
    if output:
        progress.write_csv(learners, output)
    return 0


def _compare(options: argparse.Namespace) -> int:
    output = _checked_output(options.output, ".png", ".svg", ".pdf")
    sweep = _read_sweep(options.sweep)
    names = ",".join(options.strategies).replace(",", " ").split()
    variants: dict[str, dict] = {name: {"strategy": name} for name in names}
    # Hogwild steps on each rank's share, which must then be as large as the others' whole batch.
    if "hogwild" in variants and sweep.keys().isdisjoint(["ranks", "batch_size"]):
        variants["hogwild"]["batch_size"] = 64 * max(options.ranks, 1)
    try:
        comparison = compare(
            variants,
            tasks.digits,
            options.ranks,
            options.seeds,
            sweep=sweep,
            epochs=options.epochs,
            progress=sys.stderr.isatty(),
        )
    except (KeyboardInterrupt, WorldError) as error:
        partial = vars(error)["comparison"]
        if partial.runs:
            print("Only these runs had finished:", partial, sep="\n")
        raise
    print(comparison)
    if output:
        comparison.plot(x=next(iter(sweep), None)).savefig(output)
    return 0


def _read_sweep(words: list[str]) -> dict[str, list]:
    sweep = {}
    for word in words:
        name, _, values = word.partition("=")
        if not values or name in sweep:
            raise ValueError(f"--sweep takes each name once, with its values, as in ranks=1,2,4; got {word!r}.")
        try:
            sweep[name] = ast.literal_eval(f"[{values}]")
        except (ValueError, SyntaxError):  # there are bare words among them
            sweep[name] = [_read_value(value.strip()) for value in values.split(",") if value.strip()]
    return sweep


def _read_value(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    return text


def _checked_output(path: Path | None, *suffixes: str) -> Path | None:
    if path and path.suffix.lower() not in suffixes:
        raise ValueError(f"--output must end in {' or '.join(suffixes)}; got {path}.")
    if path and not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for --output. Make it first.")
    return path


def _doctor(_: argparse.Namespace) -> int:
    failed = False
    for name, outcome in doctor.examine():
        print(f"{outcome.status:5}{name:15}{outcome.found}", flush=True)
        if outcome.remedy:
            print(f"{'':20}{outcome.remedy}", flush=True)
        failed |= outcome.status == "FAIL"
    return int(failed)
