"""`ddp`: the errors of DDP's reducer, with the parameters by name and the fix for the cause at hand."""

import re
import sys
import traceback
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from labkit.common.frames import TORCH, Place
from labkit.common.words import listed
from labkit.debug.checks import torch_internals
from labkit.debug.checks.check import Check
from labkit.debug.checks.listeners import after, before
from labkit.debug.checks.models import named
from labkit.debug.checks.replicas import Wrapped
from labkit.watch.findings import Explanation
from labkit.watch.origins import identify

_LIGHTNINGS_WORDS = "has parameters that were not used in producing the loss"  # in place of the first below
_REDUCER_ERRORS = (
    "Expected to have finished reduction in the prior iteration",
    _LIGHTNINGS_WORDS,
    "Expected to mark a variable ready only once",
    "training graph has changed in this iteration",
    "Expected sparse gradient to be defined",
    "Encountered gradient which is undefined, but still allreduced",
)


class Reducer(Check):
    kind = "ddp"
    warns = False

    def on_begin(self) -> None:
        self._wrapping: dict[str, str] | None = None
        self._backward: Place | None = None

    def on_backward(self, losses: tuple) -> None:
        may_be_unfinished = self.ledger.wrapped and not self.ledger.reached_all
        self._backward = identify(sys._getframe())[0].place if may_be_unfinished else None

    @before(DistributedDataParallel, "__init__")
    def _note_outline(self, _: DistributedDataParallel, module: Any = None, *args: Any, **kwargs: Any) -> None:
        self._wrapping = _outline(module) if isinstance(module, nn.Module) else None

    @after(DistributedDataParallel, "__init__")
    def _forget_outline(self, *args: Any, **kwargs: Any) -> None:
        self._wrapping = None

    def notes(self) -> dict[str, str] | None:
        """The model that DDP() is busy with, or has just refused."""
        return self._wrapping

    def explain(self, error: BaseException) -> Explanation | None:
        models = list(self.ledger.wrapped.values())
        if models and isinstance(error, RuntimeError) and any(words in str(error) for words in _REDUCER_ERRORS):
            explanation = _explain(error, str(error), _model_at_fault(error, models))
            is_about_last_pass = "finished reduction" in str(error) and not self.ledger.is_resting
            return explanation._replace(backward=self._backward) if is_about_last_pass else explanation
        return None


class Unreached(Check):
    """The parameters that DDP still waits for after the last backward pass. They explain another rank's wait."""

    kind = "unreached"
    warns = False

    def notes(self) -> list[str]:
        names = []
        for model in () if self.ledger.is_resting else list(self.ledger.wrapped.values()):
            if model.needs_every_gradient:
                reached = {name for name, entry in model.reduced.items() if entry.is_fresh}
                reached = reached or {name for name, entry in model.reduced.items() if entry.was_reached}
                names += [name for name in model.reduced if reached and name not in reached]
        return names[:100]


def _explain(error: BaseException, message: str, model: Wrapped) -> Explanation:
    names = list(model.reduced)
    wrapper = model.wrapper()
    finds_unused = bool(wrapper and wrapper.find_unused_parameters)

    if "training graph has changed" in message:
        return _graph_changed(message, model)
    if "ready only once" in message:
        twice = [names[index] for index in _indices(r"Parameter at index (\d+)", message) if index < len(names)]
        return _ready_twice(error, twice, finds_unused)
    if "finished reduction" in message:
        indices = _indices(r"did not receive grad for rank \d+: ([\d ]+)", message)
        return _unfinished([names[index] for index in indices if index < len(names)], model, finds_unused)
    without_gradient = [name for name, value in model.parameters().items() if name in names and value.grad is None]
    if _LIGHTNINGS_WORDS in message:
        return _unfinished(without_gradient if without_gradient != names else [], model, finds_unused)
    if "sparse" in message:
        module = model.module()
        owners = {name: module and module.get_submodule(name.rpartition(".")[0]) for name in without_gradient}
        without_gradient = [name for name, owner in owners.items() if getattr(owner, "sparse", False)]
        return Explanation(
            f"DDP found no sparse gradient for {listed(without_gradient) or 'an embedding'}.",
            "find_unused_parameters cannot skip a sparse table. Look it up in every step on every rank, with no ids "
            "if need be, or give it a wrapper of its own.",
            without_gradient,
        )
    return Explanation(
        f"DDP averaged a gradient that this rank does not have: {listed(without_gradient) or 'see below'}.",
        "One forward pass was followed by a backward pass that left out some of its outputs. Add the losses up and "
        "call backward() once, or give each part of the model a wrapper of its own.",
        without_gradient,
    )


def _indices(pattern: str, message: str) -> list[int]:
    match = re.search(pattern, message)
    return sorted(map(int, match[1].split())) if match else []


def _model_at_fault(error: BaseException, models: list[Wrapped]) -> Wrapped:
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    match = re.search(r"Parameter at index (\d+) with name (\S+)", str(error))
    for model in reversed(models):
        if model.wrapper() is not None and any(caller is model.wrapper() for caller in callers):
            return model
    for model in reversed(models):
        if match and list(model.reduced)[int(match[1]) :][:1] == [match[2]]:
            return model
    return models[-1]


def _unfinished(names: list[str], model: Wrapped, finds_unused: bool) -> Explanation:
    changes = {change for name, change in model.changes().items() if name in names}
    if "frozen" in changes:
        hint = (
            "They were frozen after DDP wrapped the model, so it still waits for their gradients. If they are to be "
            "trained later, as after a warm-up, pass find_unused_parameters=True, or leave them trainable and set "
            "their .grad to None before each step. If they stay frozen, freeze them before wrapping."
        )
    elif "replaced" in changes:
        hint = (
            "They were replaced after DDP wrapped the model, so it waits for Parameter objects that are no longer "
            "used. Edit weights in place (with torch.no_grad(): p.copy_(...)), or wrap the model after changing it."
        )
    elif finds_unused:
        hint = (
            "find_unused_parameters looks at what forward returns, and these feed an output that the loss leaves "
            "out. Return only what the loss uses, detach the rest, or give that part a wrapper of its own."
        )
    else:
        hint = (
            "They took no part in the loss, and DDP waits for a gradient from every parameter. If they are never "
            "used, remove them or freeze them before wrapping. If they are used on some steps only, pass "
            "find_unused_parameters=True or give them a wrapper of their own."
        )
    summary = f"DDP could not finish the last step's reduction: no gradient came for {listed(names) or 'a parameter'}."
    return Explanation(summary, hint, names)


def _ready_twice(error: BaseException, names: list[str], finds_unused: bool) -> Explanation:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    if TORCH + "utils/checkpoint.py" in files:
        cause = (
            "A reentrant checkpoint hides its parameters from find_unused_parameters, which marks them ready; then "
            "their gradients arrive after all."
            if finds_unused
            else "Each reentrant checkpoint runs a backward pass of its own, and this parameter is in more than one."
        )
        hint = f"{cause} Pass use_reentrant=False to checkpoint()."
    else:
        hint = (
            "Its gradient arrived twice after one forward pass. If it is used both inside and outside a reentrant "
            "checkpoint, pass use_reentrant=False. Otherwise use it only inside the wrapper's forward, and call "
            "backward() once per forward, on the sum of the losses."
        )
    return Explanation(f"DDP was told twice in one step that {listed(names) or 'a parameter'} is ready.", hint, names)


def _graph_changed(message: str, model: Wrapped) -> Explanation:
    names, wrapper = list(model.reduced), model.wrapper()
    indices = _indices(r"did not receive grad for rank \d+: ([\d ]+)", message)
    if not indices and wrapper is not None:
        indices = torch_internals.unused_now(wrapper)
    changed = [names[index] for index in indices if index < len(names)]
    return Explanation(
        f"DDP was promised a static graph, but the use of {listed(changed) or 'some parameters'} has changed.",
        "static_graph=True means that every step uses the same parameters as the first. Drop it, and pass "
        "find_unused_parameters=True or give the part that is sometimes skipped a wrapper of its own.",
        changed,
    )


def _outline(module: nn.Module) -> dict[str, str]:
    outline = {}
    for name, value in [*named(module).items(), *module.named_buffers()]:
        if not nn.parameter.is_lazy(value):
            frozen = "frozen " if isinstance(value, nn.Parameter) and not value.requires_grad else ""
            outline[name] = f"{frozen}{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return outline
