"""`labkit.verify` on functions that share out their own global batches."""

import random
import time
import warnings

import numpy as np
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
        with torch.autocast("cpu", enabled=more.get("autocast", False)):
            loss = nn.functional.cross_entropy(forward(x[rows]), y[rows])
        loss.backward()
        if not wrap:
            average(model)
        optimizer.step()
        more.get("edit", id)(model)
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


class Odd(nn.LayerNorm):
    def parameters(self, recurse=True):
        return list(super().parameters(recurse))


def noisy():
    return nn.Sequential(nn.BatchNorm1d(30), nn.Dropout(), Odd(30))


# The options, and words that the result must have.
RIGHT = {
    "by hand": ({"ranks": 3}, "replicas of 4 tensors agree"),
    "a long run with ReLU": ({"wrap": DDP, "middle": nn.ReLU, "steps": 60}, "for 60 steps"),
    "autocast": ({"autocast": True}, "Autocast was off"),
    "compiled whole": ({"wrap": lambda model: torch.compile(DDP(model), fullgraph=True)}, ""),
    "float64": ({"dtype": torch.float64}, ""),
    "fsdp": ({"wrap": sharded}, ""),
    "zero": ({"wrap": DDP, "optimizer": zero}, ""),
    "dropout, BatchNorm and an odd module": (
        {"wrap": DDP, "middle": noisy},
        "Dropout was off in both runs.\nBatchNorm",
    ),
    "a scaled rate": ({"lr": lambda: 0.01 * dist.get_world_size()}, "lr 0.02, and in one process with 0.01"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_loop_is_equal(name):
    options, words = RIGHT[name]
    result = verified(**options)
    assert result and result.verdict == "equal" and words in repr(result)
    assert result.findings == [] and result.values == list(range(options.get("ranks", 2)))


def each(change):
    return lambda model: [change(parameter.grad) for parameter in model.parameters()]


def uneven(step, rank, _):
    return (slice(0, 3), slice(3, 12))[rank] if step == 3 else slice(rank, None, 2)


def halve(gradient):
    gradient /= dist.get_world_size()


def from_last(gradient):
    dist.broadcast(gradient, dist.get_world_size() - 1)


def a_little_large(model):
    dist.all_reduce(torch.ones(1, dtype=torch.bfloat16))  # which has nothing to do with the gradients
    mean(model)
    each(lambda gradient: gradient.mul_(1.01 if dist.get_world_size() > 1 else 1))(model)


def clip_first(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    mean(model)


def sum_and_clip(model):
    each(dist.all_reduce)(model)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def shrink(model):
    model[2].bias.data *= 1 - 0.01 * dist.get_world_size()


# By words of the report: the options, the first step, and the first parameter.
WRONG = {
    "a sum in place of a mean": ({"average": each(dist.all_reduce), "ranks": 3, "middle": noisy}, 1, "0.weight"),
    "differs from one process's by 100%": ({"average": each(dist.all_reduce), "dtype": torch.bfloat16}, 1, "0.weight"),
    "2 times too large": ({"average": lambda m: (mean(m[0]), each(dist.all_reduce)(m[2]))}, 1, "2.weight"),
    "divided by the world size twice": ({"average": lambda m: (mean(m), each(halve)(m))}, 1, "0.weight"),
    "is 1.01 times one process's": ({"average": a_little_large, "autocast": True}, 1, "0.weight"),
    "0.5 and 0.5, where one process counts them for 0.25 and 0.75": ({"shard": uneven, "wrap": DDP}, 3, "0.weight"),
    "one rank's gradient only, that of rank 1": ({"average": each(from_last)}, 1, "0.weight"),
    "every rank took the same shard": ({"shard": lambda *_: slice(0, 6)}, 1, "0.weight"),
    "nothing averaged them": ({"average": lambda _: None}, 1, "0.weight"),
    "2.weight and 2.bias must have been left out": ({"average": lambda model: mean(model[0])}, 1, "2.weight"),
    "Different first weights": ({"seed": dist.get_rank}, 1, "0.weight"),
    "2 times one process's before clipping": ({"average": sum_and_clip}, 1, "0.weight"),
    "Clip or normalise after": ({"average": clip_first}, 1, "0.weight"),
    "optimizers differ in lr: 0.01 and 0.02": ({"lr": lambda: 0.01 * (1 + dist.get_rank())}, 1, "0.weight"),
    "the change in 2.bias since the step before": ({"edit": shrink}, 2, "2.bias"),
}


@pytest.mark.parametrize("words", WRONG)
def test_names_the_step_the_parameter_and_the_cause(words):
    options, step, parameter = WRONG[words]
    result = verified(**options)
    finding = result.findings[0]
    assert not result and result.verdict == "differs" and finding.summary in repr(result)
    assert finding.kind == "gradient" and words in str(finding)
    assert f"step {step}," in finding.summary and finding.parameters[0] == parameter
    assert {site.source for site in finding.sites} == {"optimizer.step()"}


def test_no_cause_is_named_that_the_numbers_do_not_show():
    finding = verified(average=lambda m: (each(lambda g: g.clamp_(-0.05, 0.05))(m), mean(m))).findings[0]
    assert "step 1," in finding.summary and finding.hint == ""


def test_the_write_that_parts_the_replicas_is_named():
    def edit(model):
        if dist.get_rank() == 1:
            model[0].weight.data = model[0].weight.data * 0.9

    finding = verified(edit=edit).findings[0]
    assert "step 2," in finding.summary
    assert [(site.rank, site.source[:22]) for site in finding.sites] == [(1, "model[0].weight.data =")]


def test_ranks_that_stop_early():
    finding = outcome(lambda: train(steps=4 // dist.get_world_size()), launch=labkit.verify).findings[0]
    assert finding.summary == "At optimizer step 2, the ranks stop, and one process goes on."


class ArrivesLate:
    """An argument that rank 1 does not finish unpacking until the flag is set."""

    def __init__(self, flag):
        self.flag = flag

    def __setstate__(self, state):
        vars(self).update(state)
        while dist.get_rank() == 1 and not self.flag:
            time.sleep(0.001)


def test_a_rank_that_begins_after_another_has_stepped_is_still_in_step():
    def main(late):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        model(torch.eye(2).chunk(dist.get_world_size())[dist.get_rank()]).mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        late.flag += dist.get_world_size() > 1

    assert outcome(main, ArrivesLate(torch.zeros(1).share_memory_()), launch=labkit.verify).verdict == "differs"


def test_one_row_of_a_large_table_is_not_missed():
    def main():
        torch.manual_seed(0)
        table = nn.Embedding(50_000, 4, sparse=True)
        table(torch.tensor([43210, 43211]).chunk(dist.get_world_size())[dist.get_rank()]).sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.1).step()

    assert outcome(main, launch=labkit.verify).findings[0].parameters == ["weight"]


UNKNOWN = {
    "no torch.optim optimizer took a step": dist.barrier,
    "one process's gradient is NaN or infinite": lambda: train(lr=lambda: torch.inf),
    "Verify in float32": lambda: train(dtype=torch.bfloat16, wrap=DDP),
    "every rank computed the same gradient": lambda: train(average=id, shard=lambda *_: slice(None)),
    "every gradient was zero": lambda: train(wrap=lambda model: lambda x: 0 * model(x)),
    "cannot run as one process.*ZeroDivisionError": lambda: 1 / (dist.get_world_size() - 1) and train(),
    "draws random numbers": lambda: train(middle=nn.RReLU),
}


@pytest.mark.parametrize("reason", UNKNOWN)
def test_it_says_why_it_cannot_tell(reason):
    with pytest.warns(RuntimeWarning, match=f"unknown whether.*{reason}"):
        result = labkit.verify(UNKNOWN[reason])
    assert not result and result.verdict == "unknown"


def test_bad_arguments_and_failing_ranks_raise():
    with pytest.raises(ValueError, match="ranks=2 or more"):
        verified(ranks=1)
    with pytest.raises(ValueError, match="steps must be 1 or more"):
        labkit.verify(train, steps=0)
    with pytest.raises(labkit.WorldError, match="ZeroDivisionError"):
        labkit.verify(lambda: 1 / (dist.get_world_size() - 2))


def test_a_saved_result_keeps_its_verdict_and_its_figure(tmp_path):
    verified(shard=uneven).save(tmp_path / "saved")
    loaded = labkit.load(tmp_path / "saved")
    figure = loaded.plot()
    gradients = figure.axes[0].lines[0].get_ydata()
    assert loaded.verdict == "differs" and not loaded and png(figure).startswith(b"\x89PNG")
    assert (gradients[[0, 1, 3]] < 1e-5).all() and gradients[2] > 0.1 and len(gradients) == 4


class Pooled(nn.Module):
    """The true gradient of the score's bias is 0, so what Adam gets is all rounding."""

    def __init__(self):
        super().__init__()
        self.score, self.bias, self.out = (nn.Parameter(torch.randn(size)) for size in ((8, 1), (1,), (8, 1)))

    def forward(self, x):
        return ((x @ self.score + self.bias).softmax(1) * x).sum(1) @ self.out


def transformer():
    return nn.Sequential(nn.Linear(8, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))


@pytest.mark.parametrize("make", [Pooled, transformer])
def test_rounding_is_no_finding_however_the_optimizer_magnifies_it(make):
    def main():
        ranks = dist.get_world_size()
        for seed in range(3):
            torch.manual_seed(seed)
            model = DDP(make())
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            for batch in torch.randn(8, 13, 4, 8):
                x = batch.tensor_split(ranks)[dist.get_rank()]
                (model(x).sub(1).square().mean() * (len(x) * ranks / 13)).backward()
                optimizer.step()
                optimizer.zero_grad()

    assert labkit.verify(main)


def fit(change_loss=lambda loss, step: loss, make=torch.optim.Adam, schedule=None, owned=lambda values: values):
    """With a closure, as Lightning steps. One of the steps raises, and is caught."""
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    optimizer = make(owned(list(model.parameters())))
    scheduler = schedule and schedule(optimizer)
    for step, batch in enumerate(torch.randn(6, 12, 4), 1):

        def closure(step=step, x=batch.chunk(dist.get_world_size())[dist.get_rank()]):  # noqa: B008
            model.zero_grad()
            change_loss(loss := (model(x) - x[:, :1]).square().mean(), step).backward()
            dist.all_reduce(loss := loss.detach())
            return loss / dist.get_world_size()

        optimizer.step(closure)
        if step == 1:
            try:  # noqa: SIM105
                optimizer.step(lambda: 1 / 0)
            except ZeroDivisionError:
                pass
        if scheduler:
            scheduler.step()
        for index, value in enumerate(model.parameters()):
            dist.broadcast(value.data, index % dist.get_world_size())


def by_turns(values):
    return values[dist.get_rank() :: dist.get_world_size()]


def slowly(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20 // dist.get_world_size())


@pytest.mark.parametrize(
    "options, words",
    [
        ({"owned": by_turns}, "equal to one process for 6 steps"),
        ({"make": lambda values: torch.optim.LBFGS(values, lr=0.1, max_iter=2)}, "equal to one process for 6 steps"),
        ({"change_loss": lambda loss, step: loss * 1.1 ** (step // 6 * dist.get_world_size())}, "step 6, the gradient"),
        ({"schedule": slowly}, "step 3, 0.weight is stepped with lr"),
        (
            {"make": lambda values: torch.optim.SGD(values, weight_decay=1e-4 * dist.get_world_size())},
            "step 1, 0.weight is",
        ),
        ({"owned": lambda values: values[: 5 - dist.get_world_size()]}, "trains 2.bias, and no rank does"),
    ],
)
def test_closures_settings_and_parameters_that_are_shared_out(options, words):
    assert words in repr(outcome(lambda: fit(**options), launch=labkit.verify))


def test_what_is_left_at_a_minimum_is_no_finding():
    def main():
        torch.manual_seed(0)
        model, x = DDP(nn.Linear(2, 1)), torch.randn(96, 2).chunk(dist.get_world_size())[dist.get_rank()]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.4)
        for _ in range(40):
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()

    assert labkit.verify(main)


def test_other_ways_to_differentiate_are_let_through():
    def main():
        torch.manual_seed(0)
        layer, x = nn.Linear(3, 3, dtype=torch.cfloat), torch.randn(2, 3, dtype=torch.cfloat)
        torch.autograd.grad(layer(x[0]).abs(), layer.weight, torch.eye(3), is_grads_batched=True)
        torch.func.grad(lambda own: torch.func.functional_call(layer, own, x).abs().sum())({"bias": x[0]})
        torch.vmap(layer)(x)
        (x.chunk(dist.get_world_size())[dist.get_rank()] @ layer.weight.mH + layer.bias).abs().mean().backward()
        layer.weight.grad = layer.weight.grad.resolve_conj()
        mean(layer)
        torch.optim.SGD(layer.parameters()).step()

    assert labkit.verify(main)


NOISES = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda own: torch.randn((), generator=own)),
    "numpy": (np.random.default_rng, lambda own: own.normal()),
    "RandomState": (np.random.RandomState, lambda own: own.normal()),
    "random": (random.Random, lambda own: own.random()),
}


@pytest.mark.parametrize("kind, noise, verdict", [*((kind, 0.1, "unknown") for kind in NOISES), ("numpy", 0, "equal")])
def test_noise_from_a_generator_of_the_programs_own_is_no_difference(kind, noise, verdict):
    make, draw = NOISES[kind]

    def main():
        torch.manual_seed(0)
        rows = torch.randn(32, 4)
        generator = make(dist.get_rank())
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in rows.split(8):
            output = model(batch.chunk(dist.get_world_size())[dist.get_rank()])
            if noise:
                output = output + noise * draw(generator)
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        assert labkit.verify(main).verdict == verdict


def test_an_error_waits_for_a_slower_ranks_step():
    def main():
        torch.manual_seed(dist.get_rank())
        model = DDP(nn.Linear(4, 1))
        model.module(torch.randn(2, 4)).sum().backward()
        time.sleep(0.5 * dist.get_rank())
        torch.optim.SGD(model.parameters(), 0.1).step()
        raise ValueError

    assert outcome(main, launch=labkit.verify).verdict == "differs"
