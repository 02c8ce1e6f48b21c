"""What ties a rank to its groups: gloo's connections, which can be cut, and the variables that are then useless."""

import contextlib
import os
import socket
import sys

import psutil

_TIED_TO_GROUPS = {
    "DTensor",
    "DeviceMesh",
    "DistributedDataParallel",
    "FSDPModule",
    "FullyShardedDataParallel",
    "PipelineStage",
    "ProcessGroup",
    "Work",
    "ZeroRedundancyOptimizer",
}


def addresses_of(pid: int) -> set[tuple[str, int]]:
    return {tuple(connection.laddr) for connection in _tcp_connections(pid)}


def _tcp_connections(pid: int) -> list:
    try:
        return psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return []


def disconnect_from(peers: set[tuple[str, int]]) -> None:
    """In a rank: shut down its connections to these addresses, and leave the user's other connections alone."""
    for connection in _tcp_connections(os.getpid()):
        # gloo closes descriptors meanwhile, so this number may be gone, or be another file's by now.
        with contextlib.suppress(OSError), socket.fromfd(connection.fd, connection.family, connection.type) as copy:
            if copy.getpeername()[:2] in peers:
                copy.shutdown(socket.SHUT_RDWR)


def variables_tied_to_groups() -> list[str]:
    """In a rank."""
    variables = vars(sys.modules["__main__"]).items()
    return [name for name, value in variables if any(kind.__name__ in _TIED_TO_GROUPS for kind in type(value).__mro__)]
