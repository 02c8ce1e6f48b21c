"""Classes that travel whole, such as a notebook's. cloudpickle makes an empty class and then fills it; this mends that.

cloudpickle gives each such class a token, under which every process keeps a single copy of it.
"""

import collections
import contextlib
import enum
import sys
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from labkit.shipping.dependencies import users_function
from labkit.shipping.rebuilding import Rebuilt, same, set_attributes

sent: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()  # in the caller, by token
callers_tokens: set[str] = set()  # in a rank: those of the classes that the caller still has


def sent_class(token: str) -> type:
    return sent[token]


def amend(cls: Any, make: Any, arguments: tuple, state: tuple, fill: Any) -> tuple:
    """Keep the order of attributes, slots, and all of an enum's members; and do not run the user's hooks again."""
    own = vars(cls)
    attributes = {name: state[0][name] for name in own if name in state[0] and name != "__slotnames__"}
    steps = []
    if issubclass(cls, enum.Enum):
        members = cls.__members__
        arguments[3].update({name: member.value for name, member in members.items()})  # with the aliases
        attributes = {name: value for name, value in attributes.items() if name not in members}
        for member in members.values():
            extras = {name: value for name, value in vars(member).items() if not name.endswith("_")}
            steps.append(Rebuilt(set_attributes, member, extras))
    else:
        arguments[3]["__qualname__"] = cls.__qualname__
        if "__slots__" in own and not issubclass(cls, tuple):
            arguments[3]["__slots__"] = own["__slots__"]
    # Its methods may use instances of it, which need these three while they are unpickled.
    first = {name: attributes[name] for name in ("__hash__", "__eq__", "__setstate__") if name in attributes}
    steps += Rebuilt(set_attributes, cls, first), Rebuilt(fill, cls, (attributes, state[1]))
    hooks = [(base, "__init_subclass__") for base in cls.__mro__[1:]]
    hooks += [(meta, name) for meta in type(cls).__mro__ for name in ("__new__", "__init__")]
    hooks = [(owner, name) for owner, name in hooks if users_function(vars(owner).get(name))]
    return _make_class, (make, arguments, hooks), steps, None, None, same


def _make_class(make: Any, arguments: tuple, hooks: list) -> type:
    """The user's hooks have done their work in the caller, and would find the class empty."""
    with contextlib.ExitStack() as restore:
        for owner, name in hooks:
            if hook := vars(owner).get(name):
                restore.callback(setattr, owner, name, hook)
                delattr(owner, name)
        return make(*arguments)


def dump_for_worker(value: Any, file: Any, protocol: Any = None) -> None:
    """In a rank, for a process that it spawns, as loaders do on macOS: that cannot import a cell's Dataset."""
    is_script = hasattr(sys.modules["__main__"], "__file__")
    pickler = ForkingPickler if is_script else _WorkerPickler
    pickler(file, protocol).dump(value)


class _WorkerPickler(cloudpickle.Pickler):
    dispatch_table = collections.ChainMap(ForkingPickler._extra_reducers, cloudpickle.Pickler.dispatch_table)  # type: ignore[attr-defined]

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return _class_in_worker, reduced[:2], *reduced[2:]
        return reduced


def _class_in_worker(make: Any, arguments: tuple) -> type:
    cls = make(*arguments)
    setattr(sys.modules["__main__"], cls.__name__, cls)  # where pickle looks when a batch goes back
    return cls
