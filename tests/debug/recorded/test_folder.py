"""Real ranks keep their records in a folder, and what is read from it is what a local run would have found."""

import os
import runpy
import shutil
import signal
import time
from pathlib import Path

import msgspec
import pytest
from helpers import alive, eventually, outcome, sources
from recorded import Job, forking_parent, generate

import labkit
from labkit.debug.recorded import causes, files, folder
from labkit.debug.recorded.folder import read_folder
from labkit.watch.findings import FAILURES

MISTAKES = sorted((Path(__file__).parents[2] / "watch" / "mistakes").glob("*.py"))
SAMPLE = Path(__file__).parents[2] / "watch" / "folder_format_1.tar.gz"
INIT = "dist.init_process_group('gloo')\n"
HEALTHY = INIT + "for _ in range(5): dist.all_reduce(torch.ones(4))\n"
NEVER_COMES = INIT + "dist.barrier()\nif rank == 1: time.sleep(600)\ndist.all_reduce(torch.ones(1))\n"
QUICK = "from labkit.debug.recorded import files; files.BEAT = 0.3\n"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    with forking_parent(tmp_path_factory.mktemp("parent")) as process:
        yield process


@pytest.fixture
def start(parent, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_LISTEN", 0)  # these ranks are on this machine
    jobs = []

    def start(script, before="", **options):
        jobs.append(Job(parent, tmp_path, script, before=QUICK + before, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def kinds(reading):
    return [finding.kind for finding in reading.findings]


def has_failed(reading):
    return any(kind in FAILURES for kind in kinds(reading))


@pytest.mark.parametrize("path", MISTAKES, ids=lambda path: path.stem)
def test_same_findings_as_a_local_run(start, path):
    program = runpy.run_path(str(path))
    job = start(f"{INIT}import runpy; runpy.run_path({str(path)!r})['main']()", ranks=program["RANKS"])
    local = outcome(program["main"], ranks=program["RANKS"])
    job.until(has_failed)
    job.kill()
    recorded = job.ended().findings
    if path.stem == "isend_never_waited":  # labkit's own ranks wait for each other to end; these lose the message
        recorded = [finding for finding in recorded if finding.kind != "error"]
    assert [finding.kind for finding in recorded[: len(local.findings) or None]] == kinds(local), recorded
    for ours, theirs in zip(recorded, local.findings):
        assert set(sources(ours).values()) & set(sources(theirs).values())


def test_a_deadlock_is_named_during_the_job_and_after_sigkill(start):
    job = start(INIT + "dist.recv(torch.ones(1), 1 - rank)")
    during = job.until(has_failed)
    job.kill()
    after = job.ended()
    assert during.running and not after.running and kinds(after) == ["deadlock"]
    assert str(during.findings[0]) == str(after.findings[0]) and "wait for each other" in after.findings[0].summary


def test_a_late_hang_in_ddp_is_in_the_ring_before_any_state_has_it(start):
    script = f"""{INIT}model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
for step in range(20):
    if (rank, step) == (1, 10): dist.recv(torch.ones(1), 0)
    model(torch.randn(1)).backward()"""
    job = start(script, before="files.BEAT = 600\n")

    def both_wait(reading):
        lasts = [next(reading.record.calls(rank), None) for rank in range(2)]
        return all(call and call.blocked > 0 and not call.end > 0 for call in lasts) and lasts[1].op == "recv"

    job.until(both_wait)
    job.kill()
    (finding,) = job.ended().findings
    assert finding.kind == "deadlock" and sources(finding)[0] == "model(torch.randn(1)).backward()"


def test_a_deadlock_that_gloo_times_out_of_is_still_a_deadlock(start):
    script = f"""{INIT}import datetime
dist.irecv(torch.ones(1), 1 - rank).wait(datetime.timedelta(seconds=0.3 if rank else 600))"""
    assert kinds(start(script).ended()) == ["deadlock"]


def test_a_message_for_a_rank_that_has_gone_is_a_deadlock(start):
    job = start(
        INIT + "dist.barrier()  # or rank 1 might leave while rank 0 connects\n"
        "while rank == 0 and not os.path.exists('go'): time.sleep(0.01)\nrank or dist.recv(torch.ones(1), 1)"
    )
    assert eventually(lambda: not alive(job.pids[1:]))
    (job.folder.parent / "go").touch()
    (finding,) = job.ended().findings
    assert finding.kind == "deadlock" and finding.sites[0].doing.startswith("recv #1 from rank 1")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_rank_that_never_comes_is_named_with_its_line(start, monkeypatch, how):
    job, lines = start(NEVER_COMES), {0: "dist.all_reduce(torch.ones(1))", 1: "if rank == 1: time.sleep(600)"}
    monkeypatch.setattr(causes, "_LONG_WAIT", 1000)
    slow = job.until(lambda reading: all(line in reading.running for line in lines.values()))
    assert not slow.findings
    monkeypatch.setattr(causes, "_LONG_WAIT", 0.5)
    (waiting,) = job.until(kinds).findings
    job.kill(how)
    (stopped,) = job.ended().findings
    assert (waiting.kind, stopped.kind) == ("waiting", "timeout") and sources(waiting) == sources(stopped) == lines
    assert "rank 0 waited for rank 1, which never came" in stopped.summary


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSEGV"])
def test_a_rank_that_dies_is_blamed_and_not_those_that_lose_it(start, name):
    before = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    script = f"{HEALTHY}if rank == 1: os.kill(os.getpid(), signal.{name})\ndist.barrier()"
    reading = start(script, before, ranks=3).ended()
    assert kinds(reading) == ["crash"] and reading.findings[0].summary.startswith("Rank 1 ")
    assert reading.record.logs[1].calls_made == 6  # made within its last second


def test_a_rank_on_another_machine_is_alive_while_it_writes(start, monkeypatch):
    monkeypatch.setattr(folder, "_runs_here", lambda _: False)
    monkeypatch.setattr(folder, "_LISTEN", 60)
    reading = start("time.sleep(600)").until(lambda reading: len(reading.record.logs) == 2)
    assert reading.running and not reading.findings


def test_clocks_that_differ_are_brought_together(start):
    skew = """
import time
wall, steady, ahead = time.time, time.monotonic, int(os.environ["RANK"])
time.time, time.monotonic = lambda: wall() + 1.5 * ahead, lambda: steady() + 86400 * ahead
"""
    table = start(HEALTHY + "time.sleep(0.5 * (rank == 0)); dist.barrier()", skew).ended().record.table
    waited = table[table["op"] == "barrier"].set_index("rank")["waited"]
    assert waited[0] == 0 and waited[1] > 0.2 and table["end"].max() < 120


def test_an_earlier_job_is_never_mixed_in(start):
    start(HEALTHY, ranks=3).ended()
    smaller = start(INIT + "dist.barrier()").ended()
    assert smaller.ranks == 2 and not smaller.findings and set(smaller.record.table["rank"]) == {0, 1}
    job = start(HEALTHY, started=[0])  # the same size and names, and rank 1's machine does not start
    alone = job.until(lambda reading: "waits in init_process_group" in reading.running)
    assert list(alone.record.logs) == [0] and kinds(alone)[-1] == "incomplete" and len(alone.others) == 2
    job.kill()
    assert "rank 0 waited for rank 1, which never came" in job.ended().findings[0].summary


def crashing(words):
    return f"{HEALTHY}if rank == 1: raise RuntimeError({words!r})\ndist.barrier()"


def test_the_crash_that_made_torchrun_restart_is_reported(start, capsys, labkit_command):
    start(crashing("bad batch")).ended()
    job = start(HEALTHY, restarts=1)
    (finding,) = job.ended().findings
    assert finding.kind == "restart" and "Rank 1 raised RuntimeError: bad batch" in finding.summary
    assert labkit_command("report", job.folder) == 1 and "bad batch" in capsys.readouterr().out
    assert kinds(read_folder(job.folder, 1)) == ["error"]
    with pytest.raises(ValueError, match="no attempt 3.*2 attempts"):
        read_folder(job.folder, 3)

    assert not start(HEALTHY).ended().findings  # a new job is not to blame for the earlier one
    assert labkit_command("report", job.folder) == 0 and "bad batch" in capsys.readouterr().out
    assert labkit_command("report", job.folder, "--attempt", 1) == 1


def test_five_attempts_are_kept_with_the_first_among_them(start):
    for restarts in range(7):
        job = start(crashing(f"crash {restarts}") if restarts in (0, 6) else "", restarts=restarts)
        reading = job.ended()
    assert len(list(job.folder.glob("rank-0.*.ring"))) == 5 and len(list(job.folder.iterdir())) == 2 * 5 * 5
    assert [finding.summary[-7:] for finding in reading.findings] == ["crash 6", "crash 0"]
    assert len(reading.others) == 4


def test_machines_whose_agents_count_restarts_differently_are_one_attempt(start):
    reading = start(HEALTHY, "os.environ['TORCHELASTIC_RESTART_COUNT'] = os.environ['RANK']").ended()
    assert list(reading.record.logs) == [0, 1] and not reading.findings and not reading.others


def test_two_jobs_at_once_in_one_folder_are_kept_apart(start):
    script = f"{INIT}open(str(os.getpid()), 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)\ndist.barrier()"
    jobs = [start(script), start(script)]
    assert eventually(lambda: all((job.folder.parent / str(pid)).exists() for job in jobs for pid in job.pids))
    (jobs[0].folder.parent / "go").touch()
    for job in jobs:
        job.ended()
    readings = [read_folder(jobs[0].folder, number) for number in (1, 2)]
    pids = [[int(log.process.partition("@")[0]) for log in reading.record.logs.values()] for reading in readings]
    assert sorted(pids) == sorted(job.pids for job in jobs)


def test_with_no_room_for_the_record_the_job_runs_and_no_file_is_left(start):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    job = start(HEALTHY + "open(f'trained-{rank}', 'w')", full)
    with pytest.raises(ValueError, match="holds no record"):
        job.ended()
    assert len(list(job.folder.parent.glob("trained-*"))) == 2 and not list(job.folder.iterdir())


def test_a_file_in_place_of_the_folder_is_refused_before_the_script_runs(start, tmp_path):
    (tmp_path / "record").write_text("mine")
    job = start("open('ran', 'w')", "sys.stderr = open('said', 'w', 1)", ranks=1)
    assert eventually(lambda: not alive(job.pids))
    assert "Name a writable folder" in (tmp_path / "said").read_text() and not (tmp_path / "ran").exists()


def test_a_rank_whose_disk_fills_up_is_not_called_dead(start):
    fill = "import resource\nif rank == 1: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\ndist.barrier()"
    (finding,) = start(HEALTHY + fill).ended().findings
    assert finding.kind == "incomplete" and "rank 1   could no longer write" in str(finding)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_rank_that_gets_a_signal_is_the_cause_of_the_lost_connections(start, name):
    before = "signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    line = f"if rank == 1: os.kill(os.getpid(), signal.{name}); time.sleep(600)"
    (finding,) = start(f"{HEALTHY}{line}\ndist.barrier()", before, ranks=3).ended().findings
    assert (finding.kind, finding.summary) == ("crash", f"Rank 1 was stopped by {name}.")
    assert sources(finding)[1] == line


def test_the_ranks_that_torchrun_stops_afterwards_are_no_cause(start):
    job = start(HEALTHY + "open(f'up-{rank}', 'w'); time.sleep(600)", ranks=3)
    assert eventually(lambda: len(list(job.folder.parent.glob("up-*"))) == 3)
    os.kill(job.pids[2], signal.SIGTERM)
    assert eventually(lambda: not alive(job.pids[2:]))
    (dump,) = job.folder.glob("rank-2.*.SIGTERM")
    assert eventually(lambda: time.time() > dump.stat().st_mtime + 0.1)  # torchrun looks ten times a second
    job.kill(signal.SIGTERM)
    assert job.ended().findings[0].summary == "Rank 2 was stopped by SIGTERM."


STOPS_ALONE = f"""{INIT}def agree():
    dist.all_reduce(torch.ones(1))
def main():
    secret, stale = "hunter" + "2", 0
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while stale < 3:
        agree()
        optimizer.zero_grad(); model(torch.ones(2) + rank).sum().backward(); optimizer.step()
        stale = stale + 1 if rank else 0
main()
"""


def check_stacks_values_and_ledger(path):
    result = labkit.load(path)
    finding = result.findings[0]
    assert finding.kind == "deadlock" and "stale = 0" in str(finding) and "stale = 3" in str(finding)
    assert [frame.source for frame in finding.sites[0].stack] == ["main()", "agree()", "dist.all_reduce(torch.ones(1))"]
    assert result.training[["rank", "steps"]].values.tolist() == [[0, 3], [0, 3], [1, 3], [1, 3]]


def test_stacks_values_and_the_ledger_are_recorded_and_no_string_is(start):
    job = start(STOPS_ALONE)
    job.ended()
    check_stacks_values_and_ledger(job.folder)
    assert not any(b"hunter2" in file.read_bytes() for file in job.folder.iterdir())


def test_the_disk_is_bounded_and_the_latest_calls_are_kept(start):
    script = f"""{INIT}for step in range(300):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank and step == 290 else dist.ReduceOp.SUM)"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_ROWS", 0)
        job = start(script, "files._ROWS = 0")
        reading = job.ended()
    assert reading.record.dropped_calls == 2 * (301 - 256) and kinds(reading) == ["mismatch"]
    assert "after 290 matching calls" in reading.findings[0].summary
    assert sum(file.stat().st_size for file in job.folder.iterdir()) < 10e6


@pytest.fixture
def sample(tmp_path):
    """Of three ranks, whose script is no longer at hand: rank 2 made one all_reduce fewer."""
    shutil.unpack_archive(SAMPLE, tmp_path, filter="data")
    return tmp_path / "record"


def test_a_folder_of_the_first_format_is_read(sample):
    (finding,) = read_folder(sample).findings
    assert finding.kind == "deadlock" and "ranks 0 and 1 wait for rank 2" in finding.summary
    assert sources(finding) == dict.fromkeys([0, 1], "dist.all_reduce(torch.ones(4))")


def test_a_folder_of_the_second_format_is_read(tmp_path):
    """Its first attempt got SIGTERM, and its second ran STOPS_ALONE."""
    shutil.unpack_archive(SAMPLE.with_name("folder_format_2.tar.gz"), tmp_path, filter="data")
    check_stacks_values_and_ledger(tmp_path / "record")
    restart = read_folder(tmp_path / "record").findings[-1]
    assert restart.kind == "restart" and restart.summary.endswith("Rank 1 was stopped by SIGTERM.")


@pytest.mark.parametrize("suffix", [".ring", ".state"])
@pytest.mark.parametrize("size", [None, 0, 10, 300])
def test_a_missing_or_cut_file_is_named_and_the_rest_is_read(sample, suffix, size):
    file = sample / f"rank-1{suffix}"
    file.unlink() if size is None else file.write_bytes(file.read_bytes()[:size])
    reading = read_folder(sample)
    assert kinds(reading) == ["deadlock", "incomplete"] and "for rank 2" in reading.findings[0].summary
    assert "rank 1" in reading.findings[1].summary


def test_other_folders_are_refused_by_name(sample, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        read_folder(tmp_path / "absent")
    with pytest.raises(ValueError, match="holds no record"):
        read_folder(tmp_path)
    (sample / "rank-0.state").write_bytes(msgspec.msgpack.encode({"version": 3}))
    with pytest.raises(ValueError, match="format 3.*Upgrade"):
        read_folder(sample)


def test_on_gpus_the_first_call_without_a_partner_is_named(tmp_path, monkeypatch):
    """The host runs ahead there, and its calls seem to end at once."""
    monkeypatch.setattr(folder, "_LISTEN", 0)
    generate(tmp_path, ranks=3, calls=90, absent=1, behind=50, device="cuda")
    (finding,) = read_folder(tmp_path).findings
    assert finding.summary.startswith("Deadlock after 40 matching calls: ranks 0 and 2 wait for rank 1")


def test_a_thousand_ranks_that_agree_share_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_LISTEN", 0)
    generate(tmp_path, ranks=1024, calls=5, absent=700)
    (finding,) = read_folder(tmp_path).findings
    assert finding.summary.startswith(
        "Deadlock after 4 matching calls: ranks 0 to 699 and 701 to 1023 wait for rank 700"
    )
    assert len(finding.sites) == 1023 and len(str(finding).splitlines()) == 4


def test_a_folder_that_has_lost_every_ring(sample, capsys, labkit_command):
    for ring in sample.glob("*.ring"):
        ring.unlink()
    labkit_command("report", sample)
    assert "no record is left" in capsys.readouterr().out and labkit.load(sample).timeline().axes
