"""Bring findings to the user's eyes, unless they were expected."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from labkit.watch.findings import RAISED, RETURNED, Finding, listed
from labkit.watch.sites import shell
from labkit.world.result import Result, WorldError


@dataclass
class Expectation:
    """What `labkit.expect` caught, once its block has ended."""

    _kinds: tuple[str, ...] = field(repr=False)
    finding: Finding | None = None
    result: Result | None = None


_expectation: contextvars.ContextVar[Expectation | None] = contextvars.ContextVar("expectation", default=None)


@contextlib.contextmanager
def expect(kind: str, *or_kinds: str) -> Iterator[Expectation]:
    """Show the report of a failure of this kind and go on. Fail if it does not happen."""
    kinds = (kind, *or_kinds)
    if unknown := [name for name in kinds if name not in RAISED + RETURNED]:
        raise ValueError(f"Unknown kind {unknown[0]!r}. The kinds are {listed(RAISED + RETURNED, most=20)}.")
    expectation = Expectation(kinds)
    token = _expectation.set(expectation)
    try:
        yield expectation
    except WorldError as error:
        if error.finding.kind not in kinds:
            raise AssertionError(f"Expected {' or '.join(kinds)}, but got {error.finding.kind}:\n{error}") from None
        expectation.finding, expectation.result = error.finding, error.result
        show(error.finding)
    finally:
        _expectation.reset(token)
    if expectation.finding is None:
        raise AssertionError(f"Expected {' or '.join(kinds)}, but the block ran without it.")


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def show(finding: Finding) -> None:
    if in_notebook():
        from IPython.display import display

        display({"text/plain": str(finding), "text/html": finding._repr_html_()}, raw=True)
    else:
        print(finding)


def conclude(result: Result, failure: Finding | None) -> Result:
    """Raise the failure, or else show the result's findings as warnings."""
    if failure:
        raise WorldError(failure, result)
    expectation = _expectation.get()
    for finding in result.findings:
        expected = expectation is not None and finding.kind in expectation._kinds
        if expectation and expected and expectation.finding is None:
            expectation.finding, expectation.result = finding, result
        if expected or in_notebook():
            show(finding)
        else:
            warnings.warn(f"labkit: {finding}", RuntimeWarning, stacklevel=3)
    return result
