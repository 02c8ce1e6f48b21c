"""Ordinary code gives on a rank, and after the way back, what it gives in one process."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import tempfile
import typing
import warnings
from os import environ
from random import randint

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from helpers import healthy, ship_by_value
from numpy.random import rand
from torch import nn
from torch.nn.utils import parametrizations, prune

import labkit

ship_by_value(__name__)
CASES = []
WIDTH = 3
X = torch.arange(6.0).view(2, 3)


def case(make):
    """`make` sets the scene in the caller, and returns the function to call."""
    CASES.append(make)
    return make


@functools.lru_cache(maxsize=50)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 3)


def trained(model, optimizer=None, after=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(X).tanh().sum().backward()
        optimizer.step()
        after()
    return model(X).tolist()


@case
def caches():
    class Data:
        @functools.cached_property
        def size(self):
            return 3

        @functools.cache  # noqa: B019
        def row(self, index):
            return index * self.size

    data = Data()
    return lambda: (fibonacci(60), fibonacci.cache_info().maxsize, data.size, data.row(2), data.row.cache_info().misses)


@case
def enums():
    class Colour(enum.Enum):
        RED = 1
        BLUE = 2
        DEFAULT = 1
        MISSING = object()

    class Size(enum.Enum):
        SMALL = (2, 64)

        def __init__(self, layers, width):
            self.layers, self.width = layers, width

    class Mode(enum.StrEnum):
        TRAIN = enum.auto()

        def shout(self):
            return self.upper()

    class Coded(int, enum.Enum):
        def __new__(cls, value, text):
            member = int.__new__(cls, value)
            member._value_, member.text = value, text
            return member

        OFF = 0, "off"

    Access = enum.IntFlag("Access", "READ WRITE")
    both, names = Access.READ | Access.WRITE, {Colour.RED: "red"}
    return lambda: (
        (Colour["DEFAULT"].name, Colour(2).name, len(Colour), names[Colour.DEFAULT], Colour.MISSING.name),
        (Size.SMALL.width, Size((2, 64)) is Size.SMALL, Mode("train").shout(), Coded(0).text, Coded.OFF + 1),
        (both is Access(3), Access.READ in both, int(~Access.READ), [each.name for each in both]),
    )


@case
def dispatch():
    kind = functools.singledispatch(lambda value: "other")
    kind.register(int, lambda value: "int")
    kind(1)

    class Printer:
        @functools.singledispatchmethod
        def text(self, value):
            return "other"

        @text.register
        def _(self, value: list):
            return "list"

    def main():
        kind.register(str, lambda value: "str")
        return kind(True), kind("a"), kind(1.0), Printer().text([])

    return main


@case
def exceptions():
    class BadBatch(ValueError):
        def __init__(self, step, *, why):
            super().__init__(f"step {step}: {why}")
            self.step = step

    error, missing = BadBatch(3, why="nan"), OSError(2, "no such shard", "a.bin")
    return lambda: (str(error), error.step, missing.errno, missing.filename, str(missing))


@case
def records():
    @dataclasses.dataclass(frozen=True, slots=True, order=True)
    class Config:
        lr: float
        sizes: tuple = dataclasses.field(default_factory=tuple)

    class Point(typing.NamedTuple):
        x: int
        y: int = 2

    class Slim:
        __slots__ = ("__hidden", "value")

    slim, config, pair = Slim(), Config(0.1), collections.namedtuple("Pair", "a b")(1, Point(1))
    slim.value = 4
    return lambda: (
        (dataclasses.asdict(dataclasses.replace(config, lr=1.0)), config < Config(2.0), {config: 1}[Config(0.1)]),
        (dataclasses.fields(config)[0].default is dataclasses.MISSING, pair.b._replace(x=5)._asdict()),
        (slim.value, hasattr(slim, "__dict__"), Slim.__qualname__),
    )


@case
def a_registry_of_subclasses():
    class Layer(abc.ABC):
        known = {}

        def __init_subclass__(cls, key):
            Layer.known[key] = cls

        @abc.abstractmethod
        def width(self): ...

    class Dense(Layer, key="dense"):
        def width(self):
            return 2

    class Wide(Dense, key="wide"):
        def width(self):
            return super().width() * 2

    return lambda: (sorted(Wide.known), Layer.known["wide"]().width(), Layer.__abstractmethods__)


@case
def a_metaclass_and_the_order_of_attributes():
    made = []

    class Schema(type):
        def __init__(cls, name, bases, attributes):
            made.append(attributes["table"])

    class Users(metaclass=Schema):
        table, age = "users", int

    return lambda: (made, [name for name in vars(Users) if name[0] != "_"])


@case
def wrappers_and_dicts_with_attributes():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Options(dict):
        def __init__(self, **options):
            super().__init__(options)
            self.__dict__ = self

    wrapped, options = Wrapper([1]), Options(lr=1)
    return lambda: (wrapped.count(1), setattr(options, "decay", 2), options["decay"], options.lr)


@case
def a_table_by_instances_that_their_method_uses():
    @dataclasses.dataclass(frozen=True)
    class Key:
        number: int

        def name(self):
            return table.get(self)

    table = {Key(1): "one"}
    return lambda: Key(1).name()


@case
def a_global_by_its_name():
    return lambda: (globals().get("WIDTH", 0), eval("X.sum().item()"))


@case
def closures_that_share_a_variable():
    count = 0

    def bump():
        nonlocal count
        count += 1

    def read():
        return count

    return lambda: (bump(), bump(), read())


@case
def a_global_in_a_class_body():
    def main():
        class Config:
            width = WIDTH

        return Config.width

    return main


@case
def decorators():
    @contextlib.contextmanager
    def doubled(value):
        yield 2 * value

    @torch.no_grad()
    def score(model):
        with doubled(model(X)) as output:
            return output.requires_grad, output.tolist()

    return functools.partial(score, model=linear())


@case
def torchs_namespaces():
    cudnn = torch.backends.cudnn
    return lambda: (torch.backends.cudnn.benchmark, cudnn.enabled, torch.ops.aten.abs(-X).tolist())


@case
def compiled():
    double, model = torch.compile(lambda x: 2 * x, backend="eager"), linear()
    model.compile(backend="eager")
    return lambda: (double(X).tolist(), model._compiled_call_impl is not None, model(X).tolist())


@case
def pruned_and_parametrized():
    models = [
        prune.l1_unstructured(linear(), "weight", 0.5),
        parametrizations.weight_norm(linear()),
        parametrizations.spectral_norm(linear()),
        parametrizations.orthogonal(linear()),
        nn.utils.weight_norm(linear()),
    ]
    return lambda: [trained(model) for model in models]


@case
def module_hooks():
    model, seen = linear(), []
    handle = model.register_forward_hook(lambda _, __, output: output * 10)
    model.register_full_backward_pre_hook(lambda _, gradients: seen.append(len(gradients)))

    def main():
        for _ in range(handle.id + 1):  # one of these would have got the id of the first
            model.register_forward_hook(lambda _, __, output: None)
        with_all = trained(model)
        handle.remove()
        return with_all, model(X).tolist(), seen

    return main


@case
def tensor_hooks():
    model = linear()
    handle = model.weight.register_hook(lambda gradient: gradient.clamp(max=0.01))
    model.bias.register_post_accumulate_grad_hook(lambda bias: None if bias.grad.zero_().any() else None)
    return lambda: (trained(model), handle.remove(), trained(model))


@case
def an_optimizer_with_hooks_and_a_scheduler():
    class Counting(torch.optim.RMSprop):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.steps = []

    model = linear()
    optimizer = Counting(model.parameters())
    optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.steps.append(optimizer.param_groups[0]["lr"]))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    def main():
        with warnings.catch_warnings(action="error"):
            return trained(model, optimizer, scheduler.step), optimizer.steps

    return main


@case
def tensor_subclasses_and_attributes():
    class Tagged(nn.Parameter):
        pass

    class Metres(torch.Tensor):
        pass

    weight, length, lazy = Tagged(torch.ones(2)), torch.ones(2).as_subclass(Metres).requires_grad_(), nn.LazyLinear(2)
    weight.decay, length.twin = False, length
    return lambda: (
        (type(weight).__name__, weight.decay, type(length + 1).__name__, length.is_leaf, length.twin is length),
        lazy(X).shape,
    )


@case
def a_function_with_its_own_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    return lambda: torch.autograd.grad(Reverse.apply(x := torch.ones(1, requires_grad=True)), x)[0].item()


@case
def seeded_generators():
    numpys, torchs = np.random.default_rng(1), torch.Generator().manual_seed(1)
    numpys.random()
    loader = torch.utils.data.DataLoader(range(9), batch_size=3, shuffle=True, generator=torchs)
    return lambda: (numpys.random(), [batch.tolist() for batch in loader], torch.rand(1, generator=torchs).item())


@case
def frames_that_share_memory_until_written():
    frame = pd.DataFrame({"a": [1.0, 2.0]})
    other = frame.reset_index(drop=True)

    def main():
        other.iloc[0, 0] = 9
        return frame["a"].tolist(), other["a"].tolist()

    return main


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_a_rank_does_what_one_process_does(make):
    fn = make()
    ((copy, made_there),) = healthy(lambda: (fn, make()), ranks=1)
    (on_rank,) = healthy(make(), ranks=1)
    fibonacci.cache_clear()
    expected = make()()
    assert on_rank == expected
    assert made_there() == expected
    assert copy() == expected


def test_members_and_instances_come_back_as_the_callers():
    class Marker(enum.Enum):
        MISSING = object()

    @dataclasses.dataclass(slots=True)
    class Box:
        marker: Marker

    (box,) = healthy(lambda: Box(Marker.MISSING), ranks=1)
    assert type(box) is Box and box.marker is Marker.MISSING


def test_each_rank_has_its_own_random_numbers_and_environment():
    def main():
        return randint(0, 10**12), rand(), environ["RANK"]

    values = healthy(main) + healthy(main)
    assert [len(set(column)) for column in zip(*values)] == [4, 4, 2]


@pytest.mark.parametrize("mode", ["w", "a", "a+", "w+", "wb", "ab+"])
def test_writes_to_an_open_file_all_arrive(tmp_path, mode):
    def write(text):
        file.write(f"{text}\n".encode() if "b" in mode else f"{text}\n")

    with open(tmp_path / "notes", mode) as file:
        write("before")
        healthy(lambda: [write(dist.get_rank()) for _ in range(50)])
        write("after")
    before, *between, after = (tmp_path / "notes").read_text().split()
    assert (before, sorted(between), after) == ("before", ["0"] * 50 + ["1"] * 50, "after")


@pytest.mark.parametrize("temporary", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
@pytest.mark.parametrize("mode", ["w+", "w+b"])
def test_each_rank_reads_on_from_the_callers_position(temporary, mode):
    header, rest = (b"header\n", b"a\nb\n") if "b" in mode else ("header\n", "a\nb\n")
    with temporary(mode) as file:
        file.write(header + rest)
        file.seek(0)
        file.readline()
        assert healthy(lambda: file.read()) == [rest, rest] and file.read() == rest


def test_a_gradient_that_stops_short_is_named():
    model = linear()
    features = {"train": model(X)}
    with pytest.warns(RuntimeWarning, match=r"gradient stopped at .*'features' > \['train'\].*inside the function"):
        labkit.run(lambda: features["train"].sum().backward())
