"""Saved results: a zip file of one JSON document and NumPy arrays. Nothing in it is code, and nothing is unpickled.

In the JSON, lists and scalars stand for themselves, and everything else is `{"type": ..., "parts": [...]}`.
"""

import json
import os
import secrets
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from labkit.common.notices import warn
from labkit.common.words import listed
from labkit.watch.findings import Finding
from labkit.watch.record import Record

VERSION = 1
_DOCUMENT = "labkit.json"


class SavedModel(nn.Module):
    """A model's weights without its code."""

    def __init__(self, name: str, state: dict[str, Any], parameter_names: list[str]) -> None:
        super().__init__()
        self._name, self._state, self._parameter_names = name, state, parameter_names

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        return dict(self._state)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        return ((name, self._state[name]) for name in self._parameter_names if name in self._state)

    def extra_repr(self) -> str:
        return f"the weights of a {self._name}"

    def forward(self, *_: Any, **__: Any) -> None:
        raise RuntimeError(
            f"A saved file holds the weights of this {self._name}, but not its code. Make the model, and then call "
            "model.load_state_dict(saved_model.state_dict())."
        )


def write(path: str | os.PathLike, kind: str, data: dict[str, Any]) -> None:
    """An earlier file stays as it was until the new one is whole."""
    path = Path(path).expanduser().resolve()
    if path.is_dir() or not path.parent.is_dir():
        problem = IsADirectoryError if path.is_dir() else FileNotFoundError
        raise problem(f"Cannot save to {path}. Give the name of a file, in a folder that exists.")
    encoder, draft = _Encoder(), path.with_name(f".labkit-{secrets.token_hex(8)}")
    encoded = {name: encoder.encode(value, name) for name, value in data.items()}
    try:
        with open(draft, "xb") as file:
            with zipfile.ZipFile(file, "w") as zipped:
                document = {"version": VERSION, "kind": kind, "left_out": encoder.left_out, "data": encoded}
                zipped.writestr(_DOCUMENT, json.dumps(document), zipfile.ZIP_DEFLATED)
                for index, array in enumerate(encoder.arrays):
                    with zipped.open(f"{index}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _say_what_is_left_out(path, encoder.left_out)


def read(path: Path, makers: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Any:
    """`makers` has a function for each kind of file."""
    with open(path, "rb") as file:
        try:
            zipped = zipfile.ZipFile(file)
            document = json.loads(zipped.read(_DOCUMENT))
            if (version := document["version"]) <= VERSION:
                data = {name: _decode(value, zipped) for name, value in document["data"].items()}
                loaded, left_out = makers[document["kind"]](data), list(document["left_out"])
        except Exception as error:  # whatever is wrong with the file, the remedy is the same
            raise ValueError(
                f"{path} is cut short or damaged, or was not written by labkit's save ({type(error).__name__}: "
                f"{error}). Save or copy it again."
            ) from None
    if version > VERSION:
        raise ValueError(f"{path} is in a newer format ({version}) than this labkit reads ({VERSION}). Upgrade labkit.")
    _say_what_is_left_out(path, left_out)
    return loaded


def _say_what_is_left_out(path: Path, left_out: list[str]) -> None:
    if left_out:
        words = f"{path.name} holds only data, so None stands in for {listed(left_out)}"
        warn(f"{words}. Real numbers, text, tensors, tables, lists and dicts are kept.")


class _Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.left_out: list[str] = []
        self._inside: set[int] = set()

    def encode(self, value: Any, where: str) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) not in self._inside and len(self._inside) < 100:
            self._inside.add(id(value))
            try:
                if (encoded := self._encode(value, where)) is not None:
                    return encoded
            finally:
                self._inside.remove(id(value))
        self.left_out.append(f"{where} ({type(value).__name__})")
        return None

    def _encode(self, value: Any, where: str) -> Any:
        if isinstance(value, list):
            return [self.encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            pairs = [[self.encode(key, where), self.encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
            return {"type": "dict", "parts": pairs}
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            self.arrays.append(value)
            return {"type": "array", "parts": [len(self.arrays) - 1]}
        if taken_apart := _take_apart(value):
            return {"type": taken_apart[0], "parts": self._encode(list(taken_apart[1:]), where)}
        return None


def _take_apart(value: Any) -> tuple | None:
    """The name of a type in `_decode`, and what makes the value again."""
    import pandas as pd

    match value:
        case tuple() | set():
            return "tuple" if isinstance(value, tuple) else "set", *value
        case bytes():
            return "bytes", np.frombuffer(value, np.uint8)
        case torch.Tensor(layout=torch.sparse_coo):
            return "sparse", value.coalesce().indices(), value.coalesce().values(), list(value.shape)
        case torch.Tensor(layout=torch.strided, is_meta=False, is_quantized=False, is_nested=False):
            flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
            return "tensor", flat.view(torch.uint8).numpy(), str(value.dtype).removeprefix("torch."), list(value.shape)
        case nn.Module():
            name = value._name if isinstance(value, SavedModel) else type(value).__name__
            return "model", name, value.state_dict(), [name for name, _ in value.named_parameters()]
        case pd.DataFrame():
            return "table", value.index, value.columns, *(column.array for _, column in value.items())
        case pd.Series():
            return "series", value.array, value.index, value.name
        case pd.Index():
            return "index", list(value.names), *(value.get_level_values(level).array for level in range(value.nlevels))
        case pd.api.extensions.ExtensionArray():
            if (plain := value.to_numpy()).dtype.kind in "biufcmM" and str(plain.dtype) == str(value.dtype):
                return "column", plain, str(value.dtype)
            return "column", [None if item is pd.NA else item for item in value.tolist()], str(value.dtype)
        case Finding():
            return "finding", value._to_data()
        case Record():
            return "record", *value.to_data()
    return None


def _decode(value: Any, zipped: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, zipped) for item in value]
    if not isinstance(value, dict):
        return value
    import pandas as pd

    match value["type"], *_decode(value["parts"], zipped):
        case "dict", *pairs:
            return dict(pairs)
        case "tuple" | "set" as kind, *items:
            return tuple(items) if kind == "tuple" else set(items)
        case "array", index:
            with zipped.open(f"{index}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)
        case "bytes", array:
            return array.tobytes()
        case "sparse", indices, values, shape:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        case "tensor", array, name, shape if isinstance(dtype := vars(torch)[name], torch.dtype):
            return torch.from_numpy(array).view(dtype).view(shape) if array.size else torch.empty(shape, dtype=dtype)
        case "model", *parts:
            return SavedModel(*parts)
        case "table", index, names, *columns:
            table = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index)))
            return table.set_axis(index).set_axis(names, axis=1)
        case "series", column, index, name:
            return column.set_axis(index).rename(name)
        case "index", [name], column:
            return pd.Index(column).set_names([name])
        case "index", names, *columns:
            return pd.MultiIndex.from_arrays(columns, names=names)
        case "column", items, dtype:
            return pd.Series(items, dtype=dtype)
        case "finding", data:
            return Finding._from_data(data)
        case "record", data, arrays:
            return Record.from_data(data, arrays)
    raise ValueError(f"it holds an unknown {value['type']!r}")
