"""The evaluation policies: who evaluates, on which weights, and what the others do meanwhile."""

from typing import Literal, NamedTuple


class Policy(NamedTuple):
    by: Literal["rank 0", "every rank", "caller", "extra process"]  # the caller ends the workers, and starts new ones
    others_train: bool
    each_epoch: bool = True
    on_a_copy: bool = False

    @property
    def needs_shared_weights(self) -> bool:
        return self.on_a_copy or self.by == "extra process"


POLICIES = {
    "end": Policy("rank 0", others_train=False, each_epoch=False),
    "restart": Policy("caller", others_train=False),
    "pause": Policy("rank 0", others_train=False),
    "every_worker": Policy("every rank", others_train=True),
    "one_worker": Policy("rank 0", others_train=True),
    "dedicated": Policy("extra process", others_train=True),
    "snapshot": Policy("rank 0", others_train=True, on_a_copy=True),
}
