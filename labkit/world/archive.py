"""Saved results: a zip file of one JSON document and NumPy arrays. Nothing in it is code, and nothing is unpickled.

In the JSON, lists and scalars stand for themselves, and everything else is `{"type": ..., "parts": [...]}`.

    value --> _take_apart --> a type's name and its parts, each encoded in turn --> labkit.json, 0.npy, 1.npy...
    value <-- _decode <-------------------------------------------------------------+

Version 2 only added types and fields, so one decoder reads both. Version 1 had None in the place of what it
could not keep, and listed those under "left_out".
"""

import collections
import functools
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from labkit.common.files import write_atomically
from labkit.common.notices import warn
from labkit.common.tensors import is_dense
from labkit.common.words import listed
from labkit.watch.findings import Finding
from labkit.watch.record import Record

VERSION = 2
_DOCUMENT = "labkit.json"
_DEEPEST = 100
_DTYPES = {name: value for name, value in vars(torch).items() if type(value) is torch.dtype}
_FROM_TEXT: dict[str, Any] = {"complex": complex, "PosixPath": Path, "device": torch.device}
_named_tuple = functools.cache(functools.partial(collections.namedtuple, rename=True))


class SavedModel(nn.Module):
    """A model's weights without its code."""

    def __init__(self, name: str, state: dict, parameter_names: list[str]) -> None:
        super().__init__()
        self._name = name
        self._state = state
        self._parameter_names = parameter_names

    def state_dict(self, *_: Any, **__: Any) -> dict:  # type: ignore[override]
        return dict(self._state)

    def named_parameters(self, *_: Any, **__: Any) -> Any:
        return ((name, self._state[name]) for name in self._parameter_names if name in self._state)

    def extra_repr(self) -> str:
        return f"the weights of a {self._name}"

    def forward(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(
            f"A saved file holds the weights of this {self._name}, but not its code. Make the model, and then call "
            "model.load_state_dict(saved_model.state_dict())."
        )


def write(path: str | os.PathLike, kind: str, data: dict) -> None:
    """Keep all of `data`, or raise before anything is written. An earlier file stays until the new one is whole."""
    path = Path(path).expanduser().resolve()
    if path.is_dir() or not path.parent.is_dir():
        problem = IsADirectoryError if path.is_dir() else FileNotFoundError
        raise problem(f"Cannot save to {path}. Give the name of a file, in a folder that exists.")
    arrays: list = []
    encoded = {name: _encode(value, name, arrays) for name, value in data.items()}
    document = json.dumps({"version": VERSION, "kind": kind, "data": encoded})
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(_DOCUMENT, document, zipfile.ZIP_DEFLATED)
        for index, array in enumerate(arrays):
            with zipped.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: Path, makers: Mapping) -> Any:
    """`makers` has a function for each kind of file, which is given the data that was written."""
    with open(path, "rb") as file:
        try:
            zipped = zipfile.ZipFile(file)
            document = json.loads(zipped.read(_DOCUMENT))
            version = document["version"]
            if version <= VERSION:
                data = {name: _decode(value, zipped) for name, value in document["data"].items()}
                loaded = makers[document["kind"]](data)
        except Exception as error:  # whatever is wrong with the file, the remedy is the same
            raise ValueError(
                f"{path} is cut short or damaged, or was not written by labkit's save ({error!r}). "
                "Save or copy it again."
            ) from None
    if version > VERSION:
        raise ValueError(f"{path} is in a newer format ({version}) than this labkit reads ({VERSION}). Upgrade labkit.")
    if left_out := document.get("left_out"):
        warn(f"{path.name} was saved without {listed(left_out)}, so None stands in their place.")
    return loaded


def _encode(value: Any, where: str, arrays: list, outer: tuple = ()) -> Any:
    """`where` names the value for the user, and `outer` has the ids of the values that it is inside."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
        value = value.item()
    if value is None or isinstance(value, (int, float, str)):
        return value

    def inner(part: Any, step: str = "") -> Any:
        return _encode(part, where + step, arrays, (*outer, id(value)))

    problem = "it holds itself, or is nested too deeply"
    if id(value) not in outer and len(outer) < _DEEPEST:
        if isinstance(value, list):
            return [inner(item, f"[{index}]") for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            pairs = [[inner(key, f"'s key {key!r}"), inner(item, f"[{key!r}]")] for key, item in value.items()]
            return {"type": "dict", "parts": pairs}
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            arrays.append(value)
            return {"type": "array", "parts": [len(arrays) - 1]}
        if taken_apart := _take_apart(value):
            kind, *parts = taken_apart
            return {"type": kind, "parts": inner(parts) if isinstance(value, tuple) else list(map(inner, parts))}
        problem = (
            "a saved file holds only numbers, text, tensors, arrays, tables, models' weights and containers of them"
        )
    raise TypeError(
        f"Cannot save {where} ({type(value).__name__}): {problem}. Nothing was written. Convert it, or leave it out: "
        "delete it or set it to None, and save again."
    )


def _take_apart(value: Any) -> tuple | None:
    """The name of a type in `_decode`, and what makes the value again."""
    import pandas as pd

    name = type(value).__name__
    match value:
        case tuple():
            fields = getattr(value, "__match_args__", ())  # torch's named results have these, and no `_fields`
            return ("named", *value, name, fields) if 0 < len(fields) == len(value) else ("tuple", *value)
        case set():
            return "set", *value
        case complex() | Path() | torch.device() if name in _FROM_TEXT:
            return "text", name, str(value)
        case pd.Timestamp():
            return "time", str(value), getattr(value.tz, "key", None)  # the text has only the zone's offset
        case _ if value is pd.NA or value is pd.NaT:
            return "missing", value is pd.NaT
        case torch.dtype():
            return "dtype", str(value).removeprefix("torch.")
        case bytes():
            return "bytes", np.frombuffer(value, np.uint8)
        case torch.Tensor(layout=torch.sparse_coo):
            return "sparse", value.coalesce().indices(), value.coalesce().values(), list(value.shape)
        case torch.Tensor(is_quantized=False, is_nested=False) if is_dense(value):
            flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
            return "tensor", flat.view(torch.uint8).numpy(), value.dtype, list(value.shape)
        case nn.Module():
            name = value._name if isinstance(value, SavedModel) else name
            return "model", name, value.state_dict(), [name for name, _ in value.named_parameters()]
        case pd.DataFrame() | pd.Series() if value.attrs:
            return "attrs", type(value)(value), value.attrs  # the constructor leaves them out
        case pd.DataFrame():
            return "table", value.index, value.columns, *(column.array for _, column in value.items())
        case pd.Series():
            return "series", value.array, value.index, value.name
        case pd.DatetimeIndex() | pd.TimedeltaIndex() if value.freq and _is_named(value.freq):
            return "regular", type(value)(value, freq=None), value.freqstr
        case pd.Index():
            return "index", list(value.names), *(value.get_level_values(level).array for level in range(value.nlevels))
        case pd.Categorical():
            return "categorical", value.codes, value.categories, value.ordered
        case pd.Interval():
            return "interval", value.left, value.right, value.closed
        case pd.api.extensions.ExtensionArray():
            items = value.to_numpy()
            if items.dtype.hasobject or str(items.dtype) != str(value.dtype):
                items = value.tolist()
            return "column", items, str(value.dtype)
        case Finding():
            return "finding", value.to_json_data()
        case Record():
            return "record", *value.to_data()
    return None


def _is_named(frequency: Any) -> bool:
    """Whether its name says all of it, which is not so of business days with holidays."""
    from pandas.tseries.frequencies import to_offset

    try:
        return to_offset(frequency.freqstr) == frequency
    except ValueError:
        return False


def _decode(value: Any, zipped: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, zipped) for item in value]
    if not isinstance(value, dict):
        return value
    import pandas as pd

    match value["type"], *_decode(value["parts"], zipped):
        case "dict", *pairs:
            return dict(pairs)
        case "tuple", *items:
            return tuple(items)
        case "named", *items, name, fields:
            return _named_tuple(name, fields)(*items)
        case "set", *items:
            return set(items)
        case "text", name, text:
            return _FROM_TEXT[name](text)
        case "time", text, zone:
            return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)
        case "missing", is_time:
            return pd.NaT if is_time else pd.NA
        case "dtype", name:
            return _DTYPES[name]
        case "array", index:
            with zipped.open(f"{index}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)
        case "bytes", array:
            return array.tobytes()
        case "sparse", indices, values, shape:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case "tensor", array, dtype, shape:
            dtype = _DTYPES.get(dtype, dtype)  # version 1 has its name
            return torch.from_numpy(array).view(dtype).view(shape) if array.size else torch.empty(shape, dtype=dtype)
        case "model", *parts:
            return SavedModel(*parts)
        case "table", index, names, *columns:
            table = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index)))
            return table.set_axis(index).set_axis(names, axis=1)
        case "attrs", table, attrs:
            table.attrs = attrs
            return table
        case "series", column, index, name:
            return column.set_axis(index).rename(name)
        case "regular", index, frequency:
            return type(index)(index, freq=frequency)
        case "index", [name], column:
            return pd.Index(column).set_names([name])
        case "index", names, *columns:
            return pd.MultiIndex.from_arrays(columns, names=names)
        case "categorical", codes, categories, is_ordered:
            return pd.Series(pd.Categorical.from_codes(codes, categories, is_ordered))
        case "interval", *parts:
            return pd.Interval(*parts)
        case "column", items, dtype:
            return pd.Series(items, dtype=dtype)
        case "finding", data:
            return Finding.from_json_data(data)
        case "record", data, arrays:
            return Record.from_data(data, arrays)
    raise ValueError(f"it holds an unknown {value['type']!r}")
