"""The ledger of training in one process: its models, backward passes, steps and replicas. Every check reads it.

* A module is made: models.py finds its parameters, and gives each an Entry (entries.py).
* backward() or step() runs: each Entry counts what happened to it, and the checks get `on_backward` or `on_step`.
* DDP wraps a model, or a gradient is all-reduced: its entries become a Replica (replicas.py).
* The work ends: each Entry gives a row of `result.training`, from which training.py draws the facts.
"""

import collections
import itertools
import multiprocessing.process
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from labkit.common.frames import Place, users_place
from labkit.common.steps import parameters_of
from labkit.common.tensors import is_dense, is_shared
from labkit.common.torch_internals import out_of_sight
from labkit.debug.checks import replicas
from labkit.debug.checks.entries import Entry
from labkit.debug.checks.listeners import after, before
from labkit.debug.checks.models import Models, named, unique_names
from labkit.debug.checks.replicas import Replica, Wrapped
from labkit.debug.checks.torch_internals import BACKWARD, own_parameters
from labkit.watch.agreement import Terms, digest
from labkit.watch.operators import Payload
from labkit.watch.record import Call
from labkit.watch.recorder import Recorder, current_recorder
from labkit.watch.torch_internals import backward_pass

_BUCKET_SEARCHES = 4  # of each line's calls, between two scans


@dataclass(eq=False)
class Step:
    """The latest step of one optimizer, or of a model that is stepped by hand. It is updated in place."""

    by_hand: bool = False
    number: int = 0
    place: Place = Place()
    start: float = 0.0
    entries: dict[Entry, bool] = field(default_factory=dict)  # and whether each has a learning rate
    passes: int = 0  # the backward passes of the process before it
    follows_backward: bool = False  # whether one has run since this optimizer's last step
    changed: bool = False
    is_examined: bool = True  # what is too slow for every step is done at the first few, and then now and again


class Ledger:
    kind = "ledger"
    listens_from = "on_begin"

    def __init__(self, recorder: Recorder, tell: Callable) -> None:
        self.models = Models(out_of_sight(lambda number, _: tell("on_model_dying", number)))
        self.wrapped: dict[str, Wrapped] = {}
        self.replicas: dict[str, Replica] = {}  # those and the others, by a key that is the same on the other ranks
        self.drift_every_step = False
        self.is_resting = False
        self._recorder = recorder
        self._tell = tell
        self._wrappers_made: collections.Counter[str] = collections.Counter()

    def on_begin(self) -> None:
        self.passes = 0  # backward
        self.reached_all = True  # whether the last of those wrote every parameter's gradient
        self.steps = 0
        self._updates = 0  # the steps that changed something, of which those after one backward pass count as one
        self._passes_at_update = 0
        self._has_returned = False
        self.step = Step()  # the latest
        self.owners: list[Entry] = []  # of the gradients in the call at hand, if the user is reducing some
        self.has_lookalikes = False  # gradients of one size are reduced by hand, and could change places in any call
        self._steps: weakref.WeakKeyDictionary[Optimizer, Step] = weakref.WeakKeyDictionary()
        self._step_by_hand = Step()
        self._searches: collections.Counter[Place] = collections.Counter()
        self.models.held.clear()
        self.replicas = dict(self.wrapped)
        self._forget_replicas()
        self._keys: dict[tuple[str, int], str] = {}  # of the replicas that are averaged by hand, by group and model
        self.scan(again=True)
        self.models.gone.clear()
        for entry, tensor in self.models.live():
            entry.reset(tensor)

    def scan(self, again: bool = False) -> None:
        self.models.is_stale |= again
        if self.models.scan():
            self._searches.clear()
            if any(entry.memory or entry.shares_gradient for entry, _ in self.models.live()):
                self._tell("on_shared")

    # Models

    @after(nn.Module, "__init__")
    @after(nn.Module, "__setstate__")
    def _add_module(self, _: None, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.models.add(module)
        if any(map(is_shared, own_parameters(module).values())):
            self._tell("on_shared")

    @after(nn.Module, "share_memory")
    def _scan_again(self, *args: Any) -> None:
        self.scan(again=True)

    @after(multiprocessing.process.BaseProcess, "start")
    def _note_child(self, *args: Any) -> None:
        self.scan(again=True)  # it may have shared the child's arguments
        if not torch.distributed.is_initialized():  # a rank's children are only its helpers
            for entry, _ in self.models.live():
                entry.is_handed_on = True

    @after(Optimizer, "add_param_group")
    def _add_parameters(self, _: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Those that an optimizer is given may be in no module, or be replaced before its first step."""
        self.scan()
        for tensor in parameters_of(optimizer):
            if not nn.parameter.is_lazy(tensor):
                self.models.entry(tensor)

    @before(torch.utils, "swap_tensors")
    def _allow_swap(self, *tensors: torch.Tensor) -> None:
        """torch refuses to swap a tensor that has a weak reference. The next scan makes it weak again."""
        for entry, tensor in self.models.live():
            if id(tensor) in map(id, tensors):
                entry.tensor = lambda held=tensor: held  # type: ignore[misc]
                self.models.is_stale = True

    @after(nn.Module, "load_state_dict")
    def _note_load(self, _: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """A load is a write, but no step."""
        for tensor in named(module).values() if self.passes else ():
            self.models.entry(tensor).reread(tensor)

    # Backward passes and steps

    @before(*BACKWARD)
    def _before_backward(self, *args: Any, **kwargs: Any) -> None:
        if backward_pass() == -1:  # a reentrant checkpoint runs one inside another
            entries = list(self.models.by_address.values())
            for entry in entries:
                if entry.is_fresh and not entry.has_optimizer:
                    self._count_step_by_hand()
                    break
            self.passes += 1
            for entry in entries:
                entry.before_backward(self.steps)

    @after(*BACKWARD)
    def _after_backward(self, gradients: Any, losses: Any, *args: Any, accumulate_grad: bool, **kwargs: Any) -> None:
        if backward_pass() != -1:
            return
        # Not before the pass, when FSDP has put other tensors in the model. A change that went unheard shows in time.
        self.scan(again=self.passes.bit_count() == 1)
        steps = self.steps
        self.reached_all = all([entry.after_backward(steps) for entry in list(self.models.by_address.values())])
        if not accumulate_grad:  # what torch.autograd.grad computes is returned, and never stored
            returned = {id(own) for own, found in zip(args[3], gradients) if found is not None}
            for entry, tensor in self.models.live():
                if id(tensor) in returned:
                    entry.reach(steps)
                    entry.summed = 0
        self._tell("on_backward", losses)

    @before(nn.Module, "load_state_dict")
    def _count_step_by_hand(self, *args: Any, **kwargs: Any) -> None:
        """With no optimizer, a step shows only afterwards."""
        entries = {entry: True for entry, tensor in self.models.live() if entry.is_stepped_by_hand(tensor)}
        if entries:
            if self._step_by_hand.entries.keys().isdisjoint(entries):
                self._step_by_hand = Step(by_hand=True, changed=True)
            step = self._step_by_hand
            step.entries = entries
            step.place = next(iter(entries)).backward_place
            for entry in entries:
                entry.trained = entry.state
            self._end_step(step)

    def before_step(self, optimizer: Optimizer) -> None:
        if not current_recorder():
            return
        self.scan()
        step = self._steps.get(optimizer) or self._steps.setdefault(optimizer, Step())
        step.is_examined = step.number <= 4 or step.number % 32 == 0
        if step.is_examined:
            step.place = users_place()
        step.follows_backward = self.passes > step.passes
        self._read_gradients(optimizer, step)
        if step.is_examined:
            self._tell("before_examined_step", optimizer, step)
        step.start = time.monotonic()

    def _read_gradients(self, optimizer: Optimizer, step: Step) -> None:
        step.passes = self.passes
        step.entries = {}
        is_in_backward = backward_pass() != -1
        handed_over = set()
        for group in optimizer.param_groups:
            rate = group.get("lr")
            has_rate = isinstance(rate, torch.Tensor) or rate != 0  # reading a tensor would wait for its GPU
            for tensor in group["params"]:
                entry = self.models.entry(tensor)
                if not entry.has_optimizer:
                    entry.take_optimizer()
                step.entries[entry] = has_rate
                if is_in_backward:
                    entry.after_backward(self.steps)
                if entry.before_step(tensor.grad, step.place) and not entry.is_fresh:
                    handed_over.add(id(tensor.grad))
        for entry, tensor in self.models.live() if handed_over else ():
            if entry.is_fresh and id(tensor.grad) in handed_over:
                entry.before_step(tensor.grad, step.place)

    def after_step(self, optimizer: Optimizer) -> None:
        step = self._steps.get(optimizer)
        if not (step and current_recorder()):
            return
        if step.passes != self.passes:  # its closure has run backward
            step.follows_backward = True
            self._read_gradients(optimizer, step)
        step.changed = any(list(itertools.starmap(Entry.after_step, step.entries.items())))
        if not step.number:
            self._add_sharded(parameters_of(optimizer), step.place)
        self._end_step(step)

    def _end_step(self, step: Step) -> None:
        step.number += 1
        self.steps += 1
        if step.changed and self.passes > self._passes_at_update:
            self._updates += 1
            self._passes_at_update = self.passes
        self.step = step
        self._tell("on_step", step)
        if step.is_examined:
            self._tell("after_examined_step", step)

    # Replicas

    @after(DistributedDataParallel, "__init__")
    def _add_wrapped(self, _: None, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        group = self._recorder.groups.lookup(wrapper.process_group).group.key
        self._wrappers_made[group] += 1
        key = f"DDP {self._wrappers_made[group]} in {group}"
        self.scan()
        model = self.wrapped[key] = self.replicas[key] = Wrapped(wrapper, users_place(), group, self.models)
        for entry in model.entries:  # DDP has broadcast rank 0's values
            entry.take_values(entry.tensor())
        self.models.hold(key, wrapper.module, sum(entry.nbytes for entry in model.entries))
        self._forget_replicas()

    def _forget_replicas(self) -> None:
        for key, replica in list(self.replicas.items()):
            if replica.entries and all(entry.tensor() is None for entry in replica.entries):
                del self.replicas[key]
                self.wrapped.pop(key, None)

    @after(DistributedDataParallel, "register_comm_hook")
    def _note_local_sgd(self, _: None, wrapper: DistributedDataParallel, state: Any, hook: Callable) -> None:
        for model in self.wrapped.values():
            model.may_differ |= model.wrapper() is wrapper and getattr(hook, "__name__", "") == "post_localSGD_hook"

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        self.owners = []
        if call.origin == "FSDP" and call.op.startswith("reduce_scatter"):
            self.replicas.setdefault(f"FSDP in {call.group.key}", Replica("FSDP", call.place))
        if call.op not in ("all_reduce", "reduce") or call.origin or not (call.seq and call.size and self.passes):
            return
        tensor = payload.inputs[0]
        if not (is_dense(tensor) and tensor.is_floating_point()):
            return
        self.scan()
        self.owners = replicas.owners_of_gradient(tensor, self.models)
        self._searches[call.place] += not self.owners
        if not self.owners and tensor.dim() == 1 and self._searches[call.place] <= _BUCKET_SEARCHES:
            self.owners = replicas.owners_of_bucket(tensor, self.models)
        for entry in self.owners if call.op == "all_reduce" else ():
            self.has_lookalikes |= len(self.models.by_size.get(call.size, ())) > 1
            # The call that first averaged a model tells it from any other, and is the same one on every rank.
            key = self._keys.setdefault((call.group.key, entry.model), f"{call.group.key} {call.seq} {entry.name}")
            self._add_replica(key, "by hand", call.place, entry)

    def _add_sharded(self, tensors: list[Any], place: Place) -> None:
        """A DTensor says which ranks hold it alike. A plain tensor that is stepped beside some is taken to be whole."""
        meshes = {tensor.device_mesh for tensor in tensors if hasattr(tensor, "placements")}
        if not meshes:
            return
        outline = digest(tuple(tensor.shape for tensor in tensors))
        has_experts = any(signature.op.startswith("all_to_all") for signature in self._recorder.ring.read().signatures)
        for tensor in tensors:
            entry, ranks = self.models.entry(tensor), []
            if entry.is_sharded:
                ranks = replicas.holders(tensor)
            elif len(meshes) == 1 and not has_experts:  # or each rank may have its own
                ranks = next(iter(meshes)).mesh.flatten().tolist()
            if len(ranks) > 1 and entry.has_gradient:
                self._add_replica(f"{ranks} {outline}", "sharded", place, entry)

    def _add_replica(self, key: str, how: str, place: Place, entry: Entry) -> None:
        if not self.replica_of(entry):
            self._forget_replicas()
            replica = self.replicas.setdefault(key, Replica(how, place))
            replica.entries[entry] = entry.name
            self.models.hold(key, replica.parameters(), sum(own.nbytes for own in replica.entries))

    def replica_of(self, entry: Entry) -> Replica | None:
        return next((replica for replica in self.replicas.values() if entry in replica.entries), None)

    # The end

    def on_model_dying(self, number: int) -> None:
        """A last look at its parameters, which outlive it for a moment."""
        for entry, tensor in self.models.live():
            if entry.model == number:
                entry.last_look(tensor)

    def on_end(self, returned: bool) -> None:
        self._has_returned = returned
        self.scan(again=True)
        for entry, tensor in self.models.live():
            entry.last_look(tensor)

    def notes(self) -> Any:
        entries = [] if self.is_resting else self.models.entries()
        replicated = {entry for replica in self.replicas.values() for entry in replica.entries}
        trained = {entry.model for entry in entries if entry.steps or entry.gradients} - {-1}
        rows = [
            entry.row(name=name, is_replica=entry in replicated, is_beside_trained=entry.model in trained)
            for entry, name in unique_names(entries).items()
        ]
        return rows and {
            "process": f"{os.getpid()}@{os.uname().nodename}",
            "rows": rows,
            "updates": self._updates,
            "returned": self._has_returned,
        }
