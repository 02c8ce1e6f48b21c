"""Wrong answers to worksheet 3."""

import sys

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from workshop.wrong_answers.registry import variants, wrong

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each rank would import all of these


@wrong("log-loss", "rank 0's own losses")
def drops_the_collective(losses, every):
    return [loss.item() for loss in losses[::every]]


@wrong("log-loss", "only on the steps that are logged")
def reduces_every_step(losses, every):
    for loss in losses:
        dist.all_reduce(loss)
    return [loss.item() / dist.get_world_size() for loss in losses[::every]]


@variants("stop-together", rank_0_decides="one rank's loss", by_the_sum="the sum", before_stepping="Finish the step")
def _(model, x, y, target, mistake):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 51):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        agreed = loss.detach().clone()
        dist.broadcast(agreed, 0) if mistake == "rank_0_decides" else dist.all_reduce(agreed)
        if mistake == "before_stepping" and agreed / dist.get_world_size() < target:
            return step
        optimizer.step()
        if agreed < target:
            return step
    return step


@wrong("stop-together", "may never get below")
def returns_nothing_at_the_end(model, x, y, target):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 51):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        if total / dist.get_world_size() < target:
            return step


@variants("unfreeze", one_late="Off by one", unfreezes_after_a_step="never learnt")
def _(model, batches, frozen_steps, mistake):
    wrapped, optimizer = DDP(model, find_unused_parameters=True), torch.optim.SGD(model.parameters(), lr=0.1)
    model.body.requires_grad_(False)
    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()
        if step == (frozen_steps if mistake == "one_late" else frozen_steps - 1):
            model.body.requires_grad_(True)


@variants("unfreeze", freezes_after_wrapping="never gets", never_unfreezes="never learnt")
def _(model, batches, frozen_steps, mistake):
    model.body.requires_grad_(mistake == "freezes_after_wrapping")
    wrapped, optimizer = DDP(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches):
        model.body.requires_grad_(step >= frozen_steps and mistake != "never_unfreezes")
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


@variants("recycle", no_checkpoint="Keep checkpoint()", detaches_last="only between cycles", no_detach="as it was")
def _(model, x, cycles, mistake):
    features = model.project(model.encoder(x))
    state = torch.zeros_like(features)
    for _ in range(cycles):
        if mistake == "no_checkpoint":
            state = model.block(state.detach() + features)
        else:
            state = checkpoint(model.block, state + features, use_reentrant=False)
        if mistake == "detaches_last":
            state = state.detach()
    return model.head(state)


@variants("weight-noise", rank_0_only="same edit", fixed_seed="vary with step", averages_weights="the same draw")
def _(model, scale, step, mistake):
    if mistake == "fixed_seed":
        torch.manual_seed(0)
    for p in model.parameters():
        if mistake != "rank_0_only" or dist.get_rank() == 0:
            p.data += scale * torch.randn(p.shape)
        if mistake == "averages_weights":
            dist.all_reduce(p.data)
            p.data /= dist.get_world_size()


@variants(
    "weight-noise",
    reseeds="Dropout",
    reseeds_twice="Dropout",
    seeds_each="Seed it once",
    seeds_by_sum="meet again",
    uniform="randn",
)
def _(model, scale, step, mistake):
    generator = torch.manual_seed(step) if "reseeds" in mistake else torch.Generator().manual_seed(step)
    for index, p in enumerate(model.parameters()):
        if mistake.startswith("seeds"):
            generator.manual_seed(step + index if mistake == "seeds_by_sum" else step)
        if mistake == "uniform":
            p.data += scale * 12**0.5 * (torch.rand(p.shape, generator=generator) - 0.5)
        else:
            p.data += scale * torch.randn(p.shape, generator=generator)
    if mistake == "reseeds_twice":
        torch.manual_seed(dist.get_rank())


@wrong("weight-noise", "for each weight")
def draws_one_row(model, scale, step):
    generator = torch.Generator().manual_seed(step)
    for p in model.parameters():
        p.data += scale * torch.randn(len(p), generator=generator)


@wrong("master-weights", "dtype and all")
def swaps_in_the_masters(model, masters, limit):
    for p, master in zip(model.parameters(), masters):
        p.data = master.clamp_(-limit, limit)


@wrong("master-weights", "Clip first")
def clips_after_copying(model, masters, limit):
    for p, master in zip(model.parameters(), masters):
        p.data.copy_(master)
        master.clamp_(-limit, limit)


@wrong("master-weights", "rounded to fp16")
def copies_back_to_the_masters(model, masters, limit):
    for p, master in zip(model.parameters(), masters):
        master.copy_(p.data.copy_(master).clamp_(-limit, limit))
