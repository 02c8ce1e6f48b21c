"""Worksheet 2: collectives, messages and DistributedDataParallel."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from labkit import Exercise
from labkit.common.tensors import tensors_in
from labkit.common.words import listed
from labkit.workshop.trial import Trial
from labkit.workshop.values import as_array, same, shown

from .hints import ASSUMES_TWO, IS_A_SUM, SEND_WAITS, last_calls, mistakes, only_if, scaled, silent_ranks
from .oracles import OUTPUTS, Batch, Named, Tanh, added, column, descend, gradient, grads, mlp, shards, weights, whole


def _empty_ranks_are_silent(trial: Trial) -> bool:
    """Whether the ranks that made no call are just those whose last argument is empty."""
    empty = {rank for rank, own in enumerate(trial.inputs) if not len(own[-1])}
    return bool(empty) and empty == silent_ranks(trial)


def _has_an_empty_rank(trial: Trial) -> bool:
    """Such a trial comes after one that the answer has passed."""
    return not all(len(own[-1]) for own in trial.inputs)


def _is_reordered(got: Any, expected: Any) -> bool:
    items = as_array(got)
    if items is None or items.shape != getattr(as_array(expected), "shape", None) or same(got, expected):
        return False
    return all(any(same(item, part) for item in items) for part in expected)


# global-mean


def _uneven_values(ranks: int) -> list[tuple]:
    lengths = {2: (2, 60), 3: (50, 0, 7)}[ranks]
    parts = [torch.rand(length) + 2 * rank - 1 for rank, length in enumerate(lengths)]
    if ranks == 3:
        parts[-1][::4] = 0  # a value like any other
    return [(part,) for part in parts]


def _global_mean(inputs: list[tuple], rank: int, mistake: str = "") -> torch.Tensor:
    parts = column(inputs, 0)
    values = torch.cat(parts)
    means = torch.stack([part.mean() for part in parts])
    return {
        "own": means[rank],
        "means": means.nansum() / len(parts),
        "nan": means @ torch.tensor([len(part) / len(values) for part in parts]),
        "sum": values.sum(),
        "by_ranks": values.sum() / len(parts),
        "own_count": values.sum() / len(parts[rank]),
        "no_zeros": values.sum() / values.count_nonzero(),
        "integers": torch.stack([part.sum().long() for part in parts]).sum() / len(values),
    }.get(mistake, values.mean())


GLOBAL_MEAN = Exercise(
    "global-mean",
    _uneven_values,
    _global_mean,
    describe=lambda inputs: f"holding {listed(map(len, column(inputs, 0)))} values",
    parameters="values",
    budget={"calls": 1, "bytes": 64},
    hints={
        **mistakes(
            _global_mean,
            own="That is the rank's own mean. Every rank has to hear from the others, as it does in dist.all_reduce.",
            means="A mean of means gives a short shard too much weight. Add up sums and counts.",
            nan="The mean of no values is NaN, and NaN times 0 is too. Their sum is 0.",
            sum="That is the sum of all the values. Divide it by their number.",
            by_ranks="That is the sum over the number of ranks. Divide it by the number of values.",
            own_count="That is the whole sum over this rank's count. Add up the counts too.",
            no_zeros="A zero is a value too. Count with len(values).",
            integers="A tensor of integers would round the sum, and it has. Use a floating-point one.",
        ),
        "deadlock": only_if(_empty_ranks_are_silent, "Every rank must make the same call, even one with no values."),
        "ZeroDivisionError": only_if(_has_an_empty_rank, "A rank may have no values. Add up the counts, then divide."),
        "bytes": "Send a sum and a count, not the values themselves.",
        "calls": "Each call pays the network's delay. Put the sum and the count into one tensor.",
    },
)


# gather-ragged

_BY_VALUE = "Real values went out with the padding: the data may hold anything. Trim by length, never by value."
_EQUAL_SIZES = (
    "all_gather needs tensors of one size. Gather the lengths first, pad to the longest, and trim afterwards."
)


def _ragged_values(ranks: int) -> list[tuple]:
    lists = {
        2: [[71, 52], [33, 94, 15, 66, 27]],
        3: [[7, 0, -1, -100, -(2**63), 2**24 + 1, 2**53 + 1], [], [*range(1, 5_000)]],
    }[ranks]
    return [(torch.tensor(own, dtype=torch.int64),) for own in lists]


class _Padding(TorchFunctionMode):
    """Notes what else is in the tensors that carry this rank's values into a collective."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self._own = set(values.tolist())
        self.seen: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if "distributed" in str(getattr(function, "__module__", "")):
            for tensor in tensors_in([args, kwargs]):
                held = set(tensor.flatten().tolist())
                if not tensor.is_floating_point() and held >= self._own:
                    self.seen |= held - self._own
        return function(*args, **kwargs or {})


def _gather_twice(answer: Callable, values: torch.Tensor) -> tuple[Any, Any, torch.Tensor]:
    """The second time, whatever the answer padded with is in the data too, at the end, where padding would be."""
    with _Padding(values) as padding:
        first = answer(values.clone())
    box = [sorted(padding.seen)[:4]]
    dist.broadcast_object_list(box, src=0)
    with_padding = torch.cat([values, values.new_tensor(box[0])])
    return first, answer(with_padding.clone()), with_padding


def _gathered(inputs: list[tuple], rank: int, mistake: str = "") -> torch.Tensor:
    parts = column(inputs, 0)
    values = torch.cat(parts)
    return {
        "own": parts[rank],
        "doubles": values.double().long(),
        "floats": values.float().long(),
    }.get(mistake, values)


def _judge_gathering(trial: Trial) -> None:
    _name_mistake_in_gathering(trial, column(trial.values, 0), column(trial.inputs, 0))
    trial.compare(column(trial.values, 0))
    parts = column(trial.values, 2)
    _name_mistake_in_gathering(trial, column(trial.values, 1), parts)
    if not all(same(got, torch.cat(parts)) for got in column(trial.values, 1)):
        trial.fail(f"a second call, with {shown(parts)}, gave other values than those.")


def _name_mistake_in_gathering(trial: Trial, values: list[Any], parts: list[torch.Tensor]) -> None:
    array = as_array(values[0])
    if array is None or array.ndim != 1:
        return
    got = array.tolist()
    expected = torch.cat(parts).tolist()
    what = f"rank 0 returned {shown(got)}, where the ranks had {shown(parts)}."
    if got and array.dtype.kind == "f":
        trial.fail(what, "The integers became floats. Give the padding and the buffers the dtype of `values`.")
    if got in (expected, parts[0].tolist()) or not got:
        return
    longest = max(map(len, parts))
    if len(got) == longest * len(parts) and got[: len(parts[0])] == parts[0].tolist():
        trial.fail(what, "The padding is still in it. Cut each part to the length that its rank reported.")
    cut_at = len(got) - sum(sorted(map(len, parts))[:-1])
    if got == torch.cat([part[:cut_at] for part in parts]).tolist() and cut_at < longest - 4:
        trial.fail(what, f"Each part was cut to {cut_at} values. A part may have any length, so assume no largest one.")
    kept = set(got)
    if got == [value for value in expected if value in kept] and len(set(expected) - kept) <= 4:
        trial.fail(what, _BY_VALUE)


GATHER_RAGGED = Exercise(
    "gather-ragged",
    _ragged_values,
    _gathered,
    driver=_gather_twice,
    judge=_judge_gathering,
    parameters="values",
    hints={
        **mistakes(
            _gathered,
            own="Those are the rank's own values. Return what it gathered from all the ranks.",
            doubles="Large integers changed on the way, as they do in floats. Keep the dtype of `values`.",
            floats="Large integers changed on the way, as they do in floats. Keep the dtype of `values`.",
        ),
        "mismatch": only_if(
            lambda trial: set(last_calls(trial)) == {"all_gather"} and len(set(last_calls(trial, "size"))) > 1,
            _EQUAL_SIZES,
        ),
        "invalid tensor size": _EQUAL_SIZES,
    },
)


# ring-gather


def _ring_inputs(ranks: int) -> list[tuple]:
    shape, dtype = {2: ((2, 3), torch.float32), 3: ((2,), torch.int64)}[ranks]
    return [((torch.randint(10, shape) + 10 * (rank + 1)).to(dtype),) for rank in range(ranks)]


def _round_the_ring(inputs: list[tuple], rank: int, mistake: str = "") -> list[torch.Tensor]:
    parts = column(inputs, 0)
    if mistake == "no_relay":  # the rank before this one sends its own tensor in every round
        return [parts[rank] if owner == rank else parts[rank - 1] for owner in range(len(parts))]
    if mistake == "one_buffer":  # which holds what came last
        return [parts[rank] if owner == rank else parts[(rank + 1) % len(parts)] for owner in range(len(parts))]
    return parts


def _judge_ring(trial: Trial) -> None:
    others = sorted(set(trial.calls["op"]) - {"send", "recv", "barrier"})
    if others:
        trial.fail(f"it called {listed(others)}.", "Build it from sends and receives alone, with batch_isend_irecv.")
    sends = trial.calls.query("op == 'send'")
    for sender, receiver in zip(sends["rank"], sends["peer"]):
        if receiver != (sender + 1) % trial.ranks:
            hint = "In a ring, a rank sends only to rank + 1. Pass on what you received in the last round."
            trial.fail(f"rank {sender} sent to rank {receiver}.", hint, timeline=True)
    for rank, got in enumerate(trial.values):
        what = f"rank {rank} returned {shown(got)}."
        if _is_reordered(got, column(trial.before, 0)):
            trial.fail(what, "All are there, in the wrong order. In round k you get rank - k - 1's, from k = 0.")
        if 0 < len(sends) < trial.ranks * (trial.ranks - 1) and not same(got, column(trial.before, 0)):
            hint = "A tensor moves one rank on in each round, so it takes world_size - 1 rounds to reach them all."
            trial.fail(what, hint, timeline=True)
    trial.compare()


RING_GATHER = Exercise(
    "ring-gather",
    _ring_inputs,
    _round_the_ring,
    judge=_judge_ring,
    describe=lambda inputs: f"holding {shown(column(inputs, 0))}",
    parameters="tensor",
    budget={"bytes": lambda trial: (trial.ranks - 1) * trial.inputs[0][0].nbytes},
    hints={
        **mistakes(
            _round_the_ring,
            no_relay="Each rank sent its own tensor in every round. Send on the tensor that you last received.",
            one_buffer="Each tensor that came in overwrote the one before. Receive each into a buffer of its own.",
        ),
        "deadlock": only_if(lambda trial: last_calls(trial) == ["send"] * trial.ranks, SEND_WAITS),
        "bytes": "Send one tensor a round, for world_size - 1 rounds.",
    },
)


# average-gradients


def _equal_shards(ranks: int) -> list[tuple]:
    model = mlp(3 + 2 * ranks)
    model[0].requires_grad_(ranks == 2)
    return [(model, *batch) for batch in shards([4] * ranks)]


def _backward_then_average(answer: Callable, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Named:
    mse_loss(model(x), y).backward()
    answer(model)
    return grads(model)


def _whole_gradient(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    """For ranks that each have a model, x and y."""
    model = inputs[0][0]
    batches = [own[1:] for own in inputs]
    if mistake == "own":
        return gradient(model, batches[rank])
    if mistake == "unweighted":
        return added(*(gradient(model, batch) for batch in batches), times=1 / len(batches))
    right = gradient(model, whole(batches))
    if mistake == "zeros":
        return {name: 0 * p if grad is None else grad for (name, grad), p in zip(right.items(), model.parameters())}
    return right


AVERAGE_GRADIENTS = Exercise(
    "average-gradients",
    _equal_shards,
    _whole_gradient,
    driver=_backward_then_average,
    describe=lambda inputs: "with a model of two layers" if len(inputs) == 2 else "with the first layer frozen",
    parameters="model",
    budget={"calls": 1},
    hints={
        **mistakes(
            _whole_gradient,
            own="They are still the rank's own. torch.cat copies, so copy the result back to .grad.",
            zeros="A frozen parameter's .grad must stay None, or momentum and weight decay would move it.",
        ),
        scaled(_whole_gradient, len): IS_A_SUM,
        scaled(_whole_gradient, lambda inputs: len(inputs) / 2): ASSUMES_TWO,
        "NoneType": only_if(
            lambda trial: trial.ranks == 3, "A frozen parameter has no gradient. Leave out those whose .grad is None."
        ),
        "calls": "Do as DDP's buckets do: flatten the gradients into one tensor, and reduce that.",
    },
)


# uneven-shards


def _uneven_shards(ranks: int) -> list[tuple]:
    model = mlp(6)
    return [(model, *batch) for batch in shards({2: (2, 14), 3: (9, 1, 4)}[ranks])]


def _gradients_under_ddp(answer: Callable, model: nn.Module, *args: Any) -> Named:
    answer(DistributedDataParallel(model), *args)
    return grads(model)


UNEVEN_SHARDS = Exercise(
    "uneven-shards",
    _uneven_shards,
    _whole_gradient,
    driver=_gradients_under_ddp,
    describe=lambda inputs: f"with shards of {listed(map(len, column(inputs, 1)))} samples",
    parameters="model, x, y",
    hints={
        **mistakes(
            _whole_gradient,
            unweighted="DDP gives each rank an equal say. Weight the loss by the rank's share of samples.",
        ),
        scaled(_whole_gradient, lambda inputs: 1 / len(inputs)): (
            "They are too small by the world size, since DDP divides by it. Multiply it back."
        ),
        scaled(_whole_gradient, lambda inputs: 2 / len(inputs)): ASSUMES_TWO,
        scaled(_whole_gradient, lambda inputs: OUTPUTS): (
            "They are too large by the width of y. mse_loss is a mean over y.numel() elements, not over its rows."
        ),
    },
)


# accumulate


def _batches_to_accumulate(ranks: int) -> list[tuple]:
    model = mlp(6)
    return [(model, shards([4] * {2: 3, 3: 1}[ranks])) for _ in range(ranks)]


def _gradients_and_memory(answer: Callable, model: nn.Sequential, batches: list[Batch]) -> tuple[Named, int, int]:
    """With the most rows in one forward pass, and the most graphs that were alive at once."""
    rows = [0]
    graphs = [0]

    def observe(hidden: torch.Tensor) -> None:
        rows.append(hidden.numel() // hidden.shape[-1])
        if hidden.requires_grad:
            graphs.append(graphs[-1] + 1)
            hidden.register_hook(lambda _: graphs.append(graphs[-1] - 1))

    model[1] = Tanh(observe)
    return _gradients_under_ddp(answer, model, batches), max(rows), max(graphs)


def _accumulated(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    model, own = inputs[rank]
    if mistake.startswith("last"):
        last = gradient(model, whole(batches[-1] for _, batches in inputs))
        return added(last, times=1 / len(own) if mistake == "last_divided" else 1)
    return gradient(model, whole(batch for _, batches in inputs for batch in batches))


def _judge_accumulation(trial: Trial) -> None:
    gradients, rows, graphs = zip(*trial.values)
    if max(rows) > 4:
        hint = "Joined batches need the memory that accumulating is meant to save. Pass one at a time."
        trial.fail(f"{max(rows)} rows went through the model at once, and a batch has 4.", hint)
    if max(graphs) > 1:
        hint = "A loss keeps its activations until backward(), so summing losses saves no memory. Call it on each."
        trial.fail(f"the activations of {max(graphs)} batches were in memory at once.", hint)
    if not same(gradients[0], gradients[-1]):
        hint = "They agree only after DDP has averaged them. The last forward and backward must be outside no_sync()."
        trial.fail("the ranks ended with different gradients.", hint, timeline=True)
    trial.compare(gradients)


_ONLY_THE_LAST = "Only the last batch counts. Call backward() on each, with no zero_grad() between."

ACCUMULATE = Exercise(
    "accumulate",
    _batches_to_accumulate,
    _accumulated,
    driver=_gradients_and_memory,
    judge=_judge_accumulation,
    describe=lambda inputs: f"with len(batches) == {len(inputs[0][1])}",
    parameters="model, batches",
    budget={"calls": 1},
    hints={
        **mistakes(_accumulated, last=_ONLY_THE_LAST, last_divided=_ONLY_THE_LAST),
        scaled(_accumulated, lambda inputs: len(inputs[0][1])): (
            "That is the sum over the batches. Divide each loss by len(batches)."
        ),
        scaled(_accumulated, lambda inputs: 1 / len(inputs)): (
            "They are too small by the world size. DDP divides by it already."
        ),
        "calls": only_if(
            lambda trial: trial.calls["origin"].all(),
            "DDP decides during forward whether to reduce. Put forward and backward in no_sync(), except the last.",
        ),
    },
)


# policy-cadence


def _two_networks(ranks: int) -> list[tuple]:
    steps, every = {2: (7, 3), 3: (3, 1)}[ranks]
    networks = mlp(4), mlp(64, outputs=3)
    rounds = [[(x, y, torch.randint(3, (4,))) for x, y in shards([4] * ranks)] for _ in range(steps)]
    return [(*networks, column(rounds, rank), every) for rank in range(ranks)]


def _train_both(answer: Callable, value: nn.Module, policy: nn.Module, *args: Any) -> dict[str, Named]:
    answer(value, policy, *args)
    return {"value": weights(value), "policy": weights(policy)}


def _with_momentum(model: nn.Module, batches: list[Any], loss: Callable, zero_grad: bool = True) -> Named:
    """SGD(lr=0.1, momentum=0.9). A batch of None stands for a step with a gradient of zero."""
    model = copy.deepcopy(model)
    grad = velocity = added(weights(model), times=0)
    for batch in batches:
        grad = added(grad, times=0 if zero_grad else 1)
        if batch:
            grad = added(grad, gradient(model, batch, loss))
        velocity = added(added(velocity, times=0.9), grad)
        descend(model, velocity, 0.1)
    return weights(model)


def _both_trained(inputs: list[tuple], rank: int, mistake: str = "") -> dict[str, Named]:
    value, policy, _, every = inputs[0]
    wholes = [whole(batches) for batches in zip(*column(inputs, 2))]
    for_value = [(x, returns) for x, returns, _ in wholes]
    every_batch = [(x, actions) for x, _, actions in wholes]
    for_policy: Any = {
        "never": [],
        "always": every_batch,
        "late": every_batch[every - 1 :: every],
        "zero_steps": [None if step % every else batch for step, batch in enumerate(every_batch)],
    }.get(mistake, every_batch[::every])
    return {
        "value": _with_momentum(value, for_value, mse_loss, mistake not in ("stale_value", "both_stale")),
        "policy": _with_momentum(policy, for_policy, cross_entropy, mistake not in ("stale_policy", "both_stale")),
    }


def _judge_cadence(trial: Trial) -> None:
    if not same(trial.values[0], trial.values[-1]):
        hint = "Some gradient was never averaged. Wrap each network in DDP, and call it through its wrapper."
        trial.fail("the ranks ended with different weights.", hint)
    trial.compare()


def _bytes_of_used_gradients(trial: Trial) -> int:
    """With the weights that DDP broadcasts when it wraps a network, and a little for its bookkeeping."""
    value, policy, batches, every = trial.inputs[0]
    value_bytes, policy_bytes = (sum(p.nbytes for p in model.parameters()) for model in (value, policy))
    broadcast = trial.calls.query("op == 'broadcast' and rank == 0")["bytes"].sum()
    return len(batches) * value_bytes + len(batches[::every]) * policy_bytes + int(broadcast) + 500


_CADENCE = "Update it on batches 0, every, 2 * every and so on."
_ZERO_GRAD = "backward() adds to .grad, so earlier gradients are still in it. Call zero_grad() on"

POLICY_CADENCE = Exercise(
    "policy-cadence",
    _two_networks,
    _both_trained,
    driver=_train_both,
    judge=_judge_cadence,
    describe=lambda inputs: f"with {len(inputs[0][2])} batches and every={inputs[0][3]}",
    parameters="value, policy, batches, every",
    budget={"bytes": _bytes_of_used_gradients},
    hints={
        **mistakes(
            _both_trained,
            never=f"The policy was never updated. {_CADENCE}",
            always=f"The policy was updated on every batch. {_CADENCE}",
            late=f"The policy was first updated on batch every - 1. {_CADENCE}",
            zero_steps="Momentum moves weights even when the gradient is zero. Skip the policy's step altogether.",
            stale_value=f"{_ZERO_GRAD} the value network's optimizer.",
            stale_policy=f"{_ZERO_GRAD} the policy's optimizer.",
            both_stale=f"{_ZERO_GRAD} both optimizers.",
        ),
        "ddp": only_if(
            lambda trial: trial.finding and len(trial.finding.parameters) == 4,
            "A wrapper expects a gradient for all of its parameters on each step. Use one wrapper per network.",
        ),
        "bytes": "The policy's gradients need not travel on steps that do not use them. Give it a wrapper of its own.",
    },
)


# sharded-lookup

_NO_ROWS = "No rows still have a width: shard.new_empty(0, shard.shape[1])."


def _sharded_table(ranks: int) -> list[tuple]:
    lists = {2: [[7, 2, 9, 2, 4], [0, 5_999, 6]], 3: [[4, 3, 5, 3, 1_000], [], [2, 9, 1, 8]]}[ranks]
    table = torch.randn(6_000, 8)
    return [(table[rank::ranks].clone(), torch.tensor(ids, dtype=torch.int64)) for rank, ids in enumerate(lists)]


def _looked_up(inputs: list[tuple], rank: int, mistake: str = "") -> torch.Tensor:
    shard, ids = inputs[rank]
    if mistake == "own_shard":
        return shard[ids // len(inputs)]
    table = torch.stack(column(inputs, 0), dim=1).flatten(0, 1)
    if mistake == "no_width" and not len(ids):
        return torch.empty(0)
    return table[ids.unique() if mistake == "unique" else ids]


def _judge_lookup(trial: Trial) -> None:
    for rank, got in enumerate(trial.values):
        if _is_reordered(got, _looked_up(list(trial.before), rank)):
            hint = "They must come in the order of `ids`. Undo the sort that grouped the ids by their owner."
            trial.fail(f"rank {rank} has the right rows in the wrong order.", hint)
    trial.compare()


SHARDED_LOOKUP = Exercise(
    "sharded-lookup",
    _sharded_table,
    _looked_up,
    judge=_judge_lookup,
    describe=lambda inputs: f"asking for the ids {shown(column(inputs, 1))}",
    parameters="shard, ids",
    budget={"bytes": 10_000},
    hints={
        **mistakes(
            _looked_up,
            own_shard="All came from this rank's shard. Row i is on rank i % world_size. Ask that rank for it.",
            no_width=f"This rank asked for no ids. {_NO_ROWS}",
            unique="Return one row for each id, repeated ids too.",
        ),
        "non-empty": f"A rank may ask for no ids, or be asked for none. {_NO_ROWS}",
        "tensor of 0 elements": f"-1 cannot stand for the width of an empty tensor. {_NO_ROWS}",
        "mismatch": only_if(
            lambda trial: not trial.calls["rank"].duplicated().any() and len(set(last_calls(trial))) == 1,
            "A rank must know how much each other rank will send it. Exchange the counts first.",
        ),
        "deadlock": only_if(
            _empty_ranks_are_silent, "A rank that wants no rows still owns some. It must make every call too."
        ),
        "bytes": "The shards must stay where they are. Send ids to their owners, and rows back.",
    },
)

EXERCISES = [
    GLOBAL_MEAN,
    GATHER_RAGGED,
    RING_GATHER,
    AVERAGE_GRADIENTS,
    UNEVEN_SHARDS,
    ACCUMULATE,
    POLICY_CADENCE,
    SHARDED_LOOKUP,
]
