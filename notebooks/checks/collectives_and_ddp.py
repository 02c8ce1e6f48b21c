"""Worksheet 2: collectives, messages and DistributedDataParallel."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from labkit.common.words import listed
from labkit.workshop.attempt import Attempt, call
from labkit.workshop.exercise import Exercise
from labkit.workshop.values import as_array, same, shown

from .oracles import (
    Batch,
    Tensors,
    added,
    apart,
    descend,
    first_wrong,
    gradient,
    grads,
    mlp,
    shards,
    weights,
    whole,
)

_EQUAL_SIZES = (
    "all_gather needs tensors of one size. Gather the lengths first, pad to the longest, and trim afterwards."
)
_NO_ROWS = "No rows still have a width: shard.new_empty(0, shard.shape[1])."
_NO_VALUES = "Every rank must make the same call, even one that has no values."


def _uneven_values(ranks: int) -> list[tuple]:
    lengths = {2: (2, 60), 3: (50, 0, 7), 4: (0, 3, 1, 9)}[ranks]
    parts = [torch.rand(length) + 2 * rank - 1 for rank, length in enumerate(lengths)]
    if ranks == 4:
        parts[-1][::4] = 0  # a value like any other
    return [(part,) for part in parts]


class _Padding(TorchDispatchMode):
    """Notes what else is in the tensors that carry this rank's values."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self._own = set(values.tolist())
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        for tensor in tree_leaves(args) if op.namespace == "c10d" else ():
            if isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.int32, torch.int64):
                held = set(tensor.flatten().tolist())
                self.seen |= held - self._own if held >= self._own else set()
        return op(*args, **kwargs or {})


def _gather_and_spy(answer: Callable, values: torch.Tensor) -> tuple[Any, set[int]]:
    with _Padding(values) as padding:
        return answer(values), padding.seen


def _gather_ragged(attempt: Attempt) -> None:
    padding = sorted(_gather_trial(attempt, [[71, 52], [33, 94, 15, 66, 27]]))[:4]
    # Whatever the answer padded with is now in the data, and also where padding would be.
    _gather_trial(attempt, [[5, *padding, 8, 2, *padding], [], [7, 0, -1, -100, -(2**63)], [4, *padding]])
    _gather_trial(attempt, [[], [2**24 + 1, 2**53 + 1], [*range(5_000)]])


def _gather_trial(attempt: Attempt, lists: list[list[int]]) -> set[int]:
    """Returns what rank 0 padded its values with."""
    parts = [torch.tensor(own, dtype=torch.int64) for own in lists]
    expected = torch.cat(parts)
    values = attempt.run(_gather_and_spy, [(part,) for part in parts], f"holding {shown(parts)}")
    for rank, (got, _) in enumerate(values):
        what, array = f"rank {rank} returned {shown(got)}, not {shown(expected)}.", as_array(got)
        if array is not None and array.dtype.kind == "f":
            attempt.fail(what, "The integers became floats. Give the padding and the buffers the dtype of `values`.")
        if same(got, expected):
            continue
        if array is not None and array.size == max(map(len, lists)) * len(lists):
            attempt.fail(what, "The padding is still in it. Cut each part to the length that its rank reported.")
        if array is not None and array.shape == expected.shape and np.allclose(array, expected.numpy()):
            attempt.fail(what, "Large integers changed on the way, as they do in floats. Keep the dtype of `values`.")
        if array is not None and max(map(len, lists)) < array.size < len(expected):
            hint = "Real values went out with the padding: the data may hold anything. Trim by length, never by value."
            attempt.fail(what, hint)
        if array is not None and len(lists[rank]) < array.size < len(expected):
            attempt.fail(what, "Some values are missing. A part may have any length, so assume no largest one.")
        attempt.fail(what, "Every rank returns one flat tensor: rank 0's values, then rank 1's, and so on.")
    return values[0][1]


def _ring_gather(attempt: Attempt) -> None:
    for ranks, shape, dtype in [(2, (3,), torch.float32), (3, (2,), torch.int64), (4, (2, 3), torch.float32)]:
        parts = [(torch.randint(10, shape) + 10 * (rank + 1)).to(dtype) for rank in range(ranks)]
        values = attempt.run(call, [(part,) for part in parts], f"holding {shown(parts)}")
        calls = attempt.calls()
        if others := sorted(set(calls["op"]) - {"send", "recv", "barrier"}):
            attempt.fail(f"it called {listed(others)}.", "Build it from send and recv, or isend and irecv, alone.")
        sends = calls[calls["op"] == "send"]
        for sender, receiver in zip(sends["rank"], sends["peer"]):
            if receiver != (sender + 1) % ranks:
                hint = "In a ring, a rank sends only to rank + 1. Pass on what you received in the last round."
                attempt.fail(f"rank {sender} sent to rank {receiver}.", hint, timeline=True)
        if (rank := first_wrong(values, parts)) is not None:
            got = values[rank]
            what = f"rank {rank} returned {shown(got)}."
            if len(sends) < ranks * (ranks - 1):
                hint = "A tensor moves one rank on in each round, so it takes world_size - 1 rounds to reach them all."
                attempt.fail(what, hint, timeline=True)
            if _has_all(got, parts):
                attempt.fail(what, "All are there, in the wrong order. In round k you get rank - k - 1's, from k = 0.")
            attempt.fail(what, "Send on the tensor that you last received, and receive each into a buffer of its own.")
        attempt.limit_bytes((ranks - 1) * parts[0].nbytes, "Send one tensor a round, for world_size - 1 rounds.")


def _has_all(got: Any, expected: Any) -> bool:
    items = as_array(got)
    return items is not None and items.ndim > 0 and all(any(same(item, part) for item in items) for part in expected)


def _backward_then_average(answer: Callable, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> list[Any]:
    nn.functional.mse_loss(model(x), y).backward()
    answer(model)
    return grads(model)


def _average_gradients(attempt: Attempt) -> None:
    for ranks, hidden, frozen in [(2, 5, False), (3, 7, True)]:
        model, batches = mlp(hidden), shards([4] * ranks)
        model[0].requires_grad_(not frozen)
        expected = gradient(model, whole(batches))
        trial = "with the first layer frozen" if frozen else "with a model of two layers"
        values = attempt.run(_backward_then_average, [(model, *batch) for batch in batches], trial)
        if (rank := first_wrong(values, expected)) is not None:
            got = values[rank]
            what = f"the gradients on rank {rank} {apart(got, expected)}"
            if same(got, gradient(model, batches[rank])):
                attempt.fail(what, "They are still the rank's own. torch.cat copies, so copy the result back to .grad.")
            if same(got, added(expected, times=ranks)):
                attempt.fail(what, "all_reduce gives the sum. Divide it by the world size.")
            if [part is None for part in got] != [part is None for part in expected]:
                attempt.fail(what, "A frozen parameter's .grad must stay None, and every other one must be kept.")
            attempt.fail(what, "Divide by dist.get_world_size(), keep the gradients' dtype, and put each slice back.")
        attempt.limit_calls(1, "Do as DDP's buckets do: flatten the gradients into one tensor, and reduce that.")


def _gradients_under_ddp(answer: Callable, model: nn.Module, *args: Any) -> list[Any]:
    answer(DistributedDataParallel(model), *args)
    return grads(model)


def _uneven_shards(attempt: Attempt) -> None:
    for sizes in [(2, 14), (9, 1, 4)]:
        model, batches = mlp(5), shards(sizes)
        expected, own = gradient(model, whole(batches)), [gradient(model, batch) for batch in batches]
        inputs = [(model, *batch) for batch in batches]
        values = attempt.run(_gradients_under_ddp, inputs, f"with shards of {listed(sizes)} samples")
        if (rank := first_wrong(values, expected)) is not None:
            got = values[rank]
            what = f"the gradients on rank {rank} {apart(got, expected)}"
            if same(got, added(*own, times=1 / len(sizes))):
                attempt.fail(what, "DDP gives each rank an equal say. Weight the loss by the rank's share of samples.")
            if same(got, added(expected, times=1 / len(sizes))):
                attempt.fail(what, "They are too small by the world size, since DDP divides by it. Multiply it back.")
            if same(got, added(expected, times=2)):
                attempt.fail(what, "They are doubled. DDP divides by the world size, and mse_loss by y.numel().")
            attempt.fail(what, "all_reduce the number of samples, scale the mean loss, and call backward() on that.")


def _gradients_and_memory(answer: Callable, model: nn.Module, batches: list[Batch]) -> tuple[list[Any], int, int]:
    """With the most rows in one forward pass, and the most graphs that were alive at once."""
    rows, graphs = [0], [0]

    def note(_: nn.Module, args: Any, output: torch.Tensor) -> None:
        rows.append(output.numel() // output.shape[-1])
        if output.requires_grad:
            graphs.append(graphs[-1] + 1)
            output.register_hook(lambda _: graphs.append(graphs[-1] - 1))

    model.register_forward_hook(note)
    return _gradients_under_ddp(answer, model, batches), max(rows), max(graphs)


def _accumulate(attempt: Attempt) -> None:
    for ranks, count in [(2, 3), (3, 4), (2, 1)]:
        model, batches = mlp(5), [shards([4] * count) for _ in range(ranks)]
        expected = gradient(model, whole([batch for own in batches for batch in own]))
        trial = f"with len(batches) == {count}"
        values, rows, graphs = zip(*attempt.run(_gradients_and_memory, [(model, own) for own in batches], trial))
        if max(rows) > 4:
            hint = "Joined batches need the memory that accumulating is meant to save. Pass one at a time."
            attempt.fail(f"{max(rows)} rows went through the model at once, and a batch has 4.", hint)
        if max(graphs) > 1:
            hint = "A loss keeps its activations until backward(), so summing losses saves no memory. Call it on each."
            attempt.fail(f"the activations of {max(graphs)} batches were in memory at once.", hint)
        if (rank := first_wrong(values, expected)) is not None:
            what = f"the gradients on rank {rank} {apart(values[rank], expected)}"
            if not same(values[0], values[-1]):
                hint = "The ranks disagree. The last batch's forward and backward must both be outside no_sync()."
                attempt.fail(what, hint, timeline=True)
            if same(values[rank], added(expected, times=count)):
                attempt.fail(what, "That is the sum over the batches. Divide each loss by len(batches).")
            attempt.fail(what, "Every batch must count once. Call backward() on each, with no zero_grad() between.")
        hint = "DDP decides during forward whether to reduce. Put forward and backward in no_sync(), except the last."
        attempt.limit_calls(1, hint)


def _train_both(answer: Callable, value: nn.Module, policy: nn.Module, *args: Any) -> list[Tensors]:
    answer(value, policy, *args)
    return [weights(value), weights(policy)]


def _with_momentum(model: nn.Module, batches: list[Batch | None], loss: Callable) -> Tensors:
    """SGD(lr=0.1, momentum=0.9). None stands for a step with a gradient of zero."""
    model, velocity = copy.deepcopy(model), added(weights(model), times=0)
    for batch in batches:
        velocity = added(velocity, times=0.9)
        if batch:
            velocity = added(velocity, gradient(model, batch, loss))
        descend(model, velocity, 0.1)
    return weights(model)


def _policy_cadence(attempt: Attempt) -> None:
    for ranks, steps, every in [(2, 7, 3), (2, 2, 1), (3, 6, 2)]:
        value, policy = mlp(4), mlp(64, outputs=3)
        rounds = [[(x, y, torch.randint(3, (4,))) for x, y in shards([4] * ranks)] for _ in range(steps)]
        wholes = [whole(batches) for batches in rounds]
        turns = [(x, actions) if step % every == 0 else None for step, (x, _, actions) in enumerate(wholes)]
        expected_value = _with_momentum(value, [batch[:2] for batch in wholes], nn.functional.mse_loss)
        expected_policy = _with_momentum(policy, [*filter(None, turns)], cross_entropy)
        inputs = [(value, policy, list(own), every) for own in zip(*rounds)]
        values = attempt.run(_train_both, inputs, f"with {steps} batches and every={every}")
        if first_wrong(values, values[0]) is not None:
            hint = "Some gradient was never averaged. Wrap each network in DDP, and call it through its wrapper."
            attempt.fail("the ranks ended with different weights.", hint)
        got_value, got_policy = values[0]
        if not same(got_value, expected_value):
            hint = "On every batch: zero the value network's gradients, call backward on its loss, and step."
            attempt.fail(f"the value network's weights {apart(got_value, expected_value)}", hint)
        if not same(got_policy, expected_policy):
            what = f"the policy's weights {apart(got_policy, expected_policy)}"
            if same(got_policy, _with_momentum(policy, [*turns], cross_entropy)):
                attempt.fail(what, "Momentum moves weights even when the gradient is zero. Skip the step altogether.")
            attempt.fail(what, "Update the policy on batches 0, every, 2 * every..., from that batch's gradient alone.")
        value_bytes, policy_bytes = (sum(part.nbytes for part in weights(model)) for model in (value, policy))
        budget = steps * value_bytes + len(wholes[::every]) * policy_bytes + 500  # and DDP's own bookkeeping
        hint = "The policy's gradients travel on steps that do not use them. Give it its own wrapper, and skip it then."
        attempt.limit_bytes(budget, hint, leave_out=("recv", "broadcast"))


def _sharded_lookup(attempt: Attempt) -> None:
    for lists in [[[7, 2, 9, 2, 4], [0, 5_999, 6]], [[4, 3, 5, 3, 1_000], [], [2, 9, 1, 8]]]:
        ranks, table = len(lists), torch.randn(6_000, 8)
        wanted = [torch.tensor(ids, dtype=torch.int64) for ids in lists]
        inputs = [(table[rank::ranks].clone(), ids) for rank, ids in enumerate(wanted)]
        for rank, got in enumerate(attempt.run(call, inputs, f"asking for the ids {lists}")):
            expected = table[wanted[rank]]
            if same(got, expected):
                continue
            what = f"rank {rank} returned {shown(got)}, not {shown(expected)}."
            if not len(expected):
                attempt.fail(what, f"This rank asked for no ids. {_NO_ROWS}")
            if getattr(as_array(got), "shape", None) != expected.shape:
                attempt.fail(what, "Return one row for each id, repeated ids too.")
            if _has_all(got, expected):
                hint = "The rows come back grouped by owner. Undo the sort that grouped the ids."
                attempt.fail(f"rank {rank} has the right rows in the wrong order.", hint)
            hint = "Row i is on rank i % world_size, at position i // world_size of its shard. Ask that rank for it."
            attempt.fail(f"rank {rank} returned rows that it did not ask for.", hint)
        attempt.limit_bytes(10_000, "The shards must stay where they are. Send ids to their owners, and rows back.")


EXERCISES = [
    Exercise(
        "global-mean",
        _uneven_values,
        lambda inputs, rank: whole(inputs)[0].mean(),
        ranks=(2, 3, 4),
        parameters="values",
        budget={"calls": 1, "bytes": 64},
        hints={
            lambda inputs, rank: torch.nan: "The mean of no values is NaN, and NaN times 0 is too. Their sum is 0.",
            lambda inputs, rank: inputs[rank][0].mean(): (
                "That is the rank's own mean. Every rank has to hear from the others, as it does in dist.all_reduce."
            ),
            lambda inputs, rank: sum(values.mean() for (values,) in inputs) / len(inputs): (
                "A mean of means gives a short shard too much weight. Add up sums and counts."
            ),
            lambda inputs, rank: whole(inputs)[0].sum() / whole(inputs)[0].count_nonzero(): (
                "A zero is a value too. Count with len(values)."
            ),
            "wrong": (
                "On every rank, return the sum of all the values over their number. all_reduce works in place, and "
                "a tensor of integers or fp16 would round the sum."
            ),
            "deadlock": _NO_VALUES,
            "mismatch": f"{_NO_VALUES} Its tensor needs the same size and dtype too.",
            "ZeroDivisionError": "A rank may have no values. Divide only once the counts are added up.",
            "bytes": "Send a sum and a count, not the values themselves.",
            "calls": "Each call pays the network's delay. Put the sum and the count into one tensor.",
        },
    ),
    Exercise(
        "gather-ragged",
        parameters="values",
        _examine=_gather_ragged,
        hints={"mismatch": f"{_EQUAL_SIZES} The dtypes must agree too.", "invalid tensor size": _EQUAL_SIZES},
    ),
    Exercise(
        "ring-gather",
        parameters="tensor",
        _examine=_ring_gather,
        hints={
            "deadlock": "send waits for its recv, so not all ranks can send first. Use isend, then recv, then wait()."
        },
    ),
    Exercise(
        "average-gradients",
        parameters="model",
        _examine=_average_gradients,
        hints={"NoneType": "A frozen parameter has no gradient. Leave out those whose .grad is None."},
    ),
    Exercise("uneven-shards", parameters="model, x, y", _examine=_uneven_shards),
    Exercise("accumulate", parameters="model, batches", _examine=_accumulate),
    Exercise(
        "policy-cadence",
        parameters="value, policy, batches, every",
        _examine=_policy_cadence,
        hints={
            "ddp": "A wrapper expects a gradient for all of its parameters on each step. Use one wrapper per network."
        },
    ),
    Exercise(
        "sharded-lookup",
        parameters="shard, ids",
        _examine=_sharded_lookup,
        hints={
            "non-empty": f"A rank may ask for no ids, or be asked for none. {_NO_ROWS}",
            "tensor of 0 elements": f"-1 cannot stand for the width of an empty tensor. {_NO_ROWS}",
            "mismatch": "A rank must know how much each other rank will send it. Exchange the counts first.",
            "deadlock": "A rank that wants no rows still owns some. It must make every call that the others make.",
        },
    ),
]
