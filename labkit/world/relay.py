"""Print the ranks' output in whole lines, labelled by rank, and never so much that a browser chokes."""

import codecs
import collections
import sys
import time

from labkit.watch.sites import relabel

_LONGEST_LINE = 10_000
_LINE_COST = 100  # in characters: a browser pays for each line as well as for its text
_BURST, _PER_SECOND = 250_000, 2_000


class Relay:
    def __init__(self, limited: bool = True) -> None:
        self.last_errors: dict[int, collections.deque[str]] = collections.defaultdict(
            lambda: collections.deque(maxlen=8)
        )
        self._limited = limited
        self._allowance, self._refilled = float(_BURST), time.monotonic()
        self._decoders: dict[tuple[int, str], codecs.IncrementalDecoder] = {}
        self._partial: dict[tuple[int, str], str] = {}
        self._left_out = 0
        self._latest: collections.deque[tuple[int, str, str]] = collections.deque(maxlen=10)

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        key = rank, stream
        decoder = self._decoders.setdefault(key, codecs.getincrementaldecoder("utf-8")("replace"))
        *lines, rest = (self._partial.get(key, "") + decoder.decode(data)).split("\n")
        rest = rest[rest.rfind("\r", 0, -1) + 1 :]  # a progress bar redraws its line
        self._partial[key] = rest[: _LONGEST_LINE + 1] if self._limited else rest
        self._print(rank, stream, lines)

    def finish(self) -> None:
        for (rank, stream), rest in self._partial.items():
            self._print(rank, stream, [rest] if rest.strip() else [])
        self._partial.clear()
        self._catch_up()

    def _print(self, rank: int, stream: str, lines: list[str]) -> None:
        if stream == "stderr":
            self.last_errors[rank].extend(line[:500] for line in lines[-8:])
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._refilled) * _PER_SECOND)
        self._refilled = now
        if self._left_out and self._allowance > 5 * _PER_SECOND:
            self._catch_up()
        shown = 0
        while shown < len(lines) and not (self._limited and (self._allowance <= 0 or self._left_out)):
            self._allowance -= _LINE_COST + min(len(lines[shown]), _LONGEST_LINE)
            shown += 1
        self._write(rank, stream, lines[:shown])
        self._left_out += len(lines) - shown
        self._latest.extend((rank, stream, line[:500]) for line in lines[shown:][-10:])

    def _catch_up(self) -> None:
        if skipped := self._left_out - len(self._latest):
            print(f"[labkit: {skipped:,} lines left out. Write to a file to keep them all.]", flush=True)
        for rank, stream, line in self._latest:
            self._write(rank, stream, [line])
            self._allowance -= _LINE_COST + len(line)
        self._latest.clear()
        self._left_out = 0

    def _write(self, rank: int, stream: str, lines: list[str]) -> None:
        if lines:
            # Not flushed in a notebook, which sends its output five times a second by itself.
            file = getattr(sys, stream)
            file.write("".join(f"[rank {rank}] {self._tidy(line, stream)}\n" for line in lines))
            if not hasattr(file, "flush_interval"):
                file.flush()

    def _tidy(self, line: str, stream: str) -> str:
        line = line.rstrip("\r").rpartition("\r")[2]
        if self._limited and len(line) > _LONGEST_LINE:
            line = line[:_LONGEST_LINE] + " [labkit: line cut short]"
        return relabel(line) if stream == "stderr" else line
