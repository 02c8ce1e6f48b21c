"""The `labkit` command."""

import argparse
import signal
import sys
from pathlib import Path

from labkit.world.launch import run_script
from labkit.world.options import check_options, check_timeout
from labkit.world.result import WorldError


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
