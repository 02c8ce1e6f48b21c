"""Carry a rank's log records to the caller's handlers.

The caller `describe`s each of its handlers. The rank gets a forwarder for each, which sends every record back, and
there `handle_record` hands it to that handler.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from labkit.common import patches
from labkit.world.relay.messages import send


class Description(NamedTuple):
    identity: int
    level: int
    destination: str


def describe(handler: logging.Handler) -> Description:
    """In the caller: what a rank needs to know of a handler."""
    return Description(id(handler), handler.level, _destination(handler))


def _destination(handler: logging.Handler) -> str:
    stream = getattr(handler, "stream", None)
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if stream is not None and stream is getattr(sys, name):
            return name.strip("_")
    if isinstance(handler, logging.StreamHandler):
        return str(getattr(handler, "baseFilename", id(handler)))
    return type(handler).__name__


def handle_record(logger: str, identity: int, attributes: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """In the caller. What a handler would write to stdout or stderr is yielded instead, to be labelled."""
    record = logging.makeLogRecord(attributes)
    for handler in logging.getLogger(logger).handlers:
        if id(handler) == identity and logging.getLogger(record.name).filter(record):
            destination = _destination(handler)
            if destination not in ("stdout", "stderr"):
                handler.handle(record)
            elif handler.filter(record):
                yield destination, handler.format(record)


class _Forwarder(logging.Handler):
    """Stands for one of the caller's handlers, which does the writing."""

    def __init__(self, logger: logging.Logger, handler: Description) -> None:
        super().__init__(handler.level)
        self._logger = logger
        self._handler = handler

    def emit(self, record: logging.LogRecord) -> None:
        if self._handler.destination in ["NullHandler", *map(_destination, self._logger.handlers)]:
            return  # the rank has a handler of its own for that place, as from a module's import
        try:
            trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
            plain = {"msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": trace}
            name = self._logger.name  # getLogger("root") is the root
            send("log", {"logger": name, "identity": self._handler.identity, "attributes": vars(record) | plain})
        except Exception:
            self.handleError(record)


def _own_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for handler in logger.handlers if not isinstance(handler, _Forwarder)]


def forward_logs(logger: logging.Logger, handlers: list[Description]) -> None:
    """In a rank."""
    own = _own_handlers(logger)
    taken = [_destination(handler) for handler in own]
    logger.handlers = own + [_Forwarder(logger, handler) for handler in handlers if handler.destination not in taken]
    if logger is logging.root and handlers and not patches.is_patched(logging, "basicConfig"):
        patches.wrap(logging, "basicConfig", _basic_config)


def _basic_config(configure: Callable, **options: Any) -> None:
    """logging.basicConfig does nothing where there are handlers, but a rank may set up its own beside the caller's."""
    forwarders = [handler for handler in logging.root.handlers if isinstance(handler, _Forwarder)]
    logging.root.handlers = _own_handlers(logging.root)
    try:
        configure(**options)
    finally:
        if not options.get("force"):
            logging.root.handlers += forwarders
