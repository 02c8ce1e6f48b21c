"""Processes: start ranks, hand them work, and bring back what happened.

    the caller                        the server                          a rank
    ----------                        ----------                          ------
    api         the public calls
    launch      asks for ranks  --->  server   makes the scratch   --->   attach   connects to the caller's socket
                and hears them                 folder, starts ranks,      rank     joins the group, calls the function
    supervisor  waits, and says                and kills them when        exiting  ends as a Python process does
                why if it is in vain           the caller has gone

A launch goes like this (`protocol` has the messages):

1. The caller asks the server for ranks, and gets their pids and a socket that listens in the scratch folder.
2. Each rank connects to that socket, says `Hello`, and gets its `Setup`. A script's workers attach in the same way.
3. The rank gets an `Assignment`, says `Started`, calls the function, and says `Finished`.
4. Meanwhile the supervisor reads the ranks' records, and asks for their statuses when the records stand still.
5. The caller stops any rank that is still at work and hangs up on the server, which removes what is left.

The caller is never forked: it may have run OpenMP, autograd or CUDA, none of which survives a fork. The server forks
itself (`forking`), or else keeps interpreters and uses them again (`spawning`, `reuse`).
"""
