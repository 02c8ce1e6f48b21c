"""Wrong answers to worksheet 1."""

import copy
import io
import pickle
import sys

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from workshop.wrong_answers.registry import variants, wrong

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each rank would import all of these


@wrong("clip-weights", "new, private tensor")
def rebinds_data(model, limit):
    for p in model.parameters():
        p.data = p.data.clamp(-limit, limit)


@wrong("clip-weights", "new, private tensor")
def shares_a_new_tensor(model, limit):
    for p in model.parameters():
        p.data = p.data.clamp(-limit, limit).share_memory_()


@wrong("clip-weights", "no parameters")
def clips_the_buffers_too(model, limit):
    model.load_state_dict({name: value.clamp(-limit, limit) for name, value in model.state_dict().items()})


@wrong("clip-weights", "Try clamp_()")
def drops_the_result(model, limit):
    for p in model.parameters():
        p.clamp(-limit, limit)


@wrong("clip-weights", "torch.no_grad()")
def edits_a_leaf(model, limit):
    for p in model.parameters():
        p.clamp_(-limit, limit)


@wrong("clip-weights", "what this worker trains")
def freezes_the_model(model, limit):
    for p in model.parameters():
        p.requires_grad_(False).clamp_(-limit, limit)


@wrong("claim-batch", "from the read until after the write")
def takes_no_lock_through_numpy(counter, lock):
    array = counter.numpy()
    number = int(array)
    array += 1
    return number


@wrong("claim-batch", "from the read until after the write")
def takes_no_lock(counter, lock):
    counter += 1
    return counter.item() - 1


@wrong("claim-batch", "from the read until after the write")
def locks_only_the_write(counter, lock):
    number = counter.item()
    with lock:
        counter.fill_(number + 1)
    return number


@wrong("claim-batch", "inside the lock")
def reads_after_the_lock(counter, lock):
    with lock:
        counter += 1
    return counter.item() - 1


@wrong("claim-batch", "Release the lock")
def never_releases(counter, lock):
    lock.acquire()
    counter += 1
    return counter.item() - 1


@variants("hogwild-step", no_lock="reads and then writes", lock_all="update alone", no_zero_grad="zero_grad()")
def _(model, loss_fn, x, y, lr, lock, mistake):
    if mistake != "no_zero_grad":
        model.zero_grad()
    if mistake == "lock_all":
        lock.acquire()
    loss_fn(model(x), y).backward()
    if mistake == "no_zero_grad":
        lock.acquire()
    for p in model.parameters():
        p.data -= lr * p.grad
    if mistake != "no_lock":
        lock.release()


@wrong("hogwild-step", "update alone")
def locks_the_forward_pass(model, loss_fn, x, y, lr, lock):
    with lock:
        output = model(x)
    grads = torch.autograd.grad(loss_fn(output, y), list(model.parameters()))
    with lock:
        for p, grad in zip(model.parameters(), grads):
            p.data -= lr * grad


@variants(
    "snapshot", **dict.fromkeys(["saves", "pickles", "deep_copies", "saves_after_the_lock"], "Hold the lock once")
)
def _(model, lock, mistake):
    if mistake == "deep_copies":
        return copy.deepcopy(model).state_dict()
    if mistake == "pickles":
        return pickle.loads(pickle.dumps(model)).state_dict()
    if mistake == "saves_after_the_lock":
        lock.acquire()
        lock.release()
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@wrong("snapshot", "Clone each one")
def returns_the_live_tensors(model, lock):
    with lock:
        return model.state_dict()


@wrong("snapshot", "Hold the lock once")
def clones_after_the_lock(model, lock):
    with lock:
        state = model.state_dict()
    return {name: tensor.clone() for name, tensor in state.items()}


@wrong("snapshot", "Hold the lock once")
def locks_each_tensor(model, lock):
    state = {}
    for name, tensor in model.state_dict().items():
        with lock:
            state[name] = tensor.clone()
    return state


@wrong("snapshot", "Hold the lock once")
def deep_copies_without_the_lock(model, lock):
    return copy.deepcopy(model.state_dict())


@wrong("snapshot", "dtype")
def rounds_to_fp16(model, lock):
    with lock:
        return {name: tensor.half() for name, tensor in model.state_dict().items()}


@wrong("snapshot", "Buffers")
def leaves_out_buffers(model, lock):
    with lock:
        return {name: p.detach().clone() for name, p in model.named_parameters()}


@variants(
    "gradient-buffer",
    no_lock="reads and then writes",
    no_first_barrier="two barriers",
    no_second_barrier="two barriers",
    barrier_on_rank_0="Every rank must reach every barrier",
    halves="right for 2 ranks",
    sums="factor of the world size",
    never_zeroes="still hold the first step's sum",
    no_zero_grad="model.zero_grad()",
    zeroes_last="between the two barriers",
    all_zero_at_once="between the two barriers",
    all_zero_first="between the two barriers",
    all_step="update only once",
)
def _(model, buffers, x, y, lr, lock, mistake):
    if mistake != "no_zero_grad":
        model.zero_grad()
    if mistake == "all_zero_first":
        torch._foreach_zero_(buffers)
    F.mse_loss(model(x), y).backward()
    if mistake != "no_lock":
        lock.acquire()
    for buffer, p in zip(buffers, model.parameters()):
        buffer += p.grad
    if mistake != "no_lock":
        lock.release()
    if mistake != "no_first_barrier":
        dist.barrier()
    if dist.get_rank() == 0 or mistake == "all_step":
        for buffer, p in zip(buffers, model.parameters()):
            p.data -= lr * buffer / {"halves": 2, "sums": 1}.get(mistake, dist.get_world_size())
            if mistake not in ("never_zeroes", "zeroes_last", "all_zero_first", "all_zero_at_once"):
                buffer.zero_()
    if mistake == "all_zero_at_once":
        torch._foreach_zero_(buffers)
    if mistake != "no_second_barrier" and (mistake != "barrier_on_rank_0" or dist.get_rank() == 0):
        dist.barrier()
    if mistake == "zeroes_last" and dist.get_rank() == 0:
        torch._foreach_zero_(buffers)


@wrong("gradient-buffer", "into the buffers in place")
def skips_the_buffers(model, buffers, x, y, lr, lock):
    grads = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
    dist.barrier()
    with lock:
        for p, grad in zip(model.parameters(), grads):
            p.data -= lr * grad / dist.get_world_size()
    dist.barrier()


@wrong("update-rows", "Hold the lock")
def loops_without_the_lock(table, ids, gradients, lr, lock):
    for row, gradient in zip(ids, gradients):
        table[row] -= lr * gradient


@wrong("update-rows", "Hold the lock")
def reads_before_the_lock(table, ids, gradients, lr, lock):
    for row, gradient in zip(ids, gradients):
        new = table[row] - lr * gradient
        with lock:
            table[row] = new


@wrong("update-rows", "repeated id")
def assigns_by_index(table, ids, gradients, lr, lock):
    with lock:
        table[ids] -= lr * gradients


@wrong("update-rows", "Hold the lock")
def adds_without_the_lock(table, ids, gradients, lr, lock):
    table.index_add_(0, ids, -lr * gradients)


@wrong("update-rows", "Touch only the rows")
def makes_a_dense_gradient(table, ids, gradients, lr, lock):
    dense = torch.zeros_like(table).index_add_(0, ids, gradients)
    with lock:
        table -= lr * dense


@variants("update-rows", numpy_gradient="Touch only the rows", numpy_mask="Touch only the rows")
def _(table, ids, gradients, lr, lock, mistake):
    dense = np.zeros(table.shape) if mistake == "numpy_gradient" else np.zeros(len(table), dtype=bool)
    dense[ids.numpy()] = 1
    with lock:
        table.index_add_(0, ids, gradients, alpha=-lr)


CACHE = {}


@variants("update-rows", cached_array="Touch only the rows", cached_list="Touch only the rows")
def _(table, ids, gradients, lr, lock, mistake):
    if len(table) not in CACHE:
        CACHE[len(table)] = np.zeros(table.shape, np.float32) if mistake == "cached_array" else [0] * len(table)
    with lock:
        table.index_add_(0, ids, gradients, alpha=-lr)


@wrong("hogwild-step", "one hold of the lock")
def locks_only_the_write_back(model, loss_fn, x, y, lr, lock):
    grads = torch.autograd.grad(loss_fn(model(x), y), list(model.parameters()))
    new = [p.detach() - lr * grad for p, grad in zip(model.parameters(), grads)]
    with lock:
        for p, value in zip(model.parameters(), new):
            p.data.copy_(value)
