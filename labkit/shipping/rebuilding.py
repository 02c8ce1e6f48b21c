"""The small steps from which a pickle rebuilds a value."""

from collections.abc import Callable
from typing import Any


class Rebuilt:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable, *arguments: Any) -> None:
        self.recipe = function, arguments

    def __reduce__(self) -> tuple:
        return self.recipe


def same(value: Any, *_: Any) -> Any:
    """The first argument. Any others have done their work by being unpickled."""
    return value


def set_attributes(value: Any, attributes: dict) -> None:
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
