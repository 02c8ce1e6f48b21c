"""The task's optimizer: its parameters by name, its clipping and schedule, and its state, shared or carried over."""

import copy
import math
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau

from labkit.common.steps import parameters_of
from labkit.training.task import Task

# Those whose state starts as zeros, or is made with the optimizer.
_SHAREABLE = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "Adamax", "RAdam", "Adadelta")


class Parameters(list):
    """What a Task's `optimizer` is given: a list that also knows the names."""

    def __init__(self, model: nn.Module, parameters: Iterable[Any]) -> None:
        given = list(parameters)
        pairs = [*model.named_parameters(), *(item for item in given if isinstance(item, tuple))]
        self._names = {id(parameter): name for name, parameter in pairs}
        super().__init__(item[1] if isinstance(item, tuple) else item for item in given)

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        if any(id(parameter) not in self._names for parameter in self):
            raise ValueError("These parameters are not job.model's. Give job.optimizer their named_parameters().")
        return [(self._names[id(parameter)], parameter) for parameter in self]


class ClipAndSchedule:
    """Clips before each step of an optimizer, and then brings its scheduler up to the batch that the job is at."""

    def __init__(self, task: Task, optimizer: optim.Optimizer, batches: Callable[[], int]) -> None:
        self._optimizer = optimizer
        self._clip = task.clip or math.inf
        self._batches = batches
        self._scheduled = 0  # steps that the scheduler has taken
        self._scheduler = task.schedule(optimizer) if task.schedule else None
        if task.schedule and (isinstance(self._scheduler, ReduceLROnPlateau) or not hasattr(self._scheduler, "step")):
            raise TypeError(
                "The Task's schedule(optimizer) must return a scheduler that steps with each batch and takes no "
                f"metric, such as LambdaLR; got {type(self._scheduler).__name__}."
            )
        if task.clip:
            optimizer.register_step_pre_hook(self._before_step)
        if task.schedule:
            optimizer.register_step_post_hook(self._follow_schedule)

    def _before_step(self, optimizer: optim.Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if closure is None:
            self._clip_gradients()
            return None

        def then_clip() -> Any:  # the gradients are yet to be made
            loss = closure()
            self._clip_gradients()
            return loss

        return (optimizer,), kwargs | {"closure": then_clip}

    def _clip_gradients(self) -> None:
        parameters = parameters_of(self._optimizer)
        norm = gradient_norm(parameters)
        loss_scale = getattr(self._optimizer, "grad_scale", None)
        if loss_scale is not None:  # a fused step is about to unscale them
            norm = norm / loss_scale
        scale = (self._clip / (norm + 1e-6)).clamp(max=1.0)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(scale)

    def _follow_schedule(self, *_: Any) -> None:
        while self._scheduler and self._scheduled < self._batches():
            self._scheduled += 1
            self._scheduler.step()

    def _with_state(self) -> list[tuple[Any, Any]]:
        """Each object, and the class whose methods reach its state. ZeRO's own would gather the shards."""
        parts = [(part, type(part)) for part in (self._optimizer, self._scheduler) if part]
        if hasattr(self._optimizer, "consolidate_state_dict"):
            inner = self._optimizer.optim  # type: ignore[attr-defined]
            parts[:1] = [(self._optimizer, optim.Optimizer), (inner, type(inner))]
        return parts

    def state(self) -> bytes:
        """As bytes, since shards mean nothing in the caller's process, which only passes them on."""
        return cloudpickle.dumps((self._scheduled, [kind.state_dict(part) for part, kind in self._with_state()]))

    def resume(self, state: bytes) -> None:
        self._scheduled, states = pickle.loads(state)
        for (part, kind), own in zip(self._with_state(), states):
            kind.load_state_dict(part, own)


def share_state(optimizer: optim.Optimizer, share: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """An optimizer makes its state at the first step, too late to share it. So let a copy take a step, to see it."""
    if type(optimizer) not in [getattr(optim, name) for name in _SHAREABLE]:
        raise TypeError(f"labkit cannot share the state of {type(optimizer).__name__}. Use {', '.join(_SHAREABLE)}.")
    twin = copy.deepcopy(optimizer)
    for parameter in parameters_of(twin):
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    twin.step()
    for parameter, twins in zip(parameters_of(optimizer), parameters_of(twin)):
        state = optimizer.state[parameter]
        for name, value in twin.state[twins].items():
            if torch.is_tensor(value):
                state[name] = share(state[name] if name in state else torch.zeros_like(value))


def gradient_norm(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    """Unlike torch's clip_grad_norm_, this takes sparse gradients too."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return nn.utils.get_total_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
