"""How labkit speaks up: a notice tells what is going on, and a warning points at a line of the user's."""

import contextlib
import sys
import warnings

from labkit.common.frames import shell, users_place


def notice(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # nobody is reading
        sys.stderr.write(f"labkit: {text}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    """Raise a RuntimeWarning at the user's line, each time that the line runs."""
    place = users_place(sys._getframe())
    warnings.warn_explicit(f"labkit: {text}", RuntimeWarning, place.filename, place.lineno)


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")
