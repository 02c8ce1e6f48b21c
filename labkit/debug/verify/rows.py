"""Give a reference's DataLoaders the rows that the ranks' drew for training.

    rank 0:  dataset -> rows a b -> collate -> its batch
    rank 1:  dataset -> rows c d -> collate -> its batch
    a reference:        rows a b c d -> collate -> its batch

A reference takes rank 0's way through the program, so its n-th iterator stands for rank 0's n-th. The other ranks'
batches are found by the line that asked for them. A loader that is only evaluated on is left alone, so that the
reference's scores are those of one process.
"""

import collections
import contextlib
import functools
import itertools
import operator
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from labkit.common.frames import users_place
from labkit.common.patches import wrap
from labkit.common.tensors import fingerprint, map_leaves
from labkit.debug.verify import torch_internals
from labkit.debug.verify.exchange import Draw, Step
from labkit.debug.verify.observer import Observer, inside

_MOST_BYTES = 1 << 30  # that one iterator may draw before a backward pass; more is a pass over the data, not training


@dataclass
class _Iteration:
    """One pass over a loader."""

    number: int
    loader: DataLoader
    forwards: int = 0  # that the process had made at the first batch
    backwards: int = 0
    size: int = 0  # of the rows so far


class _Loaders:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._numbers = itertools.count()
        self._iterations: weakref.WeakKeyDictionary[Any, _Iteration] = weakref.WeakKeyDictionary()
        torch_internals.on_loader_iterators(self._on_made, self._fetch)

    def _on_made(self, iterator: Any, loader: DataLoader) -> Callable:
        self._iterations[iterator] = _Iteration(next(self._numbers), loader)
        return loader.collate_fn

    def _fetch(self, fetch: Callable, iterator: Any) -> Any:
        raise NotImplementedError


class KeptRows(_Loaders):
    """In a rank: keeps the rows of each batch in the step's `draws`."""

    def _on_made(self, iterator: Any, loader: DataLoader) -> Callable:
        return functools.partial(_collate_and_keep, super()._on_made(iterator, loader))

    def _fetch(self, fetch: Callable, iterator: Any) -> Any:
        try:
            with self._observer.loading():
                rows, batch = fetch(iterator)
        except StopIteration:
            self._keep(self._iterations[iterator])
            raise
        if rows:
            self._keep(self._iterations[iterator], rows, fingerprint(batch))
        return batch

    def _keep(self, iteration: _Iteration, rows: bytes = b"", checksum: int = 0) -> None:
        observer, step = self._observer, self._observer.step
        if not iteration.size:
            iteration.forwards = observer.forwards
            iteration.backwards = observer.backwards
        iteration.size += len(rows)
        has_trained = observer.backwards > iteration.backwards
        if not has_trained and (observer.forwards > iteration.forwards or iteration.size > _MOST_BYTES):
            step.draws = [draw for draw in step.draws if draw.iterator != iteration.number]
        else:
            sizes = operator.length_hint(iteration.loader.dataset), operator.length_hint(iteration.loader)
            step.draws.append(Draw(iteration.number, users_place()[:2], *sizes, rows, checksum))


def _collate_and_keep(collate: Callable, rows: Any) -> tuple[bytes, Any]:
    """This may run in a loader's worker. A row that is a view is copied, or its whole dataset would be pickled."""
    kept = b""
    if isinstance(rows, list):
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            kept = pickle.dumps(map_leaves(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, rows))
    return kept, collate(rows)


class GivenRows(_Loaders):
    """In a reference. It adds to the step's `seen`: "fed" once it has been given rows, and any sign of other rows."""

    def __init__(self, observer: Observer, steps_of_ranks: Callable[[], list[Step]]) -> None:
        super().__init__(observer)
        self._steps_of_ranks = steps_of_ranks  # which waits for them, and calls `add`
        self._batches: dict[int, collections.deque[list[bytes]]] = {}  # by iterator; an empty one is the end
        self._lengths: dict[int, int] = {}  # of the ranks' loaders, by the size of the dataset
        self._was_fed: weakref.WeakKeyDictionary[DataLoader, bool] = weakref.WeakKeyDictionary()
        wrap(DataLoader, "__len__", self._length)

    def add(self, steps: list[Step]) -> None:
        """Queue the batches of the ranks' next step."""
        by_line: dict[tuple, list[collections.deque[Draw]]] = {}
        for rank, step in enumerate(steps):
            for draw in filter(operator.attrgetter("rows"), step.draws):
                by_line.setdefault(draw.line, [collections.deque() for _ in steps])[rank].append(draw)
        for draw in steps[0].draws:
            queue = self._batches.setdefault(draw.iterator, collections.deque())
            if not draw.rows:
                queue.append([])
                continue
            shards = [own.popleft() for own in by_line[draw.line] if own]
            if draw.checksum and all(shard.checksum == draw.checksum for shard in shards):
                shards = [draw]  # as under tensor parallelism
            rows = [shard.rows for shard in shards]
            batches = [[own] for own in rows] if self._observer.plan.in_turn else [rows]
            queue.extend(batches)
            for size in draw.dataset_size, sum(shard.dataset_size for shard in shards):
                self._lengths[size] = draw.loader_size * len(batches)
        if any(map(any, by_line.values())):
            self._observer.step.seen.add("fewer batches")

    def end_step(self, step: Step) -> None:
        self._batches = {number: queue for number, queue in self._batches.items() if queue}
        ahead = step.world_size - 1 if self._observer.plan.in_turn else 0  # each rank may have fetched one in advance
        if any(sum(map(bool, queue)) > ahead for queue in self._batches.values()):
            step.seen.add("fewer batches")
        if self._lengths:
            step.seen.add("fed")

    def _length(self, length: Callable, loader: DataLoader) -> int:
        """Schedules and accumulation count on the length, and it is now that of a rank's loader."""
        self._steps_of_ranks()
        own = length(loader)
        return self._lengths.get(operator.length_hint(loader.dataset), own) if self._was_fed.get(loader, True) else own

    def _fetch(self, fetch: Callable, iterator: Any) -> Any:
        observer, iteration = self._observer, self._iterations[iterator]
        ranks_go_on = self._steps_of_ranks()
        queue = self._batches.get(iteration.number)
        if not queue:
            self._was_fed.setdefault(iteration.loader, False)
            if iteration.size and not ranks_go_on:
                raise StopIteration
            if iteration.size:
                observer.step.seen.add("more batches")
            with observer.loading():
                return fetch(iterator)
        self._was_fed[iteration.loader] = True
        with observer.loading():
            rows = [row for shard in queue.popleft() for row in pickle.loads(shard)]
        if not rows:
            raise StopIteration
        iteration.size += len(rows)
        with inside():
            batch = iteration.loader.collate_fn(rows)
        observer.note_random()  # a collate that masks at random masks other places here
        return batch
