"""The private names of torch that `verify` needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

from labkit.common.patches import wrap


def on_loader_iterators(on_made: Callable[[Any, DataLoader], Callable], fetch: Callable) -> None:
    """Stand between each DataLoader that collates rows and the loop that reads it.

    `on_made(iterator, loader)` gives the collate function for a new iterator. `fetch(the original, iterator)` takes
    the place of the method that makes its next batch.
    """
    kinds = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter

    def start(init: Callable, iterator: Any, loader: DataLoader) -> None:
        init(iterator, loader)
        if type(iterator) in kinds and iterator._auto_collation:
            iterator._collate_fn = on_made(iterator, loader)

    def next_data(original: Callable, iterator: Any) -> Any:
        is_ours = type(iterator) in kinds and iterator._auto_collation
        return fetch(original, iterator) if is_ours else original(iterator)

    wrap(dataloader._BaseDataLoaderIter, "__init__", start)
    for kind in kinds:
        wrap(kind, "_next_data", next_data)


SAVE = torch.serialization, "_open_zipfile_writer"  # through which torch.save opens its file, in C++
