import signal

import pytest

from labkit.cli import main


@pytest.fixture
def labkit_command():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda *arguments: main(list(map(str, arguments)))
    signal.signal(signal.SIGTERM, before)
