"""`data`: rows that are trained on twice, in one order for ever, or by ranks that disagree on how to share them out."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from labkit.common.frames import Place, users_place
from labkit.common.tensors import fingerprint, plain
from labkit.common.words import listed, name_ranks
from labkit.debug.checks import torch_internals
from labkit.debug.checks.check import ENOUGH, Check, Evidence, after, before, by_line, sighting
from labkit.debug.checks.models import parameters_of
from labkit.watch.agreement import Terms, digest
from labkit.watch.findings import Finding, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call, Group

_BATCHES = 16  # looked at in each stream of them: these mistakes show from the start
_PASSES = 8  # over the loader of each line
_MOST_NOTES = 64
_SHUFFLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


@dataclass
class _Pass:
    """One epoch of one loader."""

    place: Place
    dataset: int
    workers: int
    order: tuple | None  # a DistributedSampler's seed and epoch, which fix its order
    shuffles: bool
    steps_before: int
    batches: list[int] = field(default_factory=list)  # fingerprints
    trained: int = 0  # how many batches were trained on
    trainer: tuple = ()


class Data(Check):
    kind = "data"

    def start(self) -> None:
        self._passes_of: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()

    def on_begin(self) -> None:
        self._passes: dict[Place, list[_Pass]] = {}
        self._streams: dict[str, dict] = {}  # what went into each data-parallel model
        self._agreed: dict[str, dict] = {}  # seeds and splits
        self._splits: dict[int, dict] = {}
        self._fed: tuple[_Pass, int, int] | None = None  # the latest batch, and the backward passes before it
        self._averaging: dict[str, int] = {}
        self._forwards: dict[tuple[str, bool], int] = {}  # by DDP model and mode: inputs not yet known to be trained on
        self._sharded_inputs = 0  # of the latest batch's first forward pass under FSDP

    @before(*torch_internals.NEXT_BATCH)
    def _finish_batch(self, _: Any) -> None:
        self._sharded_inputs = 0
        if self._fed:
            (epoch, _, backward_passes), self._fed, models = self._fed, None, self.models
            is_by_hand = models.trainer and not models.steps
            if models.backward_passes > backward_passes and (models.steps > epoch.steps_before or is_by_hand):
                epoch.trained, epoch.trainer = epoch.trained + 1, models.trainer

    @after(*torch_internals.NEXT_BATCH)
    def _note_batch(self, batch: Any, iterator: Any) -> None:
        dataset, sampler, workers, count = torch_internals.loader_of(iterator)
        if count == 1:
            self._passes_of.pop(iterator, None)
            passes = self._passes.setdefault(place := users_place(), [])
            if len(passes) < _PASSES:
                is_torchs = type(sampler).__iter__ is data.DistributedSampler.__iter__ and sampler.shuffle
                order = (sampler.seed, sampler.epoch) if is_torchs else None
                shuffles = isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", None) is True
                epoch = _Pass(place, self.models.number(dataset), workers, order, shuffles, self.models.steps)
                passes.append(self._passes_of.setdefault(iterator, epoch))
        if known := self._passes_of.get(iterator):
            if count <= _BATCHES:
                known.batches.append(fingerprint(batch, exact=False))
            self._fed = known, known.batches[-1] if count <= _BATCHES else 0, self.models.backward_passes

    @before(*torch_internals.DDP_FORWARD)
    def _note_inputs(self, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> object:
        if self._has_enough():
            return ENOUGH
        key, model = next(item for item in reversed(self.models.wrapped.items()) if item[1].wrapper() is wrapper)
        if torch.is_grad_enabled() and model.group.key and not self._is_full(key):
            # With the loader's whole batch: the inputs may be alike where the targets are not.
            seen = fingerprint((args, kwargs), exact=False), self._fed and self._fed[1] or 0
            subject = key, wrapper.module.training
            self._forwards[subject] = hash((self._forwards.get(subject, 0), seen))
        return None

    @before(*torch_internals.BACKWARD)
    def _note_backward(self, *args: Any, **kwargs: Any) -> object:
        self._count_forwards(in_training_mode=True)
        return ENOUGH if self._has_enough() else None

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """In eval mode a backward pass may be for a saliency map, so it takes a step to show that this is training."""
        stepped = {id(value) for value in parameters_of(optimizer)} if self._forwards else set()
        for key, is_training in list(self._forwards):
            model = self.models.wrapped.get(key)
            if not is_training and not (model and stepped & set(map(id, model.parameters().values()))):
                del self._forwards[key, False]
        self._count_forwards(in_training_mode=False)

    def _count_forwards(self, in_training_mode: bool) -> None:
        for key in [key for key, mode in self._forwards if mode == in_training_mode]:
            inputs = self._forwards.pop((key, in_training_mode))
            self._forwards.pop((key, False), None)
            if (model := self.models.wrapped.get(key)) and (batches := self._stream(key, model.group)) is not None:
                batches.append(inputs)

    def _is_full(self, key: str) -> bool:
        return len(self._streams.get(key, {}).get("batches", ())) == _BATCHES

    def _has_enough(self) -> bool:
        return all(map(self._is_full, self.models.wrapped))

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        """Without DDP, the sign is in FSDP's batches, or in gradients that are equal before they are averaged."""
        if call.origin == "FSDP" and self._fed and self._fed[1]:  # each rank may cut its own part from the batch
            self._sharded_inputs = self._sharded_inputs or fingerprint(torch_internals.sharded_inputs(), exact=False)
        by_hand = call.op == "all_reduce" and bool(self.models.owners)
        is_fsdp = call.origin == "FSDP" and call.op.startswith("reduce_scatter") and self._fed and self._fed[1]
        if (by_hand or is_fsdp) and (batches := self._stream(f"averaged in {call.group.key}", call.group)) is not None:
            if self._averaging.get(call.group.key) != self.models.backward_passes:
                self._averaging[call.group.key] = self.models.backward_passes
                batches.append(0)
            if not by_hand:
                batches[-1] = hash((batches[-1], self._fed and self._fed[1], self._sharded_inputs))
            elif plain(payload.inputs[0]).any():  # zeros are the same whatever the rows
                batches[-1] = hash((batches[-1], fingerprint(payload.inputs, exact=False)))

    def _stream(self, key: str, group: Group) -> list[int] | None:
        """The list to add this step's fingerprint to, until there are enough."""
        if key not in self._streams and group.key and len(self._streams) < _MOST_NOTES:
            self._streams[key] = {"place": self._fed[0].place if self._fed else users_place(), "batches": []}
        batches = self._streams[key]["batches"] if key in self._streams else None
        return batches if batches is not None and len(batches) < _BATCHES else None

    @after(data.Subset, "__init__")
    def _note_subset(self, _: None, subset: data.Subset, *args: Any, **kwargs: Any) -> None:
        if len(self._splits) < _MOST_NOTES:
            rows = digest(tuple(map(int, subset.indices[:64])))
            note = sighting(f"took rows {listed(map(int, subset.indices[:3]))}, ...", about="split", value=rows)
            self._splits[self.models.number(subset)] = note
            # Ranks that hold different rows may well split them differently.
            if torch_internals.is_called_by(data.random_split) and (contents := _contents(subset.dataset)):
                self._agree(f"{contents} {len(subset)}", note)

    @before(data.DistributedSampler, "__iter__")
    def _note_sampler(self, sampler: data.DistributedSampler) -> None:
        dataset: Any = sampler.dataset
        size = f"{len(dataset)} among {sampler.num_replicas}"
        if sampler.num_replicas > 1 and sampler.num_replicas == self.models.world_size:
            if sampler.shuffle:
                seed = int(sampler.seed + sampler.epoch)
                self._agree(size, sighting(f"shuffles with seed {seed}", about="seed", value=seed))
            while dataset is not None and (note := self._splits.get(self.models.number(dataset))):
                self._agree(size, note)
                dataset = getattr(dataset, "dataset", None)

    def _agree(self, subject: str, note: dict) -> None:
        if len(self._agreed) < _MOST_NOTES:
            self._agreed.setdefault(f"{note['about']} {note['place'][:2]} {subject}", note)

    def notes(self) -> dict[str, Any]:
        passes = [list(same_line) for same_line in self._passes.values()]
        notes = {
            "streams": self._streams if self.models.backward_passes else {},
            "agreed": self._agreed if self.models.is_data_parallel else {},
            "repeats": [note for same_line in passes for note in _repeated_orders(same_line)],
            "copies": [note for same_line in passes for note in _workers_copies(same_line)],
        }
        return notes if any(notes.values()) else {}

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        def part(name: str) -> dict[int, Any]:
            return {rank: notes[name] for rank, notes in evidence.notes.items()}

        yield from _same_batches(part("streams"))
        yield from _disagreements(part("agreed"))
        for first, sites in by_line(part("repeats")):
            fix = "Seed the generator once, before the first epoch, or with a number that changes with the epoch."
            if first["is_torchs"]:
                fix = (
                    "A DistributedSampler shuffles by its seed and its epoch: call sampler.set_epoch(epoch) each epoch."
                )
            yield Finding(
                "data", f"A sampler that shuffles gave the same order in {first['count']} epochs.", sites, fix
            )
        for first, sites in by_line(part("copies")):
            summary = f"A loader's {first['workers']} workers each gave the same batches."
            fix = (
                "Each worker has its own copy of the dataset. Split an IterableDataset by get_worker_info().id as "
                "well as by rank, and seed any generator that the dataset holds from get_worker_info().seed."
            )
            yield Finding("data", summary, sites, fix)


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


def _repeated_orders(passes: list[_Pass]) -> Iterator[dict]:
    by_training: dict[tuple, list[_Pass]] = {}
    for epoch in passes:
        if epoch.trained > 1 and epoch.shuffles:
            by_training.setdefault((epoch.dataset, epoch.trainer), []).append(epoch)
    for first, *later in by_training.values():
        count = min(len(epoch.batches) for epoch in (first, *later))
        if first.order:
            is_same = all(epoch.order == first.order for epoch in later)
        else:  # a few batches may come in the same order by chance
            is_alike = all(epoch.batches[:count] == first.batches[:count] for epoch in later)
            is_same = is_alike and len(set(first.batches[:count])) >= 4
        if later and is_same:
            doing = f"repeated its first epoch's order {len(later)} times" if later[1:] else "repeated its first epoch"
            yield {"place": first.place, "doing": doing, "count": 1 + len(later), "is_torchs": bool(first.order)}


def _workers_copies(passes: list[_Pass]) -> Iterator[dict]:
    for epoch in passes[:1]:
        workers = max(epoch.workers, 1)
        rounds = [set(epoch.batches[at : at + workers]) for at in range(0, len(epoch.batches) - workers + 1, workers)]
        if workers > 1 and all(len(batches) == 1 for batches in rounds) and len(set().union(*rounds)) > 1:
            doing = f"got each of {len(rounds)} batches {workers} times"
            yield {"place": epoch.place, "doing": doing, "workers": workers}


def _same_batches(streams: dict[int, dict[str, dict]]) -> Iterator[Finding]:
    for key in dict.fromkeys(key for own in streams.values() for key in own):
        seen = {rank: own[key] for rank, own in streams.items() if key in own}
        count = min(len(stream["batches"]) for stream in seen.values())
        alike: dict[tuple, list[int]] = {}
        for rank, stream in seen.items():
            alike.setdefault(tuple(stream["batches"][:count]), []).append(rank)
        # One constant batch is a benchmark or a test.
        if twins := [ranks for batches, ranks in alike.items() if len(ranks) > 1 and len(set(batches)) > 1]:
            batches = f"first {count} batches" if count == _BATCHES else f"{count} batches"
            yield Finding(
                "data",
                f"{'; '.join(map(name_ranks, twins[:4])).capitalize()} saw the same {batches}.",
                [site_at(rank, seen[rank]["place"], "trained on them") for ranks in twins for rank in ranks],
                "Averaging equal gradients gains nothing over one rank. Give each rank its own rows: pass "
                "sampler=DistributedSampler(dataset) to the loader, split a stream by rank in its __iter__, or add "
                "the rank to the seed that draws them.",
            )
            return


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
