"""Watching: record what the ranks do, and say why they cannot go on. Nothing here starts a process or sends a message.

    in each process                                          wherever the evidence is gathered
    ---------------                                          ---------------------------------
    hooks      catch each call of torch.distributed
    recorder   numbers it, compares it with the other        diagnose: an error, a mismatch or a deadlock
               ranks' (agreement), and writes it down (ring)   <- Record
    status     says what the threads are doing, with values    <- Status, Ending
    registry   leads to the checks, which take notes           <- notes, which the checks turn into warnings

To watch a process, call `hooks.install()` and then `recorder.start(...)`. `Record`, `Status`, `Ending` and the notes
are plain data: `msgspec.to_builtins` and `msgspec.convert` take them to JSON's types and back.
"""

from labkit.common.frames import Role, declare

declare(__file__, Role.HOOK)
