import pytest
import torch

from labkit.common import steps


class Outer(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(steps.parameters_of(inner), {})
        self.inner = inner

    def step(self, closure=None):
        self.inner.step(closure)


def sgd():
    return torch.optim.SGD([torch.zeros(2, requires_grad=True)], lr=0.1)


def test_a_step_inside_a_step_is_heard_once_even_after_one_has_raised():
    heard, outer = [], Outer(sgd())
    with steps.subscribe(lambda one: heard.append(("before", one)), lambda one: heard.append(("after", one))):
        with pytest.raises(ZeroDivisionError):
            outer.step(lambda: 1 / 0)
        outer.step()
    outer.step()
    assert heard == [("before", outer), ("before", outer), ("after", outer)]


def test_subscriptions_nest_and_can_be_removed_during_a_step():
    heard, optimizer = [], sgd()
    with steps.subscribe(lambda _: heard.append("a"), lambda _: heard.append("A")):
        inner = steps.subscribe(lambda _: heard.append("b"), lambda _: (heard.append("B"), inner.remove()))
        optimizer.step()
        optimizer.step()
    assert "".join(heard) == "abBAaA"
