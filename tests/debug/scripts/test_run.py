"""`labkit run`, in place of torchrun."""

import ast
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from helpers import eventually

from labkit.cli import main

SCRIPT = """\
import os, sys
import torch
import torch.distributed as dist

def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    {body}
    dist.destroy_process_group()

if __name__ == "__main__":
    {start}
"""


@pytest.fixture
def labkit_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def run(body, *arguments, options=(), start="main()"):
        (tmp_path / "train.py").write_text(SCRIPT.format(body=body, start=start))
        return main(["run", *options, "train.py", *arguments]), *capsys.readouterr()

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def keyboard(tmp_path):
    stdin = os.dup(0)

    def type_in(text):
        (tmp_path / "typed").write_text(text)
        with (tmp_path / "typed").open() as file:
            os.dup2(file.fileno(), 0)

    yield type_in
    os.dup2(stdin, 0)
    os.close(stdin)


def test_each_rank_has_its_own_hash_seed_unless_one_is_set(labkit_run, monkeypatch):
    def hashes():
        return {line.split()[-1] for line in labkit_run("print(hash('word'))")[1].splitlines()}

    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert len(hashes()) == 1
    monkeypatch.delenv("PYTHONHASHSEED")
    assert len(hashes()) == 2


def test_ranks_take_turns_at_a_breakpoint(labkit_run, keyboard):
    keyboard("p secret\np -secret\nc\n" * 2)
    status, out, _ = labkit_run("secret = 41 + rank; dist.barrier(); breakpoint()\n    dist.barrier()")
    turns = [int(rank) for rank in re.findall(r"\[rank (\d)\] \(Pdb\) ", out)]
    assert status == 0 and turns in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]), out
    assert all(f"[rank {rank}] {sign}{41 + rank}\n" in out for rank in (0, 1) for sign in ("", "-")), out


def test_a_script_sees_what_torchrun_would_give_it(labkit_run, tmp_path):
    (tmp_path / "sibling.py").write_text("NAME = 'sibling'")
    body = "import sibling; print((sys.argv, sibling.NAME, dict(os.environ)))"
    status, out, _ = labkit_run(body, "--ranks", "9", "a b", options=["--ranks", "3"])
    assert status == 0 and len(out.splitlines()) == 3
    for rank, line in enumerate(sorted(out.splitlines())):
        argv, name, environ = ast.literal_eval(line.removeprefix(f"[rank {rank}] "))
        assert (argv, name) == (["train.py", "--ranks", "9", "a b"], "sibling")
        assert [environ[key] for key in ("RANK", "LOCAL_RANK", "ROLE_RANK")] == [str(rank)] * 3
        assert (environ["WORLD_SIZE"], environ["LOCAL_WORLD_SIZE"], environ["MASTER_ADDR"]) == ("3", "3", "127.0.0.1")
        assert environ["MASTER_PORT"].isdigit() and "TORCHELASTIC_RUN_ID" in environ


@pytest.mark.parametrize(
    "body, start, kind",
    [
        ("dist.all_reduce(torch.ones(1 + rank))", "main()", "mismatch"),
        ("rank or dist.barrier()", "main()", "deadlock"),
        ("rank or dist.barrier()", "sys.exit(main())", "deadlock"),
        ("dist.barrier() if rank else sys.exit(3)", "main()", "error"),
        ("1 / rank", "main()", "error"),
    ],
)
def test_a_failure_is_diagnosed_with_a_non_zero_status(labkit_run, body, start, kind):
    status, _, err = labkit_run(body, start=start)
    assert status == 1 and f"labkit: {kind}:" in err and f"train.py, line 8   {body}" in err


def test_a_warning_leaves_the_status_at_zero(labkit_run):
    status, _, err = labkit_run("dist.all_reduce(torch.ones(4)[::2])", start="sys.exit(main())")
    assert status == 0 and "warning: strided" in err


def test_exit_handlers_run_and_no_output_is_cut(labkit_run):
    status, out, _ = labkit_run("import atexit; atexit.register(print, 'line\\n' * 5000, end='')")
    assert status == 0 and len(out.splitlines()) == 10_000


def test_a_script_may_choose_its_own_start_method(labkit_run):
    assert labkit_run("torch.multiprocessing.set_start_method('spawn')")[0] == 0


def test_a_syntax_error_is_shown(labkit_run):
    status, _, err = labkit_run("if rank")
    assert status == 1 and "SyntaxError" in err and "if rank" in err


def test_bad_input(labkit_run, capsys):
    assert labkit_run("pass", options=["--ranks", "0"])[0] == 2
    assert main(["run", "absent.py"]) == 2 and "no script at absent.py" in capsys.readouterr().err


def test_every_variable_that_torchruns_agent_sets(labkit_run, monkeypatch):
    agent = Path(torch.__file__).parent / "distributed/elastic/agent/server/local_elastic_agent.py"
    names = re.findall(r'"(\w+)":', re.search(r"worker_env = {(.*?)}", agent.read_text(), re.DOTALL)[1])
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    body = f"print([name for name in {names} if name not in os.environ], torch.get_num_threads())"
    flags = ["--standalone", "--nnodes", "1", "--nproc_per_node=1", "--master_port", "1234"]
    assert len(names) > 10 and labkit_run(body, options=flags)[:2] == (0, "[rank 0] [] 2\n")


def test_every_flag_of_torchruns_is_taken_or_refused_by_name():
    from torch.distributed.run import get_args_parser

    from labkit.cli import _parser

    for action in get_args_parser()._actions:
        value = [] if action.nargs == 0 else ["spawn" if action.dest == "start_method" else "1"]
        for flag in set(action.option_strings) - {"-h", "--help"}:
            assert _parser().parse_args(["run", flag, *value, "train.py", "--n"]).arguments == ["--n"]


@pytest.mark.parametrize("flags", ["--nnodes 2", "--max-restarts 3", "--no-python", "--rdzv-endpoint node7:29400"])
def test_a_flag_that_cannot_apply(labkit_run, flags):
    status, _, err = labkit_run("pass", options=flags.split())
    assert status == 2 and f"{flags} cannot apply" in err


def test_strict_and_ignore(labkit_run):
    body = "dist.all_reduce(torch.ones(4)[::2])"
    assert labkit_run(body, options=["--strict"])[0] == 1
    assert labkit_run(body, options=["--strict", "--ignore", "strided"])[0] == 0


def test_a_module_with_stdin_and_a_neighbour_that_hides_one_of_pythons(labkit_run, tmp_path, capsys, keyboard):
    (tmp_path / "profile.py").write_text("OWN = 'own'")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text("import profile; print(input(), profile.OWN, __package__)")
    keyboard("hello\n")
    assert main(["run", "--ranks", "1", "-m", "app"]) == 0
    assert capsys.readouterr().out == "[parent] hello own app\n"


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_ranks_even_one_that_is_in_a_call(labkit_run, tmp_path, signum):
    start = f"""import signal
    signal.signal({int(signal.SIGTERM)}, lambda *_: sys.exit("SIGTERM"))
    try: main()
    except BaseException as error: open("saved" + os.environ["RANK"], "w").write(repr(error))"""

    def send():
        if eventually(lambda: len(list(tmp_path.glob("up?"))) == 2):
            os.kill(os.getpid(), signum)

    threading.Thread(target=send).start()
    status, _, err = labkit_run("open(f'up{rank}', 'w'); dist.barrier() if rank else signal.pause()", start=start)
    assert status == 128 + signum and "train.py, line 8" in err
    expected = "SystemExit('SIGTERM')" if signum == signal.SIGTERM else "KeyboardInterrupt()"
    assert [(tmp_path / f"saved{rank}").read_text() for rank in (0, 1)] == [expected] * 2


def test_a_handler_that_only_takes_note_does_not_hold_up_the_report(labkit_run):
    start = "import signal; signal.signal(signal.SIGTERM, lambda *_: None); main()"
    flags = ["--shutdown-timeout", "inf"]
    assert labkit_run("dist.all_reduce(torch.ones(1 + rank))", options=flags, start=start)[0] == 1


def test_the_run_ends_when_nobody_reads_its_output(labkit_run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as unread, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", unread)
        assert labkit_run("while True: print('step')")[0] == 128 + signal.SIGPIPE


def test_python_m_labkit_on_a_script_with_no_main_guard_that_calls_labkit_run(tmp_path):
    script = "import labkit, torch\nscale = 3\nprint(labkit.run(lambda: scale * torch.distributed.get_rank()).values)\n"
    (tmp_path / "bare.py").write_text(script + "raise SystemExit(4)")
    command = [sys.executable, "-m", "labkit", "run", "--ranks", "1", "bare.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert done.stdout == "[parent] [0, 3]\n"
    assert done.returncode == 1 and "SystemExit(4)" in done.stderr
