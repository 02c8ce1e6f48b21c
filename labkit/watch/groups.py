"""In a rank: give each process group a name that means the same on every rank."""

import threading

import torch.distributed as dist

from labkit.watch import private
from labkit.watch.calls import Group

_UNPAIRED = -1  # the epoch of a group whose members are not known to be labkit's ranks


class Groups:
    def __init__(self, rank: int) -> None:
        self.all_paired = True  # False once this rank may have made calls that were not counted
        self._rank = rank
        self._epoch = 0
        self._renumbered = False
        self._known: dict[dist.ProcessGroup, tuple[Group, threading.RLock]] = {}

    def announce(self, name: str, members: tuple[int, ...], place_in_group: int | None) -> Group | None:
        """Called as a group is about to be made. Returns it if this rank has to meet others for that."""
        # A destroyed group is let go only here, never inside a destructor that holds the GIL.
        self._known = {group: known for group, known in self._known.items() if private.is_registered(group)}
        if not dist.is_initialized():
            self._renumbered = place_in_group != self._rank
            if len(members) > 1:
                self._epoch += 1
                self.all_paired &= not self._renumbered
        if self._renumbered or len(members) == 1 or self._rank not in members:
            return None
        return Group(name, members, self._epoch)

    def lookup(self, group: dist.ProcessGroup) -> tuple[Group, threading.RLock]:
        if (known := self._known.get(group)) is not None:
            return known
        if private.is_registered(group):
            epoch = _UNPAIRED if self._renumbered or dist.get_backend(group) == "fake" else self._epoch
            named = Group(str(group.group_name), tuple(dist.get_process_group_ranks(group)), epoch)
        else:
            named = Group("?", tuple(range(group.size())), _UNPAIRED)
        return self._known.setdefault(group, (named, threading.RLock()))

    @staticmethod
    def can_pair(group: Group) -> bool:
        return group.epoch != _UNPAIRED and len(group.members) > 1
