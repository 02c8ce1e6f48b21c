"""The models of this process, and an Entry for each of their parameters. All are held weakly."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from labkit.debug.checks.entries import Entry
from labkit.debug.checks.torch_internals import children, parameters
from labkit.watch.agreement import digest

_HELD_BYTES = 256 << 20
_MOST_GONE = 10_000  # entries that are kept of parameters that were trained and are gone

# These belong to the process, so that a forked worker inherits them.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_new_modules: list[weakref.ref[nn.Module]] = []
_numbers = itertools.count()


class Models:
    def __init__(self, on_dying: Callable) -> None:
        self._on_dying = on_dying  # gets the number of a model, and its dead reference
        self._watched: list[weakref.ref] = []
        self.is_stale = True  # whether a model may have changed since the last scan
        self.by_size: dict[int, list[Entry]] = {}
        self.gone: collections.deque[Entry] = collections.deque(maxlen=_MOST_GONE)
        self.held: dict[Any, tuple[Any, int]] = {}
        self.by_address: dict[int, Entry] = {}  # oldest first; some of the tensors may be gone

    def add(self, module: nn.Module) -> None:
        """It is looked at later, when it has its parameters."""
        _new_modules.append(weakref.ref(module))
        if len(_new_modules) % 10_000 == 0:
            _new_modules[:] = [module for module in _new_modules if module() is not None]

    def live(self) -> list[tuple[Entry, torch.Tensor]]:
        entries = list(self.by_address.values())
        return [(entry, tensor) for entry in entries if (tensor := entry.tensor()) is not None]

    def entry(self, tensor: torch.Tensor) -> Entry:
        key = object.__hash__(tensor)  # as good as id(), which would call every audit hook
        entry = self.by_address.get(key)
        if entry is None or entry.tensor() is not tensor:
            self._retire(key)
            entry = self.by_address[key] = Entry(tensor)
        return entry

    def _retire(self, key: int) -> None:
        entry = self.by_address.pop(key, None)
        if entry and (entry.gradients or entry.has_optimizer or entry.memory or entry.is_handed_on):
            self.gone.append(entry)

    def entries(self) -> list[Entry]:
        return sorted([*self.gone, *self.by_address.values()], key=lambda entry: entry.number)

    def roots(self) -> dict[int, nn.Module]:
        """By number: the modules with parameters that are no part of a larger one."""
        self._sort_new_modules()
        modules = dict(_modules.items())
        parts = {id(child) for module in modules.values() for child in children(module).values()}
        return {number: module for number, module in modules.items() if id(module) not in parts}

    def _sort_new_modules(self) -> None:
        while _new_modules:
            module = _new_modules.pop(0)()
            if module is not None and not isinstance(module, DistributedDataParallel) and any(parameters(module)):
                _modules[next(_numbers)] = module
                self.is_stale = True

    def scan(self) -> bool:
        """Name and describe the parameters again, if a model may have changed. Returns whether it did so."""
        self._sort_new_modules()
        if not self.is_stale:
            return False
        self.is_stale = False
        outlines: list[int] = []
        owners: dict[Entry, tuple[str, int, int]] = {}
        self._watched = []
        for number, model in self.roots().items():
            self._watched.append(weakref.ref(model, functools.partial(self._on_dying, number)))
            tensors = named(model)
            for name, tensor in tensors.items():
                owners.setdefault(self.entry(tensor), (name, number, len(outlines)))
            outlines.append(digest(tuple((name, tensor.shape) for name, tensor in tensors.items())))
        for entry, (name, number, at) in owners.items():
            entry.name = name
            entry.model = number
            entry.outline = hash((outlines[at], outlines.count(outlines[at])))
            entry.twin = outlines[:at].count(outlines[at])
        self.by_size = {}
        for key, entry in list(self.by_address.items()):
            tensor = entry.tensor()
            if tensor is None:
                self._retire(key)
            else:
                entry.describe(tensor)
                self.by_size.setdefault(tensor.numel(), []).append(entry)
        return True

    def hold(self, key: Any, value: Any, nbytes: int) -> None:
        """Keep something for the end of the work, when a function's locals are gone. The newest push out the oldest."""
        self.held.pop(key, None)
        room = _HELD_BYTES - nbytes
        for old, (_, size) in reversed(list(self.held.items())):
            room -= size + (1 << 18)
            if room < 0:
                del self.held[old]
        self.held[key] = value, nbytes


def named(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in parameters(model) if not nn.parameter.is_lazy(tensor)}


def unique_names(entries: Iterable[Entry]) -> dict[Entry, str]:
    """The second parameter that is called `weight` becomes `weight (2)`."""
    counts: collections.Counter[str] = collections.Counter()
    names = {}
    for entry in entries:
        counts[entry.name] += 1
        names[entry] = entry.name if counts[entry.name] == 1 else f"{entry.name} ({counts[entry.name]})"
    return names
