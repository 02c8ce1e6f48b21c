"""Next-word prediction on generated sentences of different lengths."""

import functools
import random

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from labkit.training.task import Task
from labkit.world.options import whole_number

PADDING = -100  # the target that cross_entropy ignores
_HEADS = 4
_VERBS = {"cat": "purr", "dog": "bark", "owl": "hoot", "bee": "hum", "cow": "moo", "frog": "croak", "hen": "cluck"}
_ADJECTIVES = ["old", "small", "brown", "sleepy", "loud"]
_PLACES = ["near", "behind", "beside"]
_WORDS = ["the", "and", ".", *_ADJECTIVES, *_PLACES]
_WORDS += [word + ending for word in (*_VERBS, *_VERBS.values()) for ending in ("", "s")]
_LONGEST = 48  # three clauses of at most 15 words


def text(*, sentences: int = 1024, width: int = 64, layers: int = 2, lr: float = 0.003, seed: int = 0) -> Task:
    """A small causal transformer on sentences such as "the old owls near the cat hoot ."

    The verb follows from a subject that may lie several words back. There are `sentences` training rows and a quarter
    as many for validation. The metric is the share of next words that are right; many cannot be known.
    """
    sentences, layers = whole_number("sentences", sentences), whole_number("layers", layers)
    if whole_number("width", width) % _HEADS:
        raise ValueError(f"width is split over {_HEADS} heads, so it must be a multiple of {_HEADS}; got {width}.")
    chance = random.Random(whole_number("seed", seed, least=0))
    rows = [_sentence(chance) for _ in range(sentences + -(-sentences // 4))]
    return Task(
        model=functools.partial(_Transformer, width, layers),
        train=rows[:sentences],
        val=rows[sentences:],  # type: ignore[arg-type]
        loss=_loss,
        optimizer=functools.partial(torch.optim.AdamW, lr=lr, eps=1e-6),
        metric=_accuracy,
        name="generated text",
        collate=_pad,
        weight=_words_in,
        schedule=functools.partial(torch.optim.lr_scheduler.LinearLR, start_factor=0.1, total_iters=10),
        clip=1.0,
    )


def _sentence(chance: random.Random) -> list[int]:
    words: list[str] = []
    for _ in range(chance.randint(1, 3)):
        subject, plural = chance.choice(list(_VERBS)), chance.choice([True, False])
        words += ["the", *chance.sample(_ADJECTIVES, chance.randint(0, 2)), f"{subject}s" if plural else subject]
        for _ in range(chance.randint(0, 3)):
            words += [chance.choice(_PLACES), "the", chance.choice(list(_VERBS)) + chance.choice(["", "s"])]
        words += [_VERBS[subject] if plural else f"{_VERBS[subject]}s", "and"]
    return [_WORDS.index(word) for word in [*words[:-1], "."]]


def _pad(rows: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    words = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PADDING)
    return words[:, :-1].clamp(min=0), words[:, 1:]


class _Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(len(_WORDS), width), nn.Embedding(_LONGEST, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, _HEADS, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, len(_WORDS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.words(x) + self.positions(torch.arange(x.shape[1], device=x.device))
        # A word sees only those before it, and so never the padding.
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        return self.head(hidden)


def _loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(output.flatten(0, 1), y.flatten())


def _words_in(y: torch.Tensor) -> torch.Tensor:
    return (y != PADDING).sum()


def _accuracy(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (output.argmax(dim=-1) == y).sum() / _words_in(y)
