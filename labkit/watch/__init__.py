"""Collectives: record them in the ranks, judge them, and word the findings.

    in each rank                                        in the notebook's process
    ------------                                        -------------------------
    private    catches each c10d call
    recorder   numbers it, compares it  -- board -->    (other ranks)
               and notes it down        -- journal ->   record: the table of calls
    status     says what the threads do -- probe --->   deadlock, mismatch, drift, ...: a Finding

Nothing here starts a process or sends a message; labkit.world does that.
"""
