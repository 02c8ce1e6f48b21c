"""The `labkit` command."""

import argparse
import signal
import sys
from pathlib import Path

from labkit import tasks
from labkit.training.api import compare
from labkit.workshop import doctor, lessons
from labkit.world.launch import run_script
from labkit.world.options import check_options, check_timeout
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

    run = commands.add_parser("run", help="run a script on several ranks, as torchrun does, and watch it")
    run.set_defaults(command=_run)
    run.add_argument("--ranks", type=int, default=2, help="how many processes (default: 2)")
    run.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="stop after this long, and say where each rank was"
    )
    run.add_argument("--threads", type=int, default=1, help="torch threads per rank (default: 1)")
    run.add_argument("--no-watch", dest="watch", action="store_false", help="neither record nor check the calls")
    run.add_argument("--drift-every-step", action="store_true", help="compare DDP replicas after each optimizer step")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    lab = commands.add_parser("lab", help="copy the lessons and exercises to a folder, and open JupyterLab there")
    lab.set_defaults(command=_lab)
    lab.add_argument(
        "folder", nargs="?", type=Path, default=Path("labkit-lessons"), metavar="DIR", help="default: %(default)s"
    )
    lab.add_argument("--copy-only", action="store_true", help="do not open JupyterLab")
    lab.add_argument("--solutions", action="store_true", help="copy the exercises' answers too")

    race = commands.add_parser(
        "compare", help="compare strategies on the digits, as the tour does, and print the table"
    )
    race.set_defaults(command=_compare)
    race.add_argument("--strategies", nargs="+", default=_TOUR, metavar="NAME", help=f"default: {' '.join(_TOUR)}")
    race.add_argument("--ranks", type=int, default=2, help="default: %(default)s")
    race.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
    race.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")
    race.add_argument("--output", type=Path, metavar="FIGURE", help="save the figure, as .png, .svg or .pdf")

    commands.add_parser("doctor", help="check this machine, and say how to mend what fails").set_defaults(
        command=_doctor
    )
    return parser


def _run(options: argparse.Namespace) -> int:
    if not options.script.is_file():
        raise FileNotFoundError(f"There is no script at {options.script}. Give the path of a Python file.")
    checked = check_options(
        options.ranks, threads=options.threads, watch=options.watch, drift_every_step=options.drift_every_step
    )
    result, failure = run_script(options.script, options.arguments, checked, check_timeout(options.timeout))
    if failure:
        raise WorldError(failure, result)
    for finding in result.findings:
        print(f"labkit: warning: {finding.kind}: {finding}", file=sys.stderr)
    return 0


def _lab(options: argparse.Namespace) -> int:
    copied, kept = lessons.copy_lessons(options.folder, options.solutions)
    print(f"{options.folder}: {len(copied)} notebooks copied, {len(kept)} already there and left as they are.")
    return 0 if options.copy_only else lessons.open_jupyter(options.folder)


def _compare(options: argparse.Namespace) -> int:
    output = options.output
    if output and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--output must end in .png, .svg or .pdf; got {output}.")
    if output and not output.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {output.parent} for the figure. Make it first.")
    names = ",".join(options.strategies).replace(",", " ").split()
    comparison = compare(
        names, tasks.digits(), options.ranks, options.seeds, epochs=options.epochs, progress=sys.stderr.isatty()
    )
    print(comparison)
    if output:
        comparison.plot().savefig(output)
    return 0


def _doctor(_: argparse.Namespace) -> int:
    failed = False
    for name, outcome in doctor.examine():
        print(
            f"{outcome.status:5}{name:15}{outcome.found}" + f"\n{'':20}{outcome.remedy}" * bool(outcome.remedy),
            flush=True,
        )
        failed |= outcome.status == "FAIL"
    return int(failed)
