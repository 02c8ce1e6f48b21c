import os
import signal
from pathlib import Path

import pytest
from kernels import Kernel

# With one hash seed for all, the ranks of `labkit run` can be forked, which saves seconds in each test.
os.environ.setdefault("PYTHONHASHSEED", "0")

# A shell's background job ignores SIGINT, and the tests of interrupts would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

ENDURANCE = Path(__file__).parent / "endurance"


def pytest_ignore_collect(collection_path, config):
    """The endurance tests take minutes, so they run only when asked for by path."""
    asked = [(config.invocation_params.dir / name.partition("::")[0]).resolve() for name in config.args]
    if collection_path == ENDURANCE and not any(path.is_relative_to(ENDURANCE) for path in asked):
        return True
    return None


@pytest.fixture(scope="session")
def kernel(tmp_path_factory):
    """One real Jupyter kernel for all the tests that leave it alive."""
    with Kernel(tmp_path_factory.mktemp("kernel")) as running:
        yield running
