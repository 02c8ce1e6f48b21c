"""Pack a call for the ranks, and their values for the way back.

The two sides of a call:

    pack_call, in the caller                            unpack_call, in a rank
    1. pickle the function and its arguments            1. read the header: import the user's modules, update the cache
    2. pickle what they turned out to depend on:        2. unpickle everything
       settings, patches, variables of modules          3. take on the settings, patches and variables of modules
    3. write the header
"""

import contextlib
import dataclasses
import gc
import linecache
import multiprocessing.reduction
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch

from labkit.common.files import close_all
from labkit.common.notices import warn
from labkit.common.patches import replace
from labkit.common.tensors import is_dense
from labkit.shipping import classes, modules, namespaces, objects, settings
from labkit.shipping.cache import CachingPickler, Entries, VariableCache
from labkit.shipping.dependencies import Dependencies
from labkit.shipping.naming import globals_used, name_of, parts_of_call
from labkit.shipping.payloads import Payload, Unpickler, writing
from labkit.shipping.pickler import Pickler, summary_of
from labkit.watch.findings import Finding
from labkit.world import relay

_COLLECT_AFTER = 16_000_000  # bytes
_CLASS_BYTES = 32_000
_packing = threading.RLock()  # cloudpickle has one list of the modules that travel whole, for all threads
_garbage = 0  # bytes that were sent with classes since the last collection
_classes: list[type] = []  # in a rank, those of the last call: a base class knows its subclasses only weakly


# The way out


@dataclasses.dataclass
class PackedCall:
    """Each rank's payload. Tell `confirm` of each rank that has unpacked its own."""

    payloads: dict[int, Payload]
    _cache: VariableCache | None
    _unconfirmed: dict[int, Entries]  # by rank, what it will add to its cache

    def confirm(self, rank: int) -> None:
        new_entries = self._unconfirmed.pop(rank, {})
        if self._cache:
            self._cache.entries[rank] |= new_entries
        payload = self.payloads[rank]
        if payload not in map(self.payloads.get, self._unconfirmed):
            for fd in payload[:2]:  # they stay open until the call ends, but need take no memory
                os.ftruncate(fd, 0)


@contextlib.contextmanager
def pack_call(
    fn: Callable,
    args: tuple,
    ranks: Iterable[int],
    run_alone: Callable | None = None,
    cache: VariableCache | None = None,
) -> Iterator[PackedCall]:
    """The payloads stay open until the block ends. Only live ranks have a `cache`.

    `run_alone(fn, args)` returns `fn(*args)` from one fresh process with no process group, or None if that fails.
    """
    _collect_garbage()
    call = PackedCall({}, cache, {})
    sent_classes = dict(classes.sent) if cache else {}  # held, so that instances can come back as instances of these
    known = len(sent_classes)
    with contextlib.ExitStack() as ending:
        for group in cache.groups(ranks) if cache else [list(ranks)]:
            payload, new_entries = _pack(fn, args, group, run_alone, cache, sent_classes)
            ending.callback(close_all, payload)
            call.payloads |= dict.fromkeys(group, payload)
            call._unconfirmed |= dict.fromkeys(group, new_entries)
            if cache and len(sent_classes) > known:
                _count_garbage(payload)
        yield call


def _pack(fn: Callable, args: tuple, ranks: list, run_alone: Any, cache: Any, sent_classes: dict) -> tuple:
    """One payload, for ranks that hold the same cache, and the entries that it adds to theirs."""
    roots = parts_of_call(fn, args)
    header: dict = {}
    with (
        _packing,
        Dependencies() as dependencies,
        writing(CachingPickler if cache else Pickler, dependencies, roots, header) as (pickler, payload),
    ):
        finder = modules.OverrideFinder(dependencies, run_alone)

        def dump(value: Any) -> None:
            """Each round of pickling may lead to more modules, patches, globals and classes."""
            while value:
                pickler.dump(value)
                value = finder.find_more(pickler)
                roots.update((override.name, override.value) for override in value)
                value += pickler.left_to_pickle()

        if cache:
            pickler.start(fn, cache, ranks[0])
        dependencies.add_class(torch.Tensor)  # code seldom names the class whose methods it calls
        dump((fn, args))
        roots["the settings"] = callers_settings = settings.current(dependencies.seen)
        dump(callers_settings)
        new_entries, update = pickler.finish(cache, ranks) if cache else ({}, None)

        roots |= globals_used(pickler)
        computed = pickler.attachments.computed
        overrides = list(finder.found.values())
        pickler.dump((fn, args, callers_settings, overrides, [*pickler.classes.values()], computed, computed and roots))
        sent_classes |= pickler.classes
        classes.sent.update(pickler.classes)
        stamps = {name: source.stamp for name, source in dependencies.modules.items()}
        header.update(stamps=stamps, sources=dependencies.sources, tokens=set(sent_classes), update=update)
        for value in pickler.attachments.unshareable[:1]:
            warn(
                f"The ranks get a copy of {name_of(value, roots)}, as its memory is shared only with forks of this "
                "process. Use a tensor and share_memory_(), or a memmap of a file."
            )
    return payload, new_entries


def share_tensors(fn: Callable, args: tuple) -> None:
    """Move the tensors in a call's arguments to shared memory, as torch's spawn does. Their gradients stay private."""
    summary = summary_of(args if isinstance(fn, FunctionType) else (fn, args))  # a method's object is an argument too
    tensors = [part for part in summary.parts.values() if isinstance(part, torch.Tensor) and is_dense(part)]
    gradients = {id(tensor.grad) for tensor in tensors if tensor.is_leaf}
    for tensor in tensors:
        if id(tensor) not in gradients and tensor.data_ptr() in summary.copied:
            tensor.share_memory_()


def unpack_call(payload: Payload) -> tuple[Callable, tuple]:
    """In a rank. Closes the descriptors."""
    try:
        _collect_garbage()
        unpickler = Unpickler(payload, is_only_reader=False)
        _prepare(**unpickler.header)
        fn, args, callers_settings, overrides, _classes[:], computed, roots = unpickler.load_value()
        if _classes and unpickler.header["update"]:
            _count_garbage(payload)
    finally:
        close_all(payload)
    for cls in _classes:
        if cls.__module__ == "__main__" and cls.__name__ == cls.__qualname__:  # where plain pickle will look for it
            namespaces.bind(namespaces.namespace("__main__"), {cls.__name__: cls})
    for tensor in computed:
        _warn_of_gradient(tensor, roots)
    modules.apply(overrides)
    settings.adopt(callers_settings)
    return fn, args


def _prepare(stamps: dict, sources: dict, tokens: set, update: Any) -> None:
    """What a rank must do before it unpickles a call."""
    settings.preload()
    if multiprocessing.reduction.dump is not classes.dump_for_worker:
        replace(multiprocessing.reduction, "dump", lambda _: classes.dump_for_worker)
    classes.callers_tokens = tokens
    for name, lines in sources.items():
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    if update:
        update.apply()
    modules.import_modules(stamps)


def _warn_of_gradient(tensor: torch.Tensor, roots: dict) -> None:
    def hook(_: Any) -> None:
        handle.remove()
        relay.send_warning(
            f"A gradient stopped at {name_of(tensor, roots)}: it was computed outside the function, and "
            "its graph does not travel. Compute it inside the function, or detach() it if that is what you mean."
        )

    handle = tensor.register_hook(hook)


def _count_garbage(payload: Payload) -> None:
    """A class, and all that it holds, dies only in a full collection, which Python times without regard to size."""
    global _garbage
    _garbage += _CLASS_BYTES + sum(os.fstat(fd).st_size for fd in payload[:2])


def _collect_garbage() -> None:
    global _garbage
    if _garbage > _COLLECT_AFTER:
        _garbage = 0
        gc.collect()


# The way back


def pack_value(value: Any) -> Payload:
    """In a rank."""
    for file in list(objects.open_files):
        if not file.closed:
            file.flush()
    with writing(Pickler, None, {"the returned value": value}, {}) as (pickler, payload):
        pickler.dump(value)
    return payload


def unpack_values(payloads: dict[int, Payload]) -> tuple[list, Finding | None]:
    """Each rank's value, None for an empty payload, and a finding if one cannot be loaded. Closes the descriptors."""
    values = dict.fromkeys(payloads)
    failure = None
    try:
        for rank, payload in payloads.items():
            try:
                values[rank] = Unpickler(payload, is_only_reader=True).load_value() if payload else None
            except Exception as error:
                summary = f"Cannot load the value that rank {rank} returned: {type(error).__name__}: {error}"
                failure = failure or Finding("error", summary, [], "Return plain data, tensors or models instead.")
    finally:
        close_all(fd for payload in payloads.values() for fd in payload)
    return list(values.values()), failure
