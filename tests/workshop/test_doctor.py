"""What `labkit doctor` says of machines that are not at hand."""

import importlib.metadata
import itertools

import pytest
import torch

from labkit.workshop import doctor


def outcome_of(name):
    return dict(itertools.islice(doctor.examine(), 6))[name]  # the later checks start ranks


@pytest.mark.parametrize(
    ("capability", "has_driver", "status"), [(8, True, "ok"), (6, True, "warn"), (8, False, "warn")]
)
def test_a_gpu_passes_only_if_this_torch_can_use_it(monkeypatch, capability, has_driver, status):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90"])
    assert outcome_of("GPUs").status == status


@pytest.mark.parametrize(
    ("absent", "status"), [("jupyterlab", "ok"), ("jupyterlab google-colab", "warn"), ("pandas", "FAIL")]
)
def test_colab_needs_no_jupyterlab(monkeypatch, absent, status):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: {name} - set(absent.split()))
    assert outcome_of("packages").status == status
