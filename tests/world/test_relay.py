import ctypes
import os
import sys

import torch.distributed as dist
from helpers import healthy, outcome, ship_by_value

from labkit.world.relay import Relay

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
