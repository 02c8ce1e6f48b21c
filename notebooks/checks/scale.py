"""Worksheet 4: data, optimizer state and layers, split over the ranks."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss

from labkit import Exercise
from labkit.common.words import listed
from labkit.workshop.trial import Trial
from labkit.workshop.values import as_array, same, shown

from .hints import ASSUMES_TWO, IS_A_SUM, RESEEDED, SEND_WAITS, last_calls, mistakes, only_if, raised_at, scaled
from .oracles import OUTPUTS, Named, column, count_rows, grads, mlp, seed_own_generators, shards, whole

Tensors = list[torch.Tensor]


# shard-rows


def _rows_of_epochs(answer: Callable, rows: int) -> tuple[list[Any], bool]:
    """The last of them is the first epoch again."""
    were_kept = seed_own_generators()
    epochs = [answer(rows, epoch) for epoch in (0, 1, 2, 0)]
    return [list(own) if hasattr(own, "__iter__") else own for own in epochs], were_kept()


def _judge_shares(trial: Trial) -> None:
    (rows,) = trial.inputs[0]
    by_rank = [[_row_numbers(trial, share, rows) for share in own] for own, _ in trial.values]
    *epochs, first_again = zip(*by_rank)
    for epoch, shares in enumerate(epochs):
        counts = collections.Counter(row for own in shares for row in own)
        missed = rows - len(counts)
        what = f"in epoch {epoch}, no rank got {missed} of the rows"
        if missed and counts.total() > len(counts):
            hint = "Shares fit together only if every rank has the same order, and takes another part of it. Do they?"
            stronger = "The order came from the rank's own generator. Use a torch.Generator that all ranks seed alike."
            is_random = first_again != epochs[0]
            trial.fail(f"{what}, and others were trained on twice.", (hint, stronger) if is_random else hint)
        if missed:
            hint = "Rows that do not divide evenly were dropped. Pad the order with repeats instead."
            trial.fail(f"{what}.", hint if missed == rows % trial.ranks else None)
        if len(set(map(len, shares))) > 1:
            hint = "A rank with more steps than the others would hang in DDP. Pad the order with repeats first."
            trial.fail(f"the ranks got {listed(map(len, shares))} rows.", hint)
        if counts.total() >= rows + trial.ranks:
            hint = "Each rank takes only its share. Repeat no more rows than it takes to make the shares equal."
            trial.fail(f"the ranks got {counts.total()} rows between them.", hint)
    if len({frozenset(shares[0]) for shares in epochs}) < len(epochs):
        hint = "Shuffle all the rows anew in each epoch, before they are shared out. Let the seed vary with epoch."
        trial.fail("rank 0 got the same rows in two epochs.", hint)
    if not all(column(trial.values, 1)):
        trial.fail("the rows are right, but the program's global generator was reseeded.", RESEEDED)


def _row_numbers(trial: Trial, value: Any, rows: int) -> list[int]:
    numbers = as_array(value)
    if numbers is None or numbers.ndim != 1 or not set(numbers.tolist()) <= set(range(rows)):
        trial.fail(f"it returned {shown(value)}.", "Return this rank's row numbers, each from 0 to rows - 1.")
    return numbers.tolist()


SHARD_ROWS = Exercise(
    "shard-rows",
    lambda ranks: [({2: 42, 3: 40}[ranks],)] * ranks,
    driver=_rows_of_epochs,
    judge=_judge_shares,
    describe=lambda inputs: f"with rows={inputs[0][0]}",
    parameters="rows, epoch",
)


# score-once


def _validation_set(ranks: int) -> list[tuple]:
    return [(mlp(6), *whole(shards([1] * {2: 11, 4: 3}[ranks])))] * ranks


def _score_and_count(answer: Callable, model: nn.Sequential, x: torch.Tensor, y: torch.Tensor) -> tuple[Any, int]:
    rows = count_rows(model)
    return answer(model, x, y), sum(rows)


def _score(inputs: list[tuple], rank: int, mistake: str = "") -> torch.Tensor:
    model, x, y = inputs[rank]
    ranks = len(inputs)
    errors = (model(x) - y).square().mean(dim=1)
    shares = [errors[first::ranks] for first in range(ranks)]
    means = torch.stack([share.mean() for share in shares])
    return {
        "padded": torch.cat([errors, errors[: -len(x) % ranks]]).mean(),
        "dropped": errors[: max(len(x) - len(x) % ranks, 1)].mean(),
        "own": means[rank],
        "means": means.nansum() / ranks,
        "means_of_chunks": torch.stack([chunk.mean() for chunk in errors.chunk(ranks)]).mean(),
        "nan": means @ torch.tensor([len(share) / len(x) for share in shares]),
        "sum_of_means": means.nansum(),
        "sum_of_rows": errors.sum(),
        "sum": errors.sum() * OUTPUTS,
        "per_row": errors.mean() * OUTPUTS,
    }.get(mistake, errors.mean())


def _judge_score(trial: Trial) -> None:
    scores, scored = zip(*trial.values)
    trial.compare(scores)
    rows = len(trial.inputs[0][1])
    if max(scored) >= min(rows // trial.ranks + trial.ranks, rows):
        hint = "That is right, and no faster than one process. Give each rank its share of the rows."
        trial.fail(f"one rank scored {max(scored)} of the {rows} rows.", hint)
    if sum(scored) < rows:
        hint = "The check counts the rows on their way through the model. Call model(...) on the rank's share."
        trial.fail(f"the score is right, but only {sum(scored)} of the {rows} rows went through the model.", hint)


_MEAN_OF_MEANS = "A mean of means gives a short share too much weight. Add up sums and counts, and divide once."
_NOT_DIVIDED = "That is a sum of the errors. Divide it by how many there are on all the ranks together."

SCORE_ONCE = Exercise(
    "score-once",
    _validation_set,
    _score,
    ranks=(2, 4),
    driver=_score_and_count,
    judge=_judge_score,
    describe=lambda inputs: f"with {len(inputs[0][1])} rows",
    parameters="model, x, y",
    hints={
        **mistakes(
            _score,
            padded=(
                "That is the score if the first row counts twice. Where does the extra one come from?",
                "DistributedSampler pads the shares with repeats. Slice the rows yourself.",
            ),
            dropped="The last rows were not scored. Shares may differ in length here: drop nothing.",
            own="That is the score of this rank's share. Add up the ranks' sums and counts.",
            means=_MEAN_OF_MEANS,
            means_of_chunks=_MEAN_OF_MEANS,
            nan="A rank with no rows has a mean of NaN. Its sum is 0: add up sums, and divide once.",
            sum_of_means="That is the sum of the ranks' own scores. Add up their errors and counts, and divide once.",
            sum_of_rows=_NOT_DIVIDED,
            sum=_NOT_DIVIDED,
            per_row="mse_loss is a mean over all the elements of y, not over its rows.",
        ),
        "deadlock": only_if(
            lambda trial: trial.ranks == 4 and set(trial.calls["rank"]) == {0, 1, 2},
            "A rank with no rows must still make every call that the others make.",
        ),
        "tuple index": only_if(
            lambda trial: raised_at(trial, "chunk"),
            "chunk() may return fewer parts than you ask for. tensor_split() and slices do not.",
        ),
    },
)


# average-weights


def _local_models(ranks: int) -> list[tuple]:
    models = [nn.Sequential(nn.Linear(4, 3 + ranks), nn.BatchNorm1d(3 + ranks)) for _ in range(ranks)]
    for model in models:
        for x, _ in shards([6] * 5):
            model(x)
    return [(model,) for model in models]


def _state_after(answer: Callable, model: nn.Module) -> Named:
    parameters = dict(model.named_parameters())  # as the optimizer has them, whatever the answer does to the model
    answer(model)
    return model.state_dict() | {name: parameter.detach() for name, parameter in parameters.items()}


def _mean_state(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    (model,) = inputs[rank]
    state = model.state_dict()
    floats = [name for name, tensor in state.items() if tensor.is_floating_point()]
    names = {"own": [], "no_buffers": list(dict(model.named_parameters()))}.get(mistake, floats)
    divisor = {"sum": 1, "two": 2}.get(mistake, len(inputs))
    return state | {name: sum(other.state_dict()[name] for (other,) in inputs) / divisor for name in names}


AVERAGE_WEIGHTS = Exercise(
    "average-weights",
    _local_models,
    _mean_state,
    driver=_state_after,
    parameters="model",
    budget={"calls": 1},
    hints={
        **mistakes(
            _mean_state,
            own="This rank still has its own weights. Every rank needs the mean of all, copied back into its model.",
            no_buffers="BatchNorm's running statistics are buffers, and model.parameters() leaves them out.",
            sum=IS_A_SUM,
            two=ASSUMES_TWO,
        ),
        "can't be cast": "num_batches_tracked is an integer, and the same on every rank. Leave it out.",
        "calls": "On a slow link each call costs a round trip. Flatten all into one tensor, reduce it, and copy back.",
    },
)


# shard-optimizer


def _optimizer_inputs(ranks: int) -> list[tuple]:
    weights = torch.randn(24)
    return [(weights, torch.zeros(24 // ranks), torch.randn(3, 24), 0.1 * ranks) for _ in range(ranks)]


def _three_steps(answer: Callable, weights: torch.Tensor, momentum: torch.Tensor, steps: Tensors, lr: float) -> Named:
    for own in steps:
        answer(weights, own.clone(), momentum, lr)
    return {"weights": weights, "momentum": momentum}


def _with_momentum(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    start, _, _, lr = inputs[rank]
    mine = torch.arange(len(start)).chunk(len(inputs))[rank]
    weights = start.clone()
    momentum = torch.zeros_like(start)
    for total in torch.stack(column(inputs, 2)).sum(dim=0):
        step = total / {"sum": 1, "two": 2}.get(mistake, len(inputs))
        momentum = step if mistake == "forgets" else 0.9 * momentum + step
        weights -= lr * momentum
    weights = {"no_gather": start.index_copy(0, mine, weights[mine]), "unchanged": start}.get(mistake, weights)
    return {"weights": weights, "momentum": 0 * momentum[mine] if mistake == "forgets" else momentum[mine]}


SHARD_OPTIMIZER = Exercise(
    "shard-optimizer",
    _optimizer_inputs,
    _with_momentum,
    driver=_three_steps,
    describe=lambda inputs: "taking 3 steps",
    parameters="weights, grad, momentum, lr",
    budget={"calls": 6},
    hints={
        **mistakes(
            _with_momentum,
            sum="That is the step for the sum of the gradients. Divide it by the world size.",
            two=ASSUMES_TWO,
            forgets="`momentum = ...` makes a new tensor, and the next step starts from zero. Update it in place.",
            no_gather="Only this rank's slice of the weights moved. Gather the others' slices into `weights` itself.",
            unchanged="The momentum is right, and no weight moved. Write the new ones into `weights` itself.",
        ),
        "calls": "Each of the three steps needs two calls: one to reduce, and one to gather.",
    },
)


# clip-shards

_ZERO_NORM = "The norm may be zero. Divide by it only if it is over the limit, or add 1e-6 to it as torch does."


def _gradient_shards(ranks: int) -> list[tuple]:
    """Each rank has some cases, which are its pieces and a limit. The answer is called once for each."""
    pieces = [[torch.randn(3 + rank) * (rank + 1), torch.randn(2, 4)] for rank in range(ranks)]
    norms = torch.stack([nn.utils.parameters_to_vector(own).norm() for own in pieces])
    limits = {
        2: {"all are over the limit": norms.min() / 2, "the whole is within the limit": norms.norm() * 1.2},
        3: {"only the whole is over": (norms.max() + norms.norm()) / 2, "some are over": norms.mean()},
    }[ranks]
    inputs = []
    for own in pieces:
        cases = {name: ([piece.clone() for piece in own], limit.item()) for name, limit in limits.items()}
        if ranks == 3:
            cases["all are zero"] = [torch.zeros(3), torch.zeros(2, 4)], 1.0
        inputs.append((cases,))
    return inputs


def _pieces_after(answer: Callable, cases: dict[str, tuple]) -> dict[str, Tensors]:
    for pieces, max_norm in cases.values():
        answer(list(pieces), max_norm)
    return {name: pieces for name, (pieces, _) in cases.items()}


def _clipped(inputs: list[tuple], rank: int, mistake: str = "") -> dict[str, Tensors]:
    clipped = {}
    for name, (pieces, max_norm) in inputs[rank][0].items():
        norms = torch.stack([nn.utils.parameters_to_vector(cases[name][0]).norm() for (cases,) in inputs])
        norm = {"own": norms[rank], "added": norms.sum(), "squared": norms.norm() ** 2}.get(mistake, norms.norm())
        factor = {
            "nothing": 1,
            "scales_up": max_norm / (norm + 1e-6),
            "nan": norm.clamp(max=max_norm) / norm,
        }.get(mistake, (max_norm / norm).clamp(max=1))
        clipped[name] = [piece * factor for piece in pieces]
    return clipped


def _case_count(trial: Trial) -> int:
    return len(trial.inputs[0][0])


CLIP_SHARDS = Exercise(
    "clip-shards",
    _gradient_shards,
    _clipped,
    driver=_pieces_after,
    describe=lambda inputs: f"clipping {len(inputs[0][0])} gradients",
    parameters="grads, max_norm",
    budget={"calls": _case_count, "bytes": lambda trial: 64 * _case_count(trial)},
    hints={
        **mistakes(
            _clipped,
            nothing="Nothing was clipped. Go by the whole gradient, and scale in place.",
            own=(
                "Each rank scaled by a different factor, which turns the gradient. Whose norm did it use?",
                "The norm is that of the whole gradient. Add up the ranks' squared norms, and then take the root.",
            ),
            added="Norms do not add up. Their squares do.",
            squared="That went by the sum of the squares. Take its root.",
            scales_up="A gradient that is within the limit must stay as it is. Never scale by more than 1.",
            nan=_ZERO_NORM,
        ),
        "ZeroDivisionError": only_if(lambda trial: trial.ranks == 3, _ZERO_NORM),
        "deadlock": "Only the whole norm can say whether to clip, so every rank must make the call, every time.",
        "bytes": "The gradients must stay where they are. One number from each rank is enough.",
        "calls": "Add up this rank's squares first, and reduce that one number.",
    },
)


# split-mlp


def _mlp_shards(ranks: int) -> list[tuple]:
    x, up, up_bias, down, down_bias = (torch.randn(shape) for shape in [(5, 4), (24, 4), (24,), (3, 24), (3,)])
    parts = zip(up.chunk(ranks), up_bias.chunk(ranks), down.chunk(ranks, dim=1))
    return [(x, *(part.contiguous().clone() for part in own), down_bias) for own in parts]


def _output_of_unchanged(answer: Callable, *tensors: torch.Tensor) -> tuple[Any, bool]:
    before = [tensor.clone() for tensor in tensors]
    return answer(*tensors), same(tensors, before)


def _mlp_output(inputs: list[tuple], rank: int, mistake: str = "") -> torch.Tensor:
    x, ups, up_biases, downs, down_biases = zip(*([inputs[rank]] if mistake == "own" else inputs))
    hidden = x[0] @ torch.cat(ups).T + torch.cat(up_biases)
    output = (hidden if mistake == "no_relu" else hidden.relu()) @ torch.cat(downs, dim=1).T
    if mistake == "mean":
        output /= len(inputs)
    return output + {"bias_on_each": len(inputs), "no_bias": 0}.get(mistake, 1) * down_biases[0]


def _judge_output(trial: Trial) -> None:
    outputs, are_unchanged = zip(*trial.values)
    if not all(are_unchanged):
        hint = "The next call needs the same weights. Make a new tensor, not an in-place edit."
        trial.fail("the function changed its arguments.", hint)
    trial.compare(outputs)


SPLIT_MLP = Exercise(
    "split-mlp",
    _mlp_shards,
    _mlp_output,
    driver=_output_of_unchanged,
    judge=_judge_output,
    parameters="x, up, up_bias, down, down_bias",
    budget={"calls": 1, "bytes": 60},
    hints={
        **mistakes(
            _mlp_output,
            bias_on_each="Every rank added down_bias before the sum, so it counts once for each. Add it once.",
            no_bias="down_bias is missing from the output.",
            no_relu="The ReLU is missing.",
            own="That is the part from this rank's hidden units. The output is the sum of all the parts.",
            mean="The parts were averaged. The output is their sum: it is no mean.",
        ),
        "bytes": "The hidden units never need to meet. Reduce only the output.",
        "calls": "ReLU works unit by unit, so nothing has to travel between the layers.",
    },
)


# pipeline-send


def _stages(ranks: int) -> list[tuple]:
    count = {2: 3, 3: 2}[ranks]
    xs = [torch.randn(6, 4) for _ in range(count)]
    ys = [torch.randn(6, 4) for _ in range(count)]
    return [(mlp(5, outputs=4), xs, ys) for _ in range(ranks)]


def _stage_gradients(answer: Callable, stage: nn.Sequential, xs: Tensors, ys: Tensors) -> tuple[Named, int]:
    rows = count_rows(stage)
    answer(stage, xs, ys)
    return grads(stage), max(rows)


def _gradients_of_stage(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    stage, xs, ys = inputs[rank]
    model = nn.Sequential(*column(inputs, 0))
    if mistake == "last_only":
        (mse_loss(model(xs[-1]), ys[-1]) / len(xs)).backward()
    elif mistake == "no_way_back":
        mse_loss(model[-1](model[:-1](torch.cat(xs)).detach()), torch.cat(ys)).backward()
    elif mistake == "reversed":
        outputs = [model[:-1](x) for x in xs]
        received = [output.detach().requires_grad_() for output in outputs]
        mse_loss(model[-1](torch.cat(received)), torch.cat(ys)).backward()
        torch.autograd.backward(outputs, [x.grad for x in reversed(received)])  # type: ignore[misc]
    else:
        mse_loss(model(torch.cat(xs)), torch.cat(ys)).backward()
    return grads(stage)


def _judge_pipeline(trial: Trial) -> None:
    gradients, rows = zip(*trial.values)
    others = sorted(set(trial.calls["op"]) - {"send", "recv", "barrier"})
    if others:
        trial.fail(f"it called {listed(others)}.", "A stage talks only to its neighbours: use send and recv.")
    if max(rows) > len(trial.inputs[0][1][0]):
        hint = "Stages overlap only while they work on different micro-batches. Pass one at a time."
        trial.fail("the micro-batches went through a stage joined together.", hint)
    trial.compare(gradients)


def _micro_batches(inputs: Any) -> int:
    return len(inputs[0][1])


PIPELINE_SEND = Exercise(
    "pipeline-send",
    _stages,
    _gradients_of_stage,
    driver=_stage_gradients,
    judge=_judge_pipeline,
    describe=lambda inputs: f"with len(xs) == {_micro_batches(inputs)}",
    parameters="stage, xs, ys",
    budget={"bytes": lambda trial: 2 * sum(x.nbytes for x in trial.inputs[0][1]) + 256},
    hints={
        **mistakes(
            _gradients_of_stage,
            last_only="Only the last micro-batch counts. Let the gradients add up, with no zero_grad() between them.",
            no_way_back="Autograd stops at a recv. Send the input's .grad back, and call output.backward(that) there.",
            reversed="The gradients come back in the other order. Pair each with its own micro-batch.",
        ),
        scaled(_gradients_of_stage, _micro_batches): (
            "That is the sum over the micro-batches. Divide each loss by len(xs)."
        ),
        scaled(_gradients_of_stage, lambda inputs: 1 / _micro_batches(inputs)): (
            "They were divided by len(xs) twice. Divide the loss, and nothing else."
        ),
        scaled(_gradients_of_stage, lambda inputs: _micro_batches(inputs) / len(inputs)): (
            "Only their scale is wrong: they were divided by the world size, and not by len(xs)."
        ),
        "deadlock": only_if(lambda trial: last_calls(trial) == ["send"] * trial.ranks, SEND_WAITS),
        "NoneType": only_if(
            lambda trial: raised_at(trial, ".grad"),
            ".grad is None until backward() reaches a tensor, which for a received one needs requires_grad_() first.",
        ),
        "bytes": "Send one activation on and one gradient back, no more.",
    },
)

EXERCISES = [SHARD_ROWS, SCORE_ONCE, AVERAGE_WEIGHTS, SHARD_OPTIMIZER, CLIP_SHARDS, SPLIT_MLP, PIPELINE_SEND]
