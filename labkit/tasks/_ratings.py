"""Matrix factorisation on generated ratings. No real person or product is behind them."""

import functools
import math
import numbers

import torch
from torch import nn
from torch.utils.data import TensorDataset

from labkit.training.task import Task
from labkit.world.options import whole_number
from labkit.world.table import check_ids

_TRAITS = 4  # hidden numbers per user and item, whose dot product is the true rating
_NOISE = 0.1
_MOST_IDS = 1 << 53  # ids are drawn as doubles


def ratings(
    *,
    users: int = 1_000,
    items: int = 100,
    dim: int = 16,
    samples: int = 8_192,
    sparse: bool = False,
    lr: float = 1.0,
    seed: int = 0,
) -> Task:
    """Predict a generated rating from `x = (user id, item id)`, as the dot product of two embeddings.

    A few ids are in most rows and most ids are in few or none. There are `samples` training rows and an eighth as many
    for validation. Only `task.model()` allocates the tables; with `sparse=True` their gradients are sparse.
    """
    users, items, dim = whole_number("users", users), whole_number("items", items), whole_number("dim", dim)
    samples, seed = whole_number("samples", samples), whole_number("seed", seed, least=0)
    if max(users, items) > _MOST_IDS:
        raise ValueError(f"users and items must be at most 2**53; got {max(users, items):,}.")
    if not isinstance(sparse, bool):
        raise TypeError(f"sparse must be True or False; got {sparse!r}.")
    if not isinstance(lr, numbers.Real) or not 0 < lr < math.inf:
        raise ValueError(f"lr must be a number above 0; got {lr!r}.")

    generator = torch.Generator().manual_seed(seed)
    total = samples + math.ceil(samples / 8)
    user_ids, tastes = _draw(users, total, generator)
    item_ids, qualities = _draw(items, total, generator)
    x = torch.stack([user_ids, item_ids], dim=1)
    y = (tastes * qualities).sum(dim=1) / math.sqrt(_TRAITS) + _NOISE * torch.randn(total, generator=generator)
    return Task(
        model=functools.partial(_Factorisation, users, items, dim, sparse),
        train=TensorDataset(x[:samples], y[:samples]),
        val=TensorDataset(x[samples:], y[samples:]),
        loss=nn.functional.mse_loss,
        optimizer=functools.partial(torch.optim.SGD, lr=lr),
        metric=mean_absolute_error,
        higher_is_better=False,
        name="generated ratings",
    )


def _draw(count: int, samples: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids below `count` and their hidden traits. The n-th most popular id is drawn in proportion to about 1 / n."""
    uniform = torch.rand(samples, dtype=torch.double, generator=generator)
    popularity = (float(count + 1) ** uniform).long().clamp(max=count) - 1
    drawn, position = popularity.unique(return_inverse=True)
    # Popular ids lie all over the table, as hashed ids do. Side by side, they would flatter caches and lazy pages.
    stride = round(count * 0.6180339887498949)
    while math.gcd(stride, count) != 1:
        stride += 1
    ids = torch.tensor([place * stride % count for place in drawn.tolist()])
    return ids[position], torch.randn(len(drawn), _TRAITS, generator=generator)[position]


class _Factorisation(nn.Module):
    def __init__(self, users: int, items: int, dim: int, sparse: bool) -> None:
        super().__init__()
        self.users = nn.Embedding.from_pretrained(torch.empty(users, dim).normal_(std=0.1), freeze=False, sparse=sparse)
        self.items = nn.Embedding.from_pretrained(torch.empty(items, dim).normal_(std=0.1), freeze=False, sparse=sparse)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (_look_up(self.users, x[..., 0], "user") * _look_up(self.items, x[..., 1], "item")).sum(dim=-1)


def _look_up(table: nn.Embedding, ids: torch.Tensor, noun: str) -> torch.Tensor:
    check_ids(ids, table.num_embeddings, noun)
    return table(ids)


def mean_absolute_error(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (output - y).abs().mean()
