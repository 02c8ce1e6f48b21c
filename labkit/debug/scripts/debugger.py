"""In a script's process: pdb shows its prompt through the relay, and gets each line from the supervisor."""

import builtins
import fcntl
import functools
from collections.abc import Callable
from typing import Any

from labkit.common import patches
from labkit.debug.scripts.messages import WantsLine
from labkit.world import attach, exiting, relay


def share_the_keyboard(scratch: str) -> None:
    patches.on_import("pdb", lambda pdb: patches.wrap(pdb.Pdb, "interaction", functools.partial(_interact, scratch)))


def _interact(scratch: str, interaction: Callable, *args: Any) -> Any:
    """One process has the keyboard until it runs on. It lets go even for a single step, which may need the others."""
    if not attach.link or patches.is_patched(builtins, "input"):
        return interaction(*args)
    with open(f"{scratch}/keyboard", "w") as lock, patches.replace(builtins, "input", lambda _: _input):
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return interaction(*args)


def _input(prompt: str = "") -> str:
    exiting.flush_output()
    relay.send("prompt", prompt)
    line = attach.ask(WantsLine())
    if not line:
        raise EOFError
    return line.rstrip("\r\n")
