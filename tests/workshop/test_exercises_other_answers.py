"""Right answers that go about it differently from the solutions."""

import copy
import sys

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from labkit.workshop.checks.catalogue import EXERCISES
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler

import labkit

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each rank would import pytest


def clip_weights(model, limit):
    model.load_state_dict({name: p.clamp(-limit, limit) for name, p in model.named_parameters()}, strict=False)


def claim_batch(counter, lock):
    while not lock.acquire(block=False):
        pass
    try:
        return counter.add_(1) - 1
    finally:
        lock.release()


def hogwild_step(model, loss_fn, x, y, lr, lock):
    local = copy.deepcopy(model)
    for p, grad in zip(model.parameters(), torch.autograd.grad(loss_fn(local(x), y), list(local.parameters()))):
        p.grad = grad
    with lock:
        torch.optim.SGD(model.parameters(), lr, foreach=True).step()


def snapshot(model, lock):
    with lock:
        return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def gradient_buffer(model, buffers, x, y, lr, lock):
    """Takes turns by barriers instead of the lock, zeroes first, and lets the last rank step."""
    rank, size = dist.get_rank(), dist.get_world_size()
    grads = torch.autograd.grad(F.mse_loss(model(x), y) / size, list(model.parameters()))
    for turn in range(size):
        if turn == rank:
            for buffer, grad in zip(buffers, grads):
                buffer.add_(grad) if turn else buffer.copy_(grad)
        dist.barrier()
    if rank == size - 1:
        for p, buffer in zip(model.parameters(), buffers):
            p.data.sub_(buffer, alpha=lr)
    dist.barrier()


def update_rows(table, ids, gradients, lr, lock):
    for row, gradient in zip(ids.tolist(), gradients):
        with lock:
            table[row] -= lr * gradient


def global_mean(values):
    pairs = [torch.zeros(2) for _ in range(dist.get_world_size())]
    dist.all_gather(pairs, torch.tensor([values.sum(), len(values)]))
    total, count = sum(pairs).split(1)
    return (total / count).numpy()


def gather_ragged(values):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, values.tolist())
    return [value for part in parts for value in part]


def ring_gather(tensor):
    """Blocking calls only, with rank 0 sending first."""
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = torch.stack([tensor] * size)
    for step in range(size - 1):
        if rank == 0:
            dist.send(parts[rank - step], 1)
        dist.recv(parts[rank - step - 1], (rank - 1) % size)
        if rank != 0:
            dist.send(parts[rank - step], (rank + 1) % size)
    return parts.numpy()


def average_gradients(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    flat = torch.nn.utils.parameters_to_vector(p.grad for p in trained) / dist.get_world_size()
    dist.all_reduce(flat, async_op=True).wait()
    torch.nn.utils.vector_to_parameters(flat, [p.grad for p in trained])


def uneven_shards(model, x, y):
    F.mse_loss(model(x), y, reduction="sum").backward()
    elements = torch.tensor(y.numel())
    dist.all_reduce(elements)
    for p in model.parameters():
        p.grad *= dist.get_world_size() / elements


def accumulate(model, batches):
    with model.no_sync():
        for x, y in batches:
            (F.mse_loss(model(x), y) / len(batches)).backward()
    average_gradients(model)


def policy_cadence(value, policy, batches, every):
    """Without DDP."""
    optimizer = torch.optim.SGD([*value.parameters(), *policy.parameters()], lr=0.1, momentum=0.9)
    for step, (x, returns, actions) in enumerate(batches):
        optimizer.zero_grad()
        F.mse_loss(value(x), returns).backward()
        average_gradients(value)
        if step % every == 0:
            F.cross_entropy(policy(x), actions).backward()
            average_gradients(policy)
        optimizer.step()


def sharded_lookup(shard, ids):
    rank, size = dist.get_rank(), dist.get_world_size()
    wanted = [None] * size
    dist.all_gather_object(wanted, ids)
    every_id = torch.cat(wanted)
    rows = shard[every_id // size] * (every_id % size == rank)[:, None]
    dist.all_reduce(rows)
    return rows.split([len(part) for part in wanted])[rank].tolist()


def log_loss(losses, every):
    logged = torch.stack(losses[::every])
    dist.reduce(logged, 0)
    return logged.numpy() / dist.get_world_size() if dist.get_rank() == 0 else None


def stop_together(model, x, y, target):
    optimizer, losses, steps = torch.optim.SGD(model.parameters(), lr=0.1), [target] * dist.get_world_size(), 0
    while not steps or (steps < 50 and sum(losses) / len(losses) >= target):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        optimizer.step()
        dist.all_gather_object(losses, loss.item())
        steps += 1
    return steps


def unfreeze(model, batches, frozen_steps):
    wrapped, optimizer = DDP(model, find_unused_parameters=True), torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches):
        model.body.requires_grad_(step >= frozen_steps)
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()


def recycle(model, x, cycles):
    features, state = model.project(model.encoder(x)), 0
    with torch.no_grad():
        for _ in range(cycles - 1):
            state = model.block(state + features)
    return checkpoint(lambda state: model.head(model.block(state)), state + features, use_reentrant=False)


def weight_noise(model, scale, step):
    for p in model.module.parameters():
        p.data += scale * torch.randn_like(p)
        dist.broadcast(p.data, dist.get_world_size() - 1)


def master_weights(model, masters, limit):
    for p, master in zip(model.parameters(), masters):
        p.data.copy_(master).clamp_(-limit, limit)
        master.data = master.clamp(-limit, limit)


def shard_rows(rows, epoch):
    sampler = DistributedSampler(range(rows))
    sampler.set_epoch(epoch)
    return sampler


def score_once(model, x, y):
    """Pads the shares, and masks the padding."""
    size = dist.get_world_size()
    mine = torch.arange(len(x) + -len(x) % size)[dist.get_rank() :: size]
    errors = (model(x[mine % len(x)]) - y[mine % len(x)]).detach().square().mean(dim=1)
    return global_mean(errors[mine < len(x)])


def average_weights(model):
    state = model.state_dict()
    flat = torch.cat([tensor.flatten().double() for tensor in state.values()])
    dist.all_reduce(flat)
    parts = (flat / dist.get_world_size()).split([tensor.numel() for tensor in state.values()])
    model.load_state_dict({name: part.view(state[name].shape) for name, part in zip(state, parts)})


def shard_optimizer(weights, grad, momentum, lr):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(grad)
    momentum[:] = 0.9 * momentum + grad.view(size, -1)[rank] / size
    change = torch.zeros_like(weights)
    change.view(size, -1)[rank] = lr * momentum
    dist.all_reduce(change)
    weights -= change


def clip_shards(grads, max_norm):
    norms = [torch.zeros(()) for _ in range(dist.get_world_size())]
    dist.all_gather(norms, torch.nn.utils.get_total_norm(grads))
    torch._foreach_mul_(grads, (max_norm / (torch.stack(norms).norm() + 1e-6)).clamp(max=1))


def split_mlp(x, up, up_bias, down, down_bias):
    output = (x @ up.T + up_bias).relu() @ down.T + down_bias / dist.get_world_size()
    dist.all_reduce(output)
    return output.tolist()


def pipeline_send(stage, xs, ys):
    """One micro-batch there and back at a time, divided at the end."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    for x, y in zip(xs, ys):
        if rank:
            dist.irecv(x, rank - 1).wait()
        output = stage(x.requires_grad_())
        if rank == last:
            F.mse_loss(output, y).backward()
        else:
            dist.send(output.detach(), rank + 1)
            dist.recv(y, rank + 1)
            output.backward(y)
        if rank:
            dist.send(x.grad, rank - 1)
    for p in stage.parameters():
        p.grad /= len(xs)


@pytest.mark.parametrize("name", EXERCISES)
def test_another_right_answer_passes(name):
    verdict = labkit.check(name, globals()[name.replace("-", "_")])
    assert verdict.passed, verdict


def ring_by_isend(tensor):
    """Right on gloo, though not on NCCL."""
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = [tensor.clone() for _ in range(size)]
    for step in range(size - 1):
        sending = dist.isend(parts[rank - step], (rank + 1) % size)
        dist.recv(parts[rank - step - 1], (rank - 1) % size)
        sending.wait()
    return parts


def score_by_forward(model, x, y):
    xs, ys = (tensor.tensor_split(dist.get_world_size())[dist.get_rank()] for tensor in (x, y))
    with torch.inference_mode():
        total = torch.tensor(F.mse_loss(copy.deepcopy(model).eval().forward(xs), ys, reduction="sum").item())
        dist.all_reduce(total)
    return total.item() / y.numel()


def rows_by_sparse_gradient(table, ids, gradients, lr, lock):
    rows, places = ids.unique(return_inverse=True)
    sums = torch.zeros(len(rows), table.shape[1]).index_add_(0, places, gradients)
    sparse = torch.sparse_coo_tensor(rows[None], sums, table.shape, check_invariants=True)
    with lock:
        table.add_(sparse, alpha=-lr)


def gather_by_broadcasts(values):
    parts = []
    for rank in range(dist.get_world_size()):
        dist.broadcast(length := torch.tensor(len(values)), rank)
        parts.append(values if rank == dist.get_rank() else values.new_empty(length))
        dist.broadcast(parts[-1], rank)
    return torch.cat(parts)


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("ring-gather", ring_by_isend),
        ("score-once", score_by_forward),
        ("update-rows", rows_by_sparse_gradient),
        ("gather-ragged", gather_by_broadcasts),
    ],
)
def test_a_third_right_answer_passes(name, fn):
    verdict = labkit.check(name, fn)
    assert verdict.passed, verdict


def test_rows_may_be_updated_through_numpy():
    def through_numpy(table, ids, gradients, lr, lock):
        rows, places = np.unique(ids.numpy(), return_inverse=True)
        sums = np.zeros((len(rows), table.shape[1]))
        np.add.at(sums, places, gradients.numpy())
        with lock:
            table.numpy()[rows] -= lr * sums

    verdict = labkit.check("update-rows", through_numpy)
    assert verdict.passed, verdict
