import pytest
import torch
from oracle import ADAM, MOMENTUM, batches_seen, distance, small_task, train
from torch import nn

import labkit


def layers():
    return nn.Sequential(nn.Linear(4, 5), nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3)))


def one_process(task, periods, accumulate):
    """Each layer has an optimizer of its own, and a list of its gradients since its last step."""
    torch.manual_seed(0)
    model = task.model()
    x, y = task.train.tensors
    parts = [(model.get_submodule(name), period, []) for name, period in periods.items()]
    optimizers = [task.optimizer(part.parameters()) for part, _, _ in parts]
    for step, (rows,) in enumerate(batches_seen(22, 1, 2, 7), 1):
        loss = task.loss(model(x[rows]), y[rows])
        for part, _, since in parts:
            since.append(torch.autograd.grad(loss, list(part.parameters()), retain_graph=True))
        for (part, period, since), optimizer in zip(parts, optimizers):
            if step % period == 0:
                for parameter, grads in zip(part.parameters(), zip(*since)):
                    parameter.grad = sum(grads) / len(grads) if accumulate else grads[-1]
                optimizer.step()
                since.clear()
    return model


@pytest.mark.parametrize(("accumulate", "optimizer"), [(False, ADAM), (True, MOMENTUM)])
def test_it_equals_one_process_and_sends_only_what_is_due(accumulate, optimizer):
    task = small_task(model=layers, optimizer=optimizer)
    run = train("cadence", task, ranks=3, every={"1.2": 2, "1": 3}, accumulate=accumulate)
    assert distance(run.model, one_process(task, {"0": 1, "1.0": 3, "1.2": 2}, accumulate)) < 1e-5
    gradients = run.calls.query("rank == 0 and dtype == 'float32'")
    assert gradients["size"].sum() == 8 * 25 + 2 * 30 + 4 * 18 and run.samples == 44 and not run.findings


def test_restarted_workers_would_lose_what_is_accumulated():
    with pytest.raises(ValueError, match="would lose what accumulate keeps"):
        labkit.train("cadence", labkit.tasks.digits(), every={"0": 3}, accumulate=True, evaluate="restart")
