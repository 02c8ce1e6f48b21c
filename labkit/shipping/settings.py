"""What the caller has set on torch, numpy, warnings and logging, which a rank takes on with each call.

A setting is a function that gets it and one that puts it. To make another one travel, add a line to a table below.
"""

import contextlib
import decimal
import functools
import logging
import re
import sys
import warnings
from importlib import import_module as library
from typing import Any

import numpy as np
import torch

from labkit.shipping import torch_internals
from labkit.shipping.dependencies import is_importable
from labkit.world import relay

_applied: dict[str, Any] = {}  # in a rank: how it started, and then the caller's latest, so that its own changes last


def _attributes(get_owner: Any, *names: str) -> tuple:
    def get() -> dict:
        return {name: getattr(get_owner(), name) for name in names}

    def put(values: dict) -> None:
        for name in names:
            if values[name] != getattr(get_owner(), name):
                setattr(get_owner(), name, values[name])

    return get, put


def _autocast() -> dict:
    return {device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")}


def _set_autocast(modes: dict) -> None:
    for device, (is_enabled, dtype) in modes.items():
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)


def _warning_filters() -> list:
    """A library's category goes by name, so that a rank does not import the library for it."""
    filters: Any = warnings.filters
    return [
        (action, _text(message), _text(module), line, (kind.__module__, kind.__name__) if is_importable(kind) else kind)
        for action, message, kind, module, line in filters
    ]


def _text(pattern: Any) -> Any:
    return re.escape(pattern) + r"\Z" if isinstance(pattern, str) else pattern and pattern.pattern


def _set_warning_filters(filters: list) -> None:
    ours: Any = warnings.filters
    compiled = {_text(part): part for entry in ours for part in (entry[1], entry[3])}  # to compile costs a rank 1 ms
    warnings.resetwarnings()
    for action, message, module, line, kind in filters:
        if isinstance(kind, tuple):
            kind = getattr(sys.modules.get(kind[0]), kind[1], None)
        if kind:
            message = message and (compiled.get(message) or re.compile(message, re.IGNORECASE))
            module = module and (compiled.get(module) or re.compile(module))
            ours.append((action, message, kind, module, line))


def _loggers() -> dict:
    found = {}
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if isinstance(logger, logging.Logger):
            is_torchs = name[:6] in ("torch", "torch.")  # which sets up its dozens of loggers in every process
            handlers = [] if is_torchs else list(map(relay.describe, logger.handlers))
            is_set = logger.level not in (0, logging.WARNING) if is_torchs else logger.level or not logger.propagate
            if is_set or handlers or logger.disabled:
                found[name] = logger.level, logger.propagate, logger.disabled, handlers
    return found


def _set_loggers(loggers: dict) -> None:
    before = _applied["loggers"]
    for name in before | loggers:
        if loggers.get(name) != before.get(name):
            logger = logging.getLogger(name)
            level, logger.propagate, logger.disabled, handlers = loggers.get(name, (0, True, False, []))
            if logger.level != level:
                logger.setLevel(level)
            relay.forward_logs(logger, handlers)


def _plot_style() -> dict:
    style = dict.items(library("matplotlib").rcParams)  # its own items() would choose a backend
    return {name: value for name, value in style if name not in ("backend", "interactive")}


def _pandas_options() -> dict:
    config = library("pandas._config.config")
    return {name: config.get_option(name) for name in config._registered_options.keys() - config._deprecated_options}


def _set_pandas_options(options: dict) -> None:
    for name, own in _pandas_options().items():
        if options.get(name, own) != own:
            library("pandas").set_option(name, options[name])


def _recorded_outputs() -> dict:
    """transformers notes these as a model is made. A model that arrives without them loses its auxiliary losses."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", {})


def _set_recorded_outputs(known: dict) -> None:
    if known:
        library("transformers.modeling_utils")
        _recorded_outputs().update(known)


_SETTINGS: dict[str, tuple] = {
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (torch.get_default_device, torch.set_default_device),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "anomaly mode": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "flush denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "hub folder": (torch.hub.get_dir, torch.hub.set_dir),
    "autocast": (_autocast, _set_autocast),
    "cuDNN": _attributes(lambda: torch.backends.cudnn, "enabled", "benchmark", "deterministic"),
    "cuDNN precision": _attributes(lambda: torch.backends.cudnn, "allow_tf32"),
    "oneDNN": _attributes(lambda: torch.backends.mkldnn, "enabled", "deterministic"),
    "global hooks": (torch_internals.global_hooks, torch_internals.set_global_hooks),
    "torch printing": (torch_internals.print_options, lambda options: torch.set_printoptions(**options)),
    "numpy errors": (np.geterr, lambda modes: np.seterr(**modes)),
    "numpy printing": (np.get_printoptions, lambda options: np.set_printoptions(**options)),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    "warnings": (_warning_filters, _set_warning_filters),
    "logs disabled": (lambda: logging.root.manager.disable, logging.disable),
    "loggers": (_loggers, _set_loggers),
}
# These travel only with code that uses the library, so that no rank imports one for the sake of its settings.
_LIBRARY_SETTINGS: dict[str, tuple] = {
    "decimal": _attributes(decimal.getcontext, "prec", "rounding"),
    "gymnasium": (
        lambda: dict(library("gymnasium").registry),
        lambda known: library("gymnasium").registry.update(known),
    ),
    "matplotlib": (_plot_style, lambda style: library("matplotlib").rcParams.update(style)),
    "pandas": (_pandas_options, _set_pandas_options),
    "sklearn": (lambda: library("sklearn").get_config(), lambda options: library("sklearn").set_config(**options)),
    "transformers": (lambda: dict(_recorded_outputs()), _set_recorded_outputs),
}


def current(packages: set) -> dict[str, Any]:
    """This process's settings, with those of the libraries among `packages`."""
    settings = {name: get() for name, (get, _) in _LIBRARY_SETTINGS.items() if name in packages}
    for name, (get, _) in _SETTINGS.items():
        with contextlib.suppress(RuntimeError):  # torch refuses to read a precision that was set in its newer way
            settings[name] = get()
    return settings


@functools.cache
def preload() -> None:
    """Note the settings with which a rank starts. The fork server does so once for all its ranks."""
    _applied.update(current(set()), loggers={})


def adopt(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name not in _applied or value != _applied[name]:
            _, put = _SETTINGS.get(name) or _LIBRARY_SETTINGS[name]
            put(value)
            _applied[name] = value
