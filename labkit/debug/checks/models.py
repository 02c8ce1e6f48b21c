"""What several checks need to know: this rank's models, which of them DDP wraps, and how far training has come."""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from labkit.common.frames import Place, users_place
from labkit.common.tensors import is_dense, plain
from labkit.debug.checks import torch_internals
from labkit.debug.checks.check import Check, after, before
from labkit.watch.agreement import Terms, digest
from labkit.watch.operators import Payload
from labkit.watch.record import Call, Group

if TYPE_CHECKING:
    from labkit.watch.recorder import Recorder

HELD_BYTES = 256 << 20  # older models beyond this are compared only if the user still has them
_SEARCHES = 32  # of each line's calls, for a bucket of gradients

# Of the process, so that a forked worker inherits them: its modules with parameters, and those yet to be looked at.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_new: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_counter = itertools.count(1)


@dataclass
class Wrapped:
    place: Place
    group: Group
    module: weakref.ref[nn.Module]
    wrapper: weakref.ref[DistributedDataParallel]
    reduced: dict[str, weakref.ref[nn.Parameter]]  # in the order of the reducer's indices
    frozen: set[str]
    held: nn.Module | None  # a function's locals are gone by the time that it has returned
    may_differ: bool = False

    def parameters(self) -> dict[str, nn.Parameter]:
        module = self.module()
        if module is None:
            return {}
        ignored = torch_internals.ignored_parameters(module)
        return {name: value for name, value in module.named_parameters() if name not in ignored and is_dense(value)}

    def changes(self) -> dict[str, str]:
        """What has happened to parameters since DDP listed them."""
        changes: dict[str, str] = {}
        for name, parameter in self.parameters().items():
            if name in self.frozen:
                changes |= {name: "unfrozen"} if parameter.requires_grad or parameter.grad is not None else {}
            elif name not in self.reduced or self.reduced[name]() is not parameter:
                changes[name] = "replaced"
            elif not parameter.requires_grad:
                changes[name] = "frozen"
        return changes


@dataclass
class Named:
    """A parameter of a model that is no part of a larger one."""

    name: str
    parameter: weakref.ref[nn.Parameter]
    model: weakref.ref[nn.Module]
    outline: int  # a digest of the model's names and shapes, and of how many such models there are
    identity: tuple[int, str]  # which of those models, and the name

    @property
    def has_trained_successor(self) -> bool:
        model = self.model()
        successor = dict(model.named_parameters()).get(self.name) if model is not None else None
        return successor is not None and successor is not self.parameter() and successor.grad is not None


class Models(Check):
    kind = "models"

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__(recorder, self)
        self.wrapped: dict[str, Wrapped] = {}  # by a key that is the same on the other replicas' ranks
        self.backward_passes = self.steps = 0
        self.trainer: tuple = ()  # changes when another model begins to be trained
        self.is_data_parallel = False
        self.owners: list[Named] = []  # of the gradients in the call at hand, if the user is reducing some
        self._averaged: dict[int, weakref.ref] = {}  # parameters whose gradients the user all-reduces
        self._wrappers_made: dict[Group, int] = {}
        self._numbers: dict[int, tuple[weakref.ref, int]] = {}
        self._steps: collections.Counter[int] = collections.Counter()
        self._named: dict[int, Named] = {}
        self._by_size: dict[int, list[Named]] = {}
        self._searches: collections.Counter[Place] = collections.Counter()

    def start(self) -> None:
        self.named(afresh=True)

    def on_begin(self) -> None:
        self._let_go(keep_bytes=-1)
        self._averaged, self.insists = {}, False

    @after(nn.Module, "__init__")
    @after(nn.Module, "__setstate__")
    def _note_module(self, _: None, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _new[next(_counter)] = module
        self.recorder.checks.wake()

    @before(*torch_internals.BACKWARD)
    def _count_backward(self, *args: Any, **kwargs: Any) -> None:
        self.backward_passes += 1
        if not self.steps and kwargs.get("accumulate_grad"):  # the user steps by hand
            self.trainer = (len(self.named()), self.number(next(reversed(list(_modules.values())), self)))

    def count_step(self, optimizer: torch.optim.Optimizer) -> int:
        """Returns the optimizer's number."""
        number = self.number(optimizer)
        self.steps, self.trainer = self.steps + 1, (number,)
        self._steps[number] += 1
        return number

    def on_call(self, call: Call, payload: Payload, terms: list[Terms]) -> None:
        self.owners = []
        if call.op in ("all_reduce", "reduce") and not call.origin:
            self.owners = self._owners_of(payload.inputs[0], call.place)
            if self.owners and call.op == "all_reduce":
                self._averaged.update((id(owner.parameter()), owner.parameter) for owner in self.owners)
                self.is_data_parallel = True
                # Gradients of one size could change places at any step, and no other call would show it.
                self.insists |= len(self._by_size.get(call.size, ())) > 1
        elif call.origin == "FSDP":
            self.is_data_parallel = True

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    def steps_of(self, optimizer: torch.optim.Optimizer) -> int:
        return self._steps[self.number(optimizer)]

    def number(self, thing: Any) -> int:
        """Like id(), but never given to a later object."""
        if not type(thing).__weakrefoffset__:  # a list, say
            return -id(thing)
        if id(thing) not in self._numbers:
            forget = functools.partial(self._numbers.pop, id(thing))
            self._numbers[id(thing)] = weakref.ref(thing, forget), next(_counter)
        return self._numbers[id(thing)][1]

    def named(self, afresh: bool = False) -> dict[int, Named]:
        """The parameters of all the models in this process, by id."""
        if _new:
            new = {key: module for key, module in _new.items() if _has_parameters(module)}
            _new.clear()
            _modules.update(new)
            afresh |= bool(new)
        if afresh:
            self._name_parameters()
        return self._named

    def _name_parameters(self) -> None:
        modules = [module for module in _modules.values() if not isinstance(module, DistributedDataParallel)]
        parts = {id(child) for module in modules for child in module.children()}
        alike: dict[tuple, list[nn.Module]] = {}
        for model in (module for module in modules if id(module) not in parts):
            shapes = [
                (name, value.shape) for name, value in model.named_parameters() if not nn.parameter.is_lazy(value)
            ]
            alike.setdefault(tuple(shapes), []).append(model)
        self._named, self._by_size = {}, {}
        for outline, models in alike.items():
            key = digest((hash(tuple(digest(part) for part in outline)), len(models)))
            for number, model in enumerate(models):
                for name, value in model.named_parameters():
                    if id(value) not in self._named and not nn.parameter.is_lazy(value):
                        named = Named(name, weakref.ref(value), weakref.ref(model), key, (number, name))
                        self._by_size.setdefault(value.numel(), []).append(self._named.setdefault(id(value), named))

    def names_of(self, parameters: Iterable[torch.Tensor | None]) -> list[str]:
        named = self.named()
        return [
            known.name
            if (known := named.get(id(value))) and known.parameter() is value
            else f"a {list(value.shape)} tensor"
            for value in parameters
            if value is not None
        ]

    def _owners_of(self, tensor: torch.Tensor, place: Place) -> list[Named]:
        if not (self.backward_passes and self.named() and is_dense(tensor) and tensor.numel()):
            return []
        start = tensor.data_ptr()
        for named in self._by_size.get(tensor.numel(), ()):
            gradient = getattr(named.parameter(), "grad", None)
            if gradient is not None and is_dense(gradient) and gradient.data_ptr() == start:
                return [named]
        self._searches[place] += 1
        is_worth_a_search = self._searches[place] <= _SEARCHES and tensor.dim() == 1 and tensor.is_floating_point()
        return self._owners_of_bucket(plain(tensor)) if is_worth_a_search else []

    def _owners_of_bucket(self, bucket: torch.Tensor) -> list[Named]:
        """A bucket is known by beginning with some multiple of a gradient. If it is a whole model's, all own it."""
        gradients: list[Any] = [(named, getattr(named.parameter(), "grad", None)) for named in self._named.values()]
        gradients = [(named, gradient) for named, gradient in gradients if gradient is not None and is_dense(gradient)]
        for first, gradient in gradients:
            if 4 <= gradient.numel() <= len(bucket) and gradient.device == bucket.device:
                own, head = plain(gradient).reshape(-1)[:1024].double(), bucket[: min(gradient.numel(), 1024)].double()
                if own.std() > 0 and own @ head > (1 - 1e-9) * own.norm() * head.norm():
                    model = [(named, other) for named, other in gradients if named.model() is first.model()]
                    is_whole = sum(other.numel() for _, other in model) == len(bucket)
                    return [first, *(named for named, _ in model if is_whole and named is not first)]
        return []

    def is_averaged(self, parameter: torch.Tensor) -> bool:
        if (known := self._averaged.get(id(parameter))) and known() is parameter:
            return True
        return self.wrapped_at(parameter) is not None

    def wrapped_at(self, parameter: torch.Tensor) -> Place | None:
        models = self.wrapped.values()
        return next((model.place for model in models for own in model.reduced.values() if own() is parameter), None)

    @after(DistributedDataParallel, "__init__")
    def _note_wrapper(self, _: None, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        group, module = self.recorder.groups.lookup(wrapper.process_group)[0], wrapper.module
        ignored = torch_internals.ignored_parameters(module)
        named = {name: value for name, value in module.named_parameters() if name not in ignored}
        self._wrappers_made[group] = number = self._wrappers_made.get(group, 0) + 1
        self.wrapped[f"DDP {number} in {group.key}"] = Wrapped(
            users_place(),
            group,
            weakref.ref(module),
            weakref.ref(wrapper),
            reduced={name: weakref.ref(value) for name, value in named.items() if value.requires_grad},
            frozen={name for name, value in named.items() if not value.requires_grad},
            held=module,
        )
        self.is_data_parallel |= bool(group.key)
        self.recorder.checks.wake()
        self._let_go(keep_bytes=HELD_BYTES)

    def _let_go(self, keep_bytes: int) -> None:
        for key, model in reversed(list(self.wrapped.items())):
            if keep_bytes < 0:
                model.held = None
            keep_bytes -= (1 << 18) + sum(value.nbytes for value in model.parameters().values())
            if model.module() is None:
                del self.wrapped[key]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_parameters(module: nn.Module) -> bool:
    return "_parameters" in vars(module) and next(module.parameters(), None) is not None
