"""Print the ranks' output in whole lines, labelled by rank, and never so much that a browser chokes.

Displays, log records and warnings come down the same pipe as marked lines, so they keep their place among the prints
and outlive a crash.
"""

import codecs
import collections
import contextlib
import functools
import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any, TextIO

from labkit.common.frames import relabel
from labkit.common.notices import warn
from labkit.common.words import PARENT

_LONGEST_LINE = 10_000
_LINE_COST = 100  # in characters: a browser pays for each line as well as for its text
_BURST, _PER_SECOND = 250_000, 2_000
_REDRAW_EVERY = 0.05  # seconds, for each progress bar
_MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use


@dataclass
class _Pipe:
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    line: list[str] = field(default_factory=list)  # in pieces, or a long line would cost quadratic time
    length: int = 0
    message: list[str] | None = None
    is_bar: bool = False  # the line has been redrawn
    next_draw: float = 0.0


class Relay:
    def __init__(self, limited: bool = True) -> None:
        self.last_errors: dict[int, collections.deque[str]] = collections.defaultdict(
            lambda: collections.deque(maxlen=8)
        )
        self._limited = limited
        self._allowance, self._refilled = float(_BURST), time.monotonic()
        self._pipes: dict[tuple[int, str], _Pipe] = collections.defaultdict(_Pipe)
        self._left_out = 0
        self._latest: collections.deque[tuple[int, str, str]] = collections.deque(maxlen=10)
        self._bars_width: dict[str, int] = {}  # by stream
        self._warned: set[str] = set()

    def feed(self, rank: int, stream: str, data: bytes) -> None:
        pipe = self._pipes[rank, stream]
        text = pipe.decoder.decode(data)
        while text:
            if pipe.message is None:
                plain, mark, text = text.partition(_MARK)
                self._add(rank, stream, plain)
                pipe.message = [] if mark else None
            else:
                piece, end, text = text.partition("\n")
                pipe.message.append(piece)
                if end:
                    message, pipe.message = "".join(pipe.message), None
                    self._deliver(rank, stream, message)

    def finish(self) -> None:
        pipes = dict(self._pipes)
        self._pipes.clear()
        for (rank, stream), pipe in pipes.items():
            rest = "".join(pipe.line)
            self._print(rank, stream, [rest] if rest.strip() else [])
        self._catch_up()
        for stream in list(self._bars_width):
            self._erase_bars(stream)

    def _add(self, rank: int, stream: str, text: str) -> None:
        pipe = self._pipes[rank, stream]
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = "".join([*pipe.line, lines[0]])
            pipe.line, pipe.length, pipe.is_bar = [], 0, False
            self._print(rank, stream, lines)
        if "\r" in rest or (rest and pipe.line and pipe.line[-1].endswith("\r")):
            rest = "".join([*pipe.line, rest])
            rest = rest[rest.rfind("\r", 0, -1) + 1 :]
            pipe.line, pipe.length, pipe.is_bar = [], 0, True
        if rest and not (self._limited and pipe.length > _LONGEST_LINE):
            pipe.line.append(rest)
            pipe.length += len(rest)
        if pipe.is_bar and (now := time.monotonic()) > pipe.next_draw:
            pipe.next_draw = max(pipe.next_draw, now - 1) + _REDRAW_EVERY  # a short burst is drawn whole
            self._draw_bars(stream)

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
        self._write_lines(rank, stream, lines[:shown])
        self._left_out += len(lines) - shown
        self._latest.extend((rank, stream, line[:500]) for line in lines[shown:][-10:])

    def _catch_up(self) -> None:
        if skipped := self._left_out - len(self._latest):
            self._write("stdout", f"[labkit: {skipped:,} lines left out. Write to a file to keep them all.]\n")
        for rank, stream, line in self._latest:
            self._write_lines(rank, stream, [line])
            self._allowance -= _LINE_COST + len(line)
        self._latest.clear()
        self._left_out = 0

    def _write_lines(self, rank: int, stream: str, lines: list[str]) -> None:
        if lines:
            erased = [name for name in list(self._bars_width) if name == stream or _is_terminal(getattr(sys, name))]
            for name in erased:
                self._erase_bars(name)
            self._write(stream, "".join(f"{_label(rank)} {self._tidy(line, stream)}\n" for line in lines))
            for name in erased:
                self._draw_bars(name)

    def _tidy(self, line: str, stream: str) -> str:
        line = line.rstrip("\r").rpartition("\r")[2]
        if self._limited and len(line) > _LONGEST_LINE:
            line = line[:_LONGEST_LINE] + " [labkit: line cut short]"
        return relabel(line) if stream == "stderr" else line

    def _draw_bars(self, stream: str) -> None:
        """All on one line, as only the last line can be redrawn. A file or a pipe gets only a bar's last state."""
        file = getattr(sys, stream)
        pipes = [(rank, pipe) for (rank, name), pipe in sorted(self._pipes.items()) if name == stream and pipe.is_bar]
        bars = [f"{_label(rank)} {bar}" for rank, pipe in pipes if (bar := "".join(pipe.line[:20]).strip())]
        if bars and (_is_notebook(file) or _is_terminal(file)):
            room = 200 if _is_notebook(file) else max(shutil.get_terminal_size().columns // len(bars) - 2, 1)
            text = "  ".join(bar[:room] for bar in bars).ljust(self._bars_width.get(stream, 0))
            self._bars_width[stream] = len(text)
            self._write(stream, f"\r{text}")

    def _erase_bars(self, stream: str) -> None:
        self._write(stream, f"\r{' ' * self._bars_width.pop(stream)}\r")

    def _write(self, stream: str, text: str) -> None:
        file = getattr(sys, stream)
        if file is None or getattr(file, "closed", False):
            return
        encoding = getattr(file, "encoding", None) or "utf-8"
        try:
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            if not _is_notebook(file):  # a notebook sends its output five times a second by itself
                file.flush()
        except BrokenPipeError:  # as after `| head`
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), file.fileno())
            if not self._limited and stream == "stdout":  # `labkit run` ends as any command does
                raise SystemExit(128 + signal.SIGPIPE) from None

    def _deliver(self, rank: int, stream: str, message: str) -> None:
        try:
            parsed = json.loads(message)
        except ValueError:
            parsed = None
        match parsed:
            case ["display", [dict(bundle), dict(metadata)]]:
                show(rank, bundle, metadata)
            case ["log", [str(owner), int(identity), dict(attributes)]]:
                self._log(rank, owner, identity, attributes)
            case ["warning", str(text)]:
                if text not in self._warned:
                    self._warned.add(text)
                    warn(text)
            case _:  # the rank's own text, after all
                self._add(rank, stream, f"{_MARK}{message}\n")

    def _log(self, rank: int, owner: str, identity: int, attributes: dict[str, Any]) -> None:
        record = logging.makeLogRecord(attributes)
        for handler in logging.getLogger(owner).handlers:
            if id(handler) == identity and logging.getLogger(record.name).filter(record):
                stream = next((name for name in ("stdout", "stderr") if _destination(handler) == name), None)
                if stream is None:
                    handler.handle(record)
                elif handler.filter(record):
                    self._print(rank, stream, handler.format(record).split("\n"))


def _label(rank: int) -> str:
    return "[parent]" if rank == PARENT else f"[rank {rank}]"


def _is_notebook(file: Any) -> bool:
    return hasattr(file, "flush_interval")


def _is_terminal(file: Any) -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return bool(file.isatty())
    return False


def show(rank: int, bundle: dict[str, Any], metadata: dict[str, Any]) -> None:
    """A value that a rank displayed, by MIME type."""
    label = _label(rank)
    if bundle.keys() - {"text/plain"}:
        from IPython.display import display

        print(label, flush=True)
        display(bundle, metadata=metadata, raw=True)
    else:
        print(label, bundle.get("text/plain", "").replace("\n", "\n" + " " * (len(label) + 1)))


# In a rank

_sending = threading.RLock()


@functools.cache
def _channel() -> TextIO:
    return open(os.dup(1), "w", encoding="utf-8")  # its own descriptor, in case that the user redirects the output


def send(kind: str, content: Any) -> None:
    with _sending:
        _channel().write(f"{_MARK}{json.dumps([kind, content], default=str, skipkeys=True)}\n")
        _channel().flush()


def send_warning(text: str) -> None:
    send("warning", text)


def describe(handler: logging.Handler) -> tuple[int, int, str]:
    """In the caller: what a rank needs to know of a log handler."""
    return id(handler), handler.level, _destination(handler)


def _destination(handler: logging.Handler) -> str:
    stream = getattr(handler, "stream", None)
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if stream is not None and stream is getattr(sys, name):
            return name.strip("_")
    if isinstance(handler, logging.StreamHandler):
        return str(getattr(handler, "baseFilename", id(handler)))
    return type(handler).__name__


class _Forwarder(logging.Handler):
    """Stands for one of the caller's handlers, which does the writing."""

    def __init__(self, logger: logging.Logger, identity: int, level: int, destination: str) -> None:
        super().__init__(level)
        self._logger, self._identity, self._destination = logger, identity, destination

    def emit(self, record: logging.LogRecord) -> None:
        if self._destination in ["NullHandler", *map(_destination, self._logger.handlers)]:
            return  # the rank has a handler of its own for that place, as from a module's import
        try:
            trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
            plain = {"msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": trace}
            owner = "" if self._logger is logging.root else self._logger.name
            send("log", [owner, self._identity, vars(record) | plain])
        except Exception:
            self.handleError(record)


def forward_logs(logger: logging.Logger, handlers: list[tuple[int, int, str]]) -> None:
    own = [handler for handler in logger.handlers if not isinstance(handler, _Forwarder)]
    taken = [_destination(handler) for handler in own]
    logger.handlers = own + [_Forwarder(logger, *handler) for handler in handlers if handler[2] not in taken]
    if logger is logging.root and handlers:
        logging.basicConfig = _basic_config  # type: ignore[assignment]


def _basic_config(configure: Any = logging.basicConfig, /, **options: Any) -> None:
    """logging.basicConfig does nothing where there are handlers, but a rank may set up its own beside the caller's."""
    forwarders = [handler for handler in logging.root.handlers if isinstance(handler, _Forwarder)]
    logging.root.handlers = [handler for handler in logging.root.handlers if handler not in forwarders]
    try:
        configure(**options)
    finally:
        logging.root.handlers += [] if options.get("force") else forwarders
