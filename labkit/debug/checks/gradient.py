"""`gradient`: a step that cannot be what was meant, because its gradients are missing, stale, cut off or mixed up."""

import collections
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from labkit.common.frames import Place
from labkit.common.tensors import fingerprint, plain
from labkit.common.words import counted, listed
from labkit.debug.checks import torch_internals
from labkit.debug.checks.check import ENOUGH, Check, Evidence, after, before, by_line, sighting
from labkit.debug.checks.models import Named, parameters_of
from labkit.watch.agreement import Terms, digest
from labkit.watch.findings import Finding, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call

_LOSES_HISTORY = ("all_gather", "all_gather_into_tensor", "gather", "all_to_all", "all_to_all_single")
_MOST_NODES = 10_000
_WORDS = {
    "cut": (
        "A gather cut the graph, so no gradient reaches {}.",
        "What a collective writes has no history. Use a gather that sends the gradients back, such as "
        "torch.distributed.nn.functional.all_gather. Or put this rank's own tensor back (parts[rank] = tensor), and "
        "scale the loss by the number of ranks if every rank computes all of it.",
    ),
    "replaced": (
        "An optimizer steps parameters that the model no longer uses: {}.",
        "They were replaced after the optimizer was made, by fully_shard, a new layer, a conversion or "
        "load_state_dict(assign=True). Make the optimizer after the model has its final form.",
    ),
    "none": (
        "An optimizer never had a gradient for any of its parameters: {}.",
        "Its steps change nothing. Check that it was given the model that the loss comes from, that nothing detaches "
        "the loss from that model, and that zero_grad() does not come between backward() and step().",
    ),
    "stale": (
        "An optimizer applies the same old gradient again and again to {}.",
        "backward() has been writing somewhere else. zero_grad() sets .grad to None, which ends any link between two "
        "models' gradients: hand the gradients over before every step, or pass set_to_none=False. If the parameters "
        "were frozen on the way, set their .grad to None.",
    ),
}


@dataclass
class _History:
    """Of one optimizer."""

    owners: dict[int, Named] = field(default_factory=dict)  # of its parameters, when it was given them
    steps: int = 0
    idle_steps: int = 0  # after a backward pass that gave it nothing
    backward_passes: int = 0
    has_had_gradient: bool = False
    gradients: dict[int, tuple] = field(default_factory=dict)  # by parameter: its last, version, values and repeats


class Gradient(Check):
    kind = "gradient"

    def start(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()

    def on_begin(self) -> None:
        self._reduced: collections.deque[tuple] = collections.deque(maxlen=64)  # terms, place and name
        self._detached: Call | None = None  # a gather before the first backward pass, of features with no history
        self._detached_at = 0  # the steps that had been taken when it was last made
        self._zeroed_at = -1  # the backward passes before the last zero_grad
        self._seen: dict[tuple, dict] = {}  # a suspicion is taken back if a later step clears it
        self._gathers: dict[Place, tuple[Call, dict[int, weakref.ref]]] = {}  # and the parameters behind each

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        if call.origin == "FSDP" and call.seq and (module := torch_internals.sharded_module()):
            call.detail = f"for {module}"
            terms.append((digest((call.channel, "FSDP")), call.seq, digest(module)))
        if call.origin or not payload.inputs:
            return
        tensor = payload.inputs[0]
        if call.op in _LOSES_HISTORY and call.place not in self._gathers:
            if tensor.grad_fn:
                self._gathers[call.place] = call, {id(leaf): weakref.ref(leaf) for leaf in _leaves(tensor)}
            elif tensor.is_floating_point() and tensor.dim() > 1 and not self.models.backward_passes:
                self._detached = self._detached or call
            if self._detached and self._detached.place == call.place:
                self._detached_at = self.models.steps
        elif call.op in ("all_reduce", "reduce") and call.seq and self.models.owners:
            owner = self.models.owners[0]
            # Only ranks with the same models are compared: two pipeline stages may well tie different parameters.
            call.detail = f"the gradient of {owner.name}"
            terms.append((digest((call.channel, owner.outline, call.place)), call.seq, digest(owner.identity)))
            self._reduced.append((*terms[-1], call.place, owner.name))

    @before(*torch_internals.BACKWARD)
    def _note_loss(self, losses: Any, *args: Any, **kwargs: Any) -> None:
        if self._gathers and not any(getattr(loss, "requires_grad", True) for loss in losses):  # torch will refuse
            call, leaves = list(self._gathers.values())[-1]
            self._note(("cut", call.place), call, [ref() for ref in leaves.values()])

    @after(Optimizer, "add_param_group")
    def _note_owners(self, _: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        named, owners = self.models.named(), self._history(optimizer).owners
        owners.update((key, named[key]) for key in map(id, optimizer.param_groups[-1]["params"]) if key in named)

    def _history(self, optimizer: Optimizer) -> _History:
        return self._histories.get(optimizer) or self._histories.setdefault(optimizer, _History())

    @before(Optimizer, "zero_grad")
    @before(torch.nn.Module, "zero_grad")
    def _note_zeroing(self, *args: Any, **kwargs: Any) -> object:
        self._zeroed_at = self.models.backward_passes
        return ENOUGH if self.models.steps and all(own.has_had_gradient for own in self._histories.values()) else None

    def before_step(self, optimizer: Optimizer) -> None:
        history = self._history(optimizer)
        if not history.has_had_gradient:  # some optimizers clear the gradients themselves
            gradients = [value.grad for value in parameters_of(optimizer) if value.grad is not None]
            is_zeroed = self._zeroed_at == self.models.backward_passes
            history.has_had_gradient = any(not is_zeroed or own.is_sparse or plain(own).any() for own in gradients)

    def after_step(self, optimizer: Optimizer) -> None:
        self.before_step(optimizer)  # and with a closure, backward runs inside the step
        history, key = self._history(optimizer), self.models.number(optimizer)
        history.steps += 1
        if history.has_had_gradient:
            self._seen.pop(("none", key), None)
        if history.backward_passes == self.models.backward_passes:
            return
        history.backward_passes = self.models.backward_passes
        if history.steps != (step := self.models.steps_of(optimizer)):  # the steps since the last were not examined
            history.steps = step
            history.gradients.clear()
        parameters = parameters_of(optimizer)
        without = [parameter for parameter in parameters if parameter.requires_grad and parameter.grad is None]
        may_be_waiting = len(self._histories) > 1 and not any(parameter.requires_grad for parameter in parameters)
        if not (without or history.has_had_gradient or may_be_waiting):
            without = parameters  # their gradients were zeroed, or they are frozen and nothing else is stepped
        replaced = [old for old in without if (owner := history.owners.get(id(old))) and owner.has_trained_successor]
        is_cut = self._note_cuts(parameters, without)
        if replaced:
            self._note(("replaced", key), "stepped", names=[history.owners[id(old)].name for old in replaced])
        elif without and not history.has_had_gradient and not is_cut:
            history.idle_steps += 1
            if history.idle_steps == history.steps or history.idle_steps > 1:
                self._note(("none", key), f"took {counted(history.steps, 'step')} with none", without)
        if stale := [parameter for parameter in parameters if _is_stale(parameter, history.gradients)]:
            self._note(("stale", key), "stepped with a gradient that later backward passes had left as it was", stale)
        self.insists = any(mistake in ("cut", "none") for mistake, _ in self._seen)  # one gradient can clear these

    def _note_cuts(self, parameters: list[torch.Tensor], without: list[torch.Tensor]) -> bool:
        """A gather is to blame if a parameter behind it, which is being trained, never gets a gradient."""
        reached = {id(parameter) for parameter in parameters if parameter.grad is not None}
        is_cut = False
        for place, (call, leaves) in self._gathers.items():
            if reached & leaves.keys():
                self._seen.pop(("cut", place), None)
                for key in reached:
                    leaves.pop(key, None)
            if cut := [parameter for parameter in without if id(parameter) in leaves]:
                self._note(("cut", place), call, cut)
                is_cut = True
        if self._detached and self.models.steps > self._detached_at + 2 * len(self._histories):  # no part of the loop
            self._seen.pop(("cut", self._detached.place), None)
            self._detached = None
        if self._detached and reached:  # it may come from any model, so it is blamed only if a whole one is left out
            named = self.models.named()
            trained = [named[key].model() for key in reached if key in named]
            idle = [value for value in without if id(value) in named and named[id(value)].model() not in trained]
            self._seen.pop(("cut", self._detached.place), None)
            if idle:
                self._note(("cut", self._detached.place), self._detached, idle)
            else:
                self._detached = None
        return is_cut

    def _note(self, key: tuple, what: Call | str, parameters: Any = (), names: list[str] | None = None) -> None:
        if key in self._seen or len(self._seen) < 100:
            self._seen[key] = sighting(what, mistake=key[0], names=(names or self.models.names_of(parameters))[:100])

    def notes(self) -> dict[str, Any]:
        notes = {"seen": list(self._seen.values()), "reduced": list(self._reduced)}
        return notes if any(notes.values()) else {}

    @staticmethod
    def findings(evidence: Evidence) -> Iterator[Finding]:
        for first, sites in by_line({rank: notes["seen"] for rank, notes in evidence.notes.items()}):
            summary, hint = _WORDS[first["mistake"]]
            yield Finding("gradient", summary.format(listed(first["names"])), sites, hint, first["names"])
        meetings: dict[tuple, dict[int, tuple]] = {}
        for rank, notes in evidence.notes.items():
            for channel, seq, *whose in notes["reduced"]:
                meetings.setdefault((channel, seq), {})[rank] = tuple(whose)
        if mixed := next((met for met in meetings.values() if len({own[0] for own in met.values()}) > 1), None):
            names = list(dict.fromkeys(name for *_, name in mixed.values()))
            sites = [site_at(rank, place, f"gave the gradient of {name}") for rank, (_, place, name) in mixed.items()]
            hint = "Reduce every parameter's gradient on every rank, in the order of model.parameters()."
            yield Finding("gradient", f"The gradients of {listed(names)} meet in one call.", sites, hint, names)


def _leaves(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    nodes = [tensor.grad_fn]
    seen: set[Any] = set()
    while nodes and len(seen) < _MOST_NODES:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                yield leaf


def _is_stale(parameter: torch.Tensor, known: dict[int, tuple]) -> bool:
    """Whether its gradient is the very tensor of the last two steps, unwritten. Another process may write it unseen."""
    gradient, last = parameter.grad, known.pop(id(parameter), None)
    if gradient is None or gradient.layout != torch.strided or gradient.is_inference():
        return False
    is_same = last is not None and last[0]() is gradient and last[1] == gradient._version
    values = fingerprint(gradient, exact=False) if is_same else None
    known[id(parameter)] = weakref.ref(gradient), gradient._version, values
    return last is not None and is_same and last[2] == values and bool(plain(gradient).any())
