"""Free live ranks from a hang without losing their variables.

caller                                       each rank
interrupts those that are still at work ---> raises KeyboardInterrupt, as soon as it runs Python again
cuts the connections between the ranks  ---> a call that is blocked in gloo fails, so it does run Python again
                                        <--- Finished
clears the agreement, and sends Rejoin  ---> destroys its groups, and joins a new default group
"""

import os
import secrets
import signal

from labkit.watch.agreement import AGREEMENT_BYTES
from labkit.world.launch import Launch
from labkit.world.protocol import Rejoin

_PATIENCE = 10.0  # seconds for each of the two stages


def recover(launch: Launch) -> list[str] | None:
    """The names of the variables that belong to the old groups, or None if the ranks cannot be used again."""
    processes = launch.ranks.values()

    def have_finished() -> bool:
        return all(process.ending and process.takes_more for process in processes)

    def wait() -> bool:
        launch.listen_until(lambda: have_finished() or launch.has_lost_a_rank, _PATIENCE)
        return have_finished() and not launch.has_lost_a_rank

    if launch.options.backend != "gloo" or launch.has_lost_a_rank or not all(one.started for one in processes):
        return None
    launch.interrupt(signal.SIGINT)
    launch.disconnect()
    if not wait():
        return None
    os.pwrite(launch.agreement, bytes(AGREEMENT_BYTES), 0)
    launch.store = f"{launch.scratch}/store-{secrets.token_hex(4)}"
    for process in processes:
        process.ending = None
        process.tell(Rejoin(launch.store))
    if not wait():
        return None
    answers = launch.ask(launch.ranks, ("tied to groups",), _PATIENCE)
    return sorted({name for names in answers.values() for name in names})
