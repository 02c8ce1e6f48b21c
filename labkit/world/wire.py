"""A Unix socket that carries pickled messages, each with any number of open descriptors."""

import contextlib
import errno
import os
import pickle
import socket
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any

from labkit.common.files import close_all

_HEADER = struct.Struct("QI")  # bytes, descriptors
_FDS_PER_SEND = 200  # the kernel takes 253 at most


class Wire:
    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.settimeout(None)
        self.socket.set_inheritable(False)
        self.fileno = self.socket.fileno
        self.close = self.socket.close
        self._sending = threading.Lock()

    @classmethod
    def pair(cls) -> tuple["Wire", int]:
        """One end, and the descriptor of the other."""
        ours, theirs = socket.socketpair()
        return cls(ours.detach()), theirs.detach()

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self.socket.sendall(_HEADER.pack(len(data), len(fds)) + data)
            for at in range(0, len(fds), _FDS_PER_SEND):
                self.send_fds(fds[at : at + _FDS_PER_SEND])

    def tell(self, message: Any, fds: Sequence[int] = ()) -> None:
        """Send to a process whose death is heard of in some other way."""
        with contextlib.suppress(ConnectionError):
            self.send(message, fds)

    def send_fds(self, fds: Sequence[int]) -> None:
        """While the socket's buffer is full, macOS refuses descriptors where Linux would wait."""
        while True:
            try:
                socket.send_fds(self.socket, [b"f"], fds)
                return
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
            time.sleep(0.001)

    def receive(self) -> tuple[Any, list[int]]:
        """Raises EOFError once the other end has gone. The caller owns the descriptors."""
        size, count = _HEADER.unpack(self._read(_HEADER.size))
        return pickle.loads(self._read(size)), self.receive_fds(count)

    def receive_fds(self, count: int) -> list[int]:
        fds: list[int] = []
        while len(fds) < count:
            marker, received, flags, _ = socket.recv_fds(self.socket, 1, _FDS_PER_SEND)
            fds += received
            if not marker or flags & socket.MSG_CTRUNC:
                close_all(fds)
                raise OSError(errno.EMFILE, "Too many open files: raise `ulimit -n`.") if marker else EOFError()
        for fd in fds:
            os.set_inheritable(fd, False)
        return fds

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                chunk = self.socket.recv(size - len(data))
            except ConnectionError:
                chunk = b""
            if not chunk:
                raise EOFError
            data += chunk
        return data

    def hang_up(self) -> None:
        """The other end gets EOFError, and can still send."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
