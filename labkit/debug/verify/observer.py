"""In a rank or a reference: note what each optimizer step starts from, draws, and does.

    a model is called with gradients on    ->  its tensors at the "start"; totals of its inputs
    backward reaches a parameter           ->  the process's "own" gradient
    the optimizer is about to step         ->  the "gradient" that is applied, and the settings
    it has stepped                         ->  the tensors "after"; the Step is reported

`processes.py` adds what differs between a rank and a reference.
"""

import contextlib
import contextvars
import functools
import numbers
import os
import pickle
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from labkit.common import steps
from labkit.common.frames import users_frames, users_place, walk
from labkit.common.patches import wrap
from labkit.common.tensors import fingerprint, is_dense, leaves, tensors_in
from labkit.debug.verify.exchange import Plan, Sketches, Step
from labkit.debug.verify.sketches import sketch, totals, whole
from labkit.debug.verify.steady import hold_steady
from labkit.watch import hooks
from labkit.watch.recorder import current_recorder

_WRAPPERS = re.compile(r"\b(module|_orig_mod|_\w+_module)\.")  # which one process may do without
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_is_inside = contextvars.ContextVar("is_inside", default=False)  # of a module or a loader


class Stop(SystemExit):
    """Ends the user's program after the last step that is wanted."""


class Observer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.exchange = plan.exchange
        self.number = 1  # of the step that is under way
        self.step = Step()
        self.forwards = 0
        self.backwards = 0
        self.models: list[nn.Module] = []  # in the order in which they were first trained
        self._known: dict[int, tuple[str, int | None, torch.Tensor]] = {}  # by id: a parameter's name, model and self
        self._begun: set[int] = set()  # the models that have been called in this step
        self._started: Sketches = {}  # each tensor at its latest start
        self._own: dict[str, np.ndarray | None] = {}  # None where it cannot be known
        self._reached: set[str] = set()  # by a backward pass, since their last step
        self._is_stored = True  # whether the pass at hand adds to .grad, as torch.autograd.grad does not
        self._random_since: dict[str, int] = {}
        self._generators: list[Any] = []
        self._backwards_before_step = 0
        self._backwards_after_step = 0
        self._last = Step()
        self._has_exchanged = False  # since the latest step began
        hold_steady(lambda what: self.step.seen.add(what), plan.autocast)
        wrap(nn.Module, "__call__", self._call)
        wrap(torch.autograd, "backward", functools.partial(self._backward, True))
        wrap(torch.autograd, "grad", functools.partial(self._backward, False))
        wrap(nn.utils, "clip_grad_norm_", self._clip)
        hooks.before_call.append(self._note_call)
        steps.subscribe(self._before_step, self._after_step)
        register_optimizer_step_post_hook(self._stop_if_due)  # once every subscriber has heard of the step

    def share_weights(self, model: int, tensors: dict[str, torch.Tensor]) -> None:
        """Called when a step first trains a model."""

    def share_settings(self, name: str, group: dict[str, Any]) -> None:
        """Called just before a step, for each parameter."""

    def report(self, step: Step) -> None:
        """Called after each step."""

    # Models and names

    def tensors_of(self, model: int) -> dict[str, torch.Tensor]:
        module = self.models[model]
        suffix = f" of model {model + 1}" if model else ""
        named = [*nn.Module.named_parameters(module), *nn.Module.named_buffers(module)]
        return {_WRAPPERS.sub("", name) + suffix: value for name, value in named if not nn.parameter.is_lazy(value)}

    def _identify(self, parameter: torch.Tensor) -> tuple[str, int | None]:
        """Its name, and the number of the outermost module that holds it."""
        if id(parameter) not in self._known:
            model = None
            for module in _models():
                if any(own is parameter for own in _parameters(module)):
                    if module not in self.models:
                        self.models.append(module)
                    model = self.models.index(module)
                    for name, value in self.tensors_of(model).items():
                        self._learn(value, name, model)
                    break
            self._learn(parameter, f"parameter {len(self._known)}", model)
        return self._known[id(parameter)][:2]

    def _learn(self, tensor: torch.Tensor, name: str, model: int | None) -> None:
        if id(tensor) not in self._known:
            self._known[id(tensor)] = name, model, tensor
            if tensor.requires_grad and is_dense(tensor):
                tensor.register_hook(functools.partial(self._add_own, name, tensor))
                if tensor.is_leaf and tensor.grad is not None:  # too late, as for a parameter that is in no module
                    self._own[name] = None

    def look_at(self, name: str, tensor: torch.Tensor, moment: str, change: str = "") -> None:
        """Note the tensor under `moment`, and how it has changed since its latest start under `change`."""
        now = sketch(tensor)
        if change and name in self._started and self._started[name].shape == now.shape:
            self.step.sketches[change][name] = now - self._started[name]
        if moment == "start":
            self._started[name] = now
        self.step.sketches[moment][name] = now
        self.step.shapes[name] = tuple(tensor.shape)

    # Forward and backward

    def _call(self, call: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_inside.get() or get_worker_info():
            return call(module, *args, **kwargs)
        self.forwards += 1
        if torch.is_grad_enabled():
            self._random_since = self._random_since or _random_states(self._generators)
            if not self._begun:
                self._find_generators(module)
            self._begin(module)
            self._note_inputs([args, kwargs])
        elif self.number > 1 and any(id(own) not in self._known for own in _parameters(module)):
            self.step.seen.add("untrained model")
        with inside():
            return call(module, *args, **kwargs)

    def _begin(self, module: nn.Module) -> None:
        parameter = next(_parameters(module), None)
        if not isinstance(parameter, nn.Parameter):  # torch.func puts other tensors in their place
            return
        _, model = self._identify(parameter)
        if model is None or model in self._begun:
            return
        self._begun.add(model)
        tensors = self.tensors_of(model)
        for name, value in tensors.items():
            self.look_at(name, value, "start", "change")
        self.share_weights(model, tensors)

    def _note_inputs(self, inputs: Any) -> None:
        for tensor in tensors_in(inputs):
            if not tensor.requires_grad and is_dense(tensor):
                with contextlib.suppress(RuntimeError):  # under vmap, a tensor has no values to read
                    key = tensor.is_floating_point(), tensor.dim()
                    self.step.inputs[key] = self.step.inputs.get(key, 0) + totals(tensor)

    def _backward(self, is_stored: bool, backward: Callable, *args: Any, **kwargs: Any) -> Any:
        self.backwards += is_stored
        outer, self._is_stored = self._is_stored, is_stored
        try:
            with inside():  # checkpointing calls modules again
                return backward(*args, **kwargs)
        finally:
            self._is_stored = outer

    def _add_own(self, name: str, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        earlier: Any = 0
        if not self._is_stored:
            self.backwards += 1
            earlier = None if name in self._reached else 0  # there is no telling how the user combines several
        with contextlib.suppress(RuntimeError):  # under vmap
            if self._is_stored and parameter.grad is not None and (parameter.grad.is_sparse or parameter.grad.any()):
                earlier = self._own.get(name, 0)
            self._own[name] = None if earlier is None else sketch(gradient) + earlier
        self._reached.add(name)

    def _clip(self, clip: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        norm = clip(*args, **kwargs)
        self.step.unclipped = self.step.unclipped or float(whole(norm))
        return norm

    # Random numbers

    def _find_generators(self, module: nn.Module) -> None:
        """Add the GPUs', those that the model holds, and those in the variables of the code that calls it."""
        namespaces = [vars(part) for part in nn.Module.modules(module)]
        for frame in users_frames(walk(sys._getframe())):
            namespaces += frame.f_globals, frame.f_locals
        found = [value for namespace in namespaces for value in namespace.values() if type(value) in _GENERATORS]
        found += [generator for generator in torch.cuda.default_generators if generator.device.type == "cuda"]
        self._generators = list(dict.fromkeys(found))
        now = _random_states(self._generators)
        self._random_since = {name: now[name] if "own" in name else self._random_since[name] for name in now}

    def note_random(self) -> None:
        """Note the generators that were drawn from since the step's latest batch, or else its first forward pass."""
        now = _random_states(self._generators)
        self.step.random |= {name: now[name] for name, state in self._random_since.items() if state != now[name]}
        self._random_since = now

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """What a dataset draws is in its rows already, and a reference is given those."""
        if self._begun:
            self.note_random()
        try:
            with inside():
                yield
        finally:
            self._random_since = _random_states(self._generators)

    # The optimizer's step

    def _note_call(self, operator: str) -> None:
        self._has_exchanged |= operator not in ("broadcast_", "barrier")  # neither can average anything

    def _before_step(self, optimizer: Optimizer) -> None:
        self._backwards_before_step = self.backwards
        self.step.settings = {}
        for group in optimizer.param_groups:
            settings = {key: group[key] for key in optimizer.defaults if _is_numeric(group.get(key))}
            for parameter in group["params"]:
                name, _ = self._identify(parameter)
                if name not in self._started:
                    self.look_at(name, parameter, "start")
                self.step.settings[name] = settings
                self.share_settings(name, group)
        self._note_gradients(optimizer)
        self._has_exchanged = False

    def _note_gradients(self, optimizer: Optimizer) -> None:
        for parameter in steps.parameters_of(optimizer):
            name, _ = self._identify(parameter)
            zero = np.zeros_like(self._started[name])
            self.step.sketches["gradient"][name] = zero if parameter.grad is None else sketch(parameter.grad)
            own = zero if parameter.grad is None else self._own.get(name, zero)
            if is_dense(parameter) and own is not None:
                self.step.sketches["own"][name] = own
            self.step.seen.add(parameter.dtype)

    def _after_step(self, optimizer: Optimizer) -> None:
        if self.backwards != self._backwards_before_step:  # in a closure
            self._note_gradients(optimizer)
        changed = {self._identify(parameter)[0]: parameter for parameter in steps.parameters_of(optimizer)}
        if self._has_exchanged:
            self.step.seen.add("calls in its step")
            self.step.sketches["left"] = {
                name: sketch(own.grad) for name, own in changed.items() if own.grad is not None
            }
        self._reached -= changed.keys()
        for model in sorted(self._begun):
            changed |= {name: own for name, own in self.tensors_of(model).items() if not isinstance(own, nn.Parameter)}
        for name, value in changed.items():
            self.look_at(name, value, "after", "update")
        self.note_random()
        if not self.step.inputs and (self._begun or self.backwards == self._backwards_after_step):
            self.step.inputs = self._last.inputs  # as when a second optimizer follows the first
            self.step.random = self._last.random | self.step.random
        self.step.place = users_place()
        self.report(self.step)
        self._last = Step(inputs=self.step.inputs, random=self.step.random)
        self._backwards_after_step = self.backwards
        self.step = Step()
        self._begun = set()
        self._random_since = {}
        self.number += 1

    def _stop_if_due(self, *_: Any) -> None:
        if self.number > self.plan.steps:
            raise Stop


@contextlib.contextmanager
def inside() -> Iterator[None]:
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)


def _parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """A subclass may give `parameters` another meaning."""
    return (value for _, value in nn.Module.named_parameters(module))


def _models() -> list[nn.Module]:
    recorder: Any = current_recorder()
    return list(recorder.checks.ledger.models.roots().values()) if recorder else []


def _is_numeric(value: Any) -> bool:
    return all(isinstance(leaf, numbers.Real | torch.Tensor) for leaf in leaves(value))


def _random_states(generators: list[Any]) -> dict[str, int]:
    defaults = {"torch": torch.default_generator, "numpy": np.random, "random": random}
    own = {f"own {number}": generator for number, generator in enumerate(generators)}
    return {name: _state_of(generator) for name, generator in (own | defaults).items()}


def _state_of(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        # A GPU's state does not tell how many numbers were drawn, so it must never look like another process's.
        return fingerprint(generator.get_state()) + (os.getpid() if generator.device.type == "cuda" else 0)
    if isinstance(generator, np.random.Generator):
        return zlib.crc32(pickle.dumps(generator.bit_generator.state))
    if hasattr(generator, "getstate"):
        return hash(generator.getstate()[1])
    _, words, position, *_ = generator.get_state()
    return zlib.crc32(words, position)
