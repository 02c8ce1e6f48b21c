"""`labkit.Exercise` and `labkit.check`: run a learner's function on real ranks, and say whether it is right."""

import difflib
import dis
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from labkit.common.words import counted, listed
from labkit.workshop.progress import course_exercises, save
from labkit.workshop.trial import Mistake, NotAttempted, Oracle, Trial
from labkit.workshop.verdict import Verdict
from labkit.world.options import check_function, check_options, whole_number


@dataclass(frozen=True)
class Exercise:
    """A task for `labkit.check`, with one trial for each world size in `ranks`. docs/workshop.md has examples.

    `inputs(ranks)` lists each rank's arguments, and `describe(inputs)` tells the learner about them.
    `driver(answer, *arguments)` runs on each rank, if the answer needs setting up or works in place.
    `oracle(inputs, rank)` works out, in one process, what the driver must return on that rank.
    `judge(trial)` looks at more than those values, and calls `trial.compare()` for them.
    `budget` limits a rank's "calls" and "bytes".
    `hints` are keyed by an oracle that makes a known mistake, a finding's kind, words in its report, "calls", "bytes"
    or "wrong". Each is a text, a gentle and a stronger one, or a function of the trial that returns either, or None.
    """

    name: str
    inputs: Callable[[int], Sequence[tuple]]
    oracle: Oracle | None = None
    _: KW_ONLY
    ranks: Sequence[int] = (2, 3)
    budget: Mapping[str, int | Callable[[Trial], int]] = field(default_factory=dict)
    hints: Mapping[Any, Any] = field(default_factory=dict)
    driver: Callable = operator.call
    judge: Callable[[Trial], None] = Trial.compare
    describe: Callable[[Any], str] | None = None
    parameters: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise TypeError(f"An exercise's name comes first, and is a text; got {self.name!r}.")
        judged_by = self.oracle if self.judge is Trial.compare else self.judge
        if not all(map(callable, (self.inputs, judged_by, self.driver))):
            raise TypeError("inputs, oracle, driver and judge must be functions: inputs(ranks), oracle(inputs, rank).")
        if not isinstance(self.ranks, Sequence) or not self.ranks:
            raise TypeError(f"ranks lists the world sizes to try, as in ranks=[2, 3]; got {self.ranks!r}.")
        for ranks in self.ranks:
            check_options(ranks)
        if not isinstance(self.budget, Mapping) or self.budget.keys() - {"calls", "bytes"}:
            raise ValueError(f'A budget limits calls and bytes, as in budget={{"calls": 1}}; got {self.budget!r}.')
        for unit, limit in self.budget.items():
            if not callable(limit):
                whole_number(f"budget[{unit!r}]", limit, least=0)
        if not isinstance(self.hints, Mapping) or not all(map(_is_hint, self.hints.values())):
            raise TypeError('hints is a dict of texts or pairs of texts, as in hints={"wrong": "Is it a sum?"}.')


def check(name: str | Exercise, fn: Callable) -> Verdict:
    """Try `fn` as the answer to an exercise, and save the verdict. A wrong answer never raises."""
    exercise = name if isinstance(name, Exercise) else _from_the_course(name)
    check_function(fn)
    name = exercise.name
    if course_exercises().get(name, exercise) is not exercise:
        name += " (own)"  # its verdict must not pass for that of the course's exercise
    try:
        verdict = Verdict(name, "passed", _try_answer(exercise, fn))
    except NotAttempted as stub:
        verdict = Verdict(name, "not attempted", f"{stub} Write your answer, and run the cell again.")
    except Mistake as mistake:
        hint, stronger = (mistake.hint, "") if isinstance(mistake.hint, str) else mistake.hint
        verdict = Verdict(name, "failed", mistake.message, hint, mistake.finding, stronger, mistake.draw)
    save(verdict)
    return verdict


def _from_the_course(name: object) -> Exercise:
    exercises = course_exercises()
    if not isinstance(name, str):
        raise TypeError(f"The exercise's name comes first, as in check('global-mean', fn); got {type(name).__name__}.")
    if name not in exercises:
        near = difflib.get_close_matches(name, exercises, cutoff=0.5)
        known = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"There are {listed(exercises, most=100)}."
        raise ValueError(f"No exercise is called {name!r}. {known} For one of your own, pass the labkit.Exercise.")
    return exercises[name]


def _try_answer(exercise: Exercise, fn: Callable) -> str:
    """Says what passed, or raises Mistake or NotAttempted."""
    if inspect.isfunction(fn):
        _check_definition(fn, exercise.parameters)
    spent = ""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():  # the notebook's random numbers stay as they were
        torch.default_generator.manual_seed(0)
        for ranks in exercise.ranks:
            trial = _prepare(exercise, ranks)
            trial.run(fn, exercise.driver)
            exercise.judge(trial)
            for unit, limit in sorted(exercise.budget.items()):
                spent = trial.limit(unit, limit(trial) if callable(limit) else limit)
    return f"Right in {counted(len(exercise.ranks), 'trial')}, on {listed(sorted(set(exercise.ranks)))} ranks.{spent}"


def _prepare(exercise: Exercise, ranks: int) -> Trial:
    inputs = exercise.inputs(ranks)
    if not isinstance(inputs, Sequence) or len(inputs) != ranks or not all(isinstance(own, tuple) for own in inputs):
        raise TypeError(f"{exercise.name}: inputs({ranks}) must return a list of {ranks} tuples, one for each rank.")
    title = f"On {counted(ranks, 'rank')}"
    if exercise.describe:
        title += f", {exercise.describe(inputs)}"
    return Trial(title, inputs, exercise.oracle, exercise.hints)


def _check_definition(fn: Callable, parameters: str) -> None:
    """What can be seen without a launch: a body of nothing but a docstring, `pass` or `...`, or other parameters."""
    steps = [step for step in dis.get_instructions(fn) if step.opname not in ("RESUME", "NOP", "RETURN_VALUE")]
    if all(step.opname.endswith("_CONST") and step.argval is None for step in steps):
        raise NotAttempted("The function is empty.")
    try:
        if parameters:
            inspect.signature(fn).bind(*parameters.split(","))
    except TypeError as error:
        raise Mistake(f"The function cannot be called: {error}.", f"It must take ({parameters}).") from None


def _is_hint(hint: Any) -> bool:
    is_pair = isinstance(hint, tuple | list) and list(map(type, hint)) == [str, str]
    return is_pair or isinstance(hint, str) or callable(hint)
