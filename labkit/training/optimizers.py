"""Put an optimizer's state in shared memory."""

import copy
from collections.abc import Callable

import torch
from torch import optim

# Those whose state starts as zeros, or is made with the optimizer.
_SHAREABLE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adagrad,
    optim.RMSprop,
    optim.Adamax,
    optim.RAdam,
    optim.Adadelta,
)


def share_state(optimizer: optim.Optimizer, share: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """An optimizer makes its state at the first step, too late to share it. So let a copy take a step, to see it."""
    if type(optimizer) not in _SHAREABLE:
        names = ", ".join(kind.__name__ for kind in _SHAREABLE)
        raise TypeError(f"labkit cannot share the state of {type(optimizer).__name__}. Use one of {names}.")
    twin = copy.deepcopy(optimizer)
    for parameter in _parameters(twin):
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    twin.step()
    for parameter, twins in zip(_parameters(optimizer), _parameters(twin)):
        state = optimizer.state[parameter]
        for name, value in twin.state[twins].items():
            if torch.is_tensor(value):
                state[name] = share(state[name] if name in state else torch.zeros_like(value))


def _parameters(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
