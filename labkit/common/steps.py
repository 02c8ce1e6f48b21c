"""Hear of the steps of every optimizer in this process, through one pair of torch's global hooks.

    with steps.subscribe(before=note_gradients, after=note_weights):  # each is called with the optimizer
        ...

An optimizer that steps another inside its own step, as ZeroRedundancyOptimizer does, is heard of once, as the outer
one. A step that raises has no `after`. A step that is given a closure computes its gradients between the two.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from labkit.common.frames import Role, declare, walk
from labkit.common.torch_internals import out_of_sight

declare(__file__, Role.HOOK)

_STEP = Optimizer.profile_hook_step(print).__code__  # torch wraps every optimizer's step in this code
_subscriptions: list["Subscription"] = []
_hooks: list[RemovableHandle] = []
_unfinished = 0  # steps that have begun and not ended, whether they are nested, in other threads, or have raised


@dataclass(eq=False)
class Subscription:
    """It lasts until `remove()`, or until the end of a `with` block."""

    before: Callable[[Optimizer], object] | None
    after: Callable[[Optimizer], object] | None

    def remove(self) -> None:
        if self in _subscriptions:
            _subscriptions.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def subscribe(
    before: Callable[[Optimizer], object] | None = None, after: Callable[[Optimizer], object] | None = None
) -> Subscription:
    """Subscriptions nest: the latest is the last to hear before a step, and the first to hear after it."""
    if not _hooks:  # they stay, because torch does not let a hook be removed during a step
        _hooks.append(register_optimizer_step_pre_hook(out_of_sight(_before_step)))
        _hooks.append(register_optimizer_step_post_hook(out_of_sight(_after_step)))
    _subscriptions.append(Subscription(before, after))
    return _subscriptions[-1]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    global _unfinished
    _unfinished += 1
    if _subscriptions and not (_unfinished > 1 and _is_nested()):
        for subscription in _subscriptions[:]:
            if subscription.before:
                subscription.before(optimizer)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    global _unfinished
    _unfinished -= 1
    if _subscriptions and not (_unfinished > 0 and _is_nested()):
        for subscription in _subscriptions[::-1]:
            if subscription.after:
                subscription.after(optimizer)


def _is_nested() -> bool:
    """Only the stack can tell, and it is asked only if another step is unfinished."""
    return sum(frame.f_code is _STEP for frame in walk(sys._getframe())) > 1
