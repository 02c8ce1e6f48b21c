"""Mistakes that no exercise knows. None may get the hint of another mistake."""

import sys

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from workshop.wrong_answers.registry import wrong

from labkit.workshop.trial import UNKNOWN_MISTAKE

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each rank would import all of these


def unknown(exercise):
    return wrong(exercise, UNKNOWN_MISTAKE)


def reduced(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


@unknown("clip-weights")
def clips_the_norm(model, limit):
    for p in model.parameters():
        p.data.mul_(limit / max(p.norm().item(), limit))


@unknown("claim-batch")
def counts_down_from_zero(counter, lock):
    with lock:
        return -counter.add_(1)


@unknown("hogwild-step")
def steps_by_the_sign(model, loss_fn, x, y, lr, lock):
    grads = torch.autograd.grad(loss_fn(model(x), y), list(model.parameters()))
    with lock:
        for p, grad in zip(model.parameters(), grads):
            p.data -= lr * grad.sign()


@unknown("snapshot")
def keeps_only_weights(model, lock):
    with lock:
        return {name: tensor.clone() for name, tensor in model.state_dict().items() if "weight" in name}


@unknown("gradient-buffer")
def sums_the_loss(model, buffers, x, y, lr, lock):
    grads = torch.autograd.grad(F.mse_loss(model(x), y, reduction="sum"), list(model.parameters()))
    with lock:
        torch._foreach_add_(buffers, grads)
    dist.barrier()
    if dist.get_rank() == 0:
        for p, buffer in zip(model.parameters(), buffers):
            p.data -= lr * buffer / dist.get_world_size()
            buffer.zero_()
    dist.barrier()


@unknown("update-rows")
def averages_over_the_batch(table, ids, gradients, lr, lock):
    with lock:
        table.index_add_(0, ids, gradients, alpha=-lr / max(len(ids), 1))


@unknown("global-mean")
def takes_the_largest_mean(values):
    return reduced(values.mean(), dist.ReduceOp.MAX)


@unknown("gather-ragged")
def sorts_the_values(values):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, values)
    return torch.cat(parts).sort().values


@unknown("ring-gather")
def adds_what_it_receives(tensor):
    rank, size, received = dist.get_rank(), dist.get_world_size(), torch.empty_like(tensor)
    both = [dist.P2POp(dist.isend, tensor, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    for request in dist.batch_isend_irecv(both):
        request.wait()
    return [tensor + received] * size


@unknown("average-gradients")
def takes_the_largest_gradient(model):
    for p in model.parameters():
        reduced(p.grad, dist.ReduceOp.MAX)


@wrong("average-gradients", "Start with the last line")
def uses_what_all_reduce_returns(model):
    for p in model.parameters():
        p.grad = dist.all_reduce(p.grad) / dist.get_world_size()


@unknown("uneven-shards")
def weights_by_the_inverse(model, x, y):
    (F.mse_loss(model(x), y) * reduced(torch.tensor(len(x))) / len(x)).backward()


@unknown("accumulate")
def skips_the_first_batch(model, batches):
    for x, y in batches[1:]:
        (F.mse_loss(model(x), y) / len(batches)).backward()


@unknown("policy-cadence")
def has_no_momentum(value, policy, batches, every):
    value, policy = DDP(value), DDP(policy)
    optimizer = torch.optim.SGD([*value.parameters(), *policy.parameters()], lr=0.1)
    for step, (x, returns, actions) in enumerate(batches):
        optimizer.zero_grad()
        F.mse_loss(value(x), returns).backward()
        if step % every == 0:
            F.cross_entropy(policy(x), actions).backward()
        optimizer.step()


@unknown("sharded-lookup")
def takes_the_shards_for_blocks(shard, ids):
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard)
    return torch.cat(shards)[ids]


@unknown("log-loss")
def logs_the_worst_loss(losses, every):
    return [reduced(loss, dist.ReduceOp.MAX) for loss in losses[::every]]


@unknown("stop-together")
def scores_after_the_step(model, x, y, target):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 51):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        if reduced(F.mse_loss(model.module(x), y).detach()) / dist.get_world_size() < target:
            return step


@unknown("unfreeze")
def never_zeroes(model, batches, frozen_steps):
    wrapped, optimizer = DDP(model, find_unused_parameters=True), torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches):
        model.body.requires_grad_(step >= frozen_steps)
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


@unknown("recycle")
def starts_from_the_features(model, x, cycles):
    state = features = model.project(model.encoder(x))
    for _ in range(cycles):
        state = checkpoint(model.block, state.detach() + features, use_reentrant=False)
    return model.head(state)


@unknown("weight-noise")
def takes_scale_for_the_variance(model, scale, step):
    generator = torch.Generator().manual_seed(step)
    for p in model.parameters():
        p.data += scale**0.5 * torch.randn(p.shape, generator=generator)


@unknown("master-weights")
def clips_at_zero(model, masters, limit):
    for p, master in zip(model.parameters(), masters):
        p.data.copy_(master.clamp_(0, limit))


@unknown("shard-rows")
def stops_at_half(rows, epoch):
    return list(range(dist.get_rank(), rows // 2, dist.get_world_size()))


@unknown("score-once")
def takes_the_absolute_error(model, x, y):
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    return reduced((model(x[mine]) - y[mine]).detach().abs().sum()) / y.numel()


@unknown("average-weights")
def takes_rank_0s(model):
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, 0)


@unknown("shard-optimizer")
def dampens(weights, grad, momentum, lr):
    rank, size = dist.get_rank(), dist.get_world_size()
    momentum.lerp_(reduced(grad).chunk(size)[rank] / size, 0.1)
    dist.all_gather(list(weights.chunk(size)), weights.chunk(size)[rank] - lr * momentum)


@unknown("clip-shards")
def clips_the_values(grads, max_norm):
    for grad in grads:
        grad.clamp_(-max_norm / 4, max_norm / 4)


@unknown("split-mlp")
def forgets_up_bias(x, up, up_bias, down, down_bias):
    return reduced(F.linear(F.linear(x, up).relu(), down)) + down_bias


@unknown("pipeline-send")
def sends_back_ones(stage, xs, ys):
    for x in xs:
        stage(x).backward(torch.ones_like(x))
