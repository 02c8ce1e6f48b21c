"""Wrong answers to worksheet 2."""

import sys

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from workshop.wrong_answers.registry import variants, wrong

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each rank would import all of these


@wrong("global-mean", "mean of means")
def averages_the_means(values):
    mean = values.mean()
    dist.all_reduce(mean)
    return mean / dist.get_world_size()


@wrong("global-mean", "mean of no values is NaN")
def weights_its_own_mean(values):
    totals = torch.tensor([values.mean() * len(values), len(values)])
    dist.all_reduce(totals)
    return totals[0] / totals[1]


@variants("global-mean", skips_zeros="A zero is a value", integers="would round the sum")
def _(values, mistake):
    totals = torch.tensor([values.sum().long() if mistake == "integers" else values.sum(), values.count_nonzero()])
    dist.all_reduce(totals)
    return totals[0] / totals[1]


@wrong("global-mean", "into one tensor")
def reduces_twice(values):
    total, count = values.sum(), torch.tensor(len(values))
    dist.all_reduce(total)
    dist.all_reduce(count)
    return total / count


@wrong("global-mean", "not the values themselves")
def gathers_everything(values):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, values)
    return torch.cat(parts).mean()


@variants("gather-ragged", no_padding="lengths first", keeps_padding="still in it", strips_zeros="never by value")
def _(values, mistake):
    longest = torch.tensor(len(values))
    if mistake != "no_padding":
        dist.all_reduce(longest, dist.ReduceOp.MAX)
    padded = F.pad(values, (0, longest - len(values)))
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    joined = torch.cat(parts)
    return joined[joined != 0] if mistake == "strips_zeros" else joined


@variants("gather-ragged", floats="became floats", by_doubles="Large integers", marks_padding="never by value")
def _(values, mistake):
    longest = torch.tensor(len(values))
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    if mistake == "marks_padding":
        padded = F.pad(values, (0, longest - len(values)), value=-987_654)
    else:
        padded = F.pad(values.double(), (0, longest - len(values)), value=torch.nan)
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, padded)
    joined = torch.cat(parts)
    joined = joined[(joined != -987_654) & ~joined.isnan()]
    return joined if mistake == "floats" else joined.long()


@variants("gather-ragged", drops_ignore_index="never by value", fixed_length="assume no largest")
def _(values, mistake):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, values[:100] if mistake == "fixed_length" else values[values != -100])
    return torch.cat(parts)


@variants(
    "ring-gather", all_send_first="batch_isend_irecv", one_round="world_size - 1 rounds", no_relay="last received"
)
def _(tensor, mistake):
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = [tensor.clone() for _ in range(size)]
    for step in range(1 if mistake == "one_round" else size - 1):
        sending = dist.isend(tensor if mistake == "no_relay" else parts[rank - step], (rank + 1) % size)
        if mistake == "all_send_first":
            sending.wait()
        dist.recv(parts[rank - step - 1], (rank - 1) % size)
        sending.wait()
    return parts


@wrong("ring-gather", "sends and receives alone")
def calls_all_gather(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


@wrong("average-gradients", "flatten the gradients")
def reduces_each_tensor(model):
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()


@variants(
    "average-gradients", sums="sum over the ranks", never_copies_back="copy the result back", with_frozen="frozen"
)
def _(model, mistake):
    grads = [p.grad for p in model.parameters()]
    bucket = torch.cat([grad.flatten() for grad in grads])
    dist.all_reduce(bucket)
    if mistake != "never_copies_back":
        for grad, part in zip(grads, bucket.split([grad.numel() for grad in grads])):
            grad.copy_(part.view_as(grad) / (1 if mistake == "sums" else dist.get_world_size()))


@wrong("average-gradients", "must stay None")
def gives_frozen_layers_zeros(model):
    for p in model.parameters():
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad
    bucket = torch.nn.utils.parameters_to_vector(p.grad for p in model.parameters())
    dist.all_reduce(bucket)
    torch.nn.utils.vector_to_parameters(bucket / dist.get_world_size(), [p.grad for p in model.parameters()])


@variants("uneven-shards", unweighted="equal say", divides_twice="Multiply it back", two_ranks_only="right for 2 ranks")
def _(model, x, y, mistake):
    total = torch.tensor(len(x))
    dist.all_reduce(total)
    weight = {"unweighted": 1, "divides_twice": len(x) / total, "two_ranks_only": 2 * len(x) / total}[mistake]
    (weight * F.mse_loss(model(x), y)).backward()


@wrong("accumulate", "during forward")
def syncs_every_batch(model, batches):
    for x, y in batches:
        (F.mse_loss(model(x), y) / len(batches)).backward()


@wrong("accumulate", "outside no_sync()")
def never_syncs(model, batches):
    with model.no_sync():
        for x, y in batches:
            (F.mse_loss(model(x), y) / len(batches)).backward()


@wrong("accumulate", "Divide each loss")
def sums_the_batches(model, batches):
    for x, y in batches:
        F.mse_loss(model(x), y).backward()


@wrong("accumulate", "summing losses saves no memory")
def sums_the_losses(model, batches):
    (sum(F.mse_loss(model(x), y) for x, y in batches) / len(batches)).backward()


@wrong("accumulate", "Pass one at a time")
def joins_the_batches(model, batches):
    x, y = map(torch.cat, zip(*batches))
    F.mse_loss(model(x), y).backward()


class ActorCritic(torch.nn.Module):
    def __init__(self, value, policy):
        super().__init__()
        self.value, self.policy = value, policy

    def forward(self, x):
        return self.value(x), self.policy(x)


@variants("policy-cadence", one_wrapper="one wrapper per network", zero_gradient="Momentum", no_wrapper="Wrap each")
def _(value, policy, batches, every, mistake):
    both = ActorCritic(*(DDP(net) if mistake == "zero_gradient" else net for net in (value, policy)))
    both = DDP(both) if mistake == "one_wrapper" else both
    optimizer = torch.optim.SGD(both.parameters(), lr=0.1, momentum=0.9)
    for step, (x, returns, actions) in enumerate(batches):
        optimizer.zero_grad(set_to_none=mistake != "zero_gradient")
        values, logits = both(x)
        (F.mse_loss(values, returns) + (F.cross_entropy(logits, actions) if step % every == 0 else 0)).backward()
        optimizer.step()


@wrong("policy-cadence", "steps that do not use them")
def reduces_the_policy_every_step(value, policy, batches, every):
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9) for net in (value, policy)]
    both = DDP(ActorCritic(value, policy))
    for step, (x, returns, actions) in enumerate(batches):
        both.zero_grad()
        values, logits = both(x)
        (F.mse_loss(values, returns) + F.cross_entropy(logits, actions)).backward()
        for optimizer in optimizers[: 1 if step % every else 2]:
            optimizer.step()


@wrong("policy-cadence", "batches 0, every")
def counts_from_one(value, policy, batches, every):
    value, policy = DDP(value), DDP(policy)
    optimizer = torch.optim.SGD([*value.parameters(), *policy.parameters()], lr=0.1, momentum=0.9)
    for step, (x, returns, actions) in enumerate(batches, start=1):
        optimizer.zero_grad()
        F.mse_loss(value(x), returns).backward()
        if step % every == 1:
            F.cross_entropy(policy(x), actions).backward()
        optimizer.step()


@variants("sharded-lookup", moves_the_table="stay where they are", sorted_by_owner="Undo the sort")
def _(shard, ids, mistake):
    size = dist.get_world_size()
    shards = [torch.empty_like(shard) for _ in range(size)]
    dist.all_gather(shards, shard)
    if mistake == "sorted_by_owner":
        ids = ids[(ids % size).argsort()]
    return torch.stack(shards)[ids % size, ids // size]


@wrong("sharded-lookup", "still have a width")
def returns_no_width_for_no_ids(shard, ids):
    size, wanted = dist.get_world_size(), [None] * dist.get_world_size()
    dist.all_gather_object(wanted, ids)
    every_id = torch.cat(wanted)
    rows = shard[every_id // size] * (every_id % size == dist.get_rank())[:, None]
    dist.all_reduce(rows)
    return torch.tensor(rows.split([len(part) for part in wanted])[dist.get_rank()].tolist())


@wrong("sharded-lookup", "Ask that rank")
def looks_only_in_its_own_shard(shard, ids):
    return shard[ids // dist.get_world_size()]
