"""Worksheet 1: tensors and models that the ranks share."""

import copy
import itertools
import tracemalloc
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from labkit import Exercise
from labkit.workshop.trial import Trial
from labkit.workshop.values import as_array, same, shown

from .hints import ASSUMES_TWO, mistakes
from .oracles import OUTPUTS, Batch, Named, added, column, descend, gradient, mlp, shards, weights, whole
from .turns import Lock, Outcome, Turns, Write, with_lock

_IN_PLACE = (
    "`p.data = ...` and `p = ...` point a name at a new, private tensor. Write into the shared one: "
    "`p -= ...`, or a method that ends in an underscore."
)
_UNCHANGED = f"No shared weight changed. {_IN_PLACE}"
_UPHILL = "That is a step up the gradient. Subtract it."
_NO_RATE = "That is the step for a learning rate of 1. Multiply the gradient by lr."
_NOT_ATOMIC = "An in-place operation reads and then writes, and another rank can come between. Hold the lock for it."
_ONLY_THE_ROWS = "With 65 million rows that would take gigabytes a step. Touch only the rows in ids."
_OWN_PACE = "Workers go at their own pace, so none may wait for another at a barrier. The lock is enough."
_EVERY_BARRIER = "Every rank must reach every barrier, even if it has nothing to do between two of them."
_STALE_GRAD = "backward() adds to .grad, so the last step's gradient is still in it. Call model.zero_grad() first."
_STALE_BUFFERS = "The buffers still hold the first step's sum in the second. Zero them in place, with zero_()."


# clip-weights


def _model_to_clip(ranks: int) -> list[tuple]:
    model = nn.Sequential(mlp(3 * ranks), nn.BatchNorm1d(OUTPUTS).requires_grad_(ranks == 2))
    return [(model.share_memory(), {2: 0.1, 3: 0.25}[ranks])] * ranks


def _clip_on_last_rank(answer: Callable, model: nn.Module, limit: float) -> tuple[bool, bool]:
    """Whether the parameters are still the shared ones, and as trainable as they were."""
    addresses = [p.data_ptr() for p in model.parameters()]
    trainable = [p.requires_grad for p in model.parameters()]
    if dist.get_rank() == dist.get_world_size() - 1:
        answer(model, limit)
    are_shared = addresses == [p.data_ptr() for p in model.parameters()]
    return are_shared, trainable == [p.requires_grad for p in model.parameters()]


def _clipped(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    model, limit = inputs[0]
    state = model.state_dict()
    names = {
        "nothing": [],
        "buffers": list(state),
        "no_biases": [name for name in weights(model) if "bias" not in name],
        "not_frozen": [name for name, p in model.named_parameters() if p.requires_grad],
    }.get(mistake, list(weights(model)))
    lowest = None if mistake == "one_side" else -limit
    return state | {name: state[name].clamp(lowest, limit) for name in names}


def _judge_clipping(trial: Trial) -> None:
    are_shared, are_as_trainable = trial.values[-1]
    if not are_shared:
        trial.fail("that rank's weights are no longer the shared ones.", _IN_PLACE)
    trial.compare([trial.inputs[0][0].state_dict()])
    if not are_as_trainable:
        hint = "That changes what this worker trains from now on. Use `with torch.no_grad():` instead."
        trial.fail("the weights are right, but requires_grad was changed.", hint)


CLIP_WEIGHTS = Exercise(
    "clip-weights",
    _model_to_clip,
    _clipped,
    driver=_clip_on_last_rank,
    judge=_judge_clipping,
    describe=lambda inputs: f"with limit={inputs[0][1]} and the last rank clipping",
    parameters="model, limit",
    hints=mistakes(
        _clipped,
        nothing="No weight changed. clamp() returns a new tensor and leaves the old one. Try clamp_().",
        buffers="state_dict() has buffers too, which are no parameters. Go through model.parameters().",
        no_biases="The biases were left out, and they are parameters too.",
        not_frozen="The frozen parameters were left out. Clip every one.",
        one_side="Only the large values were clipped. Clip those below -limit too.",
    ),
)


# claim-batch


def _counter(ranks: int) -> list[tuple]:
    counter = torch.tensor({2: 0, 3: 40}[ranks]).share_memory_()
    return [(Turns(ranks, [counter]), (counter,), (counter,))] * ranks


def _judge_claims(trial: Trial) -> None:
    first = int(trial.before[0][1][0])
    last = int(trial.inputs[0][1][0])
    expected = list(range(first, first + 2 * trial.ranks))
    by_rank = [outcome.value for outcome in trial.values]
    what = f"the ranks got {shown(by_rank)}, and the counter ended at {last}."
    if last == first:
        trial.fail(what, "The shared counter never moved. `counter = counter + 1` makes a private one; use +=.")
    arrays: list[Any] = [as_array(claim) for own in by_rank for claim in own]
    if any(array is None or array.size != 1 for array in arrays):
        trial.fail(what, "Return the number that was claimed.")
    claims = sorted(array.item() for array in arrays)
    if last < first + len(expected) and len(set(claims)) < len(claims):
        trial.fail(what, "Two ranks read the same value. Hold the lock from the read until after the write.")
    if last != first + len(expected):
        trial.fail(what, "Each claim must add exactly 1 to the counter.")
    if claims == [number + 1 for number in expected]:
        trial.fail(what, f"Batch {first} was skipped. Return the value from before the increase.")
    if claims != expected:
        are_late = all(due <= claim <= last for due, claim in zip(expected, claims))
        hint = "The counter moves on whenever the lock is free. Copy it to an int inside the lock that adds 1."
        trial.fail(what, hint if are_late else None)
    if trial.values[0].collectives:
        trial.fail("the numbers are right, but the ranks waited for each other.", _OWN_PACE)


CLAIM_BATCH = Exercise(
    "claim-batch",
    _counter,
    driver=with_lock,
    judge=_judge_claims,
    describe=lambda inputs: f"each claiming twice from a counter at {inputs[0][1][0]}",
    parameters="counter, lock",
)


# hogwild-step


def _linear_loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """A linear model's gradient is then the same at any weights, so every order of updates has one right result."""
    return (output * y).mean()


def _hogwild_inputs(ranks: int) -> list[tuple]:
    model = nn.Linear(4, OUTPUTS).share_memory()
    turns = Turns(ranks, model.parameters())
    return [(turns, model, shards([6, 6]), {2: 0.1, 3: 0.3}[ranks]) for _ in range(ranks)]


def _hogwild_worker(answer: Callable, turns: Turns, model: nn.Module, batches: list[Batch], lr: float) -> Outcome:
    """Its value is whether the lock was held during forward or backward."""

    def work(lock: Lock) -> bool:
        held: list[bool] = []

        def loss_fn(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            held.append(lock.seat.has_lock)
            output.register_hook(lambda _: held.append(lock.seat.has_lock))
            return _linear_loss(output, y)

        nn.modules.module.register_module_forward_pre_hook(lambda *_: held.append(lock.seat.has_lock))
        for x, y in batches:
            answer(model, loss_fn, x, y, lr, lock)
        return any(held)

    return turns.take(work)


def _hogwild_gradients(inputs: list[tuple]) -> list[Named]:
    return [gradient(model, batch, _linear_loss) for _, model, batches, _ in inputs for batch in batches]


def _after_hogwild(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    _, model, _, lr = inputs[0]
    gradients = _hogwild_gradients(inputs)
    if mistake == "stale":
        gradients += gradients[::2]
    descend(model, added(*gradients), {"nothing": 0, "uphill": -lr, "no_rate": 1}.get(mistake, lr))
    return weights(model)


def _judge_hogwild(trial: Trial) -> None:
    got = weights(trial.inputs[0][1])
    if any(write.overwrote for outcome in trial.values for write in outcome.writes):
        trial.fail("one rank's update wiped out another's.", _NOT_ATOMIC)
    _, model, _, lr = trial.before[0]
    gradients = _hogwild_gradients(trial.before)
    for count in range(1, len(gradients)):
        for kept in itertools.combinations(gradients, count):
            if same(got, added(weights(model), added(*kept, times=-lr))):
                hint = "Every step must land. Read each parameter and write it back in one hold of the lock."
                trial.fail(f"only {count} of the {len(gradients)} steps are in the shared weights.", hint)
    trial.compare([got])
    if any(outcome.value for outcome in trial.values):
        hint = "Workers then run one at a time, and a second core gains nothing. Lock the update alone."
        trial.fail("the weights are right, but the lock was held during forward or backward.", hint)
    if trial.values[0].collectives:
        trial.fail("the weights are right, but the ranks waited for each other.", _OWN_PACE)


HOGWILD_STEP = Exercise(
    "hogwild-step",
    _hogwild_inputs,
    _after_hogwild,
    driver=_hogwild_worker,
    judge=_judge_hogwild,
    describe=lambda inputs: "each taking two steps",
    parameters="model, loss_fn, x, y, lr, lock",
    hints=mistakes(_after_hogwild, nothing=_UNCHANGED, stale=_STALE_GRAD, uphill=_UPHILL, no_rate=_NO_RATE),
)


# snapshot

_LATER = 100_000  # is added to the model after the snapshot, and shows in it only if that is no copy


def _model_in_training(ranks: int) -> list[tuple]:
    model = nn.Sequential(nn.Linear(4, 2 * ranks), nn.BatchNorm1d(2 * ranks)).share_memory()
    for tensor in model.state_dict().values():
        tensor.random_(100).add_(1 / 128 if tensor.is_floating_point() else 0)  # exact in fp32, and not in fp16
    return [(Turns(ranks, model.state_dict().values()), model)] * ranks


def _copy_while_others_train(answer: Callable, turns: Turns, model: nn.Module) -> Any:
    tensors = list(model.state_dict().values())

    def train(lock: Lock) -> None:
        """Each update adds 1. Whenever the reader runs without the lock, one is half done."""
        while not lock.seat.done[0]:
            lock.seat.take_lock(block=True)
            for tensor in tensors[::2]:
                tensor += 1
            lock.seat.switch()
            for tensor in tensors[1::2]:
                tensor += 1
            lock.release()

    def read(lock: Lock) -> Any:
        lock.seat.switch()
        return answer(model, lock)

    taken = turns.take(train if dist.get_rank() else read).value
    dist.barrier()
    if dist.get_rank() == 0:
        for tensor in tensors:
            tensor += _LATER
    return taken.state_dict() if isinstance(taken, nn.Module) else taken


def _judge_snapshot(trial: Trial) -> None:
    model = trial.before[0][1]
    start = model.state_dict()
    if not isinstance(trial.values[0], Mapping):
        hint = "Return a dict from names to tensors, as state_dict() does."
        trial.fail(f"it returned {shown(trial.values[0])}.", hint)
    taken: Named = {name: as_array(value) for name, value in trial.values[0].items()}
    missing = [name for name in start if getattr(taken.get(name), "shape", None) != start[name].shape]
    if missing:
        are_buffers = missing == list(dict(model.named_buffers()))
        hint = "Buffers are part of the model too. state_dict() has them; named_parameters() does not."
        trial.fail(f"the snapshot lacks {', '.join(missing)}.", hint if are_buffers else None)
    extra = sorted(map(str, taken.keys() - start.keys()))
    if extra:
        trial.fail(f"load_state_dict would refuse {', '.join(extra)}.", "Keep to the keys of state_dict().")
    updates = sorted({float(gain) for name in start for gain in (taken[name] - start[name].numpy()).flat})
    if max(updates) >= _LATER:
        hint = "state_dict(), detach() and numpy() give the live memory, not copies. Clone each one."
        trial.fail("the snapshot changed when the model was updated afterwards.", hint)
    if not all(count >= 0 and count.is_integer() for count in updates):
        is_rounded = "float16" in str(getattr(trial.values[0]["0.weight"], "dtype", ""))
        hint = "Half precision has rounded them. Keep each tensor's dtype."
        trial.fail("the snapshot holds values that the model never had.", hint if is_rounded else None)
    if len(updates) > 1:
        hint = "An update was under way while you copied. Hold the lock once, round all of the copying."
        trial.fail(f"the snapshot is torn: its tensors date from updates {shown([*map(round, updates)])}.", hint)


SNAPSHOT = Exercise(
    "snapshot",
    _model_in_training,
    driver=_copy_while_others_train,
    judge=_judge_snapshot,
    describe=lambda inputs: "with rank 0 copying while the rest train",
    parameters="model, lock",
)


# gradient-buffer


def _buffer_inputs(ranks: int) -> list[tuple]:
    """The ranks take two steps in each of some orders."""
    model = mlp(3).share_memory()
    buffers = [torch.zeros_like(weight).share_memory_() for weight in weights(model).values()]
    shared = [*model.parameters(), *buffers]
    orders = [Turns(ranks, shared)]
    if ranks == 3:
        # In the last, the weights change at once, while a write to the buffers is still on its way.
        in_step = Turns(ranks, shared, prompt=len(buffers))
        orders = [Turns(ranks, shared, "rank 0 ahead"), Turns(ranks, shared, "rank 0 behind"), in_step]
    steps = [shards([4] * ranks) for _ in range(2 * len(orders))]
    return [(orders, model, buffers, column(steps, rank), ranks / 20) for rank in range(ranks)]


def _steps_in_turns(
    answer: Callable, orders: list[Turns], model: nn.Module, buffers: list, batches: list[Batch], lr: float
) -> list[Outcome]:
    calls = [(model, buffers, *batch, lr) for batch in batches]
    outcomes = []
    for index, turns in enumerate(orders):
        outcomes.append(with_lock(answer, turns, *calls[2 * index : 2 * index + 2]))
        dist.all_reduce(torch.zeros(1))  # waits as a barrier does, but cannot pair with one of the answer's
    return outcomes


def _after_buffered_steps(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    _, model, _, _, lr = inputs[0]
    ranks = len(inputs)
    factor = {"nothing": 0, "sums": ranks, "two": ranks / 2, "uphill": -1, "no_rate": 1 / lr}.get(mistake, 1)
    # A place that is never zeroed, .grad or the buffers, passes on the sum of all that it has been given.
    never_zeroed = [added(weights(model), times=0)] * {"one_stale": 1, "both_stale": 2}.get(mistake, 0)
    for batches in zip(*column(inputs, 3)):
        direction = gradient(model, whole(batches))
        for index, earlier in enumerate(never_zeroed):
            direction = never_zeroed[index] = added(direction, earlier)
        descend(model, direction, lr * factor)
    return weights(model)


def _judge_buffered_steps(trial: Trial) -> None:
    _, model, buffers, _, _ = trial.inputs[0]
    is_right = trial.matches(_after_buffered_steps, [weights(model)])
    for outcomes in zip(*trial.values):
        senders = sum(any(write.tensor >= len(buffers) for write in outcome.writes) for outcome in outcomes)
        if senders < trial.ranks - 1:
            hint = "Add each rank's gradient into the buffers in place, with +=, and take the step from them."
            trial.fail("the gradients did not go through the buffers.", hint)
        if is_right:
            continue
        writes = sorted(write for outcome in outcomes for write in outcome.writes)
        if outcomes[0].collectives < 4:
            hint = "A step needs two barriers: all have added before one updates, and it is done before any go on."
            trial.fail("the shared weights are wrong, and the ranks waited less than twice a step.", hint)
        if any(write.overwrote and not write.zeroed for write in writes):
            trial.fail("one rank's write wiped out another's.", _NOT_ATOMIC)
        updates = sum(write.tensor == 0 for write in writes)
        is_able_to_update = updates or trial.ranks > 2  # it has passed the first trial
        if is_able_to_update and _zeroed_too_soon(writes, len(buffers)):
            hint = "Let the rank that steps zero them, between the two barriers."
            if updates > 2:
                hint = "Several ranks stepped. Let one do it, so as to update only once, and let it zero the buffers."
            trial.fail("the buffers were zeroed while another rank could still use them.", hint)
    trial.compare([weights(model)])


def _zeroed_too_soon(writes: list[Write], first_buffer: int) -> bool:
    """Whether the first buffer was zeroed with gradients in it that no update had used."""
    is_unused = False
    for write in writes:
        if write.tensor == first_buffer and write.zeroed and (is_unused or write.overwrote):
            return True
        if write.tensor in (0, first_buffer):
            is_unused = write.tensor == first_buffer and not write.zeroed
    return False


def _which_is_stale(trial: Trial) -> str:
    were_zeroed = any(write.zeroed for outcomes in trial.values for write in outcomes[0].writes)
    return _STALE_GRAD if were_zeroed else _STALE_BUFFERS


GRADIENT_BUFFER = Exercise(
    "gradient-buffer",
    _buffer_inputs,
    _after_buffered_steps,
    driver=_steps_in_turns,
    judge=_judge_buffered_steps,
    describe=lambda inputs: f"taking {len(inputs[0][3])} steps",
    parameters="model, buffers, x, y, lr, lock",
    hints={
        **mistakes(
            _after_buffered_steps,
            nothing=_UNCHANGED,
            sums="The step is too long by a factor of the world size. Average, and update only once.",
            two=ASSUMES_TWO,
            uphill=_UPHILL,
            no_rate=_NO_RATE,
            one_stale=_which_is_stale,
            both_stale=f"{_STALE_BUFFERS} Also, {_STALE_GRAD}",
        ),
        "deadlock": _EVERY_BARRIER,
        "mismatch": _EVERY_BARRIER,
    },
)


# update-rows

_MANY_ROWS = 1_000_000


def _rows_to_update(ranks: int) -> list[tuple]:
    lists = {2: [[3, 7, 3, 3], [19_999, 5]], 3: [[6, 9, 4], [6, 9, 4, 8, 8], []]}[ranks]
    table = torch.randn(20_000, 4).share_memory_()
    # The first turns watch no tensor, because their own copies of it would count as the answer's memory.
    both_turns = Turns(ranks, []), Turns(ranks, [table])
    lr = {2: 0.5, 3: 0.1}[ranks]
    return [(*both_turns, table, torch.tensor(ids, dtype=torch.int64), torch.randn(len(ids), 4), lr) for ids in lists]


def _update_twice(answer: Callable, unwatched: Turns, turns: Turns, *arguments: Any) -> Outcome | None:
    """First a very long table of its own, and then the shared one. None if the first took too much memory."""
    long_table = torch.zeros(_MANY_ROWS, 4)
    held = unwatched.take(lambda lock: _most_bytes(lambda: answer(long_table, *arguments[1:], lock))).value
    most = torch.tensor(held)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return with_lock(answer, turns, arguments) if most < _MANY_ROWS else None


def _most_bytes(call: Callable[[], object]) -> int:
    """In numpy's arrays and Python's objects: the largest that a first call keeps, or all that a second one holds."""
    torch.zeros(1)  # the first operation in a turn imports much of torch
    tracemalloc.start()
    call()
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "<frozen importlib*")])
    tracemalloc.clear_traces()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return max([peak, *(trace.size for trace in kept.traces)])


def _touched_rows(inputs: Any) -> dict[int, torch.Tensor]:
    return {row: table[row] for _, _, table, ids, _, _ in inputs for row in ids.tolist()}


def _updated_rows(inputs: list[tuple], rank: int, mistake: str = "") -> dict[int, torch.Tensor]:
    for _, _, table, ids, gradients, lr in inputs:
        changes: Any = zip(ids.tolist(), gradients)
        if mistake == "last_only":
            changes = dict(changes).items()
        for row, change in changes:
            table[row] -= {"nothing": 0, "uphill": -lr, "no_rate": 1}.get(mistake, lr) * change
    return _touched_rows(inputs)


def _judge_rows(trial: Trial) -> None:
    if trial.values[0] is None:
        trial.fail("it made an array or a list as long as the table.", _ONLY_THE_ROWS)
    table = trial.inputs[0][2]
    if max(outcome.largest_tensor for outcome in trial.values) >= len(table):
        trial.fail("it made a tensor as long as the table.", _ONLY_THE_ROWS)
    got = _touched_rows(trial.inputs)
    changed = (table != trial.before[0][2]).any(dim=1).nonzero().flatten().tolist()
    others = [row for row in changed if row not in got]
    if others:
        trial.fail(f"the rows {shown(others)} changed, which are in no rank's ids.")
    expected = _updated_rows(copy.deepcopy(list(trial.before)), 0)
    wrong = [row for row in got if not same(got[row], expected[row])]
    if wrong and all(sum(row in ids for ids in column(trial.inputs, 3)) > 1 for row in wrong):
        trial.fail(f"the rows {shown(wrong)} are wrong, and only those were updated by two ranks.", _NOT_ATOMIC)
    trial.compare([got])


UPDATE_ROWS = Exercise(
    "update-rows",
    _rows_to_update,
    _updated_rows,
    driver=_update_twice,
    judge=_judge_rows,
    describe=lambda inputs: f"with the ids {shown(column(inputs, 3))}",
    parameters="table, ids, gradients, lr, lock",
    hints=mistakes(
        _updated_rows,
        nothing="No row changed. table[ids] is a copy of those rows, so write into the table itself.",
        last_only="`table[ids] -= ...` keeps one update for a repeated id. index_add_ adds them all.",
        uphill=_UPHILL,
        no_rate=_NO_RATE,
    ),
)

EXERCISES = [CLIP_WEIGHTS, CLAIM_BATCH, HOGWILD_STEP, SNAPSHOT, GRADIENT_BUFFER, UPDATE_ROWS]
