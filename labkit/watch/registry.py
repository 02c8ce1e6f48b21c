"""The one way from the rest of labkit to `debug/`, which fills in `debugger` when it is imported."""

import argparse
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from labkit.common.patches import Patch
from labkit.watch.findings import Finding

Notes = dict[str, Any]  # what the checks have seen in one process, by kind


class Checks(Protocol):
    """The checks at work in one process, as its recorder knows them."""

    drift_every_step: bool
    models: Any

    def wake(self) -> None: ...
    def start(self, ignore: Collection[str], drift_every_step: bool) -> None: ...
    def begin(self) -> None: ...
    def rest(self) -> None: ...
    def examines(self, key: Hashable) -> bool: ...
    def tell(self, event: str, *args: Any) -> list[Any]: ...
    def notes(self) -> Notes: ...
    def answer(self, kind: str, question: Any) -> Any: ...


@dataclass(init=False)
class Debugger:
    warnings: tuple[str, ...]  # the kinds of finding that do not end a run
    install: Callable[[list[Patch]], None]  # makes the patches that the checks need, and adds them to the list
    make_checks: Callable[[Any], Checks]  # for a recorder
    findings: Callable[..., list[Finding]]  # from each process's notes, the record, and a way to ask for more
    read_folder: Callable[[Path], Any]
    load_verification: Callable[[dict[str, Any]], Any]  # from what its `save` wrote
    add_commands: Callable[[argparse._SubParsersAction], None]


debugger = Debugger()
