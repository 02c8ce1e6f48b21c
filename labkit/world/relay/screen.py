"""Write the ranks' lines to the caller's own streams, with their unfinished progress bars below them."""

import collections
import contextlib
import os
import shutil
import signal
import sys
import time
from typing import Any

from labkit.common.frames import relabel
from labkit.common.words import PARENT
from labkit.world.relay.lines import LONGEST_LINE, last_drawn

# A Limit counts in characters.
_LINE_COST = 100  # a browser pays for each line as well as for its text
_BURST = 250_000
_PER_SECOND = 2_000
_KEPT_LINES = 10


def _label(rank: int) -> str:
    return "[parent]" if rank == PARENT else f"[rank {rank}]"


def _is_notebook(stream: str) -> bool:
    return hasattr(getattr(sys, stream), "flush_interval")


def _can_redraw(stream: str) -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return _is_notebook(stream) or getattr(sys, stream).isatty()
    return False


class Screen:
    def __init__(self, limited: bool) -> None:
        self.limited = limited
        self.bars: dict[tuple[int, str], list[str]] = {}  # by rank and stream
        self._drawn = ""  # the line of bars that can be seen
        self._stream = ""  # where it goes

    def print(self, pipe: tuple[int, str], lines: list[str]) -> None:
        rank, stream = pipe
        self.erase_bars(before=stream)
        self.write(stream, "".join(f"{_label(rank)} {self._tidy(line, stream)}\n" for line in lines))
        if _can_redraw(stream):
            self._stream = stream  # a notebook can redraw only the stream that was written last
        self.draw_bars()

    def prompt(self, rank: int, text: str) -> None:
        self.erase_bars()
        self.bars.clear()
        self.write("stdout", f"{_label(rank)} {text}")

    def draw_bars(self) -> bool:
        """All on one line, as only the last can be redrawn. A file gets none. Returns whether anything changed."""
        labelled = []
        for (rank, stream), bars in sorted(self.bars.items()):
            if bars and _can_redraw(stream):
                labelled += [f"{_label(rank)} {bar}" for bar in bars]
                self._stream = self._stream or stream
        room = 200
        if labelled and not _is_notebook(self._stream):
            room = max(shutil.get_terminal_size().columns // len(labelled) - 2, 1)
        text = "  ".join(bar[:room] for bar in labelled).ljust(len(self._drawn))
        if text == self._drawn:
            return False
        self._drawn = text
        self.write(self._stream, f"\r{text}")
        return True

    def erase_bars(self, before: str = "") -> None:
        """`before` is the stream that will be written next."""
        if self._drawn:
            self.write(self._stream, f"\r{' ' * len(self._drawn)}\r")
            self._drawn = ""
            if before != self._stream:
                getattr(sys, self._stream).flush()

    def write(self, stream: str, text: str) -> None:
        file = getattr(sys, stream)
        if file is None or getattr(file, "closed", False):
            return
        encoding = getattr(file, "encoding", None) or "utf-8"
        try:
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            if not _is_notebook(stream):  # a notebook sends its output five times a second by itself
                file.flush()
        except BrokenPipeError:  # as after `| head`
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), file.fileno())
            if not self.limited and stream == "stdout":  # `labkit run` ends as any command does
                raise SystemExit(128 + signal.SIGPIPE) from None

    def _tidy(self, line: str, stream: str) -> str:
        line = last_drawn(line)
        if self.limited and len(line) > LONGEST_LINE:
            line = line[:LONGEST_LINE] + " [labkit: line cut short]"
        return relabel(line) if stream == "stderr" else line


class Limit:
    """Lets a burst of lines through and then a trickle. Of those that it leaves out, it keeps the last few."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self.start_afresh()

    def start_afresh(self) -> None:
        self._allowance = float(_BURST)
        self._refilled = time.monotonic()
        self._left_out = 0
        self._latest: collections.deque = collections.deque(maxlen=_KEPT_LINES)

    def print(self, pipe: tuple[int, str], lines: list[str]) -> None:
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._refilled) * _PER_SECOND)
        self._refilled = now
        if self._allowance > 5 * _PER_SECOND:
            self.catch_up()
        shown = 0 if self._screen.limited else len(lines)
        while shown < len(lines) and self._allowance > 0 and not self._left_out:
            self._allowance -= _LINE_COST + min(len(lines[shown]), LONGEST_LINE)
            shown += 1
        if shown:
            self._screen.print(pipe, lines[:shown])
        self._left_out += len(lines) - shown
        self._latest.extend((pipe, last_drawn(line)[:500]) for line in lines[shown:][-_KEPT_LINES:])

    def catch_up(self) -> None:
        skipped = self._left_out - len(self._latest)
        if skipped:
            self._screen.erase_bars()
            self._screen.write("stdout", f"[labkit: {skipped:,} lines left out. Write to a file to keep them all.]\n")
        for pipe, line in self._latest:
            self._screen.print(pipe, [line])
            self._allowance -= _LINE_COST + len(line)
        self._latest.clear()
        self._left_out = 0


def show(rank: int, data: dict[str, Any], metadata: dict[str, Any], display_id: str = "", update: bool = False) -> None:
    """A value that a rank displayed. `data` and `metadata` are by MIME type, as Jupyter takes them."""
    label = _label(rank)
    is_rich = data.keys() - {"text/plain"}
    if not is_rich:
        indented = data.get("text/plain", "").replace("\n", "\n " + " " * len(label))
        data = {"text/plain": f"{label} {indented}"}
        if not display_id:
            print(data["text/plain"])
            return
    elif not update:
        print(label, flush=True)
    from IPython.display import display

    # Ranks that choose the same id still have a display each.
    options = {"display_id": f"{label} {display_id}", "update": update} if display_id else {}
    display(data, metadata=metadata, raw=True, **options)
