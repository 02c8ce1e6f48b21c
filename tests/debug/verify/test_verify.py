import itertools

import pytest
import torch
import torch.distributed as dist
from helpers import outcome, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit
from labkit.show.style import png

ship_by_value(__name__)


def mean(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def train(average=mean, middle=nn.Tanh, shard=None, seed=lambda: 0, wrap=None, dtype=torch.float32, steps=4, **more):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed())
    model = nn.Sequential(nn.Linear(20, 30), middle(), nn.Linear(30, 3)).to(dtype)
    forward = wrap(model) if wrap else model
    optimizer = more.get("optimizer", torch.optim.Adam)(model.parameters(), lr=more.get("lr", lambda: 0.01)())
    data = torch.Generator().manual_seed(1)
    for step in range(1, steps + 1):
        x, y = torch.randn(12, 20, generator=data).to(dtype), torch.randint(3, (12,), generator=data)
        rows = shard(step, rank, ranks) if shard and ranks > 1 else slice(rank, None, ranks)
        model.zero_grad()
        with torch.autocast("cpu", enabled=step >= more.get("autocast_from", 1) and more.get("autocast", False)):
            loss = nn.functional.cross_entropy(forward(x[rows]), y[rows])
        loss.backward()
        if not wrap:
            average(model)
        optimizer.step()
    return rank


def verified(ranks=2, **options):
    return outcome(lambda: train(**options), launch=labkit.verify, ranks=ranks)


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def zero(parameters, lr):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr)


RIGHT = {
    "by hand": {"ranks": 3},
    "a long run with ReLU": {"wrap": DDP, "middle": nn.ReLU, "steps": 150},
    "bfloat16": {"dtype": torch.bfloat16, "wrap": DDP},
    "autocast": {"autocast": True},
    "autocast after a warm-up": {"autocast": True, "autocast_from": 4},
    "compiled whole": {"wrap": lambda model: torch.compile(DDP(model), fullgraph=True)},
    "float64": {"dtype": torch.float64},
    "fsdp": {"wrap": sharded},
    "zero": {"wrap": DDP, "optimizer": zero},
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loop_is_equal(name):
    result = verified(**RIGHT[name])
    assert result.findings == [] and result.values == list(range(RIGHT[name].get("ranks", 2)))
    assert f"equal to one process for {RIGHT[name].get('steps', 4)} steps" in repr(result)


def each(change):
    return lambda model: [change(parameter.grad) for parameter in model.parameters()]


def uneven(step, rank, _):
    return (slice(0, 3), slice(3, 12))[rank] if step == 3 else slice(rank, None, 2)


WRONG = {
    "a sum in place of a mean": ({"average": each(dist.all_reduce), "ranks": 3}, 1, "0.weight"),
    "2 times too large": ({"average": each(dist.all_reduce), "dtype": torch.bfloat16}, 1, "0.weight"),
    "divided by the world size twice": ({"average": lambda m: (mean(m), each(halve)(m))}, 1, "0.weight"),
    "counted for 0.5 and 0.5, where one process counts them for 0.25 and 0.75": ({"shard": uneven}, 3, "0.weight"),
    "weighted wrongly": ({"shard": uneven, "wrap": DDP}, 3, "0.weight"),
    "one rank's gradient only, that of rank 1": ({"average": each(lambda g: from_last(g))}, 1, "0.weight"),
    "every rank took the same shard": ({"shard": lambda *_: slice(0, 6)}, 1, "0.weight"),
    "nothing averaged them": ({"average": lambda _: None}, 1, "0.weight"),
    "2.weight and 2.bias must have been left out": ({"average": lambda model: mean(model[0])}, 1, "2.weight"),
    "Different first weights": ({"seed": dist.get_rank}, 1, "0.weight"),
    "BatchNorm normalises": ({"middle": lambda: nn.BatchNorm1d(30), "wrap": DDP}, 1, "0.weight"),
    "as dropout does": ({"middle": nn.Dropout}, 1, "0.weight"),
    "the optimizer or an edit": ({"lr": lambda: 1e-4 * dist.get_world_size() ** 0.5, "autocast": True}, 1, "0.weight"),
    "learning rate": ({"lr": lambda: 0.01 * dist.get_world_size()}, 1, "0.weight"),
    "clipped before": ({"average": lambda m: (each(lambda g: g.clamp_(-0.05, 0.05))(m), mean(m))}, 1, "0.weight"),
}


def halve(gradient):
    gradient /= dist.get_world_size()


def from_last(gradient):
    dist.broadcast(gradient, dist.get_world_size() - 1)


@pytest.mark.parametrize("cause", WRONG)
def test_names_the_step_the_parameter_and_the_cause(cause):
    options, step, parameter = WRONG[cause]
    finding = verified(**options).findings[0]
    assert finding.kind == "gradient" and cause in finding.hint
    assert f"step {step}," in finding.summary and finding.parameters[0] == parameter
    assert {site.source for site in finding.sites} == {"optimizer.step()"}


def test_ranks_that_stop_early():
    finding = outcome(lambda: train(steps=4 // dist.get_world_size()), launch=labkit.verify).findings[0]
    assert finding.summary == "One process took 4 steps, and the ranks took 2."


def test_one_row_of_a_large_table_is_not_missed():
    def main():
        torch.manual_seed(0)
        table = nn.Embedding(5000, 4)
        table(torch.tensor([4321 + dist.get_rank()])).sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.1).step()

    assert outcome(main, launch=labkit.verify).findings[0].parameters == ["weight"]


def test_it_says_what_it_cannot_compare():
    with pytest.raises(ValueError, match="took no optimizer step"):
        labkit.verify(dist.barrier)
    with pytest.raises(ValueError, match="not repeatable.*Seed"):
        verified(seed=torch.seed)
    with pytest.raises(ValueError, match="0.weight is NaN or infinite"):
        verified(average=each(lambda gradient: gradient.fill_(torch.nan)))
    with pytest.warns(RuntimeWarning, match="first 1 of 4 steps, after which the gradient of 0.weight is NaN"):
        labkit.verify(lambda: train(lr=lambda: torch.inf))
    with pytest.warns(RuntimeWarning, match="made no call"):
        labkit.verify(lambda: train(average=id, shard=lambda *_: slice(None)))
    with pytest.raises(ValueError, match="ranks=2 or more"):
        verified(ranks=1)
    with pytest.raises(labkit.WorldError, match="verify's run on one rank"):
        labkit.verify(lambda: 1 / (dist.get_world_size() - 1))


def test_the_figure_has_a_point_for_each_step():
    figure = verified(shard=uneven).plot()
    gradients = figure.axes[0].lines[0].get_ydata()
    assert (gradients[:2] < 1e-5).all() and gradients[2] > 0.1 and len(gradients) == 4
    assert png(figure).startswith(b"\x89PNG")


def test_clipping_before_the_average_is_not_taken_for_uneven_shards():
    def clip_first(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        mean(model)

    assert "Clip or normalise after" in verified(average=clip_first).findings[0].hint


class Pooled(nn.Module):
    """The true gradient of the score's bias is 0, so what Adam gets is all rounding. No module returns bfloat16."""

    def __init__(self):
        super().__init__()
        self.score, self.bias, self.out = (nn.Parameter(torch.randn(size)) for size in ((8, 1), (1,), (8, 1)))

    def forward(self, x):
        return (((x @ self.score + self.bias).softmax(1) * x).sum(1) @ self.out).to(x.dtype)


def transformer():
    return nn.Sequential(nn.Linear(8, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True))


@pytest.mark.filterwarnings("ignore:.*compared only")
@pytest.mark.parametrize("make, precision", [*itertools.product([Pooled, transformer], ["32", "mixed", "16", "64"])])
def test_rounding_is_no_finding_however_the_optimizer_magnifies_it(make, precision):
    dtype = {"16": torch.bfloat16, "64": torch.float64}.get(precision, torch.float32)

    def main(seed):
        torch.manual_seed(seed)
        model, ranks = DDP(make().to(dtype)), dist.get_world_size()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for batch in torch.randn(8, 13, 4, 8).to(dtype):
            x = batch.tensor_split(ranks)[dist.get_rank()]
            with torch.autocast("cpu", enabled=precision == "mixed"):
                loss = model(x).sub(1).square().mean()
            (loss * (len(x) * ranks / torch.tensor(13))).backward()
            optimizer.step()
            optimizer.zero_grad()

    for seed in range(3):
        assert labkit.verify(main, seed).findings == []


def fit(change_loss=lambda loss, step: loss, make=torch.optim.Adam, schedule=None, owned=lambda values: values):
    """With a closure, as Lightning steps."""
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    optimizer = make(owned(list(model.parameters())))
    scheduler = schedule and schedule(optimizer)
    for step, batch in enumerate(torch.randn(1 if make is torch.optim.LBFGS else 6, 12, 4), 1):

        def closure(step=step, x=batch.chunk(dist.get_world_size())[dist.get_rank()]):  # noqa: B008
            model.zero_grad()
            change_loss(loss := (model(x) - x[:, :1]).square().mean(), step).backward()
            dist.all_reduce(loss := loss.detach())
            return loss / dist.get_world_size()

        optimizer.step(closure)
        if scheduler:
            scheduler.step()
        for index, value in enumerate(model.parameters()):
            dist.broadcast(value.data, index % dist.get_world_size())


def by_turns(values):
    return values[dist.get_rank() :: dist.get_world_size()]


def slowly(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100 // dist.get_world_size())


@pytest.mark.parametrize(
    "options, words",
    [
        ({"owned": by_turns}, None),
        ({"make": torch.optim.LBFGS}, None),
        ({"change_loss": lambda loss, step: loss * 1.1 ** (step // 6 * dist.get_world_size())}, "step 6, the gradient"),
        ({"schedule": slowly}, "is stepped with lr"),
        ({"make": lambda values: torch.optim.SGD(values, weight_decay=1e-4 * dist.get_world_size())}, "weight_decay"),
        ({"owned": lambda values: values[: 5 - dist.get_world_size()]}, "trains 2.bias, and no rank does"),
    ],
)
def test_closures_settings_and_parameters_that_are_shared_out(options, words):
    findings = outcome(lambda: fit(**options), launch=labkit.verify).findings
    assert words in findings[0].summary if words else findings == []


@pytest.mark.filterwarnings("ignore:.*compared only")
def test_what_is_left_at_a_minimum_is_no_finding():
    def main():
        torch.manual_seed(0)
        model, ranks = DDP(nn.Linear(16, 4)), dist.get_world_size()
        x, y = (whole.chunk(ranks)[dist.get_rank()] for whole in (torch.randn(96, 16), torch.randint(4, (96,))))
        optimizer = torch.optim.LBFGS(model.parameters())

        def closure():
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            dist.all_reduce(loss := loss.detach())
            return loss / ranks

        for _ in range(4):
            optimizer.step(closure)

    assert labkit.verify(main).findings == []


def test_other_ways_to_differentiate_are_let_through():
    def main():
        torch.manual_seed(0)
        layer, x = nn.Linear(3, 3, dtype=torch.cfloat), torch.randn(3, dtype=torch.cfloat)
        torch.autograd.grad(layer(x).abs(), layer.weight, torch.eye(3), is_grads_batched=True)
        torch.func.grad(lambda own: torch.func.functional_call(layer, own, x).abs().sum())({"bias": x})
        (x @ layer.weight.mH + layer.bias).abs().sum().backward()
        dist.barrier()
        torch.optim.SGD(layer.parameters()).step()

    assert "equal to one process for 1 step" in repr(labkit.verify(main))
