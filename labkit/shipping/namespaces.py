"""Where a function finds its globals on a rank, and what live ranks keep from one call to the next.

The caller lends live ranks each variable that a function uses. For as long as its own stays unchanged, it only
refers to that loan, so the ranks go on with what they have made of it. That holds for every object inside the variable
too: a new optimizer, for instance, gets the parameters of the model that the ranks have been training.
"""

import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from labkit.world import relay

_UNSET = object()
_serials = itertools.count()


class Summary(NamedTuple):
    """What pickling one value found. The globals of its functions are not part of it."""

    digest: bytes
    parts: dict[int, Any]  # by id, the objects in it that may change
    functions: list[types.FunctionType]
    is_shared: bool


class Variable(NamedTuple):
    name: str
    value: Any
    namespace: dict[str, Any] | None = None  # None for a closure's cell, or the object of a method

    @property
    def key(self) -> tuple:
        return (id(self.value),) if self.namespace is None else (id(self.namespace), self.name)


@dataclass(eq=False)
class _Loan:
    serial: int
    variable: Variable
    digest: bytes
    parts: dict[int, Any]


class Loans:
    """In the caller: what each of a set of live ranks holds."""

    def __init__(self) -> None:
        self.held: dict[int, dict[tuple, _Loan]] = {}

    def alike(self, ranks: Iterable[int]) -> list[list[int]]:
        """The ranks that can take one parcel. They differ after a call on only some of them."""
        self._drop(self._abandoned())
        groups: dict[frozenset, list[int]] = {}
        for rank in ranks:
            groups.setdefault(frozenset(self.held.setdefault(rank, {}).values()), []).append(rank)
        return list(groups.values())

    def recall(self, parts: set[int], ranks: Iterable[int]) -> None:
        """Have these objects sent afresh."""
        self._drop([loan for loan in self._all() if not parts.isdisjoint(loan.parts)], ranks)

    def _all(self) -> set[_Loan]:
        return {loan for held in self.held.values() for loan in held.values()}

    def _abandoned(self) -> Iterator[_Loan]:
        loans = self._all()
        for loan in loans:
            variable = loan.variable
            if variable.namespace is not None:
                if variable.namespace.get(variable.name, _UNSET) is not variable.value:
                    yield loan
                continue
            # A cell takes no weak reference, so see whether any reference to it is not a loan's.
            identity = id(variable.value)
            ours = sum((identity in other.parts) + (id(other.variable.value) == identity) for other in loans)
            if sys.getrefcount(variable.value) - 1 <= ours:
                yield loan

    def _drop(self, loans: Iterable[_Loan], ranks: Iterable[int] | None = None) -> None:
        dropped = set(loans)
        for rank in list(self.held if ranks is None else ranks):
            self.held[rank] = {key: loan for key, loan in self.held.get(rank, {}).items() if loan not in dropped}


class Lending:
    """In the caller, while one parcel is packed for ranks that hold the same loans."""

    def __init__(self, held: dict[tuple, _Loan], summarize: Callable[[Any], Summary | None]) -> None:
        self.kept = dict(held)
        self.new: dict[tuple, _Loan] = {}
        self.overwritten: list[int] = []  # the loans that the caller has changed in place
        self.used: dict[tuple, Variable] = {}
        self.functions: list[types.FunctionType] = []  # the ranks have these, but their globals may have changed
        self._summarize = summarize
        self._summaries: dict[int, Summary | None] = {}
        self._unchanged: dict[_Loan, bool] = {}
        self._lent = set().union(*(loan.parts for loan in held.values()))

    def persistent_id(self, value: Any) -> tuple[int, int] | None:
        if id(value) in self._lent:
            for loan in self.kept.values():
                if id(value) in loan.parts and self._is_unchanged(loan):
                    return loan.serial, id(value)
        return None

    def _summary(self, value: Any) -> Summary | None:
        if id(value) not in self._summaries:
            self._summaries[id(value)] = self._summarize(value)
        return self._summaries[id(value)]

    def _is_unchanged(self, loan: _Loan) -> bool:
        if loan not in self._unchanged:
            now = self._summary(loan.variable.value)
            self._unchanged[loan] = bool(now and now.digest == loan.digest and now.parts.keys() >= loan.parts.keys())
            if now and self._unchanged[loan]:
                self.functions += now.functions
        return self._unchanged[loan]

    def settle(self, sent: Iterable[int]) -> list[tuple]:
        """Lend what was sent for the first time, or again. Returns the argument for `hold`."""
        sent, stale = set(sent), []
        for key, variable in self.used.items():
            if old := self.kept.get(key):
                if self._is_unchanged(old):
                    continue
                stale.append(key)
            if (summary := self._summary(variable.value)) and summary.parts:
                parts = {at: part for at, part in summary.parts.items() if at in sent or self.persistent_id(part)}
                self.new[key] = _Loan(next(_serials), variable, summary.digest, parts)
        self._summaries.clear()
        self.overwritten = [self.kept.pop(key).serial for key in stale]
        return [(loan.serial, loan.variable.name, loan.variable.value, loan.parts) for loan in self.new.values()]

    def views(self, sent: dict[int, Any]) -> list[tuple[int, str]]:
        """The earlier loans whose memory a new one shares here, and the new one's name. On the ranks it is a copy."""
        names = {_memory(sent.get(at)): loan.variable.name for loan in self.new.values() for at in loan.parts}
        names.pop(None, None)
        lent = ((loan, _memory(part)) for loan in (self.kept.values() if names else ()) for part in loan.parts.values())
        return list(dict.fromkeys((loan.serial, names[memory]) for loan, memory in lent if memory in names))


def _memory(value: Any) -> int | None:
    """The same for all the views of a private tensor or array."""
    while issubclass(type(value), np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    if type(value) is np.ndarray:
        return id(value)
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.is_cpu
    return (value.untyped_storage().data_ptr() or None) if is_plain and not value.is_shared() else None


def carried_by(fn: Any, seen: tuple = ()) -> Iterator[Variable]:
    """The state that a function to call has, other than its globals."""
    if isinstance(fn, types.MethodType):
        yield from carried_by(fn.__self__)
    elif isinstance(fn, functools.partial):
        yield from carried_by(fn.func)
        yield from _bound("an argument of the partial", *fn.args, *fn.keywords.values())
    elif isinstance(fn, types.FunctionType):
        yield from _bound(f"a default of {fn.__name__}", *fn.__defaults__ or (), *(fn.__kwdefaults__ or {}).values())
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
            value = cell.cell_contents if cell != types.CellType() else None
            if isinstance(value, types.FunctionType):
                yield from () if value in seen else carried_by(value, (*seen, value))
            elif not isinstance(value, type):
                yield Variable(name, cell)
    elif not isinstance(fn, type | types.BuiltinFunctionType):
        yield Variable(f"the {type(fn).__name__}", fn)


def _bound(name: str, *values: Any) -> Iterator[Variable]:
    return (Variable(name, value) for value in values if not issubclass(type(value), type | types.FunctionType))


# In a rank


class _Held(NamedTuple):
    name: str
    value: Any
    parts: dict[int, Any]
    digest: bytes | None  # when it arrived


_held: dict[int, _Held] = {}
_namespaces: dict[str, dict[str, Any]] = {}  # by module name
_borrowed: dict[tuple[int, str], Any] = {}  # the caller's latest value of each variable that came with a function


def hold(loans: list[tuple], digest: Callable[[Any], bytes | None]) -> None:
    _held.update({serial: _Held(name, value, parts, digest(value)) for serial, name, value, parts in loans})


def release(kept: set[int], overwritten: list[int], digest: Callable[[Any], bytes | None]) -> None:
    for held in (_held[serial] for serial in overwritten):
        if digest(held.value) != held.digest:
            relay.send_warning(
                f"{held.name!r} was changed both here and on the ranks. The ranks now have this process's, so their "
                "changes to it may be lost. To keep them, make your change on the ranks, with world.run or %%ranks."
            )
    for serial in _held.keys() - kept:
        del _held[serial]


def warn_of_views(views: list[tuple[int, str]], digest: Callable[[Any], bytes | None]) -> None:
    for serial, name in views:
        if digest((held := _held[serial]).value) != held.digest:
            relay.send_warning(
                f"{name!r} shares its memory with {held.name!r} here, but the ranks have changed theirs, and get a "
                f"copy with this process's values. Make {name!r} inside the function."
            )


def held_part(serial: int, identity: int) -> Any:
    return _held[serial].parts[identity]


def namespace(module: str) -> dict[str, Any]:
    """The lasting globals of a module's functions that travel whole."""
    fresh = vars(sys.modules["__main__"]) if module == "__main__" else {"__name__": module}
    return _namespaces.setdefault(module, fresh)


def adopt(module: types.ModuleType) -> None:
    """The rank has imported this module, so its closures get its real globals."""
    _namespaces[module.__name__] = vars(module)


def bind(space: dict[str, Any], variables: dict[str, Any]) -> None:
    """A function brings the caller's globals. They must not replace what a live rank has assigned."""
    for name, value in variables.items():
        key = id(space), name
        earlier = _borrowed.get(key, _UNSET)
        if space.get(name, earlier) is earlier:
            space[name] = _borrowed[key] = value
        elif earlier is not _UNSET:
            _borrowed[key] = value
            if _differs(value, earlier):
                relay.send_warning(
                    f"{name!r} has a new value here, but the ranks have assigned their own and keep it. "
                    f"To replace theirs, use %%ranks --take {name}, or assign it in a function."
                )


class Taken(dict):
    """Variables that become the ranks' own on arrival."""

    def __reduce__(self) -> tuple:
        return _assign, (dict(self),)


def _assign(variables: dict[str, Any]) -> None:
    (space := namespace("__main__")).update(variables)
    for name in variables:
        _borrowed.pop((id(space), name), None)


def _differs(new: Any, old: Any) -> bool:
    if type(new) is type(old) and isinstance(new, tuple):
        return len(new) != len(old) or any(map(_differs, new, old))
    if type(new) is type(old) and isinstance(new, int | float | complex | str | bytes | frozenset):
        return repr(new) != repr(old)
    return new is not old


def look_up(name: str) -> tuple[bool, Any]:
    spaces = namespace("__main__"), *_namespaces.values()
    return next(((True, space[name]) for space in spaces if name in space), (False, None))
