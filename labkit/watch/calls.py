"""One call to torch.distributed, as the recorder sees it and as reports word it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from labkit.watch.findings import Site, site_at
from labkit.watch.sites import Place

NOBODY = -1  # the peer of a call that has no root, and of a receive from any source
POINT_TO_POINT = ("send", "recv")
GROUP_MAKING = ("init_process_group", "new_group")


class Group(NamedTuple):
    name: str
    members: tuple[int, ...]
    epoch: int = 0  # group names start again after each init_process_group

    def __str__(self) -> str:
        return "world" if self.name == "0" else f"group {self.name[:8]} {list(self.members)}"


class Note(NamedTuple):
    """The part of a call that repeats in a loop, and so is stored once."""

    op: str
    place: Place
    group: Group = Group("0", ())
    dtype: str = ""
    reduce_op: str = ""
    origin: str = ""  # the part of torch that made the call; for a span, its name
    layout: str = ""  # empty for contiguous tensors


@dataclass(slots=True, eq=False)
class Call:
    rank: int
    note: Note
    peer: int = NOBODY
    tag: int = 0
    size: int = 0
    nbytes: int = 0
    seq: int = 0  # counts from 1 on the call's channel; 0 if the call cannot be paired
    start: float = math.nan
    blocked: float = math.nan  # when the caller began to wait for it
    end: float = math.nan
    index: int = 0  # its row in the rank's journal
    detail: str = ""

    @property
    def channel(self) -> tuple:
        """Calls pair up in order within a channel: the n-th on one rank with the n-th on the others."""
        op, group = self.note.op, self.note.group
        if op == "send":
            return group, self.rank, self.peer, self.tag
        if op == "recv":
            return group, self.peer, self.rank, self.tag
        if op in GROUP_MAKING:
            return group.name, group.epoch
        return (group,)

    @property
    def partners(self) -> list[int]:
        if self.note.op in POINT_TO_POINT and self.peer != NOBODY:
            return [self.peer]
        return [member for member in self.note.group.members if member != self.rank]

    def __str__(self) -> str:
        note = self.note
        if note.op in GROUP_MAKING:
            return ", ".join(filter(None, [f"{note.op} of ranks {list(note.group.members)}", self.detail]))
        words = [f"{note.op} #{self.seq}" if self.seq else note.op]
        if note.op in POINT_TO_POINT:
            peer = "any rank" if self.peer == NOBODY else f"rank {self.peer}"
            words[0] += f" {'to' if note.op == 'send' else 'from'} {peer}"
        elif self.peer != NOBODY:
            words.append(f"root {self.peer}")
        words += [f"tag {self.tag}"] * bool(self.tag)
        words += [f"{note.dtype}[{self.size}]"] * bool(note.dtype)
        words += [note.reduce_op] * (note.reduce_op != "SUM")
        words += [f"in {note.group}"] * (note.group.name != "0")
        return ", ".join(filter(None, [*words, self.detail, note.origin]))

    def site(self) -> Site:
        return site_at(self.rank, self.note.place, str(self))
