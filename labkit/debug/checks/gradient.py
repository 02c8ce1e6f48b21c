"""`gradient`: a step that cannot be what was meant, as its gradients are missing, stale, piled up or mixed up."""

import collections
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from labkit.common.frames import Place
from labkit.common.tensors import fingerprint
from labkit.common.words import counted, listed
from labkit.debug.checks import torch_internals
from labkit.debug.checks.check import Check, Evidence, by_line, note_of
from labkit.debug.checks.entries import Entry
from labkit.debug.checks.ledger import Step
from labkit.debug.checks.models import named
from labkit.watch.agreement import Terms, digest
from labkit.watch.findings import Finding, site_at
from labkit.watch.operators import Payload
from labkit.watch.record import Call

_LOSES_HISTORY = ("all_gather", "all_gather_into_tensor", "gather", "all_to_all", "all_to_all_single")
_MOST_NODES = 10_000
_MOST_NOTES = 100
_WORDS = {
    "cut": (
        "A gather cut the graph, so no gradient reaches {}.",
        "What a collective writes has no history. Use a gather that sends the gradients back, such as "
        "torch.distributed.nn.functional.all_gather. Or put this rank's own tensor back (parts[rank] = tensor), and "
        "scale the loss by the number of ranks if every rank computes all of it.",
    ),
    "replaced": (
        "An optimizer steps parameters that the model no longer uses: {}.",
        "The gradients go to parameters that came after it, and which nothing steps. Make the optimizer after the "
        "model has its final form, and make it again whenever the model is built again.",
    ),
    "none": (
        "An optimizer never had a gradient for any of its parameters: {}.",
        "Check that it was given the model that the loss comes from, that nothing detaches the loss from that model, "
        "and that zero_grad() does not come between backward() and step().",
    ),
    "stale": (
        "An optimizer applies the same old gradient again and again to {}.",
        "backward() has been writing somewhere else. zero_grad() sets .grad to None, which ends any link between two "
        "models' gradients: hand the gradients over before every step, or pass set_to_none=False. If the parameters "
        "were frozen on the way, set their .grad to None.",
    ),
    "piled": (
        "Gradients pile up from step to step, so each step applies the sum of all so far: {}.",
        "Nothing clears them between a step and the next backward(). Call zero_grad() on the model that the loss "
        "comes from: an optimizer clears only the parameters that it holds.",
    ),
}


class Gradient(Check):
    kind = "gradient"

    def on_begin(self) -> None:
        self._seen: dict[tuple, tuple] = {}
        self._reduced: collections.deque[tuple] = collections.deque(maxlen=64)  # terms, place and name
        self._gathers: dict[Place, tuple[Call, list[Entry]]] = {}  # and the parameters behind each
        self._detached: list[Call] = []  # one line's gathers of features with no history, from before the first loss on
        self._idle: dict[Step, tuple[int, int, bool]] = {}  # steps in a row with no gradient: how many, since when,
        # and whether there were gradients until somebody cleared them
        self._replaced: dict[Entry, tuple[Entry, Place]] = {}  # by what took its place
        self._given: dict[Entry, tuple] = {}  # the last gradient that came from no backward pass

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        if call.origin == "FSDP" and call.seq and (module := torch_internals.sharded_module()):
            call.detail = f"for {module}"
            terms.append((digest((call.channel, "FSDP")), call.seq, digest(module)))
        if self.ledger.owners:
            owner = self.ledger.owners[0]
            # Only ranks with the same models are compared: two pipeline stages may well tie different parameters.
            channel = digest((call.channel, owner.outline, call.place[:2]))
            call.detail = f"the gradient of {owner.name}"
            terms.append((channel, call.seq, digest((owner.twin, owner.name))))
            self._reduced.append((*terms[-1], call.place, owner.name))
        elif call.op in _LOSES_HISTORY and payload.inputs and not call.origin and call.place not in self._gathers:
            tensor = payload.inputs[0]
            if tensor.grad_fn:
                self.ledger.scan()
                behind = set(map(id, _leaves(tensor)))
                self._gathers[call.place] = call, [own for own, leaf in self.ledger.models.live() if id(leaf) in behind]
            elif tensor.is_floating_point() and tensor.dim() > 1 and torch.is_grad_enabled():
                is_first = not (self._detached or self.ledger.passes)
                if is_first or any(call.place == earlier.place for earlier in self._detached):
                    self._detached = [*self._detached[:2], call]

    def explain(self, error: BaseException) -> None:
        if self._gathers and "does not require grad" in str(error):
            self._note("cut", *list(self._gathers.values())[-1])

    def on_step(self, step: Step) -> None:
        if step.by_hand or not step.follows_backward:
            return
        if any(entry.has_gradient for entry in step.entries):
            self._idle.pop(step, None)
        elif step in self._idle or len(self._idle) < _MOST_NOTES:
            count, since, _ = self._idle.get(step, (0, self.ledger.steps - 1, False))
            was_cleared = any(entry.was_reached and entry.tensor().grad is None for entry in step.entries)
            self._idle[step] = count + 1, since, was_cleared and not step.changed
        if step.is_examined:
            self._look_for_successors(step)
        # torch.autograd.grad reaches a parameter too, but adds nothing to its .grad.
        unwritten = [entry for entry in step.entries if not (entry.was_reached and entry.summed)]
        stale = list(filter(self._is_stale, unwritten))
        if stale:
            self._note("stale", "stepped with a gradient that backward had left as it was", stale, step.place)

    def _look_for_successors(self, step: Step) -> None:
        without = [entry for entry in step.entries if entry.is_trainable and not entry.has_gradient]
        models = self.ledger.models.roots() if without else {}
        tensors = {number: named(models[number]) for number in {entry.model for entry in without} & models.keys()}
        for entry in without:
            successor = tensors.get(entry.model, {}).get(entry.name)
            if successor is not None and successor is not entry.tensor():
                self._replaced[self.ledger.models.entry(successor)] = entry, step.place

    def _is_stale(self, entry: Entry) -> bool:
        """Whether its gradient is the very tensor of the last two steps, unwritten, though backward has run."""
        last = self._given.pop(entry, None)
        if not entry.has_gradient or entry.tensor().grad is None or entry.is_sharded:
            return False
        gradient = entry.tensor().grad
        version = torch_internals.version(gradient)
        is_same = last and last[0]() is gradient and last[1] == version
        values = fingerprint(gradient, exact=False) if is_same else None  # another process may write it unseen
        self._given[entry] = weakref.ref(gradient), version, values
        return bool(last and is_same and last[2] == values)

    def _note(self, mistake: str, what: Call | str, entries: list[Entry], place: Place | None = None) -> None:
        if entries and len(self._seen) < _MOST_NOTES:
            self._seen[mistake, place] = mistake, what, entries, place

    def _verdicts(self) -> Iterator[tuple]:
        """What a later step could have cleared is judged only when the notes are taken."""
        entries = self.ledger.models.entries()
        starved = {entry for entry in entries if entry.has_optimizer and entry.is_trainable and not entry.gradients}
        wasted = {entry for entry in entries if entry.gradients and not (entry.steps or entry.has_optimizer)}
        if piled := [entry for entry in entries if entry.has_piled_up]:
            yield "piled", "stepped with them", piled, piled[0].step_place
        is_explained = False
        for call, behind in self._gathers.values():
            if cut := [entry for entry in behind if entry in starved and not entry.steps]:
                yield "cut", call, cut, None
                is_explained = True
        if replaced := [old for new, old in self._replaced.items() if new in wasted]:
            yield "replaced", "stepped", [entry for entry, _ in replaced], replaced[0][1]
            is_explained = True
        if len(self._detached) == 3 and not self._idle:  # it may be any model's, so a whole one must be left out
            trained = {entry.model for entry in entries if entry.gradients or entry.steps}
            yield (
                "cut",
                self._detached[0],
                [own for own in entries if own in starved and own.model not in trained],
                None,
            )
        for step, (count, since, was_cleared) in () if is_explained else self._idle.items():
            doing = f"had no gradient in the last {count:,} of its {counted(step.number, 'step')}"
            # Beside others that train, it may be waiting its turn, as a discriminator does during a warm-up.
            is_alone = not any(entry.steps for entry in entries if entry not in step.entries)
            if count == step.number and (is_alone or was_cleared):
                yield "none", doing, step.entries, step.place
            elif 1 < count < step.number and any(entry.steps_before >= since for entry in wasted):
                yield "replaced", doing, step.entries, step.place

    def notes(self) -> dict[str, Any]:
        seen = [
            note_of(what, place, mistake=mistake, names=[entry.name for entry in entries][:_MOST_NOTES])
            for mistake, what, entries, place in [*self._seen.values(), *self._verdicts()]
            if entries
        ]
        notes = {"seen": seen, "reduced": list(self._reduced)}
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
