"""The one table of what labkit has changed in other packages, so that any change can be undone, in any order."""

import functools
import importlib.machinery
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from labkit.common.frames import Role, declare

declare(__file__, Role.HOOK)

_INHERITED = object()  # stands for an attribute that the owner does not have itself
_originals: dict[tuple[Any, str], Any] = {}
_applied: dict[tuple[Any, str], list["Patch"]] = {}


@dataclass(eq=False)
class Patch:
    """One change to an attribute of a class or a module. In a `with` statement, it lasts until the block ends."""

    owner: Any
    name: str
    make: Callable[[Any], Any]

    def apply(self) -> Self:
        key = self.owner, self.name
        replacement = self.make(getattr(self.owner, self.name))
        _originals.setdefault(key, vars(self.owner).get(self.name, _INHERITED))
        setattr(self.owner, self.name, replacement)
        _applied.setdefault(key, []).append(self)
        return self

    def undo(self) -> None:
        """Put the original back, and then the other patches of the same attribute."""
        key = self.owner, self.name
        if self not in _applied.get(key, ()):
            return
        original = _originals.pop(key)
        if original is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, original)
        for patch in _applied.pop(key):
            if patch is not self:
                patch.apply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> Patch:
    """Set the attribute to `make(its present value)`. Raises AttributeError if there is no such attribute."""
    return Patch(owner, name, make).apply()


def wrap(owner: Any, name: str, wrapper: Callable) -> Patch:
    """Send each call of a function or method to `wrapper(the original, *args, **kwargs)`."""

    def make(original: Callable) -> Callable:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return wrapped

    return replace(owner, name, make)


def is_patched(owner: Any, name: str) -> bool:
    return (owner, name) in _applied


def on_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback(module)` once the module has been imported, which may be now."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _ImportHook.callbacks.setdefault(name, []).append(callback)
    if _ImportHook not in sys.meta_path:
        sys.meta_path.insert(0, _ImportHook)  # type: ignore[arg-type]


class _ImportHook:
    callbacks: dict[str, list[Callable]] = {}

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in cls.callbacks:
            return None
        others = [finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(cls._execute, spec.loader.exec_module)
        return spec

    @classmethod
    def _execute(cls, execute: Callable, module: ModuleType) -> None:
        execute(module)
        for callback in cls.callbacks.pop(module.__name__, ()):
            callback(module)
