"""Live ranks keep what they have made of the caller's variables, as one process would."""

import functools

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import diagnose, ship_by_value
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import labkit

ship_by_value(__name__)
pytestmark = pytest.mark.filterwarnings("error:labkit")
model = optimizer = history = options = scale = steps = None


class Scaled(nn.Linear):
    calls = 0

    def forward(self, x):
        Scaled.calls += 1
        return super().forward(x) * scale


def start():
    global model, optimizer, history, options, scale, steps
    torch.manual_seed(0)
    model, history, options, scale, steps = Scaled(1, 1), [], {"target": 1.0}, 1.0, 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def step():
    optimizer.zero_grad()
    (loss := (model(torch.ones(1)) - options["target"]).square().sum()).backward()
    optimizer.step()
    history.append(loss.item())
    return list(history), Scaled.calls


def weight():
    return model.weight.item()


def new_optimizer():
    global optimizer
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)


def new_scale():
    global scale
    scale = 2.0


def new_history():
    global history
    history = []


@pytest.fixture
def world():
    start()
    Scaled.calls = 0
    with labkit.World(timeout=60) as live:
        yield live


@pytest.mark.parametrize(
    "edit",
    [int, start, new_optimizer, new_scale, new_history, lambda: options.update(target=5.0)],
    ids=["nothing", "all anew", "a new optimizer", "a method's global", "an equal value", "in place"],
)
def test_training_goes_on_as_in_one_process(world, edit):
    def story(call):
        seen = [call(weight), call(step), call(step)]
        edit()
        return [*seen, call(step), call(weight), call(step), call(lambda given: given.weight.item(), model)]

    on_ranks = story(lambda *call: world.run(*call).values)
    start()
    assert on_ranks == [[value, value] for value in story(lambda fn, *args: fn(*args))]


def test_calls_on_some_ranks_only(world):
    for on in (0, 0, None, 1, 1, 1):
        world.run(step, on=on)
    assert world.run(step).values == [step() for _ in range(5)][3:]


def test_a_change_on_both_sides_is_named(world):
    world.run(step)
    history.append("here")
    with pytest.warns(RuntimeWarning, match="'history' was changed both here and on the ranks") as caught:
        assert world.run(lambda: history).values == [["here"]] * 2
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_new_value_that_loses_to_the_ranks_own_is_named(world):
    global steps

    def count():
        global steps
        steps += 1
        return steps

    assert [world.run(count).values for _ in range(2)] == [[1, 1], [2, 2]]
    steps = 10
    with pytest.warns(RuntimeWarning, match="'steps' has a new value here.*--take steps"):
        assert world.run(count).values == [3, 3]


def test_closures_and_methods_keep_their_state_but_arguments_are_copies(world):
    total, count, plain = torch.zeros(()), 0, torch.zeros(())

    def add(amount):
        nonlocal count
        count += 1
        return total.add_(amount).item(), count

    class Trainer:
        def __init__(self):
            self.seen = []

        def step(self):
            self.seen.append(dist.get_rank())
            return self.seen

    trainer = Trainer()
    for _ in range(3):
        last = [
            world.run(*call).values
            for call in ([functools.partial(add, 2)], [trainer.step], [torch.Tensor.add_, plain, 1])
        ]
    assert last == [[(6, 3)] * 2, [[0] * 3, [1] * 3], [1, 1]]


def test_a_call_that_fails_to_load_loses_nothing(world):
    class Unreadable:
        def __reduce__(self):
            return int, ("x",)

    world.run(weight)
    diagnose("error", lambda _: step(), Unreadable(), launch=world.run)
    world.run(step)
    finding = diagnose("error", Unreadable, launch=world.run)
    assert "Cannot load the value that rank 0 returned" in finding.summary and "kept" in finding.hint
    assert world.run(step).values == [[step(), step()][1]] * 2


def test_a_subclass_of_ddp_comes_back_as_its_module(world):
    class Wrapper(DistributedDataParallel):
        pass

    world.run(step)
    assert [type(value) for value in world.run(lambda: Wrapper(model)).values] == [Scaled] * 2
    assert len(world["history"][0]) == 1


def test_memory_stays_flat():
    def make():
        data = torch.ones(250_000)  # 1 MB

        class Rows:
            def first(self):
                return data[0].item()

        return lambda rows: rows.first() + data[1].item(), Rows()

    def megabytes():
        return psutil.Process().memory_info().rss / 1e6

    with labkit.World(ranks=1) as world:
        used = []
        for call in range(150):
            assert world.run(*make()).values == [2]
            used += [megabytes() + world.run(megabytes).values[0]] if call % 5 == 4 else []
    assert max(used[-10:]) - max(used[:10]) < 40  # a leak on either side would come to 100


def test_a_default_and_a_partials_argument_last():
    def count(seen=[]):  # noqa: B006
        seen.append(1)
        return len(seen)

    bound = functools.partial(count, [0] * 10)
    with labkit.World(1) as world:
        assert [world.run(fn).values[0] for fn in (count, count, bound, bound)] == [1, 2, 11, 12]


def test_a_view_that_comes_after_its_base_has_changed_is_named():
    layer = nn.Linear(1, 1)
    early, late = layer.state_dict(), layer.state_dict()
    with labkit.World(1) as world:
        world.run(lambda: layer.weight.item())
        world.run(lambda: len(early))
        world.run(lambda: layer.weight.data.fill_(3))
        with pytest.warns(RuntimeWarning, match="'late' shares its memory with 'layer'"):
            world.run(lambda: len(late))
