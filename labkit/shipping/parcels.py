"""Pack a call for the ranks, and their values for the way back.

A parcel is a list of descriptors: an anonymous file with the pickle, another with the memory of its tensors and
arrays, and then those of shared memory, pipes and open files.
"""

import contextlib
import fcntl
import functools
import gc
import importlib
import io
import linecache
import multiprocessing.reduction
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from labkit.common.frames import shell
from labkit.common.words import listed
from labkit.shipping import namespaces, objects, settings, storages
from labkit.shipping.modules import Modules
from labkit.shipping.namespaces import Lending, Loans
from labkit.shipping.naming import find, names_of, refusal
from labkit.shipping.pickler import (
    LendingPacker,
    Packer,
    class_tokens,
    digest_of,
    dump_for_worker,
    live_classes,
    named_arguments,
    sent_classes,
    summarize,
    summary_of,
)
from labkit.shipping.storages import Cargo, Delivery
from labkit.watch.findings import Finding
from labkit.world import cells, relay
from labkit.world.protocol import anonymous_file, close_all

Parcel = list[int]

_COLLECT_AFTER = 1 << 24  # bytes
_CLASS_BYTES = 1 << 15
_RECEIPT = b"+"  # each rank adds this to the pickle's file once it has unpacked it


@dataclass
class _Label:
    """What a rank must know before it unpickles a call."""

    imports: list[str]
    sources: dict[str, list[str]]
    live_classes: set[bytes]
    kept_loans: set[int]
    overwritten_loans: list[int]
    views_of_loans: list[tuple[int, str]]
    in_notebook: bool
    is_spawned: bool


@dataclass
class _Arrival:
    """In a rank: what its last call has left for the way back."""

    arguments: dict[str, Any] = field(default_factory=dict)
    checksums: list[tuple[torch.UntypedStorage, int]] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)  # a base class knows its subclasses only weakly


class _Garbage:
    """A class, and all that it holds, dies only in a full collection, which Python times without regard to size."""

    _bytes = 0

    def count(self, parcel: Parcel, more: int = 0) -> None:
        self._bytes += more + sum(os.fstat(fd).st_size for fd in parcel[:2])

    def collect(self) -> None:
        if self._bytes > _COLLECT_AFTER:
            self._bytes = 0
            gc.collect()


_arrival, _garbage = _Arrival(), _Garbage()


# The way out


@contextlib.contextmanager
def packed(
    fn: Callable, args: tuple, ranks: Iterable[int], loans: Loans | None = None, spawned: bool = False
) -> Iterator[dict[int, Parcel]]:
    """Each rank's parcel, until the call has ended. Live ranks have `loans`, and `spawned` is for labkit.spawn."""
    _garbage.collect()
    classes = dict(sent_classes) if loans else {}  # held, so that instances can come back as instances of these
    known = len(classes)
    with contextlib.ExitStack() as ending:
        parcels: dict[int, Parcel] = {}
        for group in loans.alike(ranks) if loans else [list(ranks)]:
            with contextlib.closing(Modules()) as modules:
                lending = (
                    Lending(loans.held[group[0]], functools.partial(summarize, modules=modules)) if loans else None
                )
                parcel = _pack_call(fn, args, len(group), modules, lending, classes, spawned)
            ending.callback(close_all, parcel)
            if loans and lending:
                ending.callback(_record_loans, loans, group, lending, parcel)
                if len(classes) > known:
                    _garbage.count(parcel, _CLASS_BYTES)
            parcels |= dict.fromkeys(group, parcel)
        yield parcels


def _record_loans(loans: Loans, ranks: list[int], lending: Lending, parcel: Parcel) -> None:
    has_arrived = _has_arrived(parcel, len(ranks))
    loans.held |= dict.fromkeys(ranks, lending.kept | lending.new if has_arrived else lending.kept)


def _has_arrived(parcel: Parcel, readers: int) -> bool:
    return os.pread(parcel[0], readers, max(os.fstat(parcel[0]).st_size - readers, 0)) == _RECEIPT * readers


def take(variables: dict[str, Any], ranks: Iterable[int], loans: Loans) -> namespaces.Taken:
    """An argument that gives live ranks these variables as they are here, whatever they have made of them."""
    if variables and (summary := summary_of(variables)):
        loans.recall(set(summary.parts), ranks)
    return namespaces.Taken(variables)


def _pack_call(
    fn: Callable,
    args: tuple,
    readers: int,
    modules: Modules,
    lending: Lending | None,
    classes: dict[bytes, type],
    spawned: bool,
) -> Parcel:
    roots = named_arguments(fn, args) | {getattr(fn, "__name__", "fn"): fn}

    def fill(packer: Packer) -> _Label:
        if lending:
            lending.used.update((variable.key, variable) for variable in namespaces.carried_by(fn))
        modules.look_at_class(torch.Tensor)
        packer.dump((fn, args))
        packer.dump((RemovableHandle.next_id, settings.current(modules.libraries())))
        _pack_the_rest(packer)
        sent = {class_tokens[cls]: cls for cls in packer.classes}
        classes.update(sent)
        computed = list(zip(names_of(packer.computed, roots), packer.computed))
        packer.dump((modules.patches, sent, computed, lending.settle(packer.sent()) if lending else []))
        for name in names_of(packer.cargo.unshareable, roots):
            relay.warn(
                f"The ranks get a copy of {name}, as its memory is shared only with forks of this process. "
                "Use a tensor and share_memory_(), or a memmap of a file."
            )
        kept = {loan.serial for loan in lending.kept.values()} if lending else set()
        loans = (kept, lending.overwritten, lending.views(packer.sent())) if lending else (kept, [], [])
        return _Label(list(modules.imported), packer.sources, set(classes), *loans, bool(shell()), spawned)

    return _pack(fill, roots, Cargo(to_ranks=True), modules, lending, readers)


def _pack_the_rest(packer: Packer) -> None:
    """Each of these can lead to more of the others. Ends with None."""
    modules = packer.modules
    done: set[Any] = set()
    sent = set(packer.sent()) if modules.imported else set()
    while True:
        if packer.lending and packer.lending.functions:
            if (function := packer.lending.functions.pop()) not in done:
                done.add(function)
                packer.dump([packer.globals_of(function)])
        elif name := next((name for name in modules.imported if name not in done), None):
            done.add(name)
            packer.dump(modules.state(name, functools.partial(summarize, modules=modules), sent, summary_of))
        elif patches := [key for key in modules.patches if key not in done]:
            done.update(patches)
            packer.dump([modules.patches[key] for key in patches])
        elif subclasses := [cls for cls in packer.subclasses() if cls not in done]:
            done.update(subclasses)
            packer.dump(subclasses)
        else:
            packer.dump(modules.defaults())
            return packer.dump(None)


def _pack(
    fill: Callable[[Packer], Any],
    roots: dict[str, Any],
    cargo: Cargo,
    modules: Modules,
    lending: Lending | None = None,
    readers: int = 1,
) -> Parcel:
    """`fill` pickles, and returns a label that will be read first. `roots` are for naming what cannot be pickled."""
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(cargo.close)
        fds: Parcel = []
        on_failure.callback(close_all, fds)
        fds.extend(anonymous_file() for _ in range(2))
        try:
            with open(fds[0], "wb", closefd=False) as file:
                label = fill((LendingPacker if lending else Packer)(file, cargo, modules, lending))
        except (MemoryError, Warning):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            places = roots | {f"module {name!r}": dict(vars(module)) for name, module in modules.imported.items()}
            raise refusal(error, places, cargo.to_ranks) from None
        with open(fds[1], "wb", closefd=False) as file:
            pickle.dump((readers, label), file)
            cargo.write(file)
        fcntl.fcntl(fds[0], fcntl.F_SETFL, os.O_APPEND)  # or two ranks' receipts could land on one byte
        on_failure.pop_all()
    return fds + cargo.fds


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        pickles, memory = (io.BufferedReader(storages.Reader(fd)) for fd in parcel[:2])
        super().__init__(pickles)
        self.readers, self.label = pickle.load(memory)
        pickles.raw.is_only_reader = memory.raw.is_only_reader = self.readers == 1
        self.delivery = Delivery(memory, parcel[2:])

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (storages.__name__, "delivery"):
            return functools.partial(objects.same, self.delivery)
        return super().find_class(module, name)

    def persistent_load(self, reference: tuple[int, int]) -> Any:
        return namespaces.held_part(*reference)


def unpack_call(parcel: Parcel) -> tuple[Callable, tuple]:
    """In a rank. Closes the descriptors."""
    try:
        _garbage.collect()
        _garbage.count(parcel)
        unpacker = _Unpacker(parcel)
        _prepare(unpacker.label)
        (fn, args), (hook_ids, callers_settings) = unpacker.load(), unpacker.load()
        while unpacker.load() is not None:
            pass
        patches, classes, cut, loans = unpacker.load()
        namespaces.hold(loans, digest_of)
        os.write(parcel[0], _RECEIPT)
        if _has_arrived(parcel, unpacker.readers):
            os.ftruncate(parcel[1], 0)  # the caller keeps it open for as long as the call runs
    finally:
        close_all(parcel)
    _arrival.classes = list(classes.values())
    for token, cls in classes.items():
        class_tokens[cls] = token
        if cls.__module__ == "__main__" and cls.__name__ == cls.__qualname__:  # where plain pickle will look for it
            namespaces.bind(namespaces.namespace("__main__"), {cls.__name__: cls})
    settings.reserve_hook_ids(hook_ids)
    for name, tensor in cut:
        tensor.register_hook(functools.partial(_warn_cut_graph, name))
    settings.adopt(callers_settings, patches)
    if unpacker.label.is_spawned:
        _arrival.arguments = named_arguments(fn, args)
        _arrival.checksums = [(storage, _checksum(storage)) for storage in unpacker.delivery.storages]
    return fn, args


def _prepare(label: _Label) -> None:
    if label.in_notebook:
        cells.act_as_notebook()
    multiprocessing.reduction.dump = dump_for_worker  # type: ignore[assignment]
    live_classes.clear()
    live_classes.update(label.live_classes)
    namespaces.warn_of_views(label.views_of_loans, digest_of)
    namespaces.release(label.kept_loans, label.overwritten_loans, digest_of)
    for name, lines in label.sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    for name in label.imports:
        namespaces.adopt(importlib.import_module(name))


# The way back


def pack_value(value: Any) -> Parcel:
    """In a rank."""

    def fill(packer: Packer) -> tuple:
        packer.dump(value)
        return RemovableHandle.next_id, packer.cargo.shapes, _changed_arguments()

    for file in list(objects.open_files):
        if not file.closed:
            file.flush()
    return _pack(fill, {"the returned value": value}, Cargo(to_ranks=False), Modules())


def unpack_values(parcels: dict[int, Parcel]) -> tuple[list[Any], Finding | None]:
    """None for an empty parcel, and a finding if a value cannot be loaded. Closes the descriptors."""
    values, failure = dict.fromkeys(parcels), None
    returned: set[tuple] = set()  # shapes
    changed: dict[str, tuple] = {}
    try:
        for rank, parcel in parcels.items():
            if not parcel:
                continue
            unpacker = _Unpacker(parcel)
            hook_ids, shapes, arguments = unpacker.label
            settings.reserve_hook_ids(hook_ids)
            returned |= shapes
            changed |= arguments
            try:
                values[rank] = unpacker.load()
            except Exception as error:
                summary = f"Cannot load the value that rank {rank} returned: {type(error).__name__}: {error}"
                failure = failure or Finding("error", summary, [], "Return plain data, tensors or models instead.")
    finally:
        close_all(fd for parcel in parcels.values() for fd in parcel)
    if lost := [name for name, shape in changed.items() if shape not in returned]:
        relay.warn(
            f"The ranks changed their copies of {listed(lost, most=3)}, and this process's are as they were. "
            "torch's spawn would have shared them. Call share_memory() on the model (share_memory_() on a tensor) "
            "first, or return it and take it from result.values."
        )
    return list(values.values()), failure


def _checksum(storage: torch.UntypedStorage) -> int:
    return zlib.crc32(storages.memory_of(storage))


def _changed_arguments() -> dict[str, tuple[int, ...]]:
    """With their shapes: a value of that shape that comes back is taken for the ranks' work."""
    changed = {storage.data_ptr() for storage, before in _arrival.checksums if _checksum(storage) != before}

    def has_changed(part: Any) -> bool:
        is_dense = isinstance(part, torch.Tensor) and part.layout == torch.strided
        return is_dense and part.untyped_storage().data_ptr() in changed

    return {name: tuple(part.shape) for name, part in find(_arrival.arguments, has_changed)} if changed else {}


def _warn_cut_graph(name: str, _gradient: torch.Tensor) -> None:
    relay.send_warning(
        f"A gradient stopped at {name}: it was computed outside the function, and its graph does not travel. "
        "Compute it inside the function, or detach() it if that is what you mean."
    )
