"""`labkit.on_ranks`: a pytest test that runs on several ranks."""

import functools
from collections.abc import Callable
from typing import Any

from labkit.world.api import run
from labkit.world.options import whole_number
from labkit.world.result import WorldError


def on_ranks(ranks: int = 2, **options: Any) -> Callable[[Callable], Callable]:
    """Decorate a test, so that each of this many ranks runs it. `options` are those of `labkit.run`.

    Fixtures are made once, in pytest's process, and each rank gets a copy of their values.
    """
    if callable(ranks):
        raise TypeError("Say how many ranks the test needs, as in @labkit.on_ranks(2).")
    whole_number("ranks", ranks)

    def decorate(test: Callable) -> Callable:
        @functools.wraps(test)  # so that pytest finds the fixtures and the marks
        def on_each_rank(*args: Any, **fixtures: Any) -> None:
            import pytest

            report = ""
            try:
                result = run(_call, test, args, fixtures, ranks=ranks, **options)
            except WorldError as error:
                result = error.result
                report = f"{error.finding.kind}: {error}"
            # The others may well hang for want of a rank that skipped, but an error of their own still counts.
            if not report.startswith("error"):
                for outcome, reason in filter(None, result.values):
                    getattr(pytest, outcome)(reason)
            if report:
                pytest.fail(report, pytrace=False)

        return on_each_rank

    return decorate


def _call(test: Callable, args: tuple, fixtures: dict[str, Any]) -> tuple[str, str] | None:
    """In a rank. Gives the name of the function of pytest's with which the test ended early, and its reason."""
    import pytest

    try:
        test(*args, **fixtures)
    except pytest.skip.Exception as error:
        return "skip", error.msg or ""
    except pytest.xfail.Exception as error:
        return "xfail", error.msg or ""
    return None
