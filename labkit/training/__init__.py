"""Train a Task with a strategy on real ranks, measure it, and compare strategies.

    in the caller    plan, probe --> launch                        measure --> run --> comparison
                                       |                              ^
    in each rank                     worker --> strategy(job) --> report

A strategy sees only its `job`. Behind that, the `worker` takes batches from the `feeder`, counts with the `meter`,
keeps weights for the `curve`, and has the `evaluator` follow one of the `policies`.
"""

from labkit.common.frames import Role, declare

declare(__file__, Role.COPIER)
