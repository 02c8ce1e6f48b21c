import contextlib
import ctypes
import functools
import io
import os
import sys
import tracemalloc

import pytest
import torch.distributed as dist
from helpers import healthy, outcome, ship_by_value

from labkit.common.words import PARENT
from labkit.world.relay import Relay, send

ship_by_value(__name__)


def test_lines_arrive_whole_and_labelled(capsys):
    def main():
        for piece in ("one ", "line é", "\nunfinished"):
            print(piece, end="", flush=True)
            dist.barrier()
        os.write(2, b"from C\n")

    healthy(main)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[rank {n}] {line}" for n in (0, 1) for line in ("one line é", "unfinished")]
    assert sorted(err.splitlines()) == ["[rank 0] from C", "[rank 1] from C"]


def test_buffered_output_of_c_code_is_flushed(capsys):
    healthy(lambda: ctypes.CDLL(None).printf(b"buffered\n"), ranks=1)
    assert capsys.readouterr().out == "[rank 0] buffered\n"


def test_last_words_before_a_death_are_shown(capsys):
    outcome(lambda: (print("last words"), os._exit(1)), ranks=1)
    assert capsys.readouterr().out == "[rank 0] last words\n"


def test_a_flood_is_cut_and_its_end_is_kept(capsys):
    def main():
        sys.stdout.write("".join(f"{number}\n" for number in range(300_000)))

    healthy(main, ranks=1)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 10_000 and lines[0] == "[rank 0] 0" and lines[-1] == "[rank 0] 299999"
    left_out = [int(line.split()[1].replace(",", "")) for line in lines if "left out" in line]
    assert len(lines) - len(left_out) + sum(left_out) == 300_000


def test_split_characters_progress_bars_and_endless_lines(capsys):
    relay = Relay()
    for data in (b"caf\xc3", b"\xa9 \xff\r\n", b"10%\r50%", b"\r100%\n", *[b"x" * 60_000] * 20):
        relay.feed(0, "stdout", data)
    relay.finish()
    accented, bar, endless = capsys.readouterr().out.splitlines()
    assert (accented, bar) == ("[rank 0] café \ufffd", "[rank 0] 100%")
    assert len(endless) < 11_000 and endless.endswith("cut short]")


def test_a_long_line_is_not_copied_for_each_piece_that_arrives(capsys):
    relay, piece = Relay(limited=False), b"x" * 50_000
    for _ in range(100):
        relay.feed(0, "stdout", piece)
    tracemalloc.start()
    relay.feed(0, "stdout", piece)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    relay.finish()
    assert peak < 5 * len(piece) and capsys.readouterr().out == f"[rank 0] {'x' * 101 * len(piece)}\n"


def test_a_missing_closed_or_ascii_stdout(monkeypatch):
    only_ascii, closed = io.TextIOWrapper(io.BytesIO(), "ascii"), io.StringIO()
    closed.close()
    for stream in (None, closed, only_ascii):
        monkeypatch.setattr(sys, "stdout", stream)
        assert healthy(lambda: print("loss \u2193") or 42, ranks=1) == [42]
    assert only_ascii.buffer.getvalue() == b"[rank 0] loss \\u2193\n"


@pytest.fixture
def unread_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        yield pipe


def test_a_function_runs_to_its_end_when_nothing_reads_its_output(unread_pipe):
    with contextlib.redirect_stdout(unread_pipe):
        assert healthy(lambda: [print("x" * 100) for _ in range(5000)] and 42) == [42, 42]


def test_a_command_ends_when_nothing_reads_its_output(unread_pipe):
    with contextlib.redirect_stdout(unread_pipe), pytest.raises(SystemExit, match="141"):
        Relay(limited=False).feed(0, "stdout", b"line\n")


class Terminal(io.StringIO):
    isatty = staticmethod(lambda: True)

    def screen(self):
        lines = []
        for line in self.getvalue().split("\n"):
            lines.append(functools.reduce(lambda old, new: new + old[len(new) :], line.split("\r")).rstrip())
        return lines


def test_progress_bars_share_a_line_of_the_terminal_until_each_ends(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    relay = Relay()
    relay.feed(1, "stderr", b"\r10%")
    relay.feed(0, "stderr", b"20%\r")
    assert terminal.screen() == ["[rank 0] 20%  [rank 1] 10%"]
    relay.feed(1, "stderr", b"\rdone\n")
    assert terminal.screen() == ["[rank 1] done", "[rank 0] 20%"]
    relay.finish()
    assert terminal.screen() == ["[rank 1] done", "[rank 0] 20%", ""]


def test_a_message_leaves_the_line_around_it_whole_and_other_text_stays_text(capsys):
    def main():
        print("before", end=" ", flush=True)
        send("display", {"data": {"text/plain": "x" * 200_000}, "metadata": {}})
        print('after \ufdd0["log", 1]')

    healthy(main, ranks=1)
    assert capsys.readouterr().out == f'[rank 0] {"x" * 200_000}\n[rank 0] before after \ufdd0["log", 1]\n'


@pytest.mark.parametrize("leave", [False, True])
def test_nested_bars_update_in_place_and_every_print_arrives(monkeypatch, leave):
    def main():
        from tqdm import tqdm

        for epoch in tqdm(range(3), desc="outer", mininterval=0):
            for _ in tqdm(range(500), desc="inner", leave=leave, mininterval=0, miniters=1):
                pass
            print("epoch", epoch)

    terminal = Terminal()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    healthy(main)
    for label in ("[rank 0] ", "[rank 1] "):
        own = [line.removeprefix(label)[:11] for line in terminal.screen() if line.startswith(label)]
        assert sorted(own) == ["epoch 0", "epoch 1", "epoch 2", *["inner: 100%"] * 3 * leave, "outer: 100%"]


def test_an_inner_bar_is_drawn_beside_its_outer_one(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    relay = Relay()
    relay.feed(0, "stderr", '\router\ufdd0["move", 1]\n\rinner\ufdd0["move", -1]\n'.encode())
    relay.feed(0, "stderr", b"\rlater")
    assert terminal.screen() == ["[rank 0] later  [rank 0] inner"]


def test_a_flood_of_finished_bars_cuts_no_print(capsys):
    relay = Relay()
    for step in range(50):
        relay.feed(0, "stderr", b"\r0%\r100%\n" * 200)
        relay.feed(0, "stdout", b"step %d\n" % step)
    relay.finish()
    out, err = capsys.readouterr()
    assert out.count("step") == 50 and err.count("100%") < 5000


def test_a_prompt_shows_without_its_line_break_and_the_parent_is_named(capsys):
    relay = Relay()
    relay.feed(PARENT, "stdout", b"starting\n")
    relay.feed(1, "stdout", 'lr\ufdd0["prompt", "? "]\n'.encode())
    assert capsys.readouterr().out == "[parent] starting\n[rank 1] lr? "
