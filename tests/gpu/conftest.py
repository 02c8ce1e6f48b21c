"""With one GPU, two NCCL ranks share it. NCCL allows that if it takes them to be on different machines."""

import dataclasses

import pytest
import torch

from labkit.world import launch, options


@pytest.fixture
def two_nccl_ranks(monkeypatch):
    if torch.cuda.device_count() > 1:
        return
    choose_devices, surroundings = options.choose_devices, launch.surroundings

    def on_the_one_gpu(ranks, backend, device):
        return ("nccl", ("cuda:0",) * ranks) if backend == "nccl" else choose_devices(ranks, backend, device)

    def on_its_own_machine(options, rank):
        usual = surroundings(options, rank)
        environ = usual.environ | {"NCCL_HOSTID": f"machine{rank}", "NCCL_IB_DISABLE": "1"}
        return dataclasses.replace(usual, environ=environ)

    monkeypatch.setattr(options, "choose_devices", on_the_one_gpu)
    monkeypatch.setattr(launch, "surroundings", on_its_own_machine)
