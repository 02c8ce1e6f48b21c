"""The ledger's counts are right, through the whole run, and what follows from them is no false alarm."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import outcome, ship_by_value
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import labkit
from labkit.debug.checks.samples import History, sample
from labkit.debug.scripts.summary import write_trace

ship_by_value(__name__)


def counts(result, rank=0):
    own = result.training[result.training["rank"] == rank]
    return {row.parameter: (row.gradients, row.steps) for row in own.itertuples()}


def random_schedule(seed, set_to_none):
    """Returns the oracle's counts, from hooks and from copies of the weights."""
    torch.manual_seed(seed)
    model = nn.ModuleList(nn.Linear(width, 20) for width in (2, 2, 40, 40))
    rates = [0.1, 0.0, 0.1, 0.0]
    optimizer = torch.optim.SGD([{"params": layer.parameters(), "lr": lr} for layer, lr in zip(model, rates)])
    expected = {name: [0, 0] for name, _ in model.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda _, own=expected[name]: own.__setitem__(0, own[0] + 1))
    for _ in range(50):
        optimizer.zero_grad(set_to_none)
        for _ in range(torch.randint(1, 3, ())):
            used = [model[at] for at in torch.randperm(4)[:2]]
            sum(layer(torch.randn(layer.in_features)).sum() for layer in used).backward()
        if torch.rand(()) < 0.5:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = copy.deepcopy(model.state_dict())
        optimizer.step()
        for name, value in model.state_dict().items():
            expected[name][1] += not torch.equal(value, before[name])
    return {name: tuple(own) for name, own in expected.items()}


def test_counts_equal_those_of_hooks_and_copies():
    result = labkit.run(lambda: random_schedule(dist.get_rank(), set_to_none=dist.get_rank() % 2 == 0), ranks=4)
    assert [counts(result, rank) for rank in range(4)] == result.values
    assert list(result.training.columns) == ["rank", "parameter", "shared", "gradients", "steps"]


def by_hand(model, x, rows=slice(None)):
    model.zero_grad()
    model(x)[rows].sum().backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


def with_autograd_grad(model, x):
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(model(x).sum(), [*model.parameters()])):
        parameter.data -= 0.1 * gradient


def loop(way):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    if way == "fsdp":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters(), fused=way == "fused") if isinstance(way, str) else None
    for _ in range(20):
        x = torch.randn(3, 4, requires_grad=True) + dist.get_rank()

        def closure(x=x):
            optimizer.zero_grad()
            (checkpoint(model, x, use_reentrant=True) if way == "checkpoint" else model(x)).sum().backward()

        if optimizer is None:
            way(model, x)
        elif way == "closure":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


@pytest.mark.parametrize("way", ["fsdp", "fused", "checkpoint", "closure", by_hand, with_autograd_grad])
def test_each_way_to_train_is_counted(way):
    result = labkit.run(loop, way)
    assert counts(result) == {"weight": (20, 20), "bias": (20, 20)}
    assert not (result.findings or result.failed_checks or result.training["shared"].any())


def test_it_is_shown_saved_replayed_and_counted_by_cell(tmp_path):
    with labkit.World(2) as world:
        world.run(loop, "fused")
        result = world.run(loop, "fused")
    assert counts(result) == {"weight": (20, 20), "bias": (20, 20)}
    for shown in repr(result), result._repr_html_():
        assert "ranks 0 and 1 stepped 20 times each" in shown and "not checked: whether the gradients" in shown
    result.save(tmp_path / "result")
    for other in labkit.load(tmp_path / "result"), result.on(labkit.Network(gbits=1)):
        assert other.training.equals(result.training) and other.facts == result.facts


def test_a_shared_models_steps_and_evaluations_are_in_the_record(tmp_path):
    def work(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for is_overlapped in True, False, True:
            with torch.no_grad():
                model(torch.ones(2)) if dist.get_rank() == 0 and is_overlapped else None
                dist.barrier()
                if dist.get_rank() == 1:
                    with torch.enable_grad():
                        optimizer.zero_grad()
                        model(torch.ones(2)).sum().backward()
                    optimizer.step()
                dist.barrier()
                model(torch.ones(2)) if dist.get_rank() == 0 else None
            dist.barrier()

    result = labkit.run(work, nn.Sequential(nn.Linear(2, 1)).share_memory())
    assert result.training["shared"].all()
    assert "2 ranks share 2 parameters. Their gradients are private: only rank 1 stepped, 3 times." in result.facts
    assert any(fact.startswith("2 of 3 evaluations (5 forward passes") for fact in result.facts)
    write_trace(result, tmp_path / "trace.json")
    events = [
        (event["pid"], event["name"]) for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ]
    assert (events.count((0, "evaluation")), events.count((1, "step"))) == (5, 3)
    assert {"step", "evaluation"} <= {text.get_text() for text in result.timeline().legends[0].get_texts()}


def fit(model, batches, loss=lambda output: output.square().mean(), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for x in batches:
        optimizer.zero_grad()
        loss(model(x)).backward()
        optimizer.step()


def noise(steps):
    return (torch.randn(8, 4) for _ in range(steps))


def reseeded_late():
    def batches():
        torch.manual_seed(dist.get_rank())
        yield from noise(200)
        torch.manual_seed(1234)
        yield from noise(60)

    fit(DDP(nn.Linear(4, 1)), batches())


def rebuilt_late():
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    fit(model, noise(50), optimizer=optimizer)
    fit(DDP(nn.Linear(4, 1)), noise(20), optimizer=optimizer)


def no_sampler_and_own_dropout(loss):
    rows = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(dist.get_rank())
    fit(DDP(nn.Sequential(nn.Linear(4, 4), nn.Dropout())), DataLoader(rows, 8), loss)


def same_order_with_augmentation():
    torch.manual_seed(dist.get_rank())
    rows = range(32)
    augment = lambda rows: (torch.randn(len(rows), 4), torch.tensor(rows))  # noqa: E731
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows), collate_fn=augment)
    fit(DDP(nn.Linear(4, 1)), (x for _ in range(2) for x, _ in loader))


def full_graph():
    torch.manual_seed(0)
    x = torch.randn(96, 4)
    fit(DDP(nn.Linear(4, 1)), (F.dropout(x, 0.1) for _ in range(20)), lambda out: out[dist.get_rank() :: 2].mean())


def full_graph_stepped_by_hand():
    torch.manual_seed(0)
    x, model = torch.randn(96, 4), DDP(nn.Linear(4, 1))
    for _ in range(20):
        by_hand(model, F.dropout(x, 0.1), rows=slice(dist.get_rank(), None, 2))
    if dist.get_rank() == 0:
        model.module.weight.data.zero_()  # as to export it


def new_shards():
    torch.manual_seed(0)
    rows, model = TensorDataset(torch.empty(64, 4)), DDP(nn.Linear(4, 1))
    loader = DataLoader(rows, 8, sampler=DistributedSampler(rows))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        rows.tensors = (torch.randn(64, 4),)
        fit(model, (x for (x,) in loader), optimizer=optimizer)


def shared_prompts():
    def loss(logits):
        choice = torch.distributions.Categorical(logits=logits)
        action = choice.sample()
        return (choice.log_prob(action) * action).mean()

    prompts = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(dist.get_rank())
    fit(DDP(nn.Linear(4, 9)), DataLoader(prompts, 8), loss)


def slots_beside_a_shared_tensor():
    class Batch:
        __slots__ = ["x"]

    class Net(nn.Linear):
        def forward(self, batch, time):
            return super().forward(batch.x) * time

    torch.manual_seed(dist.get_rank())
    model = DDP(Net(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, x in enumerate(noise(12)):
        batch = Batch()
        batch.x = x
        optimizer.zero_grad()
        model(batch, torch.tensor(1.0 + step)).mean().backward()
        optimizer.step()


def discriminator_not_yet_used():
    torch.manual_seed(dist.get_rank())
    models = DDP(nn.Linear(4, 4)), DDP(nn.Linear(4, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for x in noise(8):
        models[0](x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def accumulating_for_a_slower_optimizer():
    torch.manual_seed(dist.get_rank())
    model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    slow, fast = (torch.optim.SGD(layer.parameters(), 0.01) for layer in model.module)
    for step, x in enumerate(noise(23), start=1):
        model(x).square().mean().backward()
        fast.step()
        for parameter in model.module[1].parameters():
            parameter.grad.data.zero_()
        if step % 8 == 0:
            slow.step()
            slow.zero_grad()


PROGRAMS = {
    reseeded_late: ("data", "steps that were compared, from step 20"),
    rebuilt_late: ("gradient", "no gradient in the last 20 of its 70 steps"),
    same_order_with_augmentation: ("data", "set_epoch"),
    full_graph: None,
    full_graph_stepped_by_hand: None,
    new_shards: None,
    shared_prompts: None,
    slots_beside_a_shared_tensor: None,
    discriminator_not_yet_used: None,
    accumulating_for_a_slower_optimizer: None,
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_findings_that_need_the_whole_run_or_the_loss(program):
    result = outcome(program)
    assert not result.failed_checks and not any("pile up" in fact for fact in result.facts)
    if PROGRAMS[program]:
        kind, words = PROGRAMS[program]
        assert [finding.kind for finding in result.findings] == [kind] and words in str(result.findings[0])
    else:
        assert not result.findings


@pytest.mark.parametrize("loss", [torch.mean, lambda out: out[dist.get_rank() :: 2].mean()], ids=["wrong", "right"])
def test_the_same_batches_are_only_a_fact_where_dropout_hides_whether_the_loss_is_the_same(loss):
    result = outcome(no_sampler_and_own_dropout, loss)
    assert not result.findings and any("the same 8 batches, at" in fact for fact in result.facts)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 3000), st.integers(0, 9), st.sampled_from([torch.uint8, torch.bfloat16, torch.float64]))
def test_a_sample_is_of_the_tensors_own_memory(size, offset, dtype):
    whole = torch.full((offset + size + 9,), 7, dtype=dtype)
    tensor = whole[offset : offset + size].zero_()
    assert not any(sample(tensor)) and min(tensor.nbytes, 256) <= len(sample(tensor)) <= 2048
    assert len(sample(whole[-1:].expand(10**9))) == whole.element_size()
    whole.untyped_storage().resize_(0)
    assert sample(tensor) == b""


def test_a_history_stays_small_and_evenly_spread():
    history = History()
    for step in range(1, 200_000):
        if history.wants(step):
            history.add(step, None)
    steps = list(history)
    assert 60 <= len(steps) <= 128 and max(b - a for a, b in zip(steps, [*steps[1:], 200_000])) < 200_000 / 25


def test_gradients_that_are_assigned_do_not_pile_up():
    def main():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            gradients = torch.autograd.grad(model(torch.randn(4, 2)).square().mean(), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients):
                parameter.grad = gradient
            optimizer.step()

    result = outcome(main, ranks=1)
    assert not result.findings and result.training["steps"].tolist() == [10, 10]


def accumulates_outside_any_module():
    weight = nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(4):
            (weight @ torch.randn(4)).backward()
        optimizer.step()


def searches_inside_each_step():
    model, x = nn.Linear(4, 1), torch.randn(16, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=5, max_eval=99)
    passes = []

    def closure():
        optimizer.zero_grad()
        passes.append((model(x) - x.sum(1, keepdim=True)).square().mean())
        passes[-1].backward()
        return passes[-1]

    for _ in range(3):
        optimizer.step(closure)
    return len(passes)


def test_a_parameter_in_no_module_is_counted_from_its_first_gradient():
    assert counts(labkit.run(accumulates_outside_any_module, ranks=1)) == {"a [4] tensor": (8, 2)}


def test_the_writes_inside_an_optimizers_step_are_one_step():
    result = labkit.run(searches_inside_each_step, ranks=1)
    assert counts(result) == dict.fromkeys(["weight", "bias"], (result.values[0], 3))


def sharded_loop(clearing):
    model = fully_shard(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(6):
        if clearing != "never":
            optimizer.zero_grad(set_to_none=clearing == "to None")
        for _ in range(2):
            model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("clearing", ["to None", "in place", "never"])
def test_passes_that_add_to_a_sharded_gradient_are_counted(clearing):
    result = outcome(sharded_loop, clearing)
    assert counts(result) == {"weight": (12, 6), "bias": (12, 6)}
    assert ["pile up" in finding.summary for finding in result.findings] == [True] * (clearing == "never")


def sparse_loop(clearing):
    table = nn.Embedding(10, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    for _ in range(8):
        if clearing != "never":
            optimizer.zero_grad(set_to_none=clearing == "to None")
        table(torch.randint(10, (3,))).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("clearing", ["to None", "in place", "never"])
def test_sparse_gradients_that_pile_up_are_seen(clearing):
    findings = outcome(sparse_loop, clearing, ranks=1).findings
    assert ["pile up" in finding.summary for finding in findings] == [True] * (clearing == "never")


def looks_uphill_before_each_step():
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(8):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        shift = 0.05 * model.weight.grad
        model.weight.data += shift
        optimizer.zero_grad()
        model(x).square().mean().backward()
        model.weight.data -= shift
        optimizer.step()


def test_a_write_between_two_passes_of_one_step_is_no_step():
    assert counts(labkit.run(looks_uphill_before_each_step, ranks=1)) == {"weight": (16, 8), "bias": (16, 8)}
