"""The 1,797 handwritten digits of 8 x 8 pixels that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""

import functools

import torch
from torch import nn
from torch.utils.data import TensorDataset

from labkit.training.task import Task
from labkit.world.options import whole_number

_VALIDATION_ROWS = 360


def digits(*, split: str = "random", hidden: int = 64, lr: float = 0.3) -> Task:
    """A two-layer network under plain SGD. With `split="class"`, each rank sees only some of the ten digits."""
    from sklearn.datasets import load_digits

    if split not in ("random", "class"):
        raise ValueError(f"Unknown split {split!r}. Use 'random', or 'class' to give each rank its own digits.")
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(pixels / 16, dtype=torch.get_default_dtype()), torch.tensor(labels, dtype=torch.long)
    val, train = order[:_VALIDATION_ROWS], order[_VALIDATION_ROWS:]
    return Task(
        model=functools.partial(_network, whole_number("hidden", hidden)),
        train=TensorDataset(x[train], y[train]),
        val=TensorDataset(x[val], y[val]),
        loss=nn.functional.cross_entropy,
        optimizer=functools.partial(torch.optim.SGD, lr=lr),
        metric=accuracy,
        split_by=y[train] if split == "class" else None,
        name="digits, split by class" if split == "class" else "digits",
    )


def _network(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))


def accuracy(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (output.argmax(dim=1) == y).float().mean()
