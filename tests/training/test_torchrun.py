import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import ADAM, distance, one_process, small_task

import labkit
from labkit.training.plan import Plan

SCRIPT = """
import os, psutil, torch, labkit
from oracle import ADAM, small_task, train

task = small_task(optimizer=ADAM)
random_state = torch.get_rng_state()
strategies = ["single", "allreduce", "ddp", "zero", "fsdp"]
comparison = labkit.compare(strategies, task, ranks=5, seeds=1, epochs=2, batch_size=7)
assert torch.equal(random_state, torch.get_rng_state())
refusals = []
for strategy, options in [("hogwild", {}), (lambda job: job.shared_model(), {}), ("ddp", {"evaluate": "restart"})]:
    try:
        train(strategy, task, **options)
    except ValueError as error:
        refusals.append(str(error))
stopped = train("ddp", small_task(metric=lambda *_: 0.5), epochs=9, evaluate="pause", patience=1)
models = {name: runs[0].model for name, runs in comparison.runs.items()}
seen = models, repr(comparison), refusals, stopped.samples, psutil.Process().children()
torch.save(seen, f"rank{os.environ['RANK']}.pt")
"""

# torchrun's own store listens on every interface, so the agents meet in one that the test binds to loopback.
STORE = """
import socket, sys, torch.distributed as dist
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()
"""
AGENT = """
import sys, torch.distributed as dist
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous
from torch.distributed.run import main
static_tcp_rendezvous.TCPStore = lambda host, port, *_, **__: dist.TCPStore(host, port)
main(sys.argv[1:])
"""


@pytest.fixture
def port():
    with subprocess.Popen([sys.executable, "-c", STORE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as store:
        yield int(store.stdout.readline())


def test_two_agents_on_loopback_equal_one_process(tmp_path, port):
    (tmp_path / "script.py").write_text(SCRIPT)
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
        "OMP_NUM_THREADS": "1",
    }
    environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    common = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}", "script.py"]
    agents = [
        subprocess.Popen([sys.executable, "-c", AGENT, f"--node-rank={node}", *common], cwd=tmp_path, env=environ)
        for node in (0, 1)
    ]
    try:
        assert [agent.wait(timeout=180) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()

    reference = one_process(small_task(optimizer=ADAM), 2, 7)
    for rank in (0, 1):
        models, text, refusals, samples, children = torch.load(tmp_path / f"rank{rank}.pt", weights_only=False)
        assert all(distance(model, reference) < 1e-5 for model in models.values()) and len(models) == 5
        assert "2 ranks under torchrun" in text and not children and samples == 44
        assert ["shared memory" in words for words in refusals] == [True, True, False]


@pytest.mark.parametrize(
    ("config", "device", "chosen"),
    [("cpu:gloo,cuda:nccl", None, "cuda:1"), ("cpu:gloo,cuda:nccl", "cpu", "cpu"), ("cpu:gloo,cuda:gloo", None, "cpu")],
)
def test_a_group_with_two_backends_trains_on_the_gpu(monkeypatch, config, device, chosen):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_backend_config", lambda: config)
    monkeypatch.setattr("labkit.world.options.gpus_for_nccl", lambda: 2)
    assert Plan(labkit.strategies.ddp, small_task(), {}, device=device).world.devices == (chosen,)
