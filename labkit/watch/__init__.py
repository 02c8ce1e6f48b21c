"""Watching: record what the ranks do, and say what went wrong. Nothing here starts a process or sends a message.

    in each process                                          wherever the evidence is gathered
    ---------------                                          ---------------------------------
    hooks      catch each call of torch.distributed
    recorder   numbers it, compares it with the other        diagnose: why the ranks cannot go on
               ranks' (agreement), and writes it down (ring)   -> Record
    status     says what the threads are doing                 -> Status
    checks/    each notes what it needs                        -> notes, which the same file turns into findings

To watch a process, call `hooks.install()` and then `recorder.start(...)`. `Record`, `Status`, `Ending` and the notes
are plain data: `msgspec.to_builtins` and `msgspec.convert` take them to JSON's types and back.
"""

from labkit.common.frames import Role, declare

declare(__file__, Role.HOOK)
