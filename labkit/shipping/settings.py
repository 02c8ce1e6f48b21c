"""What the caller has set on torch, numpy, warnings and logging, which a rank takes on with each call."""

import contextlib
import decimal
import functools
import logging
import operator
import re
import sys
import warnings
from collections.abc import Callable
from importlib import import_module as library
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from labkit.shipping.objects import is_importable
from labkit.world import relay


def _attribute(path: str) -> tuple[Callable, Callable]:
    owner, _, name = path.rpartition(".")
    target = operator.attrgetter(owner)(torch)
    return functools.partial(getattr, target, name), functools.partial(setattr, target, name)


def _hooks(module: str, prefix: str) -> tuple[Callable, Callable]:
    """Hooks on all modules or optimizers. The caller's get negative ids, which a rank's own never have."""
    found = vars(sys.modules[module]).items()
    tables = {name: table for name, table in found if name.startswith(prefix) and isinstance(table, dict)}

    def put(given: dict[str, dict]) -> None:
        for name, table in tables.items():
            for key in [key for key in table if key < 0]:
                del table[key]
            table.update({-1 - key: hook for key, hook in given.get(name, {}).items()})

    def get() -> dict[str, dict]:
        """Without those that watch this process, if it is a rank itself."""
        users = {
            name: {key: hook for key, hook in table.items() if not _is_watching(hook)} for name, table in tables.items()
        }
        return {name: table for name, table in users.items() if table}

    return get, put


def _is_watching(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("labkit.")


def _warning_filters() -> list[tuple]:
    """A library's category goes by name, so that a rank does not import the library for it."""
    filters: Any = warnings.filters
    return [
        (action, _text(message), _text(module), line, (kind.__module__, kind.__name__) if is_importable(kind) else kind)
        for action, message, kind, module, line in filters
    ]


def _text(pattern: Any) -> str | None:
    return re.escape(pattern) + r"\Z" if isinstance(pattern, str) else pattern and pattern.pattern


def _filter_warnings(filters: list[tuple]) -> None:
    ours: Any = warnings.filters
    known = {_text(part): part for entry in ours for part in (entry[1], entry[3])}  # compiling costs each rank 1 ms
    warnings.resetwarnings()
    for action, message, module, line, kind in filters:
        if kind := getattr(sys.modules.get(kind[0]), kind[1], None) if isinstance(kind, tuple) else kind:
            message = message and (known.get(message) or re.compile(message, re.IGNORECASE))
            ours.append((action, message, kind, module and (known.get(module) or re.compile(module)), line))


def _autocast(device: str) -> tuple[Callable, Callable]:
    def put(dtype: torch.dtype | None) -> None:
        torch.set_autocast_enabled(device, dtype is not None)
        torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))

    return lambda: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None, put


def _loggers() -> dict[str, tuple]:
    found = {}
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if not isinstance(logger, logging.Logger):
            continue
        is_torchs = name[:6] in ("torch", "torch.")  # which sets up its dozens of loggers in every process
        handlers = [] if is_torchs else [relay.describe(handler) for handler in logger.handlers]
        is_set = logger.level not in (0, logging.WARNING) if is_torchs else logger.level or not logger.propagate
        if is_set or handlers or logger.disabled:
            found[name] = logger.level, logger.propagate, logger.disabled, handlers
    return found


def _set_loggers(loggers: dict[str, tuple]) -> None:
    before = _applied["loggers"]
    for name in before.keys() | loggers.keys():
        if loggers.get(name) != before.get(name):
            logger = logging.getLogger(name)
            level, logger.propagate, logger.disabled, handlers = loggers.get(name, (0, True, False, []))
            if logger.level != level:
                logger.setLevel(level)
            relay.forward_logs(logger, handlers)


def _set_decimal(setting: tuple) -> None:
    context = decimal.getcontext()
    context.prec, context.rounding = setting


def _plot_style() -> dict[str, Any]:
    style = dict.items(library("matplotlib").rcParams)  # its own items() would choose a backend
    return {name: value for name, value in style if name not in ("backend", "interactive")}


def _pandas_options() -> dict[str, Any]:
    config = library("pandas._config.config")
    options = {
        name: known for name, known in config._registered_options.items() if name not in config._deprecated_options
    }
    return {name: value for name, known in options.items() if (value := config.get_option(name)) != known.defval}


def _recorded_outputs() -> dict[str, Any]:
    """transformers notes these as a model is made. A model that arrives without them loses its auxiliary losses."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", {})


def _record_outputs(known: dict[str, Any]) -> None:
    if known:
        library("transformers.modeling_utils")
        _recorded_outputs().update(known)


_FLAGS = [
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *("backends.mkldnn.enabled", "backends.mkldnn.deterministic", "nn.modules.module._global_is_full_backward_hook"),
    *(f"_tensor_str.PRINT_OPTS.{name}" for name in ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")),
]
_SETTINGS: dict[str, tuple[Callable, Callable]] = {
    **{path: _attribute(path) for path in _FLAGS},
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (torch.get_default_device, torch.set_default_device),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "anomaly mode": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "CPU autocast": _autocast("cpu"),
    "CUDA autocast": _autocast("cuda"),
    "module hooks": _hooks("torch.nn.modules.module", "_global_"),
    "optimizer hooks": _hooks("torch.optim.optimizer", "_global_optimizer_"),
    "numpy errors": (np.geterr, lambda modes: np.seterr(**modes)),
    "numpy printing": (np.get_printoptions, lambda options: np.set_printoptions(**options)),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    "warnings": (_warning_filters, _filter_warnings),
    "logs disabled": (lambda: logging.root.manager.disable, logging.disable),
    "loggers": (_loggers, _set_loggers),
}
# Only for code that uses the library, so that no rank imports one for its settings' sake.
_LIBRARY_SETTINGS: dict[str, tuple[Callable, Callable]] = {
    "decimal": (lambda: (decimal.getcontext().prec, decimal.getcontext().rounding), _set_decimal),
    "gymnasium": (
        lambda: dict(library("gymnasium").registry),
        lambda known: library("gymnasium").registry.update(known),
    ),
    "matplotlib": (_plot_style, lambda style: library("matplotlib").rcParams.update(style)),
    "pandas": (_pandas_options, lambda options: [library("pandas").set_option(*item) for item in options.items()]),
    "sklearn": (lambda: library("sklearn").get_config(), lambda options: library("sklearn").set_config(**options)),
    "transformers": (lambda: dict(_recorded_outputs()), _record_outputs),
}


def current(libraries: set[str]) -> dict[str, Any]:
    settings = {name: get() for name, (get, _) in _LIBRARY_SETTINGS.items() if name in libraries}
    for name, (get, _) in _SETTINGS.items():
        with contextlib.suppress(RuntimeError):  # torch refuses to read a precision that was set in its newer way
            settings[name] = get()
    return settings


# In a rank: how it started, and then the caller's last word, so that a live rank's own changes last.
_applied: dict[str, Any] = current(set()) | {"loggers": {}}


def adopt(settings: dict[str, Any], patches: dict[tuple[Any, str], Any]) -> None:
    for name, value in settings.items():
        if name not in _applied or value != _applied[name]:
            _, put = _SETTINGS.get(name) or _LIBRARY_SETTINGS[name]
            put(value)
            _applied[name] = value
    for (owner, name), value in patches.items():
        setattr(owner, name, value)


def reserve_hook_ids(count: int) -> None:
    """Or the next hook made here would take the id, and the place, of one that has travelled."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, count)
