"""`labkit verify`: the same comparison for a script, with the flags of `labkit run`."""

import argparse
import functools
import sys
from collections.abc import Callable

from labkit.common.notices import notice
from labkit.debug.scripts import rehearsal, summary
from labkit.debug.scripts.flags import add_flags, read_flags
from labkit.debug.scripts.run import run_script
from labkit.debug.verify import processes
from labkit.debug.verify.exchange import Plan
from labkit.debug.verify.judge import Judge
from labkit.debug.verify.runs import compare
from labkit.world.options import whole_number
from labkit.world.result import Result

_STATUS = {"equal": 0, "differs": 1, "unknown": 3}


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("verify", help="compare a script's steps with one process's", allow_abbrev=False)
    parser.set_defaults(command=_verify)
    parser.add_argument("--steps", type=int, default=50, metavar="N", help="stop after so many (default: %(default)s)")
    add_flags(parser)


def _verify(flags: argparse.Namespace) -> int:
    flags.watch = True  # the ledger knows the models
    if flags.threads is None:  # four processes compute at once
        flags.threads = 1
    together, alone = read_flags(flags), read_flags(flags, ranks=1)
    plan = Plan(together.options.ranks, whole_number("--steps", flags.steps))

    def start(plan: Plan, on_tick: Callable[[], None]) -> Result:
        set_up = functools.partial(processes.set_up, plan)
        result, status = run_script(alone if plan.side else together, set_up, on_tick=on_tick)
        if status > 128:  # a signal
            summary.conclude(result, flags, sys.stderr)
            raise SystemExit(status)
        return result

    if together.gpus:
        notice(rehearsal.notice(together.gpus))
    result = compare(start, plan, _show_progress)
    if flags.json:
        summary.write_json(result, flags.json, {"verdict": result.verdict, "distances": result._outcome.gradients})
    if flags.trace:
        summary.write_trace(result, flags.trace)
    # Unlike `labkit run`, this says nothing of times and waits, which the comparison has stretched.
    for line in [*(f"{finding.kind}: {finding}" for finding in result.findings), *result._closing_lines()]:
        notice(line)
    if together.gpus:
        notice(rehearsal.LIMITS)
    return _STATUS[result.verdict] or int(flags.strict and bool(result.findings))


def _show_progress(judge: Judge) -> None:
    if judge.steps in (1, 2, 5) or judge.steps % 10 == 0:
        oracle, words = judge.oracle, "the ranks are compared only with each other"
        if judge.is_compared:
            words = f"{oracle.gradients[-1]:.1e} from one process, where rounding allows {oracle.tolerances[-1]:.1e}"
        notice(f"step {judge.steps}: {words}")
