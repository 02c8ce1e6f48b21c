"""Processes: start ranks, ship code and tensors to them, and bring back what happened.

    notebook's process                  fork server                 rank
    ------------------                  -----------                 ----
    launch, live   the public calls
    crew           owns the ranks  ---> server: forks, reaps,  ---> rank: joins the group, runs jobs,
    supervisor     waits and judges     cleans up when the          answers probes
    relay          prints output        leash is let go

The notebook's process is never forked: it may have run OpenMP, autograd or CUDA, none of which survives a fork.
"""
