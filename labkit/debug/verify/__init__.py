"""`labkit.verify` and `labkit verify`: hold each step of the ranks against that of one process.

In the caller:                                     In each process:
  command.py       the command                       processes.py   a rank, or a reference
  runs.py          the launches; start here          observer.py    notes each step, as sketches.py's sketches
  judge.py         the verdict, from                 rows.py        the loaders' rows
    oracle.py        the ranks against one process   steady.py      dropout, BatchNorm and autocast
    replicas.py      the ranks against each other    alone.py       a world of one
    evidence.py      doubts and causes               files.py       writes go to a scratch folder
  verification.py  the result                      Between them: exchange.py
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

from labkit.common.notices import warn
from labkit.debug.verify import processes
from labkit.debug.verify.exchange import Plan
from labkit.debug.verify.runs import compare, failure_of
from labkit.debug.verify.verification import Verification
from labkit.world.api import launch
from labkit.world.options import check_function, check_options, check_timeout, whole_number
from labkit.world.result import Result, conclude


def verify(
    fn: Callable[..., Any],
    *args: Any,
    ranks: int = 2,
    steps: int | None = None,
    timeout: float | None = None,
    threads: int = 1,
    ignore: Iterable[str] = (),
) -> Verification:
    """Run `fn(*args)` on several ranks and as one process, and compare each optimizer step, or the first `steps`."""
    check_function(fn)
    options, limit = check_options(ranks, threads=threads, ignore=ignore), check_timeout(timeout)
    if options.ranks < 2:
        raise ValueError("verify compares several ranks with one process. Pass ranks=2 or more.")
    alone = dataclasses.replace(options, ranks=1, devices=options.devices[:1])

    def start(plan: Plan, on_tick: Callable[[], None]) -> Result:
        result, _ = launch(processes.call, (plan, fn, *args), alone if plan.side else options, limit, on_tick=on_tick)
        return result

    result = compare(start, Plan(options.ranks, math.inf if steps is None else whole_number("steps", steps)))
    if result.verdict != "unknown":
        conclude(result, None)
    else:
        conclude(result, failure_of(result.findings))
        warn(f"{result._outcome.words}.")
    return result
