"""Turn off what makes a correct step on shards differ from one on the whole batch, and note what was turned off."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from labkit.common.patches import wrap

NOTES = {
    "dropout": "Dropout was off in both runs.",
    "BatchNorm": "BatchNorm's statistics were held still in both runs. In training, each rank uses its own shard's.",
    "autocast": "Autocast was off in both runs.",
}


def hold_steady(note: Callable[[Any], None], autocast: bool) -> None:
    """`note` is told each key of NOTES that applies, and the dtype of each module's output."""

    def call(original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        reason, switch = _switch_of(module)
        if reason:
            note(reason)
            was = vars(module)[switch]
            vars(module)[switch] = type(was)(0)
        try:
            output = original(module, *args, **kwargs)
        finally:
            if reason:
                vars(module)[switch] = was
        if isinstance(output, torch.Tensor) and output.requires_grad:
            note(output.dtype)
        return output

    def dropout(_: Callable, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if p and training:
            note("dropout")
        return input

    def attention(original: Callable, *args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Any:
        if dropout_p or any(args[4:5]):
            note("dropout")
        if args[4:]:
            args = *args[:4], 0.0, *args[5:]
        return original(*args, **kwargs)

    def start_autocast(
        init: Callable, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        if enabled:
            note("autocast")
        init(self, device_type, dtype, False, cache_enabled)

    def register_comm_hook(register: Callable, self: Any, state: Any, hook: Any) -> None:
        if getattr(hook, "__name__", "").endswith("16_compress_hook"):
            note("autocast")
        else:
            register(self, state, hook)

    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or a GPU rounds float32 to 10 bits in convolutions
    wrap(nn.Module, "__call__", call)
    wrap(F, "scaled_dot_product_attention", attention)
    for name in "dropout", "dropout1d", "dropout2d", "dropout3d":
        wrap(F, name, dropout)
    if not autocast:
        wrap(torch.autocast, "__init__", start_autocast)
        wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", register_comm_hook)


def _switch_of(module: nn.Module) -> tuple[str, str]:
    """What is to be turned off in this module, if anything, and the attribute that does so."""
    fields = vars(module)
    if not fields.get("training"):
        return "", ""
    if fields.get("track_running_stats"):
        return "BatchNorm", "training"
    if isinstance(module, nn.RNNBase) and module.dropout:
        return "dropout", "dropout"  # cuDNN has no backward pass for one that is not training
    drops_paths = type(module).__name__.endswith(("DropPath", "StochasticDepth", "AlphaDropout"))
    return "dropout" if drops_paths else "", "training"
