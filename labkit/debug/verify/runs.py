"""The launches of one verification, for a function or a script alike.

    this thread:    the ranks ------- step 1 --- step 2 --- step 3 ...
                                         | rows, weights
    two threads:    the references ---------- step 1 --- step 2 ...
                                                 | sketches
    a third:        the judge ------------------------ step 1 ...

The ranks may then run once more by themselves: with autocast on, or to find the write at which their replicas parted.
"""

import dataclasses
import reprlib
import tempfile
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.common.tensors import leaves, map_leaves
from labkit.common.words import counted
from labkit.debug.verify.exchange import CLOSED, ENDED, Exchange, Plan
from labkit.debug.verify.judge import Judge, TakesBatchesInTurn
from labkit.debug.verify.verification import Outcome, Verification
from labkit.watch.findings import FAILURES, Finding
from labkit.world.result import Result

Launch = Callable[[Plan, Callable[[], None]], Result]  # the second argument is to be called often, and may raise


class _Run(NamedTuple):
    result: Result  # the ranks'
    judge: Judge
    alone: Result | None  # a reference's, if it came to its own end


def compare(launch: Launch, plan: Plan, on_step: Callable[[Judge], None] = lambda _: None) -> Verification:
    try:
        result, judge, alone = _run(launch, plan, (1, -1), on_step)
    except TakesBatchesInTurn:
        result, judge, alone = _run(launch, dataclasses.replace(plan, in_turn=True), (1, -1), on_step)
    findings, witness = result.findings, judge
    if "autocast" in judge.seen and not judge.difference() and not failure_of(findings):
        again, witness, _ = _run(launch, dataclasses.replace(plan, autocast=True, is_quiet=True))
        findings = findings or again.findings
    difference = witness.difference()
    if difference and difference.is_a_write:
        tracing = dataclasses.replace(witness.plan, steps=difference.step, traced=difference.names[0], is_quiet=True)
        traced = _run(launch, tracing).judge
        if traced.steps == difference.step:
            witness = traced

    proofs = [finding.kind for finding in findings if finding.kind in ("drift", "gradient", "sharing")]
    failure = failure_of(findings)
    shortfall = "the ranks failed" if failure else judge.shortfall(_how_it_ended(alone, judge))
    oracle = judge.oracle
    findings = [dataclasses.replace(own, hint=own.hint.partition(" `labkit verify`")[0]) for own in findings]
    if difference and failure and failure.kind == "ddp":  # the reducer has said why it averaged nothing
        difference = difference._replace(hint=f"{failure.summary} {failure.hint}")
    if difference:
        findings = [witness.finding(difference), *findings]
        verdict, words = "differs", f"differs from one process at step {difference.step}"
    elif proofs:
        verdict, words = "differs", f"differs from a correct run, as the {proofs[0]} finding shows"
    elif shortfall:
        verdict, words = "unknown", f"unknown whether it equals one process: {shortfall}"
    else:
        within = f"{max(oracle.gradients):.1g}"
        verdict, words = "equal", f"equal to one process for {counted(judge.steps, 'step')}, within {within}"
    notes = witness.replicas.notes(witness.steps) + judge.notes()
    if failure and verdict == "differs":
        notes.append(f"The ranks failed after {counted(judge.steps, 'step')}: {failure.summary}")
    if witness.plan.autocast:
        notes.append("A further run, with autocast on, compared the ranks with each other.")
    if alone and any(isinstance(_plain(leaf), int | float) for leaf in leaves(alone.values)):
        notes.append(f"One process returned {_short(alone.values[0])}, and the ranks {_short(result.values)}.")
    first = difference and difference.step
    outcome = Outcome(verdict, words, notes, first, oracle.gradients, oracle.updates, oracle.tolerances)
    return Verification(result.values, findings, result._record, outcome)


def _run(launch: Launch, plan: Plan, sides: tuple[int, ...] = (), on_step: Callable = lambda _: None) -> _Run:
    with tempfile.TemporaryDirectory(prefix="labkit-verify-") as folder, ThreadPoolExecutor(3) as threads:
        exchange = Exchange(Path(folder))
        plan = dataclasses.replace(plan, exchange=exchange)
        judge = Judge(plan)

        def stop_if_closed() -> None:
            if exchange.has(CLOSED):
                raise CancelledError

        def stop_if_the_judge_failed() -> None:
            if following.done():
                following.result()

        try:
            plans = {side: dataclasses.replace(plan, side=side, is_quiet=True) for side in sides}
            references = {side: threads.submit(launch, own, stop_if_closed) for side, own in plans.items()}
            following = threads.submit(judge.follow, references, on_step)
            result = launch(plan, stop_if_the_judge_failed)
            exchange.put(ENDED)
            following.result()
            if judge.steps == plan.steps:  # the program was cut short, perhaps between a step and a broadcast
                is_parted = judge.replicas.difference
                result.findings = [found for found in result.findings if found.kind not in FAILURES]
                result.findings = [found for found in result.findings if found.kind != "drift" or is_parted]
            elif not failure_of(result.findings):
                wait(references.values())
                judge.one_goes_on = bool(judge.steps) and exchange.has(f"{judge.steps + 1}-reference1")
        finally:
            exchange.put(CLOSED)
    return _Run(result, judge, _result_of(references.get(1)))


def _result_of(launch: Future[Result] | None) -> Result | None:
    return None if not launch or isinstance(launch.exception(), CancelledError) else launch.result()


def failure_of(findings: list[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.kind in FAILURES), None)


def _how_it_ended(alone: Result | None, judge: Judge) -> str:
    failure = alone and failure_of(alone.findings)
    if not failure:
        return f"one process ended after {counted(len(judge.oracle.gradients), 'step')}, and the ranks went on"
    places = "".join(f" ({site.location})" for site in failure.sites[:1])
    return f"it cannot run as one process. {failure.summary.rstrip('.')}{places}"


def _short(value: Any) -> str:
    return reprlib.repr(map_leaves(_plain, value))


def _plain(leaf: Any) -> Any:
    """A number to five digits, and anything else by the name of its class."""
    if isinstance(leaf, torch.Tensor | np.generic) and not leaf.ndim:
        leaf = leaf.item()
    if isinstance(leaf, float):
        return float(f"{leaf:.5g}")
    return leaf if isinstance(leaf, int | None) else type(leaf).__name__
