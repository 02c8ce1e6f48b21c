"""What the caller has set outside the function reaches the ranks."""

import decimal
import gc
import logging
import logging.handlers
import os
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


def values(fn, *args, ranks=1):
    return labkit.run(fn, *args, ranks=ranks).values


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


def test_the_hubs_folder_and_denormal_numbers(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.hub, "_hub_dir", str(tmp_path))

    def look():
        return torch.hub.get_dir(), (torch.tensor(1e-39) * 1).item() == 0

    is_flushed = torch.set_flush_denormal(True)
    try:
        assert values(look) == [(str(tmp_path), is_flushed)]
    finally:
        torch.set_flush_denormal(False)


def test_an_option_of_pandas_that_is_reset_is_reset_on_live_ranks():
    def precision():
        return pd.get_option("display.precision")

    with labkit.World(1) as world:
        with pd.option_context("display.precision", 1):
            assert world.run(precision).values == [1]
        assert world.run(precision).values == [precision()]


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


def test_a_rank_may_set_up_logging_of_its_own(tmp_path, caplog):
    def main():
        logging.basicConfig(filename=tmp_path / f"{dist.get_rank()}.log", format="%(message)s")
        logging.warning("both")

    values(main)
    assert (tmp_path / "0.log").read_text() == "both\n" and caplog.messages == ["both"]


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
