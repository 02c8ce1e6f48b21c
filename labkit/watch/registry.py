"""The one way from the rest of labkit to `debug/`, which fills in `debugger` when it is imported."""

import argparse
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from labkit.watch.findings import Finding

Notes = dict[str, Any]  # what the checks have seen in one process, by kind


class Checks(Protocol):
    """The checks at work in one process, as its recorder knows them."""

    def start(self, ignore: Collection[str], drift_every_step: bool) -> None:
        """Once for the process. Without it, the other methods do nothing."""

    def begin(self) -> None:
        """A function, a cell or a script begins."""

    def rest(self) -> None:
        """Do no work for any call, batch or step until the next `begin`. What is checked at the end still is."""

    def examines(self, key: Hashable) -> bool:
        """Count one more call of this sort, and say whether the checks want to be told of it."""

    def tell(self, event: str, *args: Any) -> list[Any]:
        """Call the method of this name in each check that has one."""

    def notes(self) -> Notes:
        """What `Debugger.findings` needs from this process."""

    def answer(self, kind: str, question: Any) -> Any:
        """Put a question to one check."""


@dataclass(init=False)
class Debugger:
    warnings: tuple[str, ...]  # the kinds of finding that do not end a run
    make_checks: Callable[[Any], Checks]  # for a recorder
    findings: Callable[..., list[Finding]]  # from the notes, the record and a way to ask; fills in Record.training
    read_folder: Callable[[Path], Any]
    load_verification: Callable[[dict[str, Any]], Any]  # from what its `save` wrote
    add_commands: Callable[[argparse._SubParsersAction], None]


debugger = Debugger()
