"""Show the ranks' output in the caller: in whole lines, labelled by rank, and never so much that a browser chokes.

    in a rank                                     in the caller

    prints and progress bars ---+              +--> Lines --> whole lines --> Limit --> Screen
                                +--> a pipe ---+      +-----> unfinished bars -----------^
    displays, log records,      |              |
    warnings and prompts: send -+              +--> Relay._deliver --> the notebook, a log handler or a warning

Messages come down the same pipe as the text, so they keep their place among the prints and outlive a crash.
"""

import collections
import itertools
import json
import time

from labkit.common.notices import warn
from labkit.world.relay.lines import Lines, is_redrawn, last_drawn
from labkit.world.relay.logs import describe, forward_logs, handle_record
from labkit.world.relay.messages import MARK, Splitter, report_nested_bars, send, send_warning
from labkit.world.relay.screen import Limit, Screen, show

__all__ = ["Relay", "describe", "forward_logs", "report_nested_bars", "send", "send_warning", "show"]

_REDRAW_EVERY = 0.05  # seconds, for each pipe's bars
_KEPT_ERRORS = 8  # lines of each rank's stderr, for the report of a crash

Pipe = tuple[int, str]  # a rank, and "stdout" or "stderr"


class Relay:
    """Takes the bytes that the ranks write. Unless it is `limited`, it leaves nothing out."""

    def __init__(self, limited: bool = True) -> None:
        self.last_errors: dict[int, list[str]] = collections.defaultdict(list)
        self._splitters: dict[Pipe, Splitter] = collections.defaultdict(Splitter)
        self._lines: dict[Pipe, Lines] = collections.defaultdict(lambda: Lines(limited))
        self._next_draw: dict[Pipe, float] = collections.defaultdict(float)
        self._screen = Screen(limited)
        # Finished bars have a limit of their own, so that they never crowd out a print.
        self._prints = Limit(self._screen)
        self._finished_bars = Limit(self._screen)
        self._warned: set[str] = set()

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        """`rank` may be PARENT."""
        pipe = rank, stream
        for text, message in self._splitters[pipe].split(data):
            self._add(pipe, text)
            if message is not None:
                self._deliver(pipe, message)
        now = time.monotonic()
        if now > self._next_draw[pipe] and self._screen.draw_bars():
            # It may lag by a second, so that a short burst is drawn whole.
            self._next_draw[pipe] = max(self._next_draw[pipe], now - 1) + _REDRAW_EVERY

    def finish(self) -> None:
        self._screen.bars.clear()
        self._screen.erase_bars()
        for pipe, lines in self._lines.items():
            rest = lines.take_unfinished()
            if last_drawn(rest).strip():
                self._print(pipe, [rest])
        self._lines.clear()
        self._finished_bars.catch_up()
        self._prints.catch_up()

    def _add(self, pipe: Pipe, text: str) -> None:
        finished = self._lines[pipe].add(text)
        self._screen.bars[pipe] = self._lines[pipe].bars()
        self._print(pipe, finished)

    def _print(self, pipe: Pipe, lines: list[str]) -> None:
        rank, stream = pipe
        if stream == "stderr":
            errors = self.last_errors[rank] + [line[:500] for line in lines[-_KEPT_ERRORS:]]
            self.last_errors[rank] = errors[-_KEPT_ERRORS:]
        for are_bars, alike in itertools.groupby(lines, is_redrawn):
            limit = self._finished_bars if are_bars else self._prints
            limit.print(pipe, list(alike))

    def _deliver(self, pipe: Pipe, message: str) -> None:
        rank = pipe[0]
        try:
            parsed = json.loads(message)
        except ValueError:
            parsed = None
        match parsed:
            case ["move", int(rows)]:
                self._lines[pipe].move(rows)
            case ["prompt", str(text)]:
                self._screen.prompt(rank, self._lines[pipe].take_unfinished() + text)
            case ["display", dict(arguments)]:
                self._screen.erase_bars()
                show(rank, **arguments)
            case ["clear", bool(wait)]:
                from IPython.display import clear_output

                self._screen.erase_bars()
                self._prints.start_afresh()
                clear_output(wait)
            case ["log", dict(arguments)]:
                for stream, text in handle_record(**arguments):
                    self._print((rank, stream), text.split("\n"))
            case ["warning", str(text)]:
                if text not in self._warned:
                    self._warned.add(text)
                    warn(text)
            case _:  # the rank's own text, after all
                self._add(pipe, f"{MARK}{message}\n")
