"""What the user has set on a module arrives, and what the module computes from its rank stays the rank's."""

import dataclasses
import importlib
import os
import sys
import textwrap
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import ship_by_value
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import labkit
from labkit.shipping import modules

ship_by_value(__name__)
pytestmark = pytest.mark.filterwarnings("error:labkit")
CONFIG = """
    import dataclasses, os, threading
    import numpy as np

    LR = 0.1
    DECAY = float(os.environ.get("DECAY", 0.5))
    OPTIONS = {"layers": 2}
    MISSING = object()
    LOCK = threading.Lock()
    RANK = int(os.environ.get("RANK", -1))
    IS_FIRST = RANK == 0
    RANDOM = np.random.default_rng()
    WRITER = None

    @dataclasses.dataclass
    class Model:
        width: int = 8
        dropout = 0.0

    MODEL = Model()

    def unused():
        pass

    def summary(given=MISSING):
        return LR, DECAY, OPTIONS, MODEL.width, Model.dropout, given is MISSING
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def module(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield module
    for path in tmp_path.glob("*.py"):
        del sys.modules[path.stem]


def values(fn, *args, ranks=1):
    return labkit.run(fn, *args, ranks=ranks).values


def test_what_was_set_on_a_module_however_the_function_reaches_it(write):
    config = write("config", CONFIG)
    loop = write("loop", "def main():\n    import config\n    return config.summary()")
    config.LR, config.DECAY, config.OPTIONS["layers"], config.MODEL.width, config.Model.dropout = 5, 1, 8, 64, 0.5

    def imports_it():
        from config import summary

        return summary()

    for fn in (lambda: config.summary(config.MISSING), config.summary, loop.main, imports_it):
        assert values(fn) == [(5, 1, {"layers": 8}, 64, 0.5, True)]


def test_a_modules_variable_is_one_object_under_all_its_names(write):
    config = write("config", CONFIG)
    options, missing = config.OPTIONS, config.MISSING
    assert values(lambda: (options.update(layers=3), config.summary(missing))[1][2::3]) == [({"layers": 3}, True)]


def test_what_a_module_makes_for_each_rank_stays_its_own(write):
    config = write("config", CONFIG)
    user = write("user", "from config import IS_FIRST\nROLE = 'leader' if IS_FIRST else 'follower'")
    first, second = values(lambda: (config.RANK, user.ROLE, config.RANDOM.random()), ranks=2)
    assert (first[:2], second[:2]) == ((0, "leader"), (1, "follower")) and first[2] != second[2]


def test_what_cannot_be_taken_on_is_named(write):
    config = write("config", CONFIG)
    config.WRITER = (line for line in "ab")
    with pytest.warns(RuntimeWarning, match=r"own config\.WRITER.*inside the function"):
        values(config.summary)


def test_an_edited_module_runs_as_edited_and_says_so(write):
    config = write("config", CONFIG)
    write("config", CONFIG.replace("LR = 0.1", "LR = 0.25").replace("def unused", "def renamed"))
    with pytest.warns(RuntimeWarning, match=r"own config\.LR, and not .*edited after you imported it\. Reload"):
        assert values(config.summary)[0][0] == 0.25
    importlib.reload(config).LR = 7
    assert values(config.summary)[0][0] == 7


def test_live_ranks_keep_their_changes_to_a_module_until_the_caller_makes_one(write):
    counter = write("counter", "N = 0\ndef bump():\n    global N\n    N += 1\n    return N")
    with labkit.World(ranks=1) as world:
        assert [world.run(counter.bump).values for _ in range(2)] == [[1], [2]]
        counter.N = 10
        assert [world.run(counter.bump).values for _ in range(2)] == [[11], [12]]


def test_a_case_registered_on_a_modules_function(write):
    shapes = write("shapes", "import functools\n@functools.singledispatch\ndef name(value): return 'other'")
    shapes.name.register(int, lambda value: "int")
    assert values(lambda: (shapes.name(1), shapes.name(""))) == [("int", "other")]


def test_a_patch_on_a_library(monkeypatch):
    forward = nn.Identity.forward
    monkeypatch.setattr(nn.Identity, "forward", lambda self, x: forward(self, x) + 1)
    monkeypatch.setattr(torch.Tensor, "twice", lambda self: 2 * self, raising=False)
    assert values(lambda: nn.Identity()(torch.ones(())).twice().item()) == [4]


def test_a_default_argument_stays_the_modules_variable(write):
    config = write("config", CONFIG + "\n    def layers(options=OPTIONS):\n        return options['layers']\n")
    source = "import config\nclass Net:\n  def __init__(self, *, model=config.MODEL):\n    self.width = model.width"
    net = write("net", source)
    config.OPTIONS["layers"], config.MODEL.width = 8, 64
    assert values(lambda: (config.layers(), net.Net().width)) == [(8, 64)]
    config.OPTIONS = {"layers": 3}  # another object, which the default is not
    assert values(lambda: config.OPTIONS["layers"]) == [3]


@pytest.mark.filterwarnings("error::FutureWarning")
def test_looking_for_patches_sets_off_no_deprecated_name():
    def total(options):
        dist.all_reduce(value := torch.ones(1), options.reduce_op)  # torch.distributed has a reduce_op too
        return value.item()

    assert labkit.run(total, types.SimpleNamespace(reduce_op=dist.ReduceOp.SUM)).values == [2, 2]


def test_a_handler_that_a_module_adds_at_import_writes_once(write, tmp_path):
    source = f"import logging\nlog = logging.getLogger('once')\nlog.addHandler(logging.FileHandler('{tmp_path}/log'))"
    module = write("logs", source)
    values(lambda: module.log.warning("once"))
    module.log.handlers.pop().close()
    assert (tmp_path / "log").read_text() == "once\n"


TRAINER = """
    import argparse, collections, dataclasses, functools, os, sys, threading
    import numpy as np, torch, torch.distributed as dist

    def rank():
        return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RA" + "NK", 0))

    LR = 0.1
    NAME = f"log-{rank()}"
    SCRATCH = f"/tmp/{os.getpid()}"
    SHARD = torch.arange(4)[rank() :: 2]
    NOISE = np.random.default_rng(rank())
    FRESH = np.random.default_rng()
    MODEL = torch.nn.Linear(1, 1)
    CONFIG = {"lr": 0.1, "rank": rank(), "run": argparse.Namespace(seed=0, tags=["a", rank()])}
    if rank() == 1:
        CONFIG["helper"] = True

    class Trainer:
        epochs = 1
        device = f"cuda:{rank()}"

        class Options:
            decay = 0

        def __init__(self):
            self.lock, self.patience, self.rank = threading.Lock(), 1, rank()

        def __call__(self):
            return "as written"

    TRAINER = Trainer()
    MODEL.rank = rank()
    DRAWS = torch.Generator().manual_seed(rank())
    PAIR = collections.namedtuple("PAIR", "lr rank")(0.1, rank())

    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        lr: float = 0.1
        rank: int = rank()

    FROZEN = Frozen()

    def plain():
        return torch.is_grad_enabled()

    @torch.no_grad()
    def main():
        dist.get_rank()
        return LR, Trainer.epochs

    if __name__ == "__main__":
        LR = float(sys.argv[1])
"""


def test_what_was_set_arrives_beside_what_the_rank_computes(write):
    trainer = write("trainer", TRAINER)
    trainer.LR, trainer.Trainer.epochs, trainer.Trainer.Options.decay, trainer.TRAINER.patience = 5, 9, 3, 7
    trainer.CONFIG["lr"], trainer.CONFIG["run"].seed, trainer.CONFIG["run"].tags[0] = 2, 4, "b"
    trainer.Trainer.__call__ = lambda self: "patched"
    trainer.FRESH, trainer.ADDED = np.random.default_rng(7), "new"
    trainer.NOISE.random()

    def look():
        config, held = trainer.CONFIG, trainer.TRAINER
        given = trainer.main(), held.Options.decay, held.patience, held(), config["lr"], config["run"].seed
        given += trainer.ADDED, trainer.FRESH.random(), trainer.MODEL.weight.item()
        own = trainer.NAME, trainer.SHARD.tolist(), held.device, held.rank, config["rank"], config["run"].tags
        return given, own, "helper" in config, f"/tmp/{os.getpid()}" == trainer.SCRATCH, trainer.NOISE.random()

    first, second = values(look, ranks=2)
    weight, draw = trainer.MODEL.weight.item(), np.random.default_rng(7).random()
    assert first[0] == second[0] == ((5, 9), 3, 7, "patched", 2, 4, "new", draw, weight)
    assert first[1:] == (("log-0", [0, 2], "cuda:0", 0, 0, ["b", 0]), False, True, trainer.NOISE.random())
    assert second[1:] == (("log-1", [1, 3], "cuda:1", 1, 1, ["b", 1]), True, True, np.random.default_rng(1).random())


def test_a_name_that_is_new_at_every_import_keeps_the_ranks_number(write):
    source = """
        import os, pathlib, time
        RANK = int(os.environ.get("RANK", 0))
        FOLDER = f"runs/{time.time_ns()}"
        LOG = pathlib.Path(f"{FOLDER}/rank{RANK}.log")
        OUTPUT = f"out/{time.time_ns()}-{RANK}"
    """
    trainer = write("trainer", source)
    trainer.OUTPUT = "elsewhere/0"
    seen = values(lambda: (trainer.FOLDER, str(trainer.LOG), trainer.OUTPUT), ranks=2)
    assert seen == [(trainer.FOLDER, f"{trainer.FOLDER}/rank{rank}.log", "elsewhere/0") for rank in range(2)]


def test_tuples_slots_models_and_generators_keep_the_ranks_parts(write):
    trainer = write("trainer", TRAINER)
    trainer.PAIR, trainer.FROZEN = trainer.PAIR._replace(lr=5), dataclasses.replace(trainer.FROZEN, lr=6)
    torch.rand(1, generator=trainer.DRAWS)

    def look():
        return *trainer.PAIR, *dataclasses.astuple(trainer.FROZEN), trainer.MODEL.rank, trainer.DRAWS.initial_seed()

    assert values(look, ranks=2) == [(5, 0, 6, 0, 0, 0), (5, 1, 6, 1, 1, 1)]


def test_a_function_that_was_decorated_after_its_import_is_named(write):
    trainer = write("trainer", TRAINER)
    trainer.plain = torch.no_grad()(trainer.plain)
    with pytest.warns(RuntimeWarning, match=r"own trainer\.plain, and not .*decorated"):
        values(trainer.plain)


def test_a_setting_wins_over_what_the_rank_would_compute(write):
    trainer = write("trainer", TRAINER)
    trainer.NAME, trainer.Trainer.device = "mine", "cpu"
    assert values(lambda: (trainer.NAME, trainer.Trainer.device), ranks=2) == [("mine", "cpu")] * 2


def test_the_import_outside_a_world_is_silent_and_happens_once(write, tmp_path, capfd):
    source = f"import os\nprint('hello')\nprint(os.environ.get('RANK'), file=open('{tmp_path}/imports', 'a'))\nN = 1"
    counted = write("counted", source)
    for counted.N in 2, 3:
        assert values(lambda: counted.N) == [counted.N]
    assert (tmp_path / "imports").read_text().split() == ["None", "None", "0", "0"]  # the first is this process's
    assert capfd.readouterr().out.count("hello") == 3


def test_a_table_that_was_made_under_the_callers_settings(write):
    torch.set_default_dtype(torch.float64)
    try:
        table = write("table", "import torch\nTABLE = torch.ones(1)")
        assert values(lambda: table.TABLE.dtype) == [torch.float64]
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_package_with_relative_imports(write, tmp_path):
    (tmp_path / "project/parts").mkdir(parents=True)
    (tmp_path / "project/__init__.py").write_text("SCALE = 1")
    (tmp_path / "project/config.py").write_text("LR = 1")
    (tmp_path / "project/parts/loop.py").write_text(
        "def main():\n    from .. import SCALE, config\n    return SCALE * config.LR"
    )
    try:
        loop = importlib.import_module("project.parts.loop")
        importlib.import_module("project.config").LR = 3
        sys.modules["project"].SCALE = 2
        assert values(loop.main) == [6]
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
            del sys.modules[name]


def test_live_ranks_follow_a_setting_and_a_patch_there_and_back(write, monkeypatch):
    config = write("config", CONFIG)

    def keep():
        global kept
        kept = config.summary, nn.Identity()

    def use():  # names neither the module nor the class
        return kept[0]()[0], kept[1](1)

    with labkit.World(1) as world:
        monkeypatch.setattr(nn.Identity, "forward", lambda self, x: x + 1)
        world.run(keep)
        config.LR = 5
        assert world.run(use).values == [(5, 2)]
        config.LR = 0.1
        monkeypatch.undo()
        assert world.run(use).values == [(0.1, 1)]


def test_a_module_that_cannot_be_imported_alone_says_so(write, tmp_path):
    (tmp_path / "allowed").touch()
    source = f"import os\nassert 'RANK' in os.environ or os.path.exists('{tmp_path}/allowed')\nLR = 1\nSAME = 2"
    picky = write("picky", source)
    (tmp_path / "allowed").unlink()
    picky.LR = 5
    with pytest.warns(RuntimeWarning, match=r"own picky\.LR, and not .*cannot be imported outside a world"):
        assert values(lambda: picky.LR) == [1]


shapes = st.recursive(
    st.sampled_from(["fixed", "set", "by rank", "both"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(shapes)
def test_a_merge_keeps_every_setting_and_everything_else_of_the_ranks(shape):
    def made(shape, leaves):
        if isinstance(shape, str):
            return leaves.get(shape, 0.5)
        if isinstance(shape, list):
            return [made(part, leaves) for part in shape]
        return {key: made(part, leaves) for key, part in shape.items()}

    callers, own = {"set": 1.5, "both": 1.5}, {"by rank": 2.5, "both": 2.5}
    baseline = modules._baseline(made(shape, {}), 10**6)
    assert modules._merge(made(shape, callers), made(shape, own), baseline, 0) == made(shape, own | callers)
