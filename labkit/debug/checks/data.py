"""`data`: rows that are trained on twice, in one order for ever, or by ranks that disagree on how to share them out.

* A loader's batches give each epoch some checksums. Is the order the same in every epoch, or from every worker?
* A data-parallel model's inputs and losses give it a History. Is it the same on another rank?
* A split or a sampler's seed gives a note. Is it the same on every rank?
"""

import collections
import itertools
import sys
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

from labkit.common.frames import Place, users_place, walk
from labkit.common.tensors import fingerprint, leaves
from labkit.common.words import listed, name_ranks
from labkit.debug.checks import torch_internals
from labkit.debug.checks.check import Check, Evidence, by_line, note_of
from labkit.debug.checks.ledger import Step
from labkit.debug.checks.listeners import after, before
from labkit.debug.checks.samples import History, checksum
from labkit.watch.agreement import digest
from labkit.watch.findings import Finding, site_at

_BATCHES = 16  # kept of each epoch
_EPOCHS = 8  # the latest, of each line
_MOST_NOTES = 64
_INPUTS, _BATCH, _LOSSES = range(3)  # the checksums of a step
_SHUFFLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


@dataclass
class _Epoch:
    place: Place
    workers: int
    order: tuple | None  # a DistributedSampler's seed and epoch, which fix its order
    shuffles: bool
    batches: list[tuple[int, ...]] = field(default_factory=list)  # a checksum for each tensor
    trained: int = 0  # how many batches a backward pass followed
    trainer: Step | None = None  # whose steps came between them


@dataclass(eq=False)
class _Stream:
    """What a data-parallel model was trained on."""

    place: Place
    has_dropout: bool
    steps: int = 0
    batches: int = 0
    history: History = field(default_factory=lambda: History(share=0.25))


class Data(Check):
    kind = "data"

    def on_begin(self) -> None:
        self._epochs: dict[Place, collections.deque[_Epoch]] = {}
        self._epoch_of: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        self._epoch: _Epoch | None = None  # of the latest batch
        self._batch: tuple[int, ...] = ()
        self._before_batch = 0, 0  # backward passes and steps
        self._streams: dict[str, _Stream] = {}
        self._pending: dict[_Stream, list[int]] = {}  # what each has seen in this step; empty if that is not wanted
        self._agreed: dict[str, dict] = {}  # seeds and splits
        self._splits: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()

    @after(*torch_internals.NEXT_BATCH)
    def _note_batch(self, batch: Any, iterator: Any) -> None:
        passes, steps = self._before_batch
        if self._epoch and self.ledger.passes > passes:
            self._epoch.trained += 1
            if self.ledger.steps > steps and self._epoch.trained > 1:
                self._epoch.trainer = self.ledger.step
        self._before_batch = self.ledger.passes, self.ledger.steps
        sampler, workers, count = torch_internals.loader_of(iterator)
        if count == 1:
            is_torchs = type(sampler).__iter__ is data.DistributedSampler.__iter__ and sampler.shuffle
            shuffles = isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", None) is True
            epoch = _Epoch(users_place(), workers, (sampler.seed, sampler.epoch) if is_torchs else None, shuffles)
            self._epoch_of[iterator] = epoch
            self._epochs.setdefault(epoch.place, collections.deque(maxlen=_EPOCHS)).append(epoch)
        self._epoch = self._epoch_of.get(iterator)
        self._batch = _checksums(batch)
        if self._epoch and count <= _BATCHES:
            self._epoch.batches.append(self._batch)

    @before(*torch_internals.DDP_FORWARD)
    def _note_inputs(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        for key, model in self.ledger.wrapped.items():
            if model.wrapper() is wrapper and model.group and torch.is_grad_enabled():
                self._see_inputs(key, (args, kwargs), model.module())

    def on_backward(self, losses: tuple) -> None:
        for key, replica in self.ledger.replicas.items():
            if replica.how == "FSDP" and self._batch:
                self._see_inputs(key, ())
            elif replica.how == "by hand":  # its inputs are not seen, so its own gradients stand for them
                self._see_inputs(key, [getattr(entry.tensor(), "grad", None) for entry in list(replica.entries)[:4]])
        for stream, seen in self._pending.items():
            stream.batches += 1
            if seen:
                seen[_LOSSES] = hash((seen[_LOSSES], _checksums(losses)))
        if self.ledger.step.by_hand:  # such a step shows too late to end its own pass
            self._end_step()

    def _see_inputs(self, key: str, inputs: Any, model: nn.Module | None = None) -> None:
        if key not in self._streams:
            if len(self._streams) >= _MOST_NOTES:
                return
            parts = nn.Module.modules(model) if model is not None else ()
            has_dropout = any(
                "Dropout" in type(part).__name__ and part.training and vars(part).get("p") for part in parts
            )
            self._streams[key] = _Stream(self._epoch.place if self._epoch else users_place(), has_dropout)
        stream = self._streams[key]
        seen = self._pending.setdefault(stream, [0, 0, 0] if stream.history.wants(stream.steps + 1) else [])
        if seen:
            seen[_INPUTS] = hash((seen[_INPUTS], _checksums(inputs)))
            if self._batch:
                seen[_BATCH] = hash((seen[_BATCH], self._batch))

    def on_step(self, step: Step) -> None:
        """It takes a step to show that those passes were training."""
        if not step.by_hand:
            self._end_step()

    def _end_step(self) -> None:
        while self._pending:
            stream, seen = self._pending.popitem()
            stream.steps += 1
            if seen:
                stream.history.add(stream.steps, seen)

    @after(data.Subset, "__init__")
    def _note_subset(self, _: None, subset: data.Subset, *args: Any, **kwargs: Any) -> None:
        if len(self._splits) < _MOST_NOTES and isinstance(subset, Hashable):
            rows = tuple(map(int, subset.indices[:64]))
            note = self._splits[subset] = note_of(f"took rows {listed(rows[:3])}, ...", about="split", value=hash(rows))
            is_random = any(frame.f_code is data.random_split.__code__ for frame in walk(sys._getframe()))
            # Ranks that hold different rows may well split them differently.
            if is_random and (contents := _contents(subset.dataset)):
                self._agree(f"{contents} {len(subset)}", note)

    @before(data.DistributedSampler, "__iter__")
    def _note_sampler(self, sampler: Any) -> None:
        dataset = sampler.dataset
        if dist.is_initialized() and sampler.num_replicas == dist.get_world_size():
            size = str(len(dataset))
            if sampler.shuffle:
                seed = int(sampler.seed + sampler.epoch)
                self._agree(size, note_of(f"shuffles with seed {seed}", about="seed", value=seed))
            while isinstance(dataset, data.Subset) and isinstance(dataset, Hashable) and dataset in self._splits:
                self._agree(size, self._splits[dataset])
                dataset = dataset.dataset

    def _agree(self, subject: str, note: dict) -> None:
        if len(self._agreed) < _MOST_NOTES:
            self._agreed.setdefault(f"{note['about']} {note['place'][:2]} {subject}", note)

    def notes(self) -> dict[str, Any]:
        lines = list(map(list, self._epochs.values()))
        notes = {
            "streams": {key: vars(own) | {"history": list(own.history.items())} for key, own in self._streams.items()},
            "agreed": self._agreed if self.ledger.replicas else {},
            "repeats": [note for epochs in lines for note in _repeated_orders(epochs)],
            "copies": [note for epochs in lines for note in _workers_copies(epochs[0])],
        }
        return notes if any(notes.values()) else {}

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding | str]:
        def part(name: str) -> dict[int, Any]:
            return {rank: notes[name] for rank, notes in evidence.notes.items()}

        same_batches = itertools.chain(_same_batches(part("streams"), True), _same_batches(part("streams"), False))
        yield from itertools.islice(same_batches, 1)
        yield from _disagreements(part("agreed"))
        for first, sites in by_line(part("repeats")):
            summary = f"A sampler that shuffles gave the same order in {first['count']} epochs."
            yield Finding("data", summary, sites, _SET_EPOCH if first["is_torchs"] else _SEED_ONCE)
        for first, sites in by_line(part("copies")):
            yield Finding("data", f"A loader's {first['workers']} workers each gave the same batches.", sites, _SPLIT)


_SET_EPOCH = "A DistributedSampler shuffles by its seed and its epoch: call sampler.set_epoch(epoch) each epoch."
_SEED_ONCE = "Seed the generator once, before the first epoch, or with a number that changes with the epoch."
_SPLIT = (
    "Each worker has its own copy of the dataset. Split an IterableDataset by get_worker_info().id as well as by "
    "rank, and seed any generator that the dataset holds from get_worker_info().seed."
)
_OWN_ROWS = (
    "Averaging over the same rows gains nothing over one rank. Give each rank its own: pass "
    "sampler=DistributedSampler(dataset) to the loader, split a stream by rank in its __iter__, or add the rank to "
    "the seed that draws them, wherever that seed is set."
)
_OWN_LOSSES = "Unless each takes its own loss of them, only their dropout differs: use a DistributedSampler."


def _checksums(value: Any) -> tuple[int, ...]:
    return tuple(checksum(leaf) for leaf in itertools.islice(leaves(value), 32) if isinstance(leaf, torch.Tensor))


def _contents(dataset: Any) -> int:
    """A fingerprint of what a dataset holds, without calling it. 0 if it holds nothing that tells."""
    found: list[Any] = []
    for value in getattr(dataset, "__dict__", {}).values() if isinstance(dataset, data.Dataset) else [dataset]:
        for item in value[:8] if isinstance(value, list | tuple) else [value]:
            if isinstance(item, data.Dataset) and item is not dataset:
                found.append(_contents(item))
            elif isinstance(item, np.ndarray | str | int | range):
                found.append(item.flat[:256].tolist() if isinstance(item, np.ndarray) else str(item)[:1000])
            elif rows := fingerprint(item, exact=False):
                found.append(rows)
    return digest(repr(found)) if found else 0


def _repeated_orders(epochs: list[_Epoch]) -> Iterator[dict]:
    """Some tensor must come again in the same order, such as the labels of images that are augmented afresh."""
    by_trainer: dict[Step, list[_Epoch]] = {}
    for epoch in epochs:
        if epoch.trainer and epoch.shuffles:
            by_trainer.setdefault(epoch.trainer, []).append(epoch)
    for first, *later in by_trainer.values():
        count = min(len(epoch.batches) for epoch in (first, *later))
        sequences = set(zip(*first.batches[:count]))
        for epoch in later:
            sequences &= set(zip(*epoch.batches[:count])) if epoch.order == first.order else set()
        enough = 2 if first.order else 4  # different batches: fewer may come in one order by chance
        if later and any(len(set(sequence)) >= enough for sequence in sequences):
            yield note_of("repeated its order", first.place, count=1 + len(later), is_torchs=bool(first.order))


def _workers_copies(epoch: _Epoch) -> Iterator[dict]:
    rounds = list(map(set, zip(*[iter(epoch.batches)] * epoch.workers)))  # of one batch from each worker
    if epoch.workers > 1 and all(len(batches) == 1 for batches in rounds) and len(set().union(*rounds)) > 1:
        yield note_of(f"got each of {len(rounds)} batches {epoch.workers} times", epoch.place, workers=epoch.workers)


def _same_batches(streams: dict[int, dict[str, dict]], is_sure: bool) -> Iterator[Finding | str]:
    """Equal inputs are no mistake if each rank takes its own loss of them. With dropout, there is no telling."""
    for key in dict.fromkeys(key for own in streams.values() for key in own):
        seen = {rank: own[key] for rank, own in streams.items() if key in own}
        histories = {rank: dict(stream["history"]) for rank, stream in seen.items()}
        steps = sorted(set.intersection(*map(set, histories.values())))
        twins: dict[int, dict[int, tuple]] = collections.defaultdict(dict)  # by rank and step: what another saw too
        for step in steps:
            alike = collections.defaultdict(list)
            for rank, history in histories.items():
                inputs, batch, loss = history[step]
                if is_sure or (batch and seen[rank]["has_dropout"]):
                    alike[inputs, batch, is_sure and loss].append(rank)
            for rows, ranks in alike.items():
                for rank in ranks if len(ranks) > 1 else ():
                    twins[rank][step] = rows[:2]
        ranks = [rank for rank, same in twins.items() if _is_beyond_chance(same, steps)]
        if ranks:
            same, stream = twins[ranks[0]], seen[ranks[0]]
            what = f"batches in {len(same)} of the {len(steps)} steps that were compared, from step {min(same)} on"
            if len(same) == stream["steps"]:
                what = f"{stream['batches']} batches"
            sites = [site_at(rank, seen[rank]["place"], "trained on them") for rank in ranks]
            summary = f"{name_ranks(ranks)} saw the same {what}"
            if is_sure:
                yield Finding("data", f"{summary.capitalize()}.", sites, _OWN_ROWS)
            else:
                yield f"{summary}, at {sites[0].location}. {_OWN_LOSSES}"


def _is_beyond_chance(same: dict[int, tuple], steps: list[int]) -> bool:
    """One constant batch is a benchmark or a test, and a few steps may agree by chance if there are few rows."""
    for is_same, group in itertools.groupby(steps, same.__contains__):
        run = list(group)
        if is_same and len({same[step] for step in run}) >= (2 if run == steps else 6):
            return True
    return False


_DISAGREEMENTS = {
    "split": (
        "split one dataset differently",
        "One rank's validation rows are another's training rows, and some rows are never trained on. Split with the "
        "same generator everywhere: random_split(..., generator=torch.Generator().manual_seed(0)).",
    ),
    "seed": (
        "shuffle a DistributedSampler with different seeds",
        "Each rank takes its share of its own shuffle, so some rows come twice and others never. Pass the same seed, "
        "and the same epoch to set_epoch, on every rank.",
    ),
}


def _disagreements(agreed: dict[int, dict[str, dict]]) -> Iterator[Finding]:
    def differs(key: str) -> bool:
        return len({own[key]["value"] for own in agreed.values() if key in own}) > 1

    keys = set(filter(differs, {key for own in agreed.values() for key in own}))
    for first, sites in by_line({rank: [own[key] for key in own if key in keys] for rank, own in agreed.items()}):
        what, hint = _DISAGREEMENTS[first["about"]]
        yield Finding("data", f"{name_ranks(site.rank for site in sites).capitalize()} {what}.", sites, hint)
