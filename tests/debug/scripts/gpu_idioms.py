"""A script for two GPUs, with a function per idiom or mistake. It writes what each raised to rank<N>.json.

A mistake's docstring is a pattern that its error must match.
"""

import copy
import json
import os
import threading
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RANK = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cuda", RANK)


def model_and_batch():
    torch.manual_seed(0)
    return nn.Linear(4, 3), torch.randn(6, 4)


def trains_as_one_process(wrap):
    (model, batch), (alone, _) = model_and_batch(), model_and_batch()
    for net, rows in [(model := wrap(model.to(RANK)), batch.chunk(2)[RANK].cuda()), (alone, batch)]:
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        net(rows).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model(batch.cuda()).cpu(), alone(batch))
    return model, alone


def idiom_counting():
    assert torch.cuda.is_available() and torch.accelerator.is_available() and dist.is_nccl_available()
    assert torch.version.cuda
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == RANK
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_properties(RANK).total_memory > 0 and torch.cuda.get_device_name()


def idiom_a_gpu_too_many():
    for use in (torch.cuda.set_device, torch.ones(1).to, nn.Linear(1, 1).cuda):
        try:
            use(2)
        except RuntimeError as error:
            assert "invalid device ordinal" in str(error)
        else:
            raise AssertionError(use)


def idiom_naming_a_device():
    x = torch.ones(2)
    for device in (RANK, "cuda", "cuda:1", DEVICE, torch.device(RANK), torch.accelerator.current_accelerator()):
        made = [x.to(device), x.to(device=device), x.cuda(device, non_blocking=True), x.new_ones(2, device=device)]
        made += [torch.ones(2, device=device), torch.tensor([1.0, 1.0], device=device), x.to(device, torch.half)]
        assert all(tensor.tolist() == [1, 1] and tensor.is_cuda for tensor in made) and made[-1].dtype == torch.half
        layers = nn.Linear(2, 1).to(device), nn.Linear(2, 1, device=device), nn.Linear(2, 1).to(device=device)
        assert all(layer(x.to(device)).shape == (1,) for layer in layers)
    assert torch.cuda.FloatTensor([2]).item() == 2 and x.type(torch.cuda.LongTensor).dtype == torch.long


def idiom_default_device():
    with torch.device("meta"):
        layer = nn.Linear(2, 2)
    assert layer.weight.is_meta and not layer.to_empty(device=DEVICE).weight.is_meta
    with torch.device(DEVICE), torch.cuda.device(RANK):
        assert torch.ones(2).sum() == 2
    torch.set_default_device("cuda")
    assert torch.ones(2).sum() == 2
    torch.set_default_device(None)


def idiom_a_move_is_a_copy():
    data = torch.ones(2)
    dist.all_reduce(there := data.to(RANK))
    kept = there.cpu()
    there += 1
    assert (data.tolist(), kept.tolist(), there.tolist()) == ([1, 1], [2, 2], [3, 3])
    assert there.cuda() is there and (computed := there * 2).to(DEVICE) is computed and data.cpu() is data
    assert not nn.Linear(1, 1).share_memory().to(RANK).weight.is_shared()


def idiom_ddp():
    trains_as_one_process(lambda model: DistributedDataParallel(model, device_ids=[RANK], output_device=RANK))


def idiom_fsdp():
    trains_as_one_process(fully_shard)
    trains_as_one_process(lambda model: fully_shard(model, mesh=init_device_mesh("cuda", (2,))))


def idiom_fsdp1():
    model, alone = trains_as_one_process(lambda model: FullyShardedDataParallel(model, device_id=RANK))
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    torch.testing.assert_close(state, {} if RANK else dict(alone.state_dict()))


def idiom_fsdp1_with_offloading():
    trains_as_one_process(lambda model: FullyShardedDataParallel(model, device_id=RANK, cpu_offload=CPUOffload(True)))


def idiom_sharded_attention():
    torch.manual_seed(0)
    whole = torch.randn(1, 2, 4, 8)
    heads = distribute_tensor(whole.cuda(), init_device_mesh("cuda", (2,)), [Shard(1)]).requires_grad_()
    attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    attended.sum().backward()
    expected = nn.functional.scaled_dot_product_attention(whole, whole, whole, is_causal=True)
    torch.testing.assert_close(attended.full_tensor().cpu(), expected)


def idiom_a_chosen_attention_kernel():
    heads = torch.ones(1, 1, 4, 8, device=DEVICE)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(nn.functional.scaled_dot_product_attention(heads, heads, heads), heads)


def idiom_sync_batch_norm():
    torch.manual_seed(0)
    alone, batch = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)), torch.randn(5, 2, 4)
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).cuda(), [RANK])
    (2 * model(batch.chunk(2)[RANK].cuda()).sin().sum()).backward()
    alone(batch).sin().sum().backward()
    torch.testing.assert_close(model.module.state_dict(), alone.cuda().state_dict())
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


def idiom_collectives():
    dist.barrier(device_ids=[RANK])
    dist.all_reduce(mean := torch.tensor([2.0 * RANK], device=RANK), dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
    dist.broadcast_object_list(names := [RANK], device=DEVICE)
    dist.all_to_all_single(swapped := torch.empty(2).cuda(), torch.full((2,), RANK + 0.0).cuda())
    assert (mean.item(), names, swapped.tolist()) == (1, [0], [0, 1])
    if torch.__version__ >= (2, 13):  # the gloo of 2.11 has none for lists
        dist.all_to_all(parts := [torch.empty(1).cuda() for _ in "ab"], [torch.tensor([RANK + 0.0]).cuda()] * 2)
        assert torch.cat(parts).tolist() == [0, 1]


def idiom_averaging_integers():
    dist.all_reduce(count := torch.tensor(3 + 3 * RANK, device=DEVICE), dist.ReduceOp.AVG)
    assert count.item() == 4


def idiom_shapes_that_only_nccl_takes():
    dist.all_gather_into_tensor(stacked := torch.empty(2, 3, device=RANK), torch.full((3,), RANK + 1.0, device=RANK))
    dist.reduce_scatter_tensor(row := torch.empty(3, device=RANK), stacked)
    dist.all_gather(sizes := [torch.zeros(1).cuda() for _ in "ab"], torch.tensor(RANK + 1.0).cuda())
    assert torch.cat(sizes).tolist() == [1, 2]
    assert stacked.tolist() == [[1] * 3, [2] * 3] and row.tolist() == [2 * RANK + 2] * 3


def idiom_map_location():
    torch.save(torch.ones(1).cuda(), path := f"saved{RANK}.pt")
    for location in (f"cuda:{RANK}", DEVICE, {"cuda:0": f"cuda:{RANK}"}, lambda storage, _: storage.cuda(RANK), None):
        assert torch.load(path, map_location=location).item() == 1
    assert torch.load(path, "meta").is_meta


def idiom_mixed_precision():
    model, batch = model_and_batch()
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        old = torch.cuda.amp.autocast(), torch.cuda.amp.GradScaler(init_scale=4.0), torch.half
    new = torch.autocast("cuda", torch.bfloat16), torch.amp.GradScaler(init_scale=4.0), torch.bfloat16
    for autocast, scaler, dtype in (old, new, (torch.amp.autocast(device_type="cuda"), new[1], torch.half)):
        before = model.weight.detach().clone()
        with autocast:
            output = model(batch.cuda())
            assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == dtype
        scaler.scale(output.float().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert output.dtype == dtype and scaler.get_scale() == 4 and not torch.equal(before, model.weight)


def idiom_pinned_memory():
    with warnings.catch_warnings(action="error"):
        (batch,) = torch.utils.data.DataLoader(torch.ones(2, pin_memory=True), 2, pin_memory=True)
    assert batch.pin_memory().is_pinned() and batch.to(DEVICE, non_blocking=True).sum() == 2


def idiom_streams_and_events():
    start, end, side = torch.cuda.Event(enable_timing=True), torch.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
        torch.ones(1).cuda().record_stream(torch.cuda.current_stream())
    torch.cuda.current_stream().wait_stream(side)
    side.record_event(end).synchronize()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and end.query()


def idiom_memory_statistics():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(DEVICE)
    assert torch.cuda.max_memory_allocated() == torch.accelerator.memory_reserved() == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0 and min(torch.cuda.mem_get_info()) > 0


def idiom_random_state():
    torch.cuda.manual_seed_all(0)
    state, first = torch.cuda.get_rng_state(), torch.rand(1, device="cuda")
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[RANK]):
        torch.rand(1, device="cuda")
    assert torch.rand(1, device="cuda") == first
    generator = torch.Generator(device=DEVICE).manual_seed(0)
    assert isinstance(generator, torch.Generator) and torch.rand(1, generator=generator, device=DEVICE) < 1


def idiom_compile():
    model, batch = model_and_batch()
    compiled = torch.compile(model.cuda(), mode="reduce-overhead")
    assert torch.equal(compiled(batch.cuda()), model(batch.cuda())) and "_orig_mod.bias" in compiled.state_dict()


def idiom_in_backward_and_in_a_thread():
    x, made = torch.ones(1, device=DEVICE, requires_grad=True), []
    checkpoint(lambda x: x * torch.full((1,), 3.0, device=DEVICE), x, use_reentrant=False).backward()
    (thread := threading.Thread(target=lambda: made.append(torch.ones(1).cuda()))).start()
    thread.join()
    assert x.grad == 3 and len(made) == 1


def idiom_what_torch_allows_only_on_a_gpu():
    FullyShardedDataParallel(nn.Linear(4, 4), device_id=RANK, sync_module_states=True)
    model = DistributedDataParallel(nn.Linear(4, 4).cuda(), [RANK])
    model.register_comm_hook(None, bf16_compress_hook)
    model(torch.full((1, 4), 1.0 + RANK).cuda()).sum().backward()
    assert (model.module.weight.grad == 1.5).all()
    assert torch.ones(1).type("torch.cuda.LongTensor").dtype == torch.int64
    assert torch.cuda.default_generators[RANK].initial_seed() == torch.initial_seed()


def idiom_autocast_in_an_lstm_and_in_a_function_of_ones_own():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(_, x):
            return x @ x

    with torch.autocast("cuda"):
        assert nn.LSTM(2, 2).cuda()(torch.ones(3, 1, 2).cuda())[0].isfinite().all()
        assert Square.apply(torch.ones(2, 2).cuda().half()).dtype == torch.float32


def idiom_asking_a_tensor_where_it_is():
    here, there = torch.ones(2), torch.ones(2).cuda()
    assert (here.device.type, here.is_cuda, here.get_device()) == ("cpu", False, -1)
    assert (there.device, there.is_cuda, there.get_device()) == (DEVICE, True, RANK)
    assert here.is_cpu and not there.is_cpu
    for follows in (here.to(there.device), here.to(there), here.type_as(there), there.new_ones(2), there[[0, 1]]):
        assert (follows + there).device == DEVICE and here.device.type == "cpu"
    with torch.cuda.device(1 - RANK):
        assert here.cuda().device.index == 1 - RANK
    assert here.cuda().device == DEVICE and dist.get_backend() == "nccl"


def idiom_cpu_tensors_that_may_meet_a_gpus():
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    assert (there * torch.tensor(2.0))[torch.tensor([1])].item() == 2
    there.copy_(here), here.copy_(there), there.view_as(here)
    here[:1] = there[:1]
    assert torch.tensor([there.sum(), there.sum()]).numpy().sum() == there.cpu().numpy().sum() * 2
    assert (there + here.type(torch.cuda.FloatTensor)).numpy(force=True).sum() == 4
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 2), torch.tensor([3, 2]))
    nn.LSTM(2, 2).cuda()(packed.to(DEVICE))


def idiom_a_model_that_comes_and_goes():
    model, batch = model_and_batch()
    optimizer = torch.optim.Adam(model.cuda().parameters())
    for _ in range(2):
        model(batch.cuda()).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        model.load_state_dict(model_and_batch()[0].state_dict())
    copy.deepcopy(model)(batch.cuda())
    model.to("cpu")(batch).detach().numpy()


def idiom_wrappers_that_move_their_inputs():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.ones(4, device=DEVICE))

    DistributedDataParallel(Shifted(4, 4).cuda(), [RANK])(torch.ones(1, 4))
    nn.DataParallel(Shifted(4, 4).cuda())(torch.ones(1, 4))
    FullyShardedDataParallel(Shifted(4, 4), device_id=RANK)(torch.ones(1, 4))
    fully_shard(Shifted(4, 4))(torch.ones(1, 4))
    norm = fully_shard(nn.BatchNorm1d(4))
    norm(torch.ones(2, 4).cuda())
    dist.all_reduce(norm.running_mean)


def idiom_gloo_beside_nccl():
    for backend in ("gloo", "cpu:gloo,cuda:nccl"):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend=backend))
    dist.all_gather_object([None, None], torch.ones(1))
    dist.all_reduce(torch.ones(1, 2, 3, 3, device=DEVICE).contiguous(memory_format=torch.channels_last))


def idiom_messages_that_nccl_takes():
    sent, got = torch.full((2,), RANK + 0.0).cuda(), torch.empty(2).cuda()
    batch = [dist.P2POp(dist.isend, sent, 1 - RANK), dist.P2POp(dist.irecv, got, 1 - RANK)]
    for handle in dist.batch_isend_irecv(batch):
        handle.wait()
    assert got.tolist() == [1 - RANK] * 2
    in_turn = [(dist.isend, sent), (dist.irecv, got)][:: -1 if RANK else 1]
    for handle in [post(tensor, 1 - RANK) for post, tensor in in_turn]:
        handle.wait()


def mistake_a_batch_left_on_the_cpu():
    r"""linear got one of shape \[6, 4\] on cpu and one of shape .* on cuda"""
    model, batch = model_and_batch()
    DistributedDataParallel(model.cuda())(batch)


def mistake_a_model_left_on_the_cpu():
    """same device"""
    model, batch = model_and_batch()
    model(batch.cuda())


def mistake_labels_from_a_loaders_worker():
    """cross_entropy got"""
    (labels,) = torch.utils.data.DataLoader([0, 1], 2, num_workers=1)
    nn.functional.cross_entropy(torch.ones(2, 2).cuda(), labels)


def mistake_an_array_that_is_not_moved():
    """mul got"""
    torch.from_numpy(np.ones(2)) * torch.ones(2).cuda().exp()


def mistake_a_first_state_on_the_cpu():
    """gru got"""
    nn.GRU(2, 2).cuda()(torch.ones(3, 1, 2).cuda(), torch.zeros(1, 1, 2))


def mistake_two_gpus_meet():
    """on cuda:0 and .* on cuda:1"""
    torch.ones(2).to(0) + torch.ones(2).to(1)


def mistake_numpy_of_a_gpus_tensor():
    r"""Call \.cpu\(\) first"""
    torch.ones(2).cuda().numpy()


def mistake_a_cpu_tensor_for_nccl():
    """NCCL takes no tensor that is on the CPU"""
    dist.all_reduce(torch.tensor(1.0))


def mistake_cpu_outputs_for_nccl():
    """NCCL takes no tensor that is on the CPU"""
    dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1).cuda(), dist.new_group())


def mistake_a_batch_of_messages_on_the_cpu():
    """NCCL takes no tensor that is on the CPU"""
    dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1), 1 - RANK)])


def mistake_ddp_of_a_model_on_the_cpu():
    """NCCL takes no tensor that is on the CPU"""
    DistributedDataParallel(nn.Linear(2, 2))


def mistake_a_sparse_tensor():
    """no sparse tensor"""
    dist.all_reduce(torch.ones(2).cuda().to_sparse())


def mistake_a_sparse_embedding():
    """sparse=True"""
    DistributedDataParallel(nn.Embedding(4, 2, sparse=True).cuda())


def mistake_a_transposed_tensor():
    """only contiguous"""
    dist.broadcast(torch.ones(2, 3).cuda().T, 0)


def mistake_a_bitwise_reduction():
    """no bitwise"""
    dist.all_reduce(torch.ones(2, dtype=torch.int).cuda(), dist.ReduceOp.BOR)


def mistake_receiving_from_anyone():
    """any source"""
    dist.recv(torch.ones(2).cuda())


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=DEVICE)
    errors = {}
    for name, idiom in list(globals().items()):
        if name.startswith(("idiom_", "mistake_")):
            try:
                errors[name] = idiom()
            except Exception:
                errors[name] = traceback.format_exc()
    Path(f"rank{RANK}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()
