"""Worksheet 3: functions with a bug in them."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from labkit import Exercise
from labkit.workshop.trial import Trial
from labkit.workshop.values import same, shown

from .hints import ASSUMES_TWO, IS_A_SUM, RESEEDED, is_about, mistakes, only_if, scaled, silent_ranks
from .oracles import (
    OUTPUTS,
    Batch,
    Named,
    added,
    column,
    descend,
    gradient,
    grads,
    mlp,
    seed_own_generators,
    shards,
    weights,
    whole,
)

# log-loss


def _losses(ranks: int) -> list[tuple]:
    return [([torch.rand(()) for _ in range(4 + ranks)], ranks) for _ in range(ranks)]


def _logged(inputs: list[tuple], rank: int, mistake: str = "") -> list[float]:
    losses = torch.tensor(column(inputs, 0))
    every = inputs[0][1]
    means = losses.mean(dim=0)
    logged = {"own": losses[0, ::every], "always": means, "late": means[every - 1 :: every]}
    return logged.get(mistake, means[::every]).tolist()


LOG_LOSS = Exercise(
    "log-loss",
    _losses,
    _logged,
    judge=lambda trial: trial.compare(trial.values[:1]),
    describe=lambda inputs: f"with {len(inputs[0][0])} steps and every={inputs[0][1]}",
    parameters="losses, every",
    budget={"calls": lambda trial: len(_logged(list(trial.before), 0))},
    hints={
        **mistakes(
            _logged,
            own="Those are rank 0's own losses. Keep the collective, and have every rank call it.",
            always="Every step was logged. Log steps 0, every, 2 * every and so on.",
            late="The log starts at step every - 1. Log steps 0, every, 2 * every and so on.",
        ),
        scaled(_logged, len): IS_A_SUM,
        scaled(_logged, lambda inputs: len(inputs) / 2): ASSUMES_TWO,
        "deadlock": only_if(
            silent_ranks, "A collective needs every rank, even if only one wants the result. Which ranks reach it?"
        ),
        "calls": "Reduce only on the steps that are logged. All ranks know which they are.",
    },
)


# stop-together

_MOST_STEPS = 50
_OUT_OF_REACH = f"The loss may never get below the target. Stop after {_MOST_STEPS} steps then, and return that number."
_NOT_THE_MEAN = "Deciding from one rank's loss, or from the sum of them all, gives exactly this. Decide from the mean."
_WHO_DECIDES = "Each rank decides from its own loss, so one leaves while another goes on. What could they all agree on?"


def _target_to_reach(ranks: int) -> list[tuple]:
    """A single rank has a target that it cannot reach."""
    model = mlp(6)
    batches = shards([8] * ranks)
    x, y = whole(batches)
    trained = copy.deepcopy(model)
    losses = []
    for _ in range(3 * ranks - 1):
        losses.append(mse_loss(trained(x), y).item())
        descend(trained, gradient(trained, (x, y)), 0.1)
    target = (losses[-2] + losses[-1]) / 2 if ranks > 1 else 0.0
    return [(model, *batch, target) for batch in batches]


def _train_until(answer: Callable, model: nn.Module, *args: Any) -> dict[str, Any]:
    return {"returned": answer(DistributedDataParallel(model), *args), "weights": weights(model)}


def _stopped(inputs: list[tuple], rank: int, mistake: str = "") -> dict[str, Any]:
    model, _, _, target = inputs[0]
    batches = [(x, y) for _, x, y, _ in inputs]
    steps = 0
    is_reached = False
    while steps < _MOST_STEPS and not is_reached:
        steps += 1
        losses = torch.stack([mse_loss(model(x), y) for x, y in batches])
        deciding = {"first": losses[0], "last": losses[-1], "sum": losses.sum(), "two": losses.sum() / 2}
        is_reached = bool(deciding.get(mistake, losses.mean()) < target)
        if not (is_reached and mistake == "too_soon"):
            descend(model, gradient(model, whole(batches)), 0.1)
    returned = {"from_zero": steps - 1, "no_return": steps if is_reached else None}.get(mistake, steps)
    return {"returned": returned, "weights": weights(model)}


def _not_the_mean(trial: Trial) -> str:
    """These mistakes can all stop at the same step. Only a division by 2 gets past the trial on 2 ranks."""
    return _NOT_THE_MEAN if trial.ranks == 2 else ASSUMES_TWO


STOP_TOGETHER = Exercise(
    "stop-together",
    _target_to_reach,
    _stopped,
    ranks=(2, 3, 1),
    driver=_train_until,
    describe=lambda inputs: f"with target={inputs[0][3]:.3f}",
    parameters="model, x, y, target",
    hints={
        **mistakes(
            _stopped,
            first=_not_the_mean,
            last=_not_the_mean,
            sum=_not_the_mean,
            two=_not_the_mean,
            too_soon="The last step's update is missing. Finish the step before stopping.",
            from_zero="It stopped at the right step, and returned one less. Count the steps from 1.",
            no_return=_OUT_OF_REACH,
        ),
        # DDP made every call, so the ranks never compared their losses.
        "deadlock": only_if(lambda trial: trial.calls["origin"].all(), _WHO_DECIDES),
        "timeout": only_if(lambda trial: trial.ranks == 1, _OUT_OF_REACH),
    },
)


# unfreeze


def _body_and_head(ranks: int) -> list[tuple]:
    steps, frozen_steps = {2: (5, 2), 3: (3, 0)}[ranks]
    model = nn.Sequential(OrderedDict(body=mlp(6, outputs=3), head=nn.Linear(3, OUTPUTS)))
    rounds = [shards([4] * ranks) for _ in range(steps)]
    return [(model, column(rounds, rank), frozen_steps) for rank in range(ranks)]


def _weights_after(answer: Callable, model: nn.Module, *args: Any) -> Named:
    answer(model, *args)
    return weights(model)


def _fine_tuned(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    model, own, frozen_steps = inputs[0]
    starts = {"never": len(own), "at_once": 0, "early": frozen_steps - 1, "late": frozen_steps + 1}
    for step, batches in enumerate(zip(*column(inputs, 1))):
        model.body.requires_grad_(step >= starts.get(mistake, frozen_steps))
        descend(model, gradient(model, whole(batches)), 0.1)
    return weights(model)


_OFF_BY_ONE = "Off by one: counting from 0, the body first learns from batch frozen_steps."

UNFREEZE = Exercise(
    "unfreeze",
    _body_and_head,
    _fine_tuned,
    driver=_weights_after,
    describe=lambda inputs: f"with {len(inputs[0][1])} batches and frozen_steps={inputs[0][2]}",
    parameters="model, batches, frozen_steps",
    hints={
        **mistakes(
            _fine_tuned,
            never="The body never learnt. It must be unfrozen, and the optimizer must know of it.",
            at_once="The body learnt from the start. Keep it frozen for the first frozen_steps batches.",
            early=_OFF_BY_ONE,
            late=_OFF_BY_ONE,
        ),
        "drift": only_if(
            lambda trial: is_about(trial, "body"),
            "DDP lists the parameters to average once, when it wraps the model. Which were trainable then?",
        ),
        "ddp": only_if(
            lambda trial: is_about(trial, "body"),
            ("DDP waits for a gradient that a frozen layer never gets.", "Try find_unused_parameters=True."),
        ),
    },
)


# recycle

_OTHER_KIND = "A reentrant checkpoint hides the block from DDP's search of the graph. Pass use_reentrant=False."


class _Recycler(nn.Module):
    """Its forward is the answer, so that DDP wraps what the learner wrote."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(4, 6).requires_grad_(False)
        self.project = nn.Linear(6, 4)
        self.block = mlp(8, outputs=4)
        self.head = nn.Linear(4, OUTPUTS)
        self.spare = nn.Linear(4, 1)

    def forward(self, answer: Callable, *args: Any) -> Any:
        return answer(self, *args)


def _recycler(ranks: int) -> list[tuple]:
    model = _Recycler()
    return [(model, batch, {2: 3, 3: 2}[ranks]) for batch in shards([4] * ranks)]


def _recycled_gradients(answer: Callable, model: _Recycler, batch: Batch, cycles: int) -> tuple[Named, bool]:
    """With whether backward ran the block again, as it does for a checkpoint."""
    wrapper = DistributedDataParallel(model, find_unused_parameters=True)
    output = wrapper(answer, batch[0], cycles)
    if not isinstance(output, torch.Tensor) or not output.requires_grad:
        raise TypeError(f"Return the head's output, with its graph; got {shown(output)}.")
    reruns = []
    model.block[0].register_forward_pre_hook(lambda *_: reruns.append(True))
    mse_loss(output, batch[1]).backward()
    return grads(model), bool(reruns)


def _recycled(inputs: list[tuple], rank: int, mistake: str = "") -> Named:
    model, _, cycles = inputs[0]
    x, y = whole(column(inputs, 1))
    features = model.project(model.encoder(x))
    state = torch.zeros_like(features)
    for _ in range(1 if mistake == "one_cycle" else cycles):
        state = state if mistake == "no_detach" else state.detach()
        state = model.block(state + (features.detach() if mistake == "features" else features))
    mse_loss(model.head(state.detach() if mistake == "last" else state), y).backward()
    return grads(model)


def _judge_recycling(trial: Trial) -> None:
    gradients, were_recomputed = zip(*trial.values)
    trial.compare(gradients)
    if not all(were_recomputed):
        hint = "Keep checkpoint(), which saves the memory. It can be made to work with DDP."
        trial.fail("the gradients are right, but the block is no longer checkpointed.", (hint, _OTHER_KIND))


RECYCLE = Exercise(
    "recycle",
    _recycler,
    _recycled,
    driver=_recycled_gradients,
    judge=_judge_recycling,
    describe=lambda inputs: f"with cycles={inputs[0][2]}",
    parameters="model, x, cycles",
    hints={
        **mistakes(
            _recycled,
            last="A detach after the last cycle cuts the block off from the loss. Detach only between cycles.",
            no_detach="The gradient went through every cycle. Keep the model as it was, and detach between them.",
            features="`project` has no gradient. Keep the model as it was: the features are not detached.",
            one_cycle="The block ran once. Keep the cycles.",
        ),
        "ddp": only_if(
            lambda trial: is_about(trial, "block"),
            (
                "DDP took the block for unused, and then its gradients came. Why could it not see the block in the "
                "graph after forward?",
                _OTHER_KIND,
            ),
        ),
    },
)


# weight-noise

_SAME_EDIT = "DDP averages gradients, never weights. Does every rank make exactly the same edit?"


def _two_wide_layers(ranks: int) -> list[tuple]:
    return [(nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 50)), {2: 0.1, 3: 0.02}[ranks])] * ranks


def _noise_of_three_steps(answer: Callable, model: nn.Module, scale: float) -> tuple[list[Named], bool]:
    were_kept = seed_own_generators()
    wrapper = DistributedDataParallel(model)
    changes = []
    for step in range(3):
        before = weights(model)
        answer(wrapper, scale, step)
        changes.append(added(weights(model), added(before, times=-1)))
    return changes, were_kept()


def _judge_noise(trial: Trial) -> None:
    scale = trial.inputs[0][1]
    changes, _ = trial.values[0]
    if not all(same(own, changes) for own, _ in trial.values):
        trial.fail("the ranks added different noise.", _SAME_EDIT)
    if not all(change.any() for step in changes for change in step.values()):
        trial.fail("some parameters got no noise.", "Keep the noise: add it in place, to every parameter.")
    first = changes[0]["0.weight"]
    if any(first.std(dim=dim).max() < first.abs().max() / 1000 for dim in (0, 1)):
        trial.fail("whole rows or columns got the same noise.", "Draw a number for each weight: use p.shape.")
    noise = torch.stack([step[name].flatten() for step in changes for name in ("0.weight", "1.weight")])
    _judge_distribution(trial, noise, scale)
    alike = torch.corrcoef(noise).abs() > 0.2  # a row and a column for each step and layer
    if alike[0, 1]:
        hint = "A generator that is seeded again repeats its draws. Seed it once, before the loop."
        trial.fail("two layers got the same noise.", hint)
    if alike[0, 2] or alike[2, 4] or alike[0, 4]:
        trial.fail("two steps got the same noise.", "A fixed seed repeats the draw. Let the seed vary with step.")
    if alike.triu(diagonal=1).any():
        hint = "Seeds such as step + index meet again at a later step. Seed one generator, once in each step."
        trial.fail("one layer got the noise that another had got at an earlier step.", hint)
    if not all(column(trial.values, 1)):
        trial.fail("the noise is right, but the program's global generator was reseeded.", RESEEDED)


def _judge_distribution(trial: Trial, noise: torch.Tensor, scale: float) -> None:
    """Over these draws, each of the bounds is at least seven standard errors wide."""

    def has_spread(deviation: float) -> bool:
        return all(0.86 * deviation < spread < 1.14 * deviation for spread in noise.std(dim=1))

    if noise.mean().abs() > 0.14 * noise.std() or not 2.3 < (noise / noise.std()).pow(4).mean() < 3.7:
        trial.fail("the noise is not normal, with a mean of 0.", "Draw it with torch.randn.")
    if not has_spread(scale):
        what = f"the noise has a standard deviation of {noise.std():.2g}."
        if has_spread(scale * trial.ranks**0.5) or has_spread(scale / trial.ranks**0.5):
            trial.fail(what, "A sum or a mean of the ranks' own noise has that spread. Let all use the same draw.")
        trial.fail(what, "That is the spread of a plain draw. Multiply it by scale." if has_spread(1) else None)


WEIGHT_NOISE = Exercise(
    "weight-noise",
    _two_wide_layers,
    driver=_noise_of_three_steps,
    judge=_judge_noise,
    describe=lambda inputs: f"with scale={inputs[0][1]}",
    parameters="model, scale, step",
    hints={"drift": _SAME_EDIT},
)


# master-weights


def _model_and_masters(ranks: int) -> list[tuple]:
    model = mlp(6).half()
    masters = [torch.randn(p.shape, dtype=torch.float32) / 3 for p in model.parameters()]
    return [(model, masters, {2: 0.1, 3: 0.3}[ranks])] * ranks


def _half_and_masters(answer: Callable, model: nn.Module, masters: list, limit: float) -> dict[str, list]:
    own = list(masters)  # as the optimizer has them, whatever the answer does to the list
    answer(model, masters, limit)
    return {"masters": own, "model": list(weights(model).values())}


def _constrained(inputs: list[tuple], rank: int, mistake: str = "") -> dict[str, list]:
    model, masters, limit = inputs[rank]
    old_model = list(weights(model).values())
    clipped = [master.clamp(-limit, limit) for master in masters]
    if mistake == "old_model":
        clipped = [half.float().clamp(-limit, limit) for half in old_model]
    copied = {"copied_first": masters, "not_copied": old_model}.get(mistake, clipped)
    return {"masters": clipped, "model": [tensor.half() for tensor in copied]}


def _judge_masters(trial: Trial) -> None:
    limit = trial.inputs[0][2]
    for got in trial.values:
        if any(half.dtype != torch.float16 for half in got["model"]):
            hint = "`p.data = master` swaps the tensor, dtype and all. copy_() converts the values."
            trial.fail("the model is no longer in fp16.", hint)
        largest = max(master.abs().max() for master in got["masters"])
        if same(got["masters"], trial.before[0][1]):
            hint = "Training sees one set of weights, and validation loads another. Which did you constrain?"
            stronger = "The optimizer steps the masters, and they overwrite the model. Clip them in place."
            trial.fail(f"a weight of {largest:.2g} would be saved.", (hint, stronger))
        rounded = [master.clamp(-limit, limit).half().float() for master in trial.before[0][1]]
        if all(map(torch.equal, got["masters"], rounded)):
            hint = "They were rounded to fp16, which loses small updates. Never copy back to them."
            trial.fail("the masters are not the old masters, clipped.", hint)
    trial.compare()


MASTER_WEIGHTS = Exercise(
    "master-weights",
    _model_and_masters,
    _constrained,
    driver=_half_and_masters,
    judge=_judge_masters,
    describe=lambda inputs: f"with limit={inputs[0][2]}",
    parameters="model, masters, limit",
    hints=mistakes(
        _constrained,
        copied_first="The model has the masters from before they were clipped. Clip first, and copy afterwards.",
        not_copied="The model still has its old weights. Copy the clipped masters into it.",
        old_model="The masters were overwritten by the model, but they hold the newest weights. Copy the other way.",
    ),
)

EXERCISES = [LOG_LOSS, STOP_TOGETHER, UNFREEZE, RECYCLE, WEIGHT_NOISE, MASTER_WEIGHTS]
