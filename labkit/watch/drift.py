"""Replicas that should be equal and are not."""

from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from labkit.watch.findings import Finding, listed, name_ranks, site_at
from labkit.watch.replicas import Block, Fingerprint, ModelKey

_MOST_BLOCKS = 4  # fetched per parameter; beyond that, the distance is a lower bound

Fetch = Callable[[int, Block], np.ndarray | None]

_CAUSES = {
    "unfrozen": "DDP averages only the parameters that required a gradient when it wrapped the model, and {} did "
    "not. Wrap the model while they are trainable, or wrap it again after unfreezing them.",
    "replaced": "DDP averages only the Parameter objects that it wrapped, and {} came later. Edit weights in place "
    "(with torch.no_grad(): p.copy_(...)), or wrap the model after changing it.",
}
_USUAL_CAUSES = (
    "DDP averages gradients and never compares weights, so a difference stays. Likely causes: forward through "
    ".module instead of the wrapper, a step under no_sync(), .half() after wrapping, a parameter left out of the last "
    "backward, or a step, an edit or a learning rate that is not the same on every rank. Do the same to the weights "
    "everywhere, or broadcast them afterwards."
)


def replica_distance(module: nn.Module, group: dist.ProcessGroup | None = None) -> float:
    """The largest difference between two ranks' values of any parameter element. Every rank must call it."""
    if not dist.is_initialized():
        raise RuntimeError("replica_distance compares ranks: call it on every rank, inside labkit.run or %%ranks.")
    parts = [parameter.detach().reshape(-1).double() for parameter in module.parameters()]
    if not parts:
        return 0.0
    values = torch.cat(parts)
    missing = values.isnan().double()  # MAX does not carry a NaN reliably, and NaN on one rank only is a difference
    values = torch.cat([values.nan_to_num(), missing * torch.finfo(torch.float32).max])
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=group)
    distance = extremes.sum(dim=0).max().item()
    return float("inf") if distance >= torch.finfo(torch.float32).max else distance


def drift_findings(by_rank: dict[int, dict[ModelKey, Fingerprint]], fetch: Fetch) -> dict[ModelKey, Finding]:
    findings = {}
    for key in dict.fromkeys(key for models in by_rank.values() for key in models):
        copies = {rank: models[key] for rank, models in sorted(by_rank.items()) if key in models}
        if finding := _compare(key, copies, fetch):
            findings[key] = finding
    return findings


def _compare(key: ModelKey, copies: dict[int, Fingerprint], fetch: Fetch) -> Finding | None:
    first, *others = copies
    distances: dict[str, float] = {}
    sites, exact = [site_at(first, copies[first].place, "wrapped the model")], True
    for rank in others:
        wanted: list[Block] = []
        own: dict[str, float] = {}
        for name, checksums in copies[rank].checksums.items():
            reference = copies[first].checksums.get(name, checksums)
            differing = (index for index, pair in enumerate(zip(reference, checksums)) if pair[0] != pair[1])
            wanted += [(key, name, index) for index in islice(differing, _MOST_BLOCKS)]
            exact &= next(differing, None) is None
        for block in wanted:
            if distance := _distance(fetch(first, block), fetch(rank, block)):
                own[block[1]] = max(distance, own.get(block[1], 0.0))
                distances[block[1]] = max(distance, distances.get(block[1], 0.0))
        if own:
            sites.append(site_at(rank, copies[rank].place, f"is {max(own.values()):.2g} away from rank {first}"))

    steps = [(copy.divergence, rank) for rank, copy in copies.items() if copy.divergence]
    if not distances and not steps:
        return None
    if distances:
        apart = f"{'up to' if exact else 'at least'} {max(distances.values()):.2g}"
        summary = f"The replicas of a DDP model on {name_ranks(site.rank for site in sites)} differ by {apart}."
    else:
        summary = "The replicas of a DDP model differed for a while, and agree at the end."
    if steps:
        divergence, rank = min(steps)
        summary += f" They first differed after optimizer step {divergence.step}."
        sites.append(site_at(rank, divergence.place, f"optimizer step {divergence.step}"))
    details = f"Parameters: {listed(f'{name} ({far:.2g})' for name, far in distances.items())}." if distances else ""
    unsynced = {name: why for copy in copies.values() for name, why in copy.unsynced.items() if name in distances}
    causes = [
        cause.format(listed(names))
        for why, cause in _CAUSES.items()
        if (names := [name for name in unsynced if unsynced[name] == why])
    ]
    hint = " ".join(causes) or _USUAL_CAUSES + " drift_every_step=True names the first step that differs." * (not steps)
    return Finding("drift", summary, sites, hint, list(distances), details)


def _distance(ours: np.ndarray | None, theirs: np.ndarray | None) -> float:
    if ours is None or theirs is None:  # the model has been freed since
        return 0.0
    if ours.shape != theirs.shape:
        return float("inf")
    with np.errstate(invalid="ignore"):
        apart = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return float(np.where(same, 0.0, apart).max())
