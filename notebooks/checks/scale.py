"""Worksheet 4: data, optimizer state and layers, split over the ranks."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from labkit.common.words import listed
from labkit.workshop.attempt import Attempt
from labkit.workshop.exercise import Exercise
from labkit.workshop.values import as_array, same, shown

from .oracles import (
    RESEEDED,
    Tensors,
    added,
    apart,
    first_wrong,
    gradient,
    grads,
    mlp,
    seed_own_generators,
    shards,
    whole,
)


def _rows_of_epochs(answer: Callable, rows: int) -> tuple[list[Any], bool]:
    were_kept = seed_own_generators()
    epochs = [answer(rows, epoch) for epoch in range(3)]
    return [list(own) if hasattr(own, "__iter__") else own for own in epochs], were_kept()


def _shard_rows(attempt: Attempt) -> None:
    for ranks, rows in [(2, 40), (3, 40), (4, 41)]:
        values = attempt.run(_rows_of_epochs, [(rows,)] * ranks, f"with {rows=}")
        epochs = [[_row_numbers(attempt, own[epoch], rows) for own, _ in values] for epoch in range(3)]
        for epoch, shares in enumerate(epochs):
            counts, lengths = collections.Counter(row for own in shares for row in own), [*map(len, shares)]
            if (missed := rows - len(counts)) and counts.total() >= rows:
                what = f"in epoch {epoch}, no rank got {missed} of the rows, and others were trained on twice."
                hint = "Slices fit together only if they are cut from one and the same order. Are they?"
                attempt.fail(what, (hint, "Shuffle with a torch.Generator that every rank seeds alike."))
            if missed:
                hint = "Rows that do not divide evenly were dropped. Pad the order with repeats instead."
                attempt.fail(f"in epoch {epoch}, no rank got {missed} of the rows.", hint)
            if len(set(lengths)) > 1:
                hint = "A rank with more steps than the others would hang in DDP. Pad the order with repeats first."
                attempt.fail(f"the ranks got {listed(lengths)} rows.", hint)
            if counts.total() >= rows + ranks:
                hint = "Each rank takes only its share. Repeat no more rows than it takes to make the shares equal."
                attempt.fail(f"the ranks got {counts.total()} rows between them.", hint)
        if len({frozenset(shares[0]) for shares in epochs}) < len(epochs):
            hint = "Shuffle all the rows anew in each epoch, before they are shared out. Let the seed vary with epoch."
            attempt.fail("rank 0 got the same rows in two epochs.", hint)
        if not all(were_kept for _, were_kept in values):
            attempt.fail("the rows are right, but the program's global generator was reseeded.", RESEEDED)


def _row_numbers(attempt: Attempt, value: Any, rows: int) -> list[int]:
    numbers = as_array(value)
    if numbers is None or numbers.ndim != 1 or not set(numbers.tolist()) <= set(range(rows)):
        attempt.fail(f"it returned {shown(value)}.", "Return this rank's row numbers, each from 0 to rows - 1.")
    return numbers.tolist()


def _score_and_count(answer: Callable, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> tuple[Any, int]:
    rows = []
    model.register_forward_pre_hook(lambda _, args: rows.append(args[0].numel() // x.shape[1]))
    return answer(model, x, y), sum(rows)


def _score_once(attempt: Attempt) -> None:
    for ranks, rows in [(2, 11), (3, 20), (3, 2)]:
        model, (x, y) = mlp(5), whole(shards([1] * rows))
        errors = (model(x) - y).detach().square().mean(dim=1)
        values = attempt.run(_score_and_count, [(model, x, y)] * ranks, f"with {rows} rows")
        if (rank := first_wrong([score for score, _ in values], errors.mean())) is not None:
            got, scored = values[rank][0], sum(count for _, count in values)
            what = f"rank {rank} returned {shown(got)}, and one process gets {shown(errors.mean())}."
            if same(got, torch.nan):
                attempt.fail(what, "A rank with no rows has a mean of NaN. Its sum is 0: add up sums, and divide once.")
            if scored > rows:
                hint = f"The ranks scored {scored} rows between them. Where do the extra ones come from?"
                attempt.fail(what, (hint, "DistributedSampler pads the shares with repeats. Slice the rows yourself."))
            if scored < rows:
                attempt.fail(what, f"Only {scored} rows were scored. Shares may differ in length here: drop nothing.")
            if same(got, errors.mean() * y.shape[1]):
                attempt.fail(what, "mse_loss is a mean over all the elements of y, not over its rows.")
            attempt.fail(what, "A mean of means gives a short share too much weight. Add up sums, and divide once.")
        if (most := max(count for _, count in values)) >= rows // ranks + ranks:
            hint = "That is right, and no faster than one process. Give each rank its share of the rows."
            attempt.fail(f"one rank scored {most} rows.", hint)


def _local_models(ranks: int) -> list[tuple]:
    models = [nn.Sequential(nn.Linear(4, 3 + ranks), nn.BatchNorm1d(3 + ranks)) for _ in range(ranks)]
    for model in models:
        for x, _ in shards([6] * 5):
            model(x)
    return [(model,) for model in models]


def _state_after(answer: Callable, model: nn.Module) -> dict[str, Any]:
    parameters = dict(model.named_parameters())  # as the optimizer has them, whatever the answer does to the model
    answer(model)
    return model.state_dict() | {name: parameter.detach() for name, parameter in parameters.items()}


def _mean_state(inputs: list[tuple], rank: int, buffers: bool = True, divide: bool = True) -> dict[str, Any]:
    states, parameters = [model.state_dict() for (model,) in inputs], dict(inputs[0][0].named_parameters())
    return {
        name: sum(state[name] for state in states) / (len(states) if divide else 1)
        if name in parameters or (buffers and own.is_floating_point())
        else own
        for name, own in states[rank].items()
    }


def _optimizer_inputs(ranks: int) -> list[tuple]:
    weights = torch.randn(24)
    return [(weights, torch.zeros(24 // ranks), torch.randn(3, 24), 0.1 * ranks) for _ in range(ranks)]


def _three_steps(answer: Callable, weights: torch.Tensor, momentum: torch.Tensor, steps: Tensors, lr: float) -> dict:
    for own in steps:
        answer(weights, own.clone(), momentum, lr)
    return {"weights": weights, "momentum": momentum}


def _with_momentum(inputs: list[tuple], rank: int, mistake: str = "") -> dict[str, torch.Tensor]:
    (start, _, _, lr), ranks = inputs[rank], len(inputs)
    weights, momentum, mine = start.clone(), torch.zeros_like(start), torch.arange(len(start)).chunk(ranks)[rank]
    total = torch.stack([arguments[2] for arguments in inputs]).sum(dim=0)
    for step in total if mistake == "sum" else total / ranks:
        momentum = step if mistake == "forgets" else 0.9 * momentum + step
        weights -= lr * momentum
    if mistake == "no gather":
        weights = start.index_copy(0, mine, weights[mine])
    return {"weights": weights, "momentum": 0 * momentum[mine] if mistake == "forgets" else momentum[mine]}


def _gradient_shards(ranks: int) -> list[tuple]:
    """On 2 ranks each is over the limit, on 3 only the whole is, and on 4 nothing is. On 1 it is all zero."""
    if ranks == 1:
        return [([torch.zeros(3), torch.zeros(2, 4)], 1.0)]
    pieces = [[torch.randn(3 + rank) * (rank + 1), torch.randn(2, 4)] for rank in range(ranks)]
    norms = torch.stack([nn.utils.parameters_to_vector(own).norm() for own in pieces])
    max_norm = {2: norms.min() / 2, 3: (norms.max() + norms.norm()) / 2, 4: norms.norm() * 1.2}[ranks]
    return [(own, max_norm.item()) for own in pieces]


def _pieces_after(answer: Callable, pieces: Tensors, max_norm: float) -> Tensors:
    answer(list(pieces), max_norm)
    return pieces


def _clipped(total: Callable[[torch.Tensor, int], torch.Tensor], most: float = 1.0) -> Callable:
    """An oracle that clips by `total(each rank's norm, rank)`."""

    def oracle(inputs: list[tuple], rank: int) -> Tensors:
        norms = torch.stack([nn.utils.parameters_to_vector(own).norm() for own, _ in inputs])
        pieces, max_norm = inputs[rank]
        return [piece * (max_norm / total(norms, rank)).clamp(max=most) for piece in pieces]

    return oracle


def _mlp_shards(ranks: int) -> list[tuple]:
    x, up, up_bias, down, down_bias = (torch.randn(shape) for shape in [(5, 4), (24, 4), (24,), (3, 24), (3,)])
    parts = zip(up.chunk(ranks), up_bias.chunk(ranks), down.chunk(ranks, dim=1))
    return [(x, *(part.contiguous().clone() for part in own), down_bias) for own in parts]


def _output_of_unchanged(answer: Callable, *tensors: torch.Tensor) -> Any:
    before = [tensor.clone() for tensor in tensors]
    output = answer(*tensors)
    if not same(tensors, before):
        raise ValueError("The function changed its arguments.")
    return output


def _mlp_output(inputs: list[tuple], biases: int = 1) -> torch.Tensor:
    x, ups, up_biases, downs, down_bias = zip(*inputs)
    hidden = (x[0] @ torch.cat(ups).T + torch.cat(up_biases)).relu()
    return hidden @ torch.cat(downs, dim=1).T + biases * down_bias[0]


def _stage_gradients(answer: Callable, stage: nn.Module, xs: Tensors, ys: Tensors) -> tuple[list[Any], int]:
    rows = [0]
    stage.register_forward_pre_hook(lambda _, args: rows.append(args[0].numel() // 4))
    answer(stage, xs, ys)
    return grads(stage), max(rows)


def _pipeline_send(attempt: Attempt) -> None:
    for ranks, count in [(2, 3), (3, 2), (4, 1)]:
        stages = [mlp(5, outputs=4) for _ in range(ranks)]
        xs, ys = ([torch.randn(6, 4) for _ in range(count)] for _ in range(2))
        model, trial = nn.Sequential(*stages), f"with len(xs) == {count}"
        flat = gradient(model, (torch.cat(xs), torch.cat(ys)))
        values = attempt.run(_stage_gradients, [(stage, xs, ys) for stage in stages], trial)
        calls = attempt.calls()
        if others := sorted(set(calls["op"]) - {"send", "recv", "barrier"}):
            attempt.fail(f"it called {listed(others)}.", "A stage talks only to its neighbours: use send and recv.")
        if max(rows for _, rows in values) > len(xs[0]):
            hint = "Stages overlap only while they work on different micro-batches. Pass one at a time."
            attempt.fail("the micro-batches went through a stage joined together.", hint)
        for rank, (got, _) in reversed(list(enumerate(values))):  # a mistake spreads towards the first stage
            expected = flat[4 * rank : 4 * rank + 4]
            what = f"the gradients on rank {rank} {apart(got, expected)}"
            if all(part is None for part in got):
                hint = "Autograd stops at a recv. Send the input's .grad back, and call output.backward(that) there."
                attempt.fail(f"the stage on rank {rank} has no gradients.", hint)
            if count > 1 and same(got, added(expected, times=count)):
                attempt.fail(what, "That is the sum over the micro-batches. Divide each loss by len(xs).")
            if count > 1 and same(got, added(expected, times=1 / count)):
                attempt.fail(what, "They were divided by len(xs) twice. Divide the loss, and nothing else.")
            if not same(got, expected):
                if got[0] is not None and same(got, added(expected, times=got[0].norm() / expected[0].norm())):
                    attempt.fail(what, "Only their scale is wrong. Divide each mean loss by len(xs), and nothing else.")
                hint = "Pair each gradient with its own micro-batch, and receive each input into a tensor of its own."
                attempt.fail(what, hint)
        attempt.limit_bytes(2 * count * xs[0].nbytes + 256, "Send one activation on and one gradient back, no more.")


_ONE_BUCKET = "Flatten all of them into one tensor, reduce that, and copy the slices back."
_ZERO_NORM = "The norm may be zero. Divide by it only if it is over the limit, or add 1e-6 to it as torch does."
_WHOLE_NORM = "The norm is that of the whole gradient. Add up the ranks' squared norms, and then take the root."

EXERCISES = [
    Exercise("shard-rows", parameters="rows, epoch", _examine=_shard_rows),
    Exercise(
        "score-once",
        parameters="model, x, y",
        hints={
            "deadlock": "A rank with no rows must still make every call that the others make.",
            "tuple index": "chunk() may return fewer parts than you ask for. tensor_split() and slices do not.",
        },
        _examine=_score_once,
    ),
    Exercise(
        "average-weights",
        _local_models,
        _mean_state,
        driver=_state_after,
        parameters="model",
        budget={"calls": 1},
        hints={
            lambda inputs, rank: inputs[rank][0].state_dict(): (
                "This rank still has its own weights. Every rank needs the mean of all, copied back into its model."
            ),
            lambda inputs, rank: _mean_state(inputs, rank, buffers=False): (
                "BatchNorm's running statistics are buffers, and model.parameters() leaves them out."
            ),
            lambda inputs, rank: _mean_state(inputs, rank, divide=False): (
                "all_reduce gives the sum. Divide it by the world size."
            ),
            "wrong": "Write the mean into each parameter and each floating-point buffer, in place.",
            "can't be cast": "num_batches_tracked is an integer, and the same on every rank. Leave it out.",
            "calls": f"On a slow link each call costs a round trip. {_ONE_BUCKET}",
        },
    ),
    Exercise(
        "shard-optimizer",
        _optimizer_inputs,
        _with_momentum,
        ranks=(2, 3, 4),
        driver=_three_steps,
        parameters="weights, grad, momentum, lr",
        budget={"calls": 6},
        hints={
            lambda inputs, rank: _with_momentum(inputs, rank, "sum"): (
                "That is the step for the sum of the gradients. Divide it by the world size."
            ),
            lambda inputs, rank: _with_momentum(inputs, rank, "forgets"): (
                "`momentum = ...` makes a new tensor, and the next step starts from zero again. Update it in place."
            ),
            lambda inputs, rank: _with_momentum(inputs, rank, "no gather"): (
                "Only this rank's slice of the weights moved. Gather the others' slices into `weights` itself."
            ),
            "wrong": (
                "Average the gradients, step this rank's slice in place by the two formulas as they are written, "
                "and gather all the slices into weights."
            ),
            "calls": "The check takes three steps, and each needs two calls: one to reduce, and one to gather.",
        },
    ),
    Exercise(
        "clip-shards",
        _gradient_shards,
        _clipped(lambda norms, rank: norms.norm()),
        ranks=(2, 3, 4, 1),
        driver=_pieces_after,
        parameters="grads, max_norm",
        budget={"calls": 1, "bytes": 64},
        hints={
            lambda inputs, rank: inputs[rank][0]: "Nothing was clipped. Go by the whole gradient, and scale in place.",
            _clipped(lambda norms, rank: norms[rank]): (
                "Each rank scaled by a different factor, which turns the gradient. Whose norm did it use?",
                _WHOLE_NORM,
            ),
            _clipped(lambda norms, rank: norms.sum()): "Norms do not add up. Their squares do.",
            lambda inputs, rank: [piece * torch.nan for piece in inputs[rank][0]]: _ZERO_NORM,
            _clipped(lambda norms, rank: norms.norm(), most=torch.inf): (
                "A gradient that is within the limit must stay as it is. Never scale by more than 1."
            ),
            "wrong": _WHOLE_NORM,
            "ZeroDivisionError": _ZERO_NORM,
            "deadlock": "Only the whole norm can say whether to clip, so every rank must make the call, every time.",
            "bytes": "The gradients must stay where they are. One number from each rank is enough.",
            "calls": "Add up this rank's squares first, and reduce that one number.",
        },
    ),
    Exercise(
        "split-mlp",
        _mlp_shards,
        lambda inputs, rank: _mlp_output(inputs),
        driver=_output_of_unchanged,
        parameters="x, up, up_bias, down, down_bias",
        budget={"calls": 1, "bytes": 60},
        hints={
            lambda inputs, rank: _mlp_output(inputs, biases=len(inputs)): (
                "Every rank added down_bias before the sum, so it counts once for each. Add it once."
            ),
            lambda inputs, rank: _mlp_output(inputs, biases=0): "down_bias is missing from the output.",
            lambda inputs, rank: _mlp_output([inputs[rank]]): (
                "That is the part from this rank's hidden units. The output is the sum of all the parts."
            ),
            "wrong": "Take each rank's hidden units through ReLU and `down`. Every rank needs the sum: it is no mean.",
            "changed its arguments": "The next call needs the same weights. Make a new tensor, not an in-place edit.",
            "bytes": "The hidden units never need to meet. Reduce only the output.",
            "calls": "ReLU works unit by unit, so nothing has to travel between the layers.",
        },
    ),
    Exercise(
        "pipeline-send",
        parameters="stage, xs, ys",
        hints={
            "deadlock": "send waits for its recv. Do neighbours make their calls in the same order?",
            "NoneType": "A received tensor gets a .grad only if you call requires_grad_() on it before using it.",
        },
        _examine=_pipeline_send,
    ),
]
