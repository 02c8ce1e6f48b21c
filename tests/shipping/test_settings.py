"""What the caller has set outside the function reaches the ranks."""

import decimal
import gc
import importlib
import logging
import logging.handlers
import os
import sys
import textwrap
import types
import warnings

import gymnasium
import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from helpers import ship_by_value
from torch import nn

import labkit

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
    write("config", CONFIG.replace("LR = 0.1", "LR = 0.25"))
    with pytest.warns(RuntimeWarning, match=r"own config\.LR, .*edited after you imported it\. Reload"):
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


def test_settings_of_torch_numpy_and_warnings():
    def look():
        try:
            warnings.warn("mine", stacklevel=1)
        except UserWarning:
            return (
                (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
                (nn.Linear(1, 1)(torch.ones(1)).dtype, nn.Identity()(0), np.geterr()["divide"], str(np.ones(1) / 3)),
            )

    with (
        torch.no_grad(),
        torch.autocast("cpu"),
        torch.backends.cudnn.flags(benchmark=True),
        nn.modules.module.register_module_forward_hook(lambda _, __, output: output + 1),
        np.errstate(divide="raise"),
        np.printoptions(precision=2),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "mine")
        assert values(look) == [look()] == [((False, False, True), (torch.bfloat16, 1, "raise", "[0.33]"))]


def test_settings_of_other_libraries(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.spec("CartPole-v1"))
    with (
        decimal.localcontext(prec=3),
        pd.option_context("display.precision", 1),
        matplotlib.rc_context({"lines.linewidth": 7}),
    ):
        (seen,) = values(
            lambda: (
                (str(decimal.Decimal(1) / 3), pd.Series([0.26]).to_string()),
                (matplotlib.rcParams["lines.linewidth"], gymnasium.spec("Mine-v0").max_episode_steps),
            )
        )
    assert seen == (("0.333", "0    0.3"), (7, 500))


@pytest.fixture
def log():
    logger = logging.getLogger("training")
    logger.setLevel(logging.INFO)
    yield logger
    while logger.handlers:
        logger.handlers.pop().close()
    logger.setLevel(logging.NOTSET)


def test_logs_go_through_the_callers_handlers_even_if_the_rank_dies(log, tmp_path, capsys):
    file = logging.handlers.RotatingFileHandler(tmp_path / "log", "w")
    file.setFormatter(logging.Formatter("%(levelname)s %(name)s %(message)s %(step)s"))
    console = logging.StreamHandler()
    console.setLevel(logging.WARNING)
    log.handlers += [file, console]

    def main():
        logging.getLogger("training.data").debug("too fine")
        logging.getLogger("training.data").info("loss %.1f", 1.0, extra={"step": 3})
        log.warning("slow", extra={"step": 4})
        os._exit(1)

    with pytest.raises(labkit.WorldError):
        values(main)
    assert (tmp_path / "log").read_text() == "INFO training.data loss 1.0 3\nWARNING training slow 4\n"
    assert capsys.readouterr().err == "[rank 0] slow\n"


def test_a_handler_that_a_module_adds_at_import_writes_once(log, write, tmp_path):
    source = (
        f"import logging\nlog = logging.getLogger('training')\nlog.addHandler(logging.FileHandler('{tmp_path}/log'))"
    )
    module = write("logs", source)
    values(lambda: module.log.info("once"))
    assert (tmp_path / "log").read_text() == "once\n"


def test_a_rank_may_set_up_logging_of_its_own(tmp_path, caplog):
    def main():
        logging.basicConfig(filename=tmp_path / f"{dist.get_rank()}.log", format="%(message)s")
        logging.warning("both")

    values(main)
    assert (tmp_path / "0.log").read_text() == "both\n" and caplog.messages == ["both"]


@pytest.mark.filterwarnings("error::FutureWarning")
def test_looking_for_patches_sets_off_no_deprecated_name():
    def total(options):
        dist.all_reduce(value := torch.ones(1), options.reduce_op)  # torch.distributed has a reduce_op too
        return value.item()

    assert labkit.run(total, types.SimpleNamespace(reduce_op=dist.ReduceOp.SUM)).values == [2, 2]


def test_a_default_argument_stays_the_modules_variable(write):
    config = write("config", CONFIG + "\n    def layers(options=OPTIONS):\n        return options['layers']\n")
    source = "import config\nclass Net:\n  def __init__(self, *, model=config.MODEL):\n    self.width = model.width"
    net = write("net", source)
    config.OPTIONS["layers"], config.MODEL.width = 8, 64
    assert values(lambda: (config.layers(), net.Net().width)) == [(8, 64)]
    config.OPTIONS = {"layers": 3}  # another object, which the default is not
    assert values(lambda: config.OPTIONS["layers"]) == [3]


class Base:
    pass


class Unmentioned(Base):
    pass


THRESHOLD = 1


def test_what_only_a_string_or_a_base_class_leads_to():
    def main():
        gc.collect()
        return len(pd.DataFrame({"a": [1, 2]}).query("a > @THRESHOLD")), [cls.__name__ for cls in Base.__subclasses__()]

    assert values(main) == [(1, ["Unmentioned"])]


def test_transformers_register_of_outputs_travels(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages/transformers").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "modeling_utils.py").write_text(
        "_CAN_RECORD_REGISTRY = {}\n"
        "class Model:\n"
        "    def __init__(self): _CAN_RECORD_REGISTRY['Model'] = 'router_logits'\n"
        "    def __call__(self): return _CAN_RECORD_REGISTRY.get('Model')\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    try:
        model = __import__("transformers.modeling_utils").modeling_utils.Model()
        assert labkit.run(lambda: model()).values == ["router_logits"] * 2
    finally:
        del sys.modules["transformers"], sys.modules["transformers.modeling_utils"]
