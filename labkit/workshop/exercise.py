"""`labkit.Exercise` and `labkit.check`: run a learner's function on real ranks, and say whether it is right."""

import copy
import difflib
import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch

from labkit.common.words import listed
from labkit.workshop.attempt import Attempt, Hint, Mistake, NotAttempted, call
from labkit.workshop.progress import save
from labkit.workshop.values import difference, same
from labkit.workshop.verdict import Verdict
from labkit.world.options import check_function, check_options, whole_number

Oracle = Callable[[list[tuple], int], Any]


@dataclass(frozen=True)
class Exercise:
    """A task for `labkit.check`, tried once for each world size in `ranks`.

    `inputs(ranks)` lists each rank's arguments. `oracle(inputs, rank)` works out, in one process, what that rank must
    return. `driver(answer, *arguments)` runs on each rank, if the answer needs setting up or works in place. `budget`
    limits a rank's "calls" and "bytes". `hints` are keyed by "wrong", "calls", "bytes", a finding's kind, words in its
    report, or an oracle that makes a known mistake; each is a text, or a gentle and a stronger one.
    """

    name: str
    inputs: Callable[[int], Sequence[tuple]] | None = None
    oracle: Oracle | None = None
    _: KW_ONLY
    ranks: Sequence[int] = (2, 3)
    budget: Mapping[str, int] = field(default_factory=dict)
    hints: Mapping[str | Oracle, Hint] = field(default_factory=dict)
    driver: Callable[..., Any] = call
    parameters: str = ""
    # In place of inputs and an oracle, for the course's exercises that judge more than values.
    _examine: Callable[[Attempt], None] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise TypeError(f"An exercise's name comes first, and is a text; got {self.name!r}.")
        if not self._examine and not all(map(callable, (self.inputs, self.oracle, self.driver))):
            raise TypeError("inputs, oracle and driver must be functions: inputs(ranks), oracle(inputs, rank).")
        if not isinstance(self.ranks, Sequence) or not self.ranks:
            raise TypeError(f"ranks lists the world sizes to try, as in ranks=[2, 3]; got {self.ranks!r}.")
        for ranks in self.ranks:
            check_options(ranks)
        if not isinstance(self.budget, Mapping) or self.budget.keys() - {"calls", "bytes"}:
            raise ValueError(f'A budget limits calls and bytes, as in budget={{"calls": 1}}; got {self.budget!r}.')
        for unit, limit in self.budget.items():
            whole_number(f"budget[{unit!r}]", limit, least=0)
        if not isinstance(self.hints, Mapping) or not all(map(_is_hint, self.hints.values())):
            raise TypeError('hints is a dict of texts or pairs of texts, as in hints={"wrong": "Is it a sum?"}.')


def check(name: str | Exercise, fn: Callable[..., Any]) -> Verdict:
    """Try `fn` as the answer to an exercise, and save the verdict. A wrong answer never raises."""
    exercise = _apart_from_the_course(name) if isinstance(name, Exercise) else _from_the_course(name)
    check_function(fn)
    try:
        verdict = Verdict(exercise.name, "passed", _examine(exercise, fn))
    except NotAttempted as stub:
        verdict = Verdict(exercise.name, "not attempted", f"{stub} Write your answer, and run the cell again.")
    except Mistake as mistake:
        hint, stronger = (mistake.hint, "") if isinstance(mistake.hint, str) else mistake.hint
        verdict = Verdict(exercise.name, "failed", mistake.message, hint, mistake.finding, stronger, mistake.draw)
    save(verdict)
    return verdict


def _apart_from_the_course(exercise: Exercise) -> Exercise:
    """Its verdict must not pass for that of the course's exercise of the same name."""
    from labkit.workshop.checks.catalogue import EXERCISES

    is_namesake = EXERCISES.get(exercise.name, exercise) is not exercise
    return replace(exercise, name=f"{exercise.name} (own)") if is_namesake else exercise


def _from_the_course(name: object) -> Exercise:
    from labkit.workshop.checks.catalogue import EXERCISES

    if not isinstance(name, str):
        raise TypeError(f"The exercise's name comes first, as in check('global-mean', fn); got {type(name).__name__}.")
    if name not in EXERCISES:
        near = difflib.get_close_matches(name, EXERCISES, cutoff=0.5)
        known = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"There are {listed(EXERCISES, most=100)}."
        raise ValueError(f"No exercise is called {name!r}. {known} For one of your own, pass the labkit.Exercise.")
    return EXERCISES[name]


def _examine(exercise: Exercise, fn: Callable[..., Any]) -> str:
    """Says what passed, or raises Mistake or NotAttempted."""
    if _is_empty(fn):
        raise NotAttempted("The function is empty.")
    if exercise.parameters:
        _check_signature(fn, exercise.parameters)
    attempt = Attempt(fn, {key: hint for key, hint in exercise.hints.items() if isinstance(key, str)})
    with torch.random.fork_rng(devices=[]), torch.enable_grad():  # the notebook's random numbers stay as they were
        torch.default_generator.manual_seed(0)
        if exercise._examine:
            exercise._examine(attempt)
        else:
            for ranks in exercise.ranks:
                _against_the_oracle(exercise, attempt, ranks)
    return attempt.summary()


def _against_the_oracle(exercise: Exercise, attempt: Attempt, ranks: int) -> None:
    assert exercise.inputs and exercise.oracle
    inputs = exercise.inputs(ranks)
    if not isinstance(inputs, Sequence) or len(inputs) != ranks or not all(isinstance(own, tuple) for own in inputs):
        raise TypeError(f"{exercise.name}: inputs({ranks}) must return a list of {ranks} tuples, one for each rank.")
    untouched, hints = _copied(inputs), exercise.hints  # an oracle or an answer may work in place
    expected = [exercise.oracle(_copied(untouched), rank) for rank in range(ranks)]
    for rank, got in enumerate(attempt.run(exercise.driver, inputs)):
        if not same(got, expected[rank]):
            known = (hints[key] for key in hints if callable(key) and same(got, key(_copied(untouched), rank)))
            verb = "returned" if exercise.driver is call else "ended with"
            attempt.fail(f"rank {rank} {verb} {difference(got, expected[rank])}", next(known, hints.get("wrong", "")))
    if "bytes" in exercise.budget:
        attempt.limit_bytes(exercise.budget["bytes"], hints.get("bytes", "Send less."))
    if "calls" in exercise.budget:
        attempt.limit_calls(exercise.budget["calls"], hints.get("calls", "Put more into each call."))


def _copied(inputs: Sequence[tuple]) -> list[tuple]:
    locks = {id(item): item for own in inputs for item in own if type(item).__module__.startswith("multiprocessing")}
    return copy.deepcopy(list(inputs), memo=locks)  # locks and queues cannot be copied


def _check_signature(fn: Callable[..., Any], parameters: str) -> None:
    try:
        inspect.signature(fn).bind(*parameters.split(","))
    except TypeError as error:
        raise Mistake(f"The function cannot be called: {error}.", f"It must take ({parameters}).") from None
    except ValueError:  # a built-in has no signature to look at
        pass


def _is_empty(fn: Callable[..., Any]) -> bool:
    """Whether the body is nothing but a docstring, `pass` or `...`."""
    if not inspect.isfunction(fn):
        return False
    steps = [step for step in dis.get_instructions(fn) if step.opname not in ("RESUME", "NOP", "RETURN_VALUE")]
    return all(step.opname.endswith("_CONST") and step.argval is None for step in steps)


def _is_hint(hint: object) -> bool:
    return isinstance(hint, str) or (isinstance(hint, tuple | list) and [*map(type, hint)] == [str, str])
