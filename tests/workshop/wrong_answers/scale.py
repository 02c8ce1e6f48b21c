"""Wrong answers to worksheet 4."""

import sys

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F
from workshop.wrong_answers.registry import variants, wrong

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each rank would import all of these


@variants("shard-rows", fixed_seed="vary with epoch", unpadded="would hang", drops="were dropped", reseeds="Dropout")
def _(rows, epoch, mistake):
    rank, size = dist.get_rank(), dist.get_world_size()
    generator = torch.default_generator if mistake == "reseeds" else torch.Generator()
    order = torch.randperm(rows, generator=generator.manual_seed(0 if mistake == "fixed_seed" else epoch)).tolist()
    order = {"unpadded": order, "drops": order[: rows - rows % size]}.get(mistake, order + order[: -rows % size])
    return order[rank::size]


@variants("score-once", all_rows="its share", means="mean of means", own_mean="NaN", drops="drop nothing")
def _(model, x, y, mistake):
    rank, size = dist.get_rank(), dist.get_world_size()
    if mistake == "all_rows":
        return F.mse_loss(model(x), y).item()
    mine = slice(rank, len(x) - len(x) % size if mistake == "drops" else None, size)
    weight = 1 if mistake == "means" else len(x[mine])
    totals = torch.tensor([F.mse_loss(model(x[mine]), y[mine]).item() * weight, weight])
    dist.all_reduce(totals)
    return totals[0] / totals[1]


@variants("score-once", forward_on_all="its share", undivided="Divide it by how many")
def _(model, x, y, mistake):
    if mistake == "forward_on_all":
        return F.mse_loss(model.forward(x), y).item()
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    total = (model(x[mine]) - y[mine]).detach().square().sum()
    dist.all_reduce(total)
    return total


@variants("average-weights", no_buffers="running statistics", each_tensor="round trip", counters="is an integer")
def _(model, mistake):
    for tensor in model.parameters() if mistake == "no_buffers" else model.state_dict().values():
        if tensor.is_floating_point() or mistake == "counters":
            dist.all_reduce(tensor.data)
            tensor.data /= dist.get_world_size()


@variants("shard-optimizer", sums="sum of the gradients", rebinds="in place", never_gathers="Gather the others")
def _(weights, grad, momentum, lr, mistake):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(grad)
    new = 0.9 * momentum + grad.chunk(size)[rank] / (1 if mistake == "sums" else size)
    if mistake != "rebinds":
        momentum.copy_(new)
    mine = weights.chunk(size)[rank].sub_(lr * new)
    if mistake != "never_gathers":
        dist.all_gather(list(weights.chunk(size)), mine.clone())


@variants("clip-shards", adds_norms="Their squares do", scales_up="more than 1", asks_if_large="every time")
def _(grads, max_norm, mistake):
    total = sum(grad.square().sum() for grad in grads) ** (0.5 if mistake == "adds_norms" else 1)
    if mistake != "asks_if_large" or dist.get_rank():
        dist.all_reduce(total)
    factor = max_norm / total ** (1 if mistake == "adds_norms" else 0.5)
    for grad in grads:
        grad *= factor if mistake == "scales_up" else min(factor, 1)


@variants("clip-shards", zero_over_zero="may be zero", divides_by_zero="may be zero")
def _(grads, max_norm, mistake):
    total = sum(grad.square().sum() for grad in grads)
    dist.all_reduce(total)
    norm = total.sqrt() if mistake == "zero_over_zero" else total.sqrt().item()
    for grad in grads:
        grad *= min(norm, max_norm) / norm


@wrong("split-mlp", "needs the same weights")
def divides_the_bias_in_place(x, up, up_bias, down, down_bias):
    down_bias /= dist.get_world_size()
    output = F.linear(F.linear(x, up, up_bias).relu(), down, down_bias)
    dist.all_reduce(output)
    return output


@variants("split-mlp", bias_on_each="Add it once", own_part="sum of all the parts", averages="no mean")
def _(x, up, up_bias, down, down_bias, mistake):
    output = F.linear(F.linear(x, up, up_bias).relu(), down, down_bias)
    if mistake != "own_part":
        dist.all_reduce(output)
    return output / dist.get_world_size() if mistake == "averages" else output


@variants(
    "pipeline-send",
    sums="Divide each loss",
    by_ranks="Only their scale",
    no_way_back="Autograd stops",
    no_grad="requires_grad_()",
    zeroes_each="no zero_grad()",
)
def _(stage, xs, ys, mistake):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    for x, y in zip(xs, ys):
        if mistake == "zeroes_each":
            stage.zero_grad()
        if rank:
            dist.recv(x, rank - 1)
        output = stage(x.requires_grad_(mistake != "no_grad"))
        if rank == last:
            (F.mse_loss(output, y) / {"sums": 1, "by_ranks": last + 1}.get(mistake, len(xs))).backward()
        else:
            dist.send(output.detach(), rank + 1)
        if rank < last and mistake != "no_way_back":
            dist.recv(y, rank + 1)
            output.backward(y)
        if rank and mistake != "no_way_back":
            dist.send(x.grad.contiguous(), rank - 1)
