"""`labkit record` under two real torchrun agents, and `labkit report` on what they leave."""

import json
import os
import subprocess
import sys

from helpers import PATIENCE
from recorded import LOOPBACK, loopback_store

import labkit

AGENT = """
import sys, torch.distributed as dist
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous
from torch.distributed.run import main
static_tcp_rendezvous.TCPStore = lambda host, port, *_, **__: dist.TCPStore(host, port)
main(sys.argv[1:])
"""
SCRIPT = """\
import sys, psutil, torch, torch.distributed as dist, beside
me = psutil.Process()
print(__name__, sys.argv[1:], me.children(), me.net_connections("all"), flush=True)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
for _ in range(3 + (dist.get_rank() == 0)):
    model(torch.ones(2)).sum().backward()
"""


def test_two_agents_on_loopback(tmp_path, capsys, labkit_command):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/beside.py").touch()
    (tmp_path / "code/train.py").write_text(SCRIPT)
    store, environ = loopback_store(), os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
    common = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={store.port}"]
    common += ["-m", "labkit", "record", "--to", "runs/1", "code/train.py", "--to", "mine"]
    commands = [[sys.executable, "-c", AGENT, f"--node-rank={node}", *common] for node in (0, 1)]
    agents = [subprocess.Popen(command, cwd=tmp_path, env=environ, stdout=subprocess.PIPE) for command in commands]
    try:
        assert agents[0].wait(timeout=PATIENCE) == 1
        agents[1].kill()  # its rank has ended well, and it waits for the other agent, deaf to SIGTERM
    finally:
        for agent in agents:
            agent.terminate()
        printed = [agent.communicate(timeout=PATIENCE)[0] for agent in agents]
    assert printed == [b"__main__ ['--to', 'mine'] [] []\n"] * 2  # no process and no socket of labkit's

    (tmp_path / "code/train.py").unlink()
    findings, trace = tmp_path / "findings.json", tmp_path / "trace.json"
    assert labkit_command("report", tmp_path / "runs/1", "--json", findings, "--trace", trace) == 1
    text = capsys.readouterr().out
    assert "rank 0 waits for rank 1" in text and "model(torch.ones(2)).sum().backward()" in text
    (finding,) = json.loads(findings.read_text())["findings"]
    assert finding["kind"] == "deadlock" and [(site["rank"], site["lineno"]) for site in finding["sites"]] == [(0, 7)]
    reduced = [event["pid"] for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "all_reduce"]
    assert sorted(reduced) == [0] * 4 + [1] * 3


def test_record_without_torchrun_says_how_to_start_it(tmp_path, capsys, monkeypatch, labkit_command):
    monkeypatch.delenv("RANK", raising=False)
    assert labkit_command("record", "--to", tmp_path / "runs", "train.py") == 2
    assert "torchrun ... -m labkit record" in capsys.readouterr().err and not (tmp_path / "runs").exists()


def test_a_rank_that_the_launcher_stops_is_shown_where_it_was(tmp_path, labkit_command):
    source = "import datetime, threading, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    source += "group = dist.new_group(timeout=datetime.timedelta(seconds=3))\n"
    source += "threading.Event().wait() if dist.get_rank() == 0 else dist.barrier(group)\n"
    (script := tmp_path / "slow.py").write_text(source)
    assert labkit_command("run", "--no-watch", "-m", "labkit", "record", "--to", tmp_path / "runs", script) == 1
    (finding,) = labkit.load(tmp_path / "runs").findings
    assert finding.kind == "timeout" and [site.lineno for site in finding.sites] == [4, 4]
