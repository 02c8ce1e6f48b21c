"""Messages from a rank to its caller. Each is a marked line of JSON among the text that the rank prints."""

import codecs
import contextlib
import functools
import json
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from labkit.common import patches

MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use

_sending = threading.RLock()


@functools.cache
def _channel() -> TextIO:
    return open(os.dup(1), "w", encoding="utf-8")  # its own descriptor, in case that the user redirects the output


os.register_at_fork(after_in_child=_channel.cache_clear)  # a worker gets a pipe, and so a label, of its own


def send(kind: str, content: Any, file: TextIO | None = None) -> None:
    """In a rank. `Relay._deliver` lists the kinds."""
    with _sending:
        file = file or _channel()
        file.write(f"{MARK}{json.dumps([kind, content], default=str, skipkeys=True)}\n")
        file.flush()


def send_warning(text: str) -> None:
    send("warning", text)


@functools.cache
def report_nested_bars() -> None:
    """In a rank. tqdm reaches an inner bar by writing a line break, which the caller would take for a finished line."""
    patches.on_import("tqdm.std", lambda module: patches.wrap(module.tqdm, "moveto", _move))


def _move(move_cursor: Callable, bar: Any, rows: int) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if bar.fp.fileno() in (1, 2):
            return send("move", rows, bar.fp)
    move_cursor(bar, rows)


class Splitter:
    """In the caller: tells the text in one pipe from the messages."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._message: list[str] = []  # the pieces of an unfinished one

    def split(self, data: bytes) -> Iterator[tuple[str, str | None]]:
        """Each stretch of text, with the message that follows it."""
        rest = self._decoder.decode(data)
        while rest:
            text = ""
            if not self._message:
                text, mark, rest = rest.partition(MARK)
                if not mark:
                    yield text, None
                    return
            piece, end, rest = rest.partition("\n")
            self._message.append(piece)
            message = None
            if end:
                message = "".join(self._message)
                self._message.clear()
            yield text, message
