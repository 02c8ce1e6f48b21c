import math
import re

import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, healthy, outcome, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit

ship_by_value(__name__)


def train(after_step, steps=6):
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).pow(2).mean().backward()
        optimizer.step()
        with torch.no_grad():
            after_step(model.module, step)
    return model


def nudge(at, rank=1, by=0.5):
    return lambda module, step: module[2].bias.add_(by * (step == at and dist.get_rank() == rank))


def test_names_the_parameter_the_distance_the_rank_and_the_line():
    finding = diagnose("drift", train, nudge(at=4, rank=2), ranks=3)
    assert finding.parameters == ["2.bias"]
    assert "ranks 0 and 2 differ by up to 0.5" in finding.summary
    assert "between steps 4 and 5" in finding.summary
    assert [site.source for site in finding.sites] == ["optimizer.step()"] * 2


def test_a_long_run_brackets_the_step():
    finding = diagnose("drift", train, nudge(at=250), 300)
    agreed, parted = map(int, re.search(r"between steps (\d+) and (\d+)", finding.summary).groups())
    assert 240 <= agreed <= 250 < parted <= 260


def test_an_edit_after_the_last_step_is_a_fact_and_no_finding():
    result = outcome(train, lambda module, step: module[2].bias.data.add_(step == 6 and dist.get_rank() == 0))
    assert not result.findings and "until 2.bias changed after the last step" in result.facts[-1]


def test_models_in_turn_are_each_compared_with_their_own_replicas():
    def main():
        kept = []
        for trial in range(4):
            torch.manual_seed(0)
            model = nn.Linear(4, 1)
            for _ in range(1 + trial):
                model.zero_grad()
                model(torch.full((4,), 1.0 + dist.get_rank())).square().sum().backward()
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad)
                    parameter.data -= 0.01 * parameter.grad
            if trial % 2 == dist.get_rank():  # as when the collector runs at other times on each rank
                kept.append(model)

    healthy(main)


def test_is_returned_with_a_warning():
    with pytest.warns(RuntimeWarning, match="replicas of a DDP model") as caught:
        result = labkit.run(train, nudge(at=5))
    assert caught[0].filename == __file__ and isinstance(result.values[0], nn.Sequential)


@pytest.mark.parametrize("every_step", [False, True])
def test_buffers_that_differ_are_no_finding(every_step):
    first, second = healthy(train, nudge(at=None), drift_every_step=every_step)
    assert not torch.equal(first[1].running_mean, second[1].running_mean)


def test_every_step_names_the_first_step_that_differs():
    finding = diagnose("drift", train, nudge(at=3), drift_every_step=True)
    assert "first differed after optimizer step 4" in finding.summary
    assert "optimizer.step()" in [site.source for site in finding.sites]


def test_every_step_sees_a_drift_that_is_later_hidden():
    def after_step(module, step):
        nudge(at=2)(module, step)
        for parameter in module.parameters() if step == 6 else ():
            dist.broadcast(parameter, 0)

    healthy(train, after_step)
    assert "agree at the end" in diagnose("drift", train, after_step, drift_every_step=True).summary


def test_nan_is_a_drift_only_when_it_is_not_on_every_rank():
    result = outcome(train, lambda module, step: module[2].bias.fill_(math.nan))
    assert not result.findings and any("in ranks 0 and 1, there is NaN in" in fact for fact in result.facts)
    finding = diagnose("drift", train, lambda module, _: dist.get_rank() and module[2].bias.fill_(math.nan), 1)
    assert "weights are NaN on rank 1 that" in finding.summary


def test_only_the_replicas_within_a_group_are_compared():
    def main(drifting):
        group, _ = dist.new_subgroups(2)
        torch.manual_seed(dist.get_rank())
        model = DDP(nn.Linear(2, 2).bfloat16(), process_group=group)
        model.module.bias.data += dist.get_rank() == drifting

    healthy(main, None, ranks=4)
    assert [site.rank for site in diagnose("drift", main, 3, ranks=4).sites] == [2, 3]


def test_one_element_deep_in_a_large_parameter():
    def main():
        model = DDP(nn.Embedding(100_000, 8))
        model.module.weight.data[-1, -1] = dist.get_rank() * 2.0

    assert "up to 2." in diagnose("drift", main).summary


def test_parameters_that_ddp_was_told_to_ignore():
    def main():
        torch.manual_seed(dist.get_rank())
        module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        DDP._set_params_and_buffers_to_ignore_for_model(module, ["1.weight", "1.bias"])
        return DDP(module=module).module[1].bias.tolist()

    first, second = healthy(main)
    assert first != second


def test_replica_distance_is_the_largest_gap_between_any_two_ranks():
    def main():
        torch.manual_seed(dist.get_rank())
        module = nn.Linear(5, 2)
        distances = [labkit.replica_distance(module), labkit.replica_distance(nn.ReLU())]
        weights = nn.utils.parameters_to_vector(module.parameters()).detach().double()
        module.bias.data[0] = math.nan if dist.get_rank() else 0.0
        return weights, [*distances, labkit.replica_distance(module)]

    weights, distances = zip(*healthy(main, ranks=3))
    weights = torch.stack(weights)
    assert distances == ([(weights.amax(0) - weights.amin(0)).max().item(), 0.0, math.inf],) * 3


def test_replica_distance_outside_a_rank():
    with pytest.raises(RuntimeError, match="call it on every rank"):
        labkit.replica_distance(nn.Linear(1, 1))


def test_a_subclass_of_parameter():
    class Tagged(nn.Parameter):
        pass

    def main():
        module = nn.Linear(2, 2, bias=False)
        module.weight = Tagged(module.weight.data)
        DDP(module).module.weight.data[0, 0] += dist.get_rank()

    assert diagnose("drift", main).parameters == ["weight"]
