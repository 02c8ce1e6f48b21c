import errno
import os
import socket

from labkit.world.wire import Wire


def test_descriptors_arrive_once_a_full_buffer_has_room_as_on_macos(monkeypatch):
    send_fds, refusals = socket.send_fds, [OSError(errno.EMSGSIZE, "Message too long")] * 3

    def refuse_at_first(*arguments):
        if refusals:
            raise refusals.pop()
        return send_fds(*arguments)

    monkeypatch.setattr(socket, "send_fds", refuse_at_first)
    ours, far_end = Wire.pair()
    theirs, (reader, writer) = Wire(far_end), os.pipe()
    ours.send("a pipe", [writer])
    message, (received,) = theirs.receive()
    os.write(received, b"x")
    assert (message, os.read(reader, 1), refusals) == ("a pipe", b"x", [])
    for fd in (reader, writer, received):
        os.close(fd)
    ours.close()
    theirs.close()
