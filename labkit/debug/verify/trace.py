"""In a rank: note the weights and the gradients at each optimizer step, in little room."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from labkit.common.frames import Place, users_place
from labkit.common.tensors import is_dense
from labkit.debug.checks import torch_internals
from labkit.debug.checks.listeners import LISTENERS
from labkit.debug.checks.models import parameters_of
from labkit.watch.recorder import current_recorder

MOST_STEPS = 1000
_MOST_BYTES = 256 << 20
_SKETCH = 251  # numbers kept of each tensor
_SETTINGS = "lr", "weight_decay", "momentum", "betas", "eps"

Sketches = dict[str, np.ndarray]  # by parameter


@dataclass
class Step:
    """What one process did, from the end of one optimizer step to the end of the next."""

    place: Place = Place()
    shapes: dict[str, tuple] = field(default_factory=dict)
    before: Sketches = field(default_factory=dict)
    after: Sketches = field(default_factory=dict)
    moved: Sketches = field(default_factory=dict)  # by the optimizer, each element weighted by `_trust`
    gradients: Sketches = field(default_factory=dict)
    local: Sketches = field(default_factory=dict)  # as backward computed them, before any averaging
    settings: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # the optimizer's, by parameter
    rows: int = 0
    used: set[str] = field(default_factory=set)  # dtypes, "BatchNorm" and "dropout"
    stored: set[str] = field(default_factory=set)  # the dtypes of the weights


class _Tracer:
    """In a rank. `nudge` scales the first weights a little, which changes all the rounding and no mistake."""

    def __init__(self, nudge: float) -> None:
        self.steps: list[Step] = []
        self.taken = 0
        self._step, self._nudged_by = Step(), nudge
        self._local: dict[int, Any] = {}  # by parameter
        self._known: dict[int, tuple[torch.Tensor, str]] = {}
        self._forwards: list[torch.Tensor] = []  # the generator's state as each began
        self._trust: dict[str, np.ndarray] = {}
        self._optimizers = self._bytes = 0
        LISTENERS[torch_internals.BACKWARD][0].append(self._before_backward)
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward, always_call=True)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    @torch.compiler.disable
    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        is_training = torch.is_grad_enabled() and next(module.parameters(), None) is not None
        if is_training and not self._forwards and not self._step.rows:
            self._step.rows = next((len(x) for x in tree_leaves(inputs) if torch.is_tensor(x) and x.dim()), 0)
        self._forwards.append(torch.get_rng_state())
        if torch.is_grad_enabled() and module.training and "BatchNorm" in type(module).__name__:
            self._step.used.add("BatchNorm")
        for parameter in module.parameters(recurse=False):
            is_trained = isinstance(parameter, nn.Parameter) and parameter.requires_grad  # not torch.func's stand-in
            if is_trained and is_dense(parameter) and id(parameter) not in self._local:
                self._local[id(parameter)] = 0.0
                self._nudge(parameter)
                parameter.register_hook(functools.partial(self._add_local, id(parameter)))

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.equal(self._forwards.pop(), torch.get_rng_state()) and torch.is_grad_enabled():
            self._step.used.add("dropout")
        self._step.used |= {_dtype(leaf) for leaf in tree_leaves(output) if torch.is_tensor(leaf)}

    @torch.compiler.disable
    def _before_backward(self, outputs: Any, *args: Any, **kwargs: Any) -> None:
        """Autocast and casts round between the modules too."""
        nodes, seen = [getattr(output, "grad_fn", None) for output in outputs], set()
        while nodes and not self._is_full:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                self._step.used |= {_dtype(given) for given in node._input_metadata}
                nodes += [earlier for earlier, _ in node.next_functions]

    def _nudge(self, parameter: torch.Tensor) -> None:
        if self._nudged_by and parameter.requires_grad:
            parameter.data.mul_(1 + max(self._nudged_by, torch.finfo(parameter.dtype).eps))

    def _add_local(self, key: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not self._is_full and not torch._C._functorch.is_legacy_batchedtensor(gradient):
            self._local[key] = self._local[key] + _sketch(gradient)

    @property
    def _is_full(self) -> bool:
        return len(self.steps) >= MOST_STEPS or self._bytes > _MOST_BYTES

    def _named(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        parameters = parameters_of(optimizer)
        if new := [value for value in parameters if id(value) not in self._known]:
            recorder = current_recorder()
            named = recorder.checks.models.named(afresh=True) if recorder else {}
            for value in new:
                name = named[id(value)].name if id(value) in named else f"parameter {len(self._known)}"
                twins = sum(other.partition(" of model ")[0] == name for _, other in self._known.values())
                self._known[id(value)] = value, f"{name} of model {twins + 1}" if twins else name
                if id(value) not in self._local:
                    self._nudge(value)
        return {self._known[id(value)][1]: value for value in parameters}

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        self._optimizers += 1
        if self._optimizers > 1 or self._is_full:  # one optimizer may step another inside it
            return None
        self._note_start(optimizer)
        closure, calls = args[1] if args[1:] else kwargs.get("closure"), itertools.count()
        if not callable(closure):
            return None

        def noting() -> Any:
            loss = closure()
            if not next(calls):
                self._note_start(optimizer)  # the gradients are this step's only now
            return loss

        return ((args[0], noting, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"closure": noting})

    def _note_start(self, optimizer: Optimizer) -> None:
        step = self._step
        groups = {id(value): group for group in optimizer.param_groups for value in group["params"]}
        for name, value in self._named(optimizer).items():
            gradient = torch.zeros_like(value) if value.grad is None else value.grad
            step.gradients[name], self._trust[name] = _sketch(gradient), _trust(gradient)
            step.before[name], step.moved[name] = _sketch(value), -_sketch(value, self._trust[name])
            step.settings[name] = _settings(groups[id(value)])

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._optimizers -= 1
        self.taken += not self._optimizers
        if self._optimizers or self._is_full:
            return
        step, self._step = self._step, Step()
        for name, value in self._named(optimizer).items():
            step.shapes[name], step.after[name] = tuple(value.shape), _sketch(value)
            step.moved[name] += _sketch(value, self._trust.pop(name))
            step.stored.add(_dtype(value))
            if isinstance(self._local.get(id(value)), np.ndarray):
                step.local[name], self._local[id(value)] = self._local[id(value)], 0.0
            self._bytes += 5 * step.after[name].nbytes
        step.place = users_place()
        self.steps.append(step)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _elements(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to("cpu", torch.double).numpy().ravel()


def _settings(group: dict[str, Any]) -> dict[str, list[float]]:
    given = {key: tree_leaves(group[key]) for key in _SETTINGS if key in group}
    return {key: [float(part) for part in parts if part is not None] for key, parts in given.items()}


def _trust(gradient: torch.Tensor) -> np.ndarray:
    """From 0 to 1, by the size of each element's gradient: Adam turns one that is all rounding into a full step."""
    sizes = np.abs(np.nan_to_num(_elements(gradient), posinf=0, neginf=0))
    return sizes / (sizes + (np.linalg.norm(sizes) / math.sqrt(len(sizes) or 1) or 1))


def _sketch(tensor: Any, factors: np.ndarray | int = 1) -> np.ndarray:
    """A few signed sums of the elements. Distances and linear relations carry over, and no element is left out."""
    values = _elements(tensor) * factors
    if len(values) <= _SKETCH:
        return values
    signed = values * (1 - 2 * np.random.default_rng(0).integers(2, size=len(values), dtype=np.int8))
    return np.pad(signed, (0, -len(values) % _SKETCH)).reshape(-1, _SKETCH).sum(axis=0)


def traced(fn: Callable, args: tuple, is_quiet: bool, nudge: float) -> tuple[Any, list[Step], int]:
    tracer = _Tracer(nudge)
    torch.compiler.set_stance("force_eager")  # a compiled graph has no room for the tracer's hooks
    with contextlib.redirect_stdout(io.StringIO()) if is_quiet else contextlib.nullcontext():
        value = fn(*args)
    return None if is_quiet else value, tracer.steps, tracer.taken
