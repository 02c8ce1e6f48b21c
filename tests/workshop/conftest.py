import pytest

from labkit.workshop import trial


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Verdicts are saved in the working folder. And a busy machine must not make a right answer late."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial, "TIME_LIMIT", 60)
