"""Scripts that start their own workers, under `labkit run --ranks 1`. Most fork, since a spawn takes seconds."""

import json
import textwrap
from types import SimpleNamespace

import pytest
import torch
from helpers import PATIENCE, alive, eventually

from labkit.cli import main

HEAD = """\
import glob, os, signal, subprocess, sys, tempfile, time
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

def join(rank, size=2, port=29501):
    dist.init_process_group("gloo", f"tcp://localhost:{port}", rank=rank, world_size=size)
    # A worker that exits now may cut off one that is still connecting. Wait for it, without adding a call.
    tempfile.mkdtemp(prefix=f"joined-{port}-{size}-", dir=".")
    while len(glob.glob(f"joined-{port}-{size}-*")) % size:
        time.sleep(0.001)

def launch(work, *args, count=2, method="fork"):
    mp.start_processes(work, args, count, start_method=method)

def start(work, *args, **options):
    process = mp.Process(target=work, args=args, **options)
    process.start()
    return process
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(source, *flags):
        (tmp_path / "job.py").write_text(HEAD + textwrap.dedent(source))
        status = main(["run", "--ranks", "1", "--timeout", str(PATIENCE), "--json", "found.json", *flags, "job.py"])
        out, err = capsys.readouterr()
        findings = json.loads((tmp_path / "found.json").read_text())["findings"]
        sources = {site["rank"]: site["source"] for finding in findings for site in finding["sites"]}
        kinds = [finding["kind"] for finding in findings]
        return SimpleNamespace(status=status, lines=sorted(out.splitlines()), err=err, kinds=kinds, sources=sources)

    return run


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_are_the_ranks(run, method):
    ran = run(f"""
        import psutil
        def work(rank):
            join(rank)
            links = psutil.Process().net_connections()
            print({{link.laddr.ip for link in links if link.status == "LISTEN"}}, os.environ.get("WORLD_SIZE"))
            dist.barrier()
            dist.all_reduce(torch.ones(1 + rank))
        if __name__ == "__main__":
            launch(work, method="{method}")
    """)
    assert (ran.status, ran.kinds) == (1, ["mismatch"]), ran.err
    assert ran.sources == dict.fromkeys([0, 1], "dist.all_reduce(torch.ones(1 + rank))")
    assert ran.lines == ["[rank 0] {'127.0.0.1'} None", "[rank 1] {'127.0.0.1'} None"]


def test_a_spawned_worker_with_no_line_of_the_users_is_at_its_packages(run, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "fit.py").write_text(HEAD + "def work(rank):\n    join(rank)\n    dist.all_reduce(torch.ones(rank))")
    ran = run("""
        sys.path.append(os.path.abspath("site-packages"))
        import fit
        if __name__ == "__main__":
            launch(fit.work, method="spawn")
    """)
    assert ran.sources == dict.fromkeys([0, 1], "dist.all_reduce(torch.ones(rank))"), ran.err


def test_a_command_is_followed_and_the_parent_may_be_a_rank(run):
    ran = run("""
        rank = len(sys.argv) - 1
        if rank == 0:
            subprocess.Popen([sys.executable, __file__, "again"])
        join(rank)
        print("joined as", rank)
        if rank:
            dist.barrier()
    """)
    assert (ran.kinds, ran.sources) == (["deadlock"], {1: "dist.barrier()"}), ran.err
    assert ran.lines == ["[rank 0] joined as 0", "[rank 1] joined as 1"]


def test_a_worker_has_the_rank_that_it_takes(run):
    ran = run("""
        def work(number):
            join(number, 3)
            print(number)
            dist.all_reduce(torch.ones(1))
        workers = [start(work, number) for number in (2, 0)]
        work(1)
    """)
    assert (ran.status, ran.lines) == (0, [f"[rank {rank}] {rank}" for rank in range(3)]), ran.err
    assert "3 ranks" in ran.err and "3 all_reduce" in ran.err


def test_rounds_are_not_compared_with_each_other_and_none_is_forgotten(run):
    ran = run("""
        def work(rank, size):
            join(rank, size)
            dist.all_reduce(torch.ones(4)[:: 2 if size == 3 else 1])
        logger = start(signal.pause, daemon=True)
        for size in (2, 3, 2):
            launch(work, size, count=size)
    """)
    assert (ran.status, ran.kinds) == (0, ["strided"]), ran.err
    assert "7 all_reduce" in ran.err


def test_two_groups_at_once(run):
    ran = run("""
        def work(rank, port):
            join(rank, port=port)
            dist.all_reduce(total := torch.ones(port % 10))
            print(total.tolist())
        for worker in [start(work, rank, port) for port in (3001, 3002) for rank in (0, 1)]:
            worker.join()
    """)
    assert (ran.status, ran.kinds) == (0, []), ran.err
    assert sorted(line.partition("] ")[2] for line in ran.lines) == ["[2.0, 2.0]"] * 2 + ["[2.0]"] * 2


def test_a_pool_is_followed_but_no_loader_or_manager(run):
    ran = run("""
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): return print("loading") or 0
        with mp.Manager() as manager:
            list(torch.utils.data.DataLoader(Rows(), num_workers=1))
        with mp.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
    """)
    assert (ran.status, ran.lines) == (0, ["[parent] [1, 2]", "[parent] loading"]), ran.err


@pytest.mark.parametrize(
    "parent, kinds",
    [
        ("launch(work)", ["error"]),
        ("for worker in [start(work, rank) for rank in (0, 1)]: worker.join()", ["error"]),
        ("try: launch(work)\nexcept Exception: launch(join)", []),
        ("worker = start(work, 1); worker.join(); print(worker.exitcode)", []),
        ("results = mp.Queue(); start(work, 1); results.get()", ["error"]),
    ],
)
def test_a_workers_error_is_its_own_unless_the_parent_handles_it(run, parent, kinds):
    joins = "launch" in parent or "for" in parent
    ran = run(f"def work(rank):\n    {'join(rank)' if joins else ''}\n    1 / (1 - rank)\n    dist.barrier()\n{parent}")
    assert (ran.status, ran.kinds) == (len(kinds), kinds), ran.err
    assert ran.sources == ({1: "1 / (1 - rank)"} if kinds else {})


def test_the_parents_own_error_after_one_that_it_handled(run):
    ran = run("try: launch(lambda rank: 1 / 0)\nexcept Exception: pass\nint('x')")
    assert ran.sources == {-1: "int('x')"} and "The parent raised ValueError" in ran.err


def test_a_worker_that_crashes(run):
    ran = run("""
        import ctypes
        def work(rank):
            join(rank)
            dist.barrier() if rank else ctypes.string_at(0)
        launch(work)
    """)
    assert ran.kinds == ["crash"] and "Rank 0 was killed by SIGSEGV" in ran.err and "string_at" in ran.sources[0]


@pytest.mark.parametrize(
    "body, words",
    [
        ("join(rank); rank and dist.barrier()", "rank 1 waits for rank 0, which finished"),
        ("join(rank); dist.recv(torch.ones(1), 1 - rank)", "wait for each other"),
        ("join(rank, 3)", "rank 2, which will never come"),
        ("join(0)", "all join the group as rank 0"),
        ("join(rank, port=3000 + rank)", "port 3001, as rank 1"),
    ],
)
def test_deadlocks_among_workers_and_their_clean_up(run, body, words):
    ran = run(f"def work(rank):\n    print(os.getpid())\n    {body}\nlaunch(work)")
    assert ran.kinds == ["deadlock"] and words in ran.err and len(ran.lines) == 2, ran.err
    assert eventually(lambda: not alive(int(line.split()[-1]) for line in ran.lines))


def test_a_rank_that_is_started_late_is_waited_for(run):
    ran = run("first = start(join, 0); time.sleep(1.5); start(join, 1)")
    assert (ran.status, ran.kinds) == (0, []), ran.err


def test_a_worker_that_is_cut_off_is_not_blamed_for_gloos_error(run):
    ran = run("""
        def work(rank):
            join(rank)
            if rank:
                os._exit(3)
            try:
                dist.recv(torch.ones(1), 1)
            except RuntimeError as error:
                print(str(error).splitlines()[0])
                raise
        for worker in [start(work, rank) for rank in (0, 1)]:
            worker.join()
    """)
    assert "gloo/transport" in ran.lines[0], ran.lines
    assert ran.kinds == ["crash"] and "Rank 1 ended with status 3" in ran.err, ran.err


def test_the_parents_output_is_its_own_from_the_first_line(run):
    ran = run("print('before')\nlaunch(print, count=1)\nprint('after')")
    assert ran.lines == ["[parent] after", "[parent] before", "[rank 0] 0"], ran.err


def test_a_worker_that_is_ended_before_it_can_attach(run):
    ran = run("""
        if __name__ == "__main__":
            worker = mp.get_context("spawn").Process(target=signal.pause)
            worker.start()
            worker.kill()
            worker.join()
    """)
    assert (ran.status, ran.kinds) == (0, []), ran.err


@pytest.mark.skipif(torch.get_num_threads() == 1, reason="needs a second core")
def test_a_script_that_runs_alone_keeps_its_threads_and_so_its_hang_after_a_fork(run, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    ran = run("""
        def work(*rank):
            torch.ones(10**6).exp()
        print(torch.get_num_threads(), "OMP_NUM_THREADS" in os.environ)
        work()
        if "libgomp" in open("/proc/self/maps").read():
            launch(work, count=1)
        else:
            print("this OpenMP survives a fork")
    """)
    assert ran.lines[0] == f"[parent] {torch.get_num_threads()} False"
    if len(ran.lines) == 1:
        assert ran.kinds == ["deadlock"] and ran.sources[0] == "torch.ones(10**6).exp()" and "OpenMP" in ran.err


def test_a_worker_that_is_slow_to_exit_will_still_free_its_parent(run):
    ran = run("""
        leave = os._exit
        os._exit = lambda status: time.sleep(3) or leave(status)
        launch(join)
    """)
    assert (ran.status, ran.kinds) == (0, []), ran.err


def test_ending_one_worker_does_not_make_a_failure_of_its_peer(run):
    ran = run("""
        def work(rank, ready):
            join(rank)
            ready.wait()
            dist.barrier() if rank else signal.pause()
        ready = mp.Barrier(3)
        workers = [start(work, rank, ready) for rank in (0, 1)]
        ready.wait()
        workers[0].terminate()
    """)
    assert (ran.status, ran.kinds) == (0, []), ran.err


def test_joining_before_reading_the_queue(run):
    ran = run("def work(rank, results):\n    results.put(bytes(10**6))\nlaunch(work, mp.Queue())")
    assert ran.kinds == ["deadlock"] and ran.sources[0] == "results.put(bytes(10**6))", ran.err


def test_a_worker_that_the_parent_ends_has_not_failed_and_keeps_its_findings(run):
    ran = run("""
        def work(rank, ready):
            join(rank)
            dist.all_reduce(torch.ones(4)[::2])
            ready.wait()
            signal.pause()
        ready = mp.Barrier(3)
        workers = [start(work, rank, ready, daemon=True) for rank in (0, 1)]
        ready.wait()
        workers[0].kill()
    """)
    assert (ran.status, ran.kinds, set(ran.sources)) == (0, ["strided"], {0, 1}), ran.err


def test_an_item_that_is_dropped_as_its_worker_ends(run):
    ran = run("""
        class Unpicklable:
            def __reduce__(self):
                while not multiprocessing.util.is_exiting():
                    time.sleep(0.001)
                raise TypeError("not this")
        import multiprocessing.util
        results = mp.Queue()
        start(lambda: results.put(Unpicklable()))
        results.get()
    """)
    assert ran.kinds == ["deadlock"] and "feeder thread raised TypeError: not this" in ran.err


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_parents_model_that_is_gone_by_the_end(run, is_shared):
    ran = run(f"""
        def work(rank, model):
            model(torch.ones(2)).sum().backward()
            model.bias.data -= model.bias.grad
        def main():
            model = torch.nn.Linear(2, 1)
            model.weight.requires_grad_(False)
            start(work, 0, model.share_memory() if {is_shared} else model).join()
        main()
    """)
    assert ("private copies of bias" in ran.err) != is_shared and "never reach" not in ran.err


def test_a_worker_that_got_a_harmless_signal_can_still_fail(run):
    ran = run("""
        if sys.argv[1:]:
            input()
            join(0, size=1)
            raise ValueError("the worker's own")
        worker = subprocess.Popen([sys.executable, "job.py", "work"], stdin=subprocess.PIPE)
        worker.send_signal(signal.SIGCONT)
        worker.communicate(b"go")
    """)
    assert (ran.status, ran.kinds) == (1, ["error"]), ran.err


def test_such_a_script_on_several_ranks_is_told_so_once(run):
    ran = run("launch(join, 2, 29501 + int(os.environ['RANK']))", "--ranks", "2")
    assert ran.status == 0 and ran.err.count("Use --ranks 1") == 1


def test_a_helper_process_of_a_rank_is_no_such_thing(run):
    ran = run("start(int).join(); dist.init_process_group('gloo'); start(int)", "--ranks", "2")
    assert ran.status == 0 and "--ranks 1" not in ran.err
